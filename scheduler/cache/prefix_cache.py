"""The prefix cache: full KV blocks, and for recurrent layers, snapshots of their state.

Recurrent state cannot be cut back, so a hybrid's hit ends where a snapshot is. Snapshots are few,
and are taken at the ends of blocks where a later prompt is likely to leave this one.
"""

from scheduler.cache.block_pool import BlockPool
from scheduler.cache.block_table import BlockTable
from scheduler.config import SchedulerConfig
from scheduler.sequence import Sequence
from scheduler.step_plan import SnapshotWrite

# A chat's next turn may not repeat the last few tokens of this prompt, such as a thinking marker.
TEMPLATE_TOKENS = 5


class PrefixCache:
    def __init__(self, config: SchedulerConfig, blocks: BlockPool) -> None:
        self._config = config
        self._blocks = blocks
        self._first = config.state_layout.first_snapshot if config.state_layout else 0
        self.snapshots = BlockPool(config.state_layout.snapshots if config.state_layout else 0)
        self._held: list[int] = []  # The snapshots that the step in flight reads or writes.
        self._saving: dict[bytes, tuple[Sequence, int, int]] = {}  # With a length and a snapshot.

    def applies_to(self, sequence: Sequence) -> bool:
        return self._config.prefix_caching and not sequence.needs_prompt_logprobs

    def allocate(self, sequence: Sequence) -> bool:
        """Give it blocks for all its known tokens, if there are enough, beginning with its hits."""
        size, states = self._config.block_size, self._config.state_layout
        hits: list[int] = []
        # The last token is always computed: its row gives the next one.
        while self.applies_to(sequence) and (len(hits) + 1) * size < len(sequence.tokens):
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
        blocks = self._blocks.allocate(-(-len(sequence.tokens) // size) - len(hits), hits)
        if blocks is None:
            return False
        sequence.block_table = BlockTable(size, blocks, len(hits) * size)
        sequence.num_cached_blocks = len(hits)
        sequence.initial_state = states.zero_state if states else 0
        if snapshot is not None:
            self._held += self.snapshots.allocate(0, [snapshot]) or ()
            sequence.initial_state = self._first + snapshot
        last = len(sequence.tokens) - 1
        sequence.snapshot_lengths = [
            end - end % size for end in (branch, last - TEMPLATE_TOKENS, last)
        ]
        return True

    def snapshot_writes(
        self, sequence: Sequence, start: int, end: int, seniority: int
    ) -> list[SnapshotWrite]:
        """The snapshots to take among the rows from `start` to `end`."""
        if not self.snapshots.size:
            return []
        lengths = sequence.snapshot_lengths
        # The oldest keep up with their answers too. All of them would push the prompts' out.
        if sequence.decoding and seniority < self.snapshots.size // 2:
            lengths = [end - end % self._config.block_size]
        saves = []
        for length in lengths:
            if not start < length <= end:
                continue
            # Among drafts the key is not known yet, and the request's id stands in.
            known = length < len(sequence.tokens)
            key = self._key(sequence, length) if known else sequence.request.id.encode()
            if key in self._saving or self.snapshots.find(key) is not None:
                continue
            if taken := self.snapshots.allocate(1):
                self._held += taken
                self._saving[key] = sequence, length, taken[0]
                saves.append(SnapshotWrite(length, self._first + taken[0]))
        return saves

    def cache(self, sequence: Sequence) -> None:
        """Offer what the step has completed of the sequence, now that the ranks agree on it."""
        table = sequence.block_table
        full = table.length // table.block_size
        while self._config.prefix_caching and sequence.num_cached_blocks < full:
            key = sequence.block_hash(sequence.num_cached_blocks, self._config.hash_lookahead)
            self._blocks.cache(table.blocks[sequence.num_cached_blocks], key)
            sequence.num_cached_blocks += 1
        for owner, length, snapshot in self._saving.values():
            if owner is sequence and length <= table.length:
                key = self._key(sequence, length)
                self.snapshots.cache(snapshot, key)
                if length not in sequence.snapshot_lengths:
                    self._forget_snapshots([sequence.latest_snapshot])
                    sequence.latest_snapshot = key

    def invalidate(self, sequence: Sequence) -> None:
        self._blocks.invalidate(sequence.block_table.blocks)
        self._forget_snapshots(sequence.block_hashes)

    def end_step(self) -> None:
        self.snapshots.free(self._held[::-1])
        self._held, self._saving = [], {}

    def _key(self, sequence: Sequence, length: int) -> bytes:
        return sequence.block_hash(
            length // self._config.block_size - 1, self._config.hash_lookahead
        )

    def _forget_snapshots(self, keys: list[bytes]) -> None:
        found = map(self.snapshots.find, keys)
        self.snapshots.invalidate([snapshot for snapshot in found if snapshot is not None])
