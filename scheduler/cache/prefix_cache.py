"""The prefix cache: full KV blocks, and for recurrent layers, snapshots of their state.

Recurrent state cannot be cut back, so a hybrid's hit ends where a snapshot is. Snapshots are few,
and are taken at the ends of blocks where a later prompt is likely to leave this one.
"""

from scheduler.cache.block_pool import BlockPool
from scheduler.cache.block_table import BlockTable
from scheduler.config import Limits
from scheduler.sequence import Sequence
from scheduler.step_plan import Save

# A chat's next turn may not repeat the last few tokens of this prompt, such as a thinking marker.
TEMPLATE_TOKENS = 5


class PrefixCache:
    def __init__(self, limits: Limits, blocks: BlockPool) -> None:
        self._limits = limits
        self._blocks = blocks
        self._first = limits.states.first_snapshot if limits.states else 0
        self.snapshots = BlockPool(limits.states.snapshots if limits.states else 0)
        self._held: list[int] = []  # The snapshots that the step in flight reads or writes.
        self._saving: dict[bytes, tuple[Sequence, int, int]] = {}  # With a length and a snapshot.

    def serves(self, sequence: Sequence) -> bool:
        return self._limits.prefix_caching and not sequence.scores_prompt

    def start(self, sequence: Sequence) -> bool:
        """Give it blocks for all its known tokens, if there are enough, beginning with its hits."""
        size, states = self._limits.block_size, self._limits.states
        hits: list[int] = []
        # The last token is always computed: its row gives the next one.
        while self.serves(sequence) and (len(hits) + 1) * size < len(sequence.tokens):
            block = self._blocks.find(self._key(sequence, (len(hits) + 1) * size))
            if block is None:
                break
            hits.append(block)
        branch, snapshot = len(hits) * size, None
        while states and hits:
            snapshot = self.snapshots.find(self._key(sequence, len(hits) * size))
            if snapshot is not None:
                break
            hits.pop()
        blocks = self._blocks.take(-(-len(sequence.tokens) // size) - len(hits), hits)
        if blocks is None:
            return False
        sequence.table = BlockTable(size, blocks, len(hits) * size)
        sequence.remembered = len(hits)
        sequence.source = states.blank if states else 0
        if snapshot is not None:
            self._held += self.snapshots.take(0, [snapshot]) or ()
            sequence.source = self._first + snapshot
        last = len(sequence.tokens) - 1
        sequence.marks = [end - end % size for end in (branch, last - TEMPLATE_TOKENS, last)]
        return True

    def saves(self, sequence: Sequence, start: int, end: int, seniority: int) -> list[Save]:
        """The snapshots to take among the rows from `start` to `end`."""
        if not self.snapshots.size:
            return []
        lengths = sequence.marks
        # The oldest keep up with their answers too. All of them would push the prompts' out.
        if sequence.decoding and seniority < self.snapshots.size // 2:
            lengths = [end - end % self._limits.block_size]
        saves = []
        for length in lengths:
            if not start < length <= end:
                continue
            # Among drafts the key is not known yet, and the request's id stands in.
            known = length < len(sequence.tokens)
            key = self._key(sequence, length) if known else sequence.request.id.encode()
            if key in self._saving or self.snapshots.find(key) is not None:
                continue
            if taken := self.snapshots.take(1):
                self._held += taken
                self._saving[key] = sequence, length, taken[0]
                saves.append(Save(length, self._first + taken[0]))
        return saves

    def remember(self, sequence: Sequence) -> None:
        """Offer what the step has completed of the sequence, now that the ranks agree on it."""
        table = sequence.table
        full = table.length // table.block_size
        while self._limits.prefix_caching and sequence.remembered < full:
            key = sequence.key(sequence.remembered, self._limits.lookahead)
            self._blocks.remember(table.blocks[sequence.remembered], key)
            sequence.remembered += 1
        for owner, length, snapshot in self._saving.values():
            if owner is sequence and length <= table.length:
                key = self._key(sequence, length)
                self.snapshots.remember(snapshot, key)
                if length not in sequence.marks:
                    self._forget_snapshots([sequence.latest])
                    sequence.latest = key

    def forget(self, sequence: Sequence) -> None:
        self._blocks.forget(sequence.table.blocks)
        self._forget_snapshots(sequence.keys)

    def end_step(self) -> None:
        self.snapshots.release(self._held[::-1])
        self._held, self._saving = [], {}

    def _key(self, sequence: Sequence, length: int) -> bytes:
        return sequence.key(length // self._limits.block_size - 1, self._limits.lookahead)

    def _forget_snapshots(self, keys: list[bytes]) -> None:
        found = map(self.snapshots.find, keys)
        self.snapshots.forget([snapshot for snapshot in found if snapshot is not None])
