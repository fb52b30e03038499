"""The `runtime` term, by part: what a rank needs that is neither a weight nor a pool.

Pools are exact. These are bounds, which `lockstep bench --suite memory` holds against real peaks.
"""

from model.kernels.cpu.memory import HUGE_PAGE, SLAB
from ranks.preflight.pool_sizes import PoolSizes
from ranks.runner.cuda_graphs import graph_sizes
from ranks.sampling.gather_logits import LOGIT_ROWS

MIB = 1 << 20
# On a CPU: code that has yet to be paged in, the layers' objects, and what malloc keeps.
GROWTH_BYTES = 96 * MIB
CPU_PEER_BYTES = 1 * MIB
# On rank 0's host: a token in the grammars' tables, one in a request, a prompt token's
# log-probabilities, and a block in the prefix cache.
VOCABULARY_BYTES = 400
TOKEN_BYTES = 48
SCORE_BYTES = 700
BLOCK_BYTES = 400
# On a card.
NCCL_BYTES = 1024 * MIB
GRAPH_BYTES = 256 * MIB
ALLOCATOR_BYTES = 512 * MIB


def runtime_parts(sizes: PoolSizes, rank: int) -> dict[str, int]:
    case = sizes.inputs
    footprint = case.model.footprint
    parts = _on_cpu(sizes, rank) if case.on_cpu else _on_card(sizes, rank)
    return parts | {
        "rotary": 4 * (footprint.rotary_dim + footprint.draft_rotary_dim) * sizes.pools().positions,
        "kv_padding": case.block_bytes + footprint.slack_bytes,
        "block_tables": 4 * sizes.batch * case.blocks_for(sizes.length),
    }


def _on_cpu(sizes: PoolSizes, rank: int) -> dict[str, int]:
    case = sizes.inputs
    model, room = case.model, case.memories[rank]
    footprint = model.footprint
    # Products widen their inputs. Each thread sums a panel of experts' outputs, and scores keys.
    row = 4 * footprint.max_in_features + footprint.top_k * (
        footprint.expert_intermediate_size * (model.itemsize + 4) + 12
    )
    thread = 8 * model.panel * sizes.rows + 32 * sizes.length
    # Matrices are packed before the arena exists.
    packing = model.packing_bytes - sizes.rows * _buffered_row(sizes)
    slabbed = model.weights(rank, case.world_size) + sizes.states.count * case.state_bytes
    parts = {
        "process": room.process + GROWTH_BYTES,
        # A slab may end in a huge page that is barely used, and is at least half full on average.
        "huge_pages": HUGE_PAGE * (1 + 2 * slabbed // SLAB) * (model.back_end == "native"),
        "communicator": CPU_PEER_BYTES * case.world_size * (case.world_size > 1),
        "workspace": sizes.rows * row + room.threads * thread,
        "temporaries": max(_temporaries(sizes, sizes.rows), packing),
    }
    if rank == 0:
        queued = min(sizes.queue_tokens or 0, case.options.max_queue_size * sizes.length)
        parts["grammar_tables"] = VOCABULARY_BYTES * model.vocab_size
        parts["requests"] = (
            TOKEN_BYTES * (queued + sizes.batch * sizes.length)
            + SCORE_BYTES * (sizes.length + sizes.rows)
            + BLOCK_BYTES * case.most_blocks(sizes.batch, sizes.length)
        )
    return parts


def _on_card(sizes: PoolSizes, rank: int) -> dict[str, int]:
    case = sizes.inputs
    model, footprint = case.model, case.model.footprint
    # Each expert's output stands alone before the sum, and the rotated queries are a copy.
    row = footprint.top_k * (
        footprint.expert_intermediate_size * model.itemsize + 4 * model.hidden_size
    )
    row += 4 * model.num_experts + footprint.gpu_row_bytes
    segments = footprint.split_bytes * sizes.length + footprint.fixed_bytes
    # Graphs have a pool of their own. They share one step's memory, but each keeps its logits.
    rows = graph_sizes(sizes.rows)[-1]
    kept = sum(min(size, sizes.max_logits) for size in graph_sizes(sizes.rows))
    pool = rows * (row + _buffered_row(sizes)) + kept * sizes.head_buffer.row_bytes + segments
    graphed = model.back_end == "triton" and not case.options.enforce_eager
    return {
        "driver": case.memories[rank].process,
        "communicator": NCCL_BYTES * (case.world_size > 1),
        "graphs": (GRAPH_BYTES + pool + _temporaries(sizes, rows)) * graphed,
        "workspace": sizes.rows * row + segments,
        "temporaries": _temporaries(sizes, sizes.rows) + ALLOCATOR_BYTES,
    }


def _buffered_row(sizes: PoolSizes) -> int:
    footprint = sizes.inputs.model.footprint
    return sum(buffer.row_bytes for buffer in footprint.buffers | footprint.scan_buffers)


def _temporaries(sizes: PoolSizes, rows: int) -> int:
    """The residual stream and its kin, and the copies of logits on their way to rank 0."""
    case = sizes.inputs
    streams = case.model.num_residuals + 1
    streams *= 3 if case.proposes else 1
    streams += 2 * case.model.footprint.aux_layers
    copies = 2 if case.world_size == 1 else 4
    return 4 * (
        streams * rows * case.model.hidden_size + copies * LOGIT_ROWS * case.model.vocab_size
    )
