"""The prefix cache: full KV blocks and, for recurrent layers, snapshots of their state.

Recurrent state cannot be cut back to an earlier token, so a hybrid model's hit must end where a
snapshot was taken. There is room for only a few snapshots. They are taken at the ends of blocks
where a later prompt is likely to part from this one.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from lockstep.scheduler.cache.block_pool import BlockPool
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.sequence import Sequence
from lockstep.scheduler.step_plan import SnapshotWrite

# A chat's next turn may leave out the last few tokens of this prompt, such as a reasoning marker.
TEMPLATE_TOKENS = 5


class PendingSnapshot(NamedTuple):
    """A snapshot that a step writes. It enters the cache once the ranks agree."""

    sequence: Sequence
    start: int  # Where its entry was planned to start. If it starts sooner, the state is another.
    length: int
    snapshot: int


@dataclass(slots=True)
class StepSnapshots:
    pinned: list[int] = field(default_factory=list)  # Those that a step reads or writes.
    pending: dict[bytes, PendingSnapshot] = field(default_factory=dict)


class PrefixCache:
    def __init__(self, config: SchedulerConfig, block_pool: BlockPool) -> None:
        layout = config.state_layout
        self.snapshots = BlockPool(layout.snapshots if layout else 0)
        self._config = config
        self._block_pool = block_pool
        self._first_snapshot = layout.first_snapshot if layout else 0
        self._step = StepSnapshots()  # Of the step that is being planned.

    def applies_to(self, sequence: Sequence) -> bool:
        needs_every_row = sequence.needs_prompt_logprobs or sequence.request.sampling.answer_start
        return self._config.prefix_caching and not needs_every_row

    def hit_length(self, sequence: Sequence) -> int:
        """Return how many of a waiting sequence's tokens `allocate` would find cached."""
        hits = self._block_pool.find_run(self.hashes(sequence))
        self._cut_to_snapshot(sequence, hits)
        return len(hits) * self._config.block_size

    def first_pending(self, sequence: Sequence, rows: int) -> list[bytes]:
        """List the hash of the first block that a prompt's last planned `rows` fill, if any."""
        size, end = self._config.block_size, sequence.planned
        return sequence.block_hashes[(end - rows) // size : end // size][:1]

    def hashes(self, sequence: Sequence) -> list[bytes]:
        """Return those of the blocks that a hit may cover, which leave the last token out."""
        num_blocks = (len(sequence.tokens) - 1) // self._config.block_size
        if not (num_blocks and self.applies_to(sequence)):
            return []
        sequence.block_hash(num_blocks - 1, self._config.hash_lookahead)
        return sequence.block_hashes[:num_blocks]

    def allocate(self, sequence: Sequence) -> bool:
        """Give the sequence its cached blocks, and new ones for the rest of its known tokens.

        Returns False, and takes nothing, if there are not enough blocks.
        """
        size, layout = self._config.block_size, self._config.state_layout
        hits = self._block_pool.find_run(self.hashes(sequence))
        shared_length = len(hits) * size
        snapshot = self._cut_to_snapshot(sequence, hits)
        blocks = self._block_pool.allocate(-(-len(sequence.tokens) // size) - len(hits), hits)
        if blocks is None:
            return False

        sequence.blocks, sequence.planned = blocks, len(hits) * size
        sequence.num_cached_blocks = len(hits)
        sequence.initial_state = layout.zero_state if layout else 0
        if snapshot is not None:
            self._step.pinned += self.snapshots.allocate(0, [snapshot]) or ()
            sequence.initial_state = self._first_snapshot + snapshot
        last = len(sequence.tokens) - 1
        lengths = shared_length, last - TEMPLATE_TOKENS, last
        sequence.snapshot_lengths = [length - length % size for length in lengths]
        return True

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Give a sequence blocks for `length` positions, and return whether the pool had them."""
        config = self._config
        missing = -(-min(length, config.max_seq_len) // config.block_size) - len(sequence.blocks)
        blocks = self._block_pool.allocate(missing) if missing > 0 else []
        sequence.blocks += blocks or ()
        return blocks is not None

    def grow_each(self, sequences: list[Sequence]) -> list[int]:
        """Give each sequence one more block, and list those. If not all can have one, none does."""
        blocks = self._block_pool.allocate(len(sequences)) or []
        for sequence, block in zip(sequences, blocks, strict=False):
            sequence.blocks.append(block)
        return blocks

    def snapshot_writes(
        self, sequence: Sequence, start: int, end: int, num_older: int | None
    ) -> list[SnapshotWrite]:
        """List the snapshots to take among the rows from `start` to `end`.

        For a sequence that decodes, `num_older` is how many others that do were admitted before it.
        """
        if not self.snapshots.size:
            return []
        lengths = sequence.snapshot_lengths
        # The oldest sequences also keep a snapshot at their answer's last full block. If all did,
        # those would push out the snapshots of prompts.
        if num_older is not None and num_older < self.snapshots.size // 2:
            lengths = [end - end % self._config.block_size]
        writes = []
        for length in lengths:
            if not start < length <= end:
                continue
            # Among drafts the hash is not known yet, and the request's id stands in for it.
            known = length < len(sequence.tokens)
            key = self._hash(sequence, length) if known else sequence.request.id.encode()
            if key in self._step.pending or self.snapshots.find(key) is not None:
                continue
            if taken := self.snapshots.allocate(1):
                self._step.pinned += taken
                self._step.pending[key] = PendingSnapshot(sequence, start, length, taken[0])
                writes.append(SnapshotWrite(length, self._first_snapshot + taken[0]))
        return writes

    def take_snapshots(self) -> StepSnapshots | None:
        """Return those of the step that has been planned, if any. Give them to `end_step` later."""
        taken = self._step if self._step.pinned else None
        self._step = StepSnapshots() if taken else self._step
        return taken

    def cache(self, sequence: Sequence, length: int) -> None:
        """Add the full blocks among the first `length` positions, which the ranks agree on."""
        config = self._config
        while config.prefix_caching and sequence.num_cached_blocks < length // config.block_size:
            block_hash = sequence.block_hash(sequence.num_cached_blocks, config.hash_lookahead)
            self._block_pool.cache(sequence.blocks[sequence.num_cached_blocks], block_hash)
            sequence.num_cached_blocks += 1

    def cache_snapshots(
        self, step: StepSnapshots, sequence: Sequence, start: int, end: int
    ) -> None:
        """Add the snapshots of a sequence whose rows from `start` to `end` have been kept."""
        for owner, planned_start, length, snapshot in step.pending.values():
            if owner is sequence and planned_start == start and length <= end:
                block_hash = self._hash(sequence, length)
                self.snapshots.cache(snapshot, block_hash)
                if length not in sequence.snapshot_lengths:  # It replaces the answer's last one.
                    self._invalidate_snapshots([sequence.latest_snapshot])
                    sequence.latest_snapshot = block_hash

    def invalidate(self, sequence: Sequence) -> None:
        """Take all that a failed sequence has used out of the cache, since any of it may be bad."""
        self._block_pool.invalidate(sequence.blocks)
        self._invalidate_snapshots(sequence.block_hashes)

    def reset(self) -> None:
        for pool in (self._block_pool, self.snapshots):
            pool.invalidate_all()

    def end_step(self, step: StepSnapshots) -> None:
        self.snapshots.free(step.pinned[::-1])

    def _cut_to_snapshot(self, sequence: Sequence, hits: list[int]) -> int | None:
        """With recurrent state, drop the hits past the last snapshot, and return that snapshot."""
        while self._config.state_layout and hits:
            length = len(hits) * self._config.block_size
            if (snapshot := self.snapshots.find(self._hash(sequence, length))) is not None:
                return snapshot
            hits.pop()
        return None

    def _hash(self, sequence: Sequence, length: int) -> bytes:
        """Return the hash of the block that ends at `length`."""
        config = self._config
        return sequence.block_hash(length // config.block_size - 1, config.hash_lookahead)

    def _invalidate_snapshots(self, hashes: list[bytes]) -> None:
        found = map(self.snapshots.find, hashes)
        self.snapshots.invalidate([snapshot for snapshot in found if snapshot is not None])
