"""What a rank's memory goes to, term by term."""

from typing import NamedTuple

from lockstep.model.kernels.types import Buffer
from lockstep.model.layers.recurrent import NUM_FP32_BUFFERS
from lockstep.ranks.preflight.pool_sizes import PoolSizes
from lockstep.ranks.preflight.runtime_overhead import runtime_parts
from lockstep.ranks.preflight.units import FLOAT32_BYTES

# The most that Python takes for one character of a string.
CHARACTER_BYTES = 4


class MemoryBreakdown(NamedTuple):
    """One rank's bytes. The field names are public: `plan --json` and the log use them as keys."""

    weights: int  # The rank's shard, as packed for its kernels.
    arena: int  # The activations and logits of the largest step.
    ssm_pool: int  # Each slot's recurrent state, a blank one, and those that undo drafts.
    replay_ring: int  # The recurrent layers' inputs, from which accepted drafts are replayed.
    ssm_h_stage: int  # The float32 buffers that a float16 state is computed in.
    prefix_snapshots: int  # The recurrent states in the prefix cache.
    gdn_scratch: int  # The recurrent kernels' working rows.
    runtime: int  # All that is neither a weight nor a pool: see `runtime_overhead.py`.
    per_sequence: int  # The n-gram proposers' copies of their sequences.
    decode_ring: int  # The recurrent states that a looping sequence can be rolled back to.
    kv: int  # The KV cache.

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def reserve(self) -> int:
        """Every term but the weights, the arena and the KV cache."""
        return self.total - self.weights - self.arena - self.kv


def breakdown_of(sizes: PoolSizes, rank: int) -> MemoryBreakdown:
    """Count the bytes that a rank needs with pools of these sizes."""
    inputs, states = sizes.inputs, sizes.state_layout
    footprint = inputs.model.footprint
    fp32_buffers = NUM_FP32_BUFFERS if inputs.fp16_state else 0
    return MemoryBreakdown(
        weights=inputs.model.weights(rank, inputs.world_size),
        arena=_buffer_bytes(sizes.arena(rank, footprint)),
        # This term has all the states that lie before the prefix snapshots in the pool.
        ssm_pool=states.first_snapshot * inputs.state_bytes,
        replay_ring=sizes.pools().replay_rows * footprint.replay_bytes,
        ssm_h_stage=fp32_buffers * footprint.h_values * FLOAT32_BYTES,
        prefix_snapshots=states.snapshots * inputs.state_bytes,
        gdn_scratch=_buffer_bytes(sizes.recurrent_scratch(footprint)),
        runtime=sum(runtime_parts(sizes, rank).values()),
        per_sequence=_ngram_bytes(sizes, rank),
        decode_ring=states.ring_depth * states.slots * inputs.state_bytes,
        kv=sizes.num_blocks * inputs.block_bytes,
    )


def _buffer_bytes(rows_by_buffer: dict[Buffer, int]) -> int:
    return sum(rows * buffer.row_bytes for buffer, rows in rows_by_buffer.items())


def _ngram_bytes(sizes: PoolSizes, rank: int) -> int:
    """The n-gram proposer keeps each sequence as a string, with a character for each token.

    The strings are in rank 0's host memory, which is part of the plan only on a CPU.
    """
    if sizes.inputs.speculative_method == "lookup" and sizes.inputs.on_cpu and rank == 0:
        return sizes.total_slots * sizes.max_seq_len * CHARACTER_BYTES
    return 0
