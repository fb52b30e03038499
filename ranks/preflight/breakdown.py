"""The bytes that each term of the plan takes on a rank."""

from typing import NamedTuple

from model.kernels.types import Buffer
from model.layers.recurrent import NUM_FP32_BUFFERS
from ranks.preflight.pool_sizes import PoolSizes
from ranks.preflight.runtime_overhead import runtime_parts


class MemoryBreakdown(NamedTuple):
    weights: int
    arena: int
    ssm_pool: int
    replay_ring: int
    ssm_h_stage: int
    prefix_snapshots: int
    gdn_scratch: int
    runtime: int
    per_sequence: int
    decode_ring: int
    kv: int

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def reserve(self) -> int:
        return self.total - self.weights - self.arena - self.kv


def breakdown_of(sizes: PoolSizes, rank: int) -> MemoryBreakdown:
    case, states = sizes.inputs, sizes.states
    footprint, state = case.model.footprint, case.state_bytes
    # The lookup drafter keeps each sequence as a string, on rank 0's host.
    indexed = case.method == "lookup" and case.on_cpu and rank == 0
    return MemoryBreakdown(
        weights=case.model.weights(rank, case.world_size),
        arena=_bytes(sizes.arena(rank)),
        ssm_pool=states.first_snapshot * state,
        replay_ring=sizes.pools().replay_rows * footprint.replay_bytes,
        ssm_h_stage=NUM_FP32_BUFFERS * footprint.h_values * 4 * case.fp16_state,
        prefix_snapshots=states.snapshots * state,
        gdn_scratch=_bytes(sizes.scan_scratch()),
        runtime=sum(runtime_parts(sizes, rank).values()),
        per_sequence=4 * sizes.batch * sizes.length * indexed,
        decode_ring=states.ring_depth * states.slots * state,
        kv=sizes.blocks * case.block_bytes,
    )


def _bytes(buffers: dict[Buffer, int]) -> int:
    return sum(rows * buffer.row_bytes for buffer, rows in buffers.items())
