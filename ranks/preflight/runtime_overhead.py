"""The plan's `runtime` term: what a rank needs that is neither a weight nor a pool.

The sizes of pools are exact. Most of these parts are upper bounds instead, which
`lockstep bench --suite memory` compares with real peaks.
"""

from lockstep.model.evidence.fields import LayerField, RowField
from lockstep.model.evidence.stored import ROW_BYTES
from lockstep.model.kernels.cpu.memory import HUGE_PAGE, SLAB
from lockstep.model.kernels.types import ANSWER_TILE, ROW_SUMS, SPLIT_GEMM_BYTES
from lockstep.model.layers.stack import MAX_RESIDUALS
from lockstep.ranks.cost.model import routed_bytes
from lockstep.ranks.preflight.pool_sizes import PoolSizes
from lockstep.ranks.preflight.units import (
    FLOAT32_BYTES,
    FLOAT64_BYTES,
    INT32_BYTES,
    INT64_BYTES,
    MIB,
)
from lockstep.ranks.routed_experts import expert_id_type
from lockstep.ranks.runner.cuda_graphs import graph_sizes, ways_of_return
from lockstep.ranks.sampling.grammar_cache import GRAMMAR_MEMORY_BYTES
from lockstep.ranks.sampling.sampler import LOGIT_ROWS, SAMPLED_ROWS
from lockstep.ranks.sampling.samplers import sampled_slots

MASK_COPIES = 6
ROUTED_COPIES = 4  # Of a step's expert ids, on their way from the device to a request.
# A host's transport copies what it gathers: out of its buffer, joined, and as a tensor.
GATHER_COPIES = 3
# On average, a tile of a matrix that has a known answer takes more than this.
SMALL_TILE_BYTES = 8192
SMALL_TENSORS_PER_LAYER = 24

# On a CPU. A process grows after it is measured, by code that has yet to be paged in, the layers'
# Python objects, and what malloc keeps.
PROCESS_GROWTH_BYTES = 96 * MIB
CPU_TRANSPORT_BYTES_PER_RANK = 1 * MIB
# The most rows of attention scores in a thread: `TILE_QUERIES` in attention.h, and their sum.
QUERIES_PER_THREAD = 9

# In the host memory of rank 0.
# llguidance's tables exist twice: on the rank, and in the front end's grammar validator.
GRAMMAR_BYTES_PER_VOCAB_TOKEN = 2 * 1400
# A running sequence's parser remembers its whole answer.
PARSER_BYTES_PER_TOKEN = 512
REQUEST_BYTES_PER_TOKEN = 48
LOGPROBS_BYTES_PER_PROMPT_TOKEN = 700
PREFIX_CACHE_BYTES_PER_BLOCK = 400

# On a GPU.
NCCL_BYTES = 1024 * MIB  # For each communicator, in a plan without ranks. They measure it.
CUDA_GRAPH_BYTES = 256 * MIB
TORCH_ALLOCATOR_BYTES = 512 * MIB


def runtime_parts(sizes: PoolSizes, rank: int) -> dict[str, int]:
    """Return the bytes of each part of the rank's `runtime` term, by name."""
    inputs = sizes.inputs
    footprint = inputs.model.footprint
    parts = _cpu_parts(sizes, rank) if inputs.on_cpu else _gpu_parts(sizes, rank)
    if sizes.transfer_bytes:
        parts["weight_transfer"] = sizes.transfer_bytes
    if inputs.options.enable_return_routed_experts:
        parts["routed_experts"] = _routed_experts_bytes(sizes, rank)
    sampled = len(sampled_slots(inputs.groups, sizes.batch_size, rank))
    rotary_dims = footprint.rotary_dim + footprint.draft_rotary_dim
    return parts | {
        # RoPE's cosines and sines, for every position.
        "rotary": sizes.pools().positions * rotary_dims * FLOAT32_BYTES,
        # The KV cache has one spare block, and may have some slack behind that.
        "kv_padding": inputs.block_bytes + footprint.slack_bytes,
        # The runner's table of block ids, with a row of full length for each slot.
        "block_tables": sizes.batch_size * sizes.blocks_per_sequence * INT32_BYTES,
        # The token counts and logit biases of each slot that the rank samples.
        "sampler": sampled * inputs.model.vocab_size * (INT32_BYTES + FLOAT32_BYTES),
        "cross_check": _cross_check_bytes(sizes, rank),
    }


def _cross_check_bytes(sizes: PoolSizes, rank: int) -> int:
    """Bound the tables of evidence, the known answers, the probe rows and the output sums."""
    model, world_size = sizes.inputs.model, sizes.inputs.world_size
    intermediate_size = model.footprint.expert_intermediate_size
    num_groups, num_experts = sizes.inputs.num_groups, model.num_placed_experts
    evidence = sizes.token_budget * len(RowField)
    evidence += (model.num_layers + 1) * (len(LayerField) + num_experts + 1)
    if num_groups > 1:  # There are tables for all groups' rows, and for the rank's own group's.
        evidence *= num_groups + 1
    tiles_per_expert = (2 * intermediate_size + model.hidden_size) // ANSWER_TILE + 2
    local_experts = model.moe_layers * -(-num_experts // world_size)
    tiles = local_experts * tiles_per_expert
    tiles += model.lm_head_rows(rank, world_size) // ANSWER_TILE + 1
    tiles += model.dense_bytes // SMALL_TILE_BYTES
    hashed_rows = model.vocab_size + sizes.pools().positions + sizes.token_budget
    probes = (model.hidden_size + intermediate_size) * model.itemsize
    padding = (model.num_layers + 1) * SMALL_TENSORS_PER_LAYER * ROW_BYTES
    summed = local_experts * (model.hidden_size + intermediate_size)
    summed += model.footprint.summed_inputs + model.hidden_size
    if sizes.state_layout.fp16_state:  # The sums of the float32 buffers.
        summed += model.footprint.h_values // ANSWER_TILE
    words = evidence + 2 * tiles + hashed_rows
    return words * INT64_BYTES + summed * FLOAT32_BYTES + probes + padding


def _row_sums_bytes(sizes: PoolSizes, rows: int) -> int:
    """Bound the sums that kernels keep of their results, for their checks and their guards."""
    model, footprint = sizes.inputs.model, sizes.inputs.model.footprint
    widest = max(2 * footprint.expert_intermediate_size, model.hidden_size)
    tiles = sizes.dispatched_rows(rows) * (footprint.top_k + 1) * (widest // ANSWER_TILE + 2)
    tiles += 2 * max(sizes.total_logits, LOGIT_ROWS) * (model.vocab_size // ANSWER_TILE + 2)
    return tiles * ROW_SUMS * FLOAT32_BYTES + rows * _activation_row_bytes(sizes) // 4


def _routed_experts_bytes(sizes: PoolSizes, rank: int) -> int:
    """Bound a step's expert ids. Rank 0's host also has them for each token of the KV caches."""
    inputs = sizes.inputs
    row = inputs.model.num_layers * inputs.model.footprint.top_k
    step = inputs.num_groups * sizes.token_budget * row * INT32_BYTES
    if rank or not inputs.on_cpu:
        return step
    tokens = inputs.num_groups * sizes.max_blocks * inputs.block_size
    return ROUTED_COPIES * step + tokens * row * expert_id_type(inputs.model.num_experts).itemsize


def _cpu_parts(sizes: PoolSizes, rank: int) -> dict[str, int]:
    inputs = sizes.inputs
    transport = CPU_TRANSPORT_BYTES_PER_RANK * inputs.world_size if inputs.world_size > 1 else 0
    # Weights are packed before the arena exists, so only the excess over the arena counts.
    packing = inputs.model.packing_bytes - sizes.token_budget * _activation_row_bytes(sizes)
    parts = {
        "process": inputs.memories[rank].process + PROCESS_GROWTH_BYTES,
        "huge_pages": _huge_page_waste(sizes, rank),
        "communicator": transport,
        "workspace": _cpu_workspace(sizes, inputs.memories[rank].threads),
        "temporaries": max(_temporaries(sizes, sizes.token_budget), packing),
    }
    if rank == 0:
        parts["grammar_tables"] = GRAMMAR_BYTES_PER_VOCAB_TOKEN * inputs.model.vocab_size
        parts["grammars"] = _grammar_bytes(sizes)
        parts["requests"] = _request_bytes(sizes)
    return parts


def _huge_page_waste(sizes: PoolSizes, rank: int) -> int:
    """The native kernels keep weights and states in slabs, whose last page may be barely used."""
    inputs = sizes.inputs
    if inputs.model.back_end != "native":
        return 0
    weights = inputs.model.weights(rank, inputs.world_size)
    states = sizes.state_layout.count * inputs.state_bytes
    # On average a slab is at least half full.
    num_slabs = 1 + 2 * (weights + states) // SLAB
    return num_slabs * HUGE_PAGE


def _cpu_workspace(sizes: PoolSizes, threads: int) -> int:
    """Bound the memory that the C++ kernels allocate for themselves."""
    model, footprint = sizes.inputs.model, sizes.inputs.model.footprint
    # A GEMM makes a float32 copy of its input.
    gemm_input = footprint.max_in_features * FLOAT32_BYTES
    # For each expert that a row goes to, there are the activations and their float32 copy, and the
    # row's index and routing weight.
    activations = footprint.expert_intermediate_size * (model.itemsize + FLOAT32_BYTES)
    per_row = gemm_input + footprint.top_k * (activations + INT64_BYTES + FLOAT32_BYTES)
    rows = sizes.dispatched_rows(sizes.token_budget)
    # Each thread sums one panel of the experts' outputs, and scores some queries against all keys.
    expert_sums = rows * model.panel * FLOAT64_BYTES
    attention_scores = QUERIES_PER_THREAD * sizes.max_seq_len * FLOAT32_BYTES
    # It also samples one row at a time, with a weight and a key for each token.
    sampling = model.vocab_size * (FLOAT32_BYTES + INT64_BYTES)
    # What it computes twice is one row, of which the widest has several residuals.
    by_thread = expert_sums + attention_scores + sampling + MAX_RESIDUALS * gemm_input
    widest = max(footprint.max_in_features, footprint.expert_intermediate_size)
    by_thread += model.panel * widest * model.itemsize  # The plain copy of a compact panel.
    return rows * per_row + threads * by_thread + _row_sums_bytes(sizes, sizes.token_budget)


def _grammar_bytes(sizes: PoolSizes) -> int:
    """Bound the compiled grammars, and the parsers of as many tokens as the KV cache holds."""
    tokens = min(sizes.batch_size * sizes.max_seq_len, sizes.max_blocks * sizes.inputs.block_size)
    return GRAMMAR_MEMORY_BYTES + PARSER_BYTES_PER_TOKEN * sizes.inputs.num_groups * tokens


def _request_bytes(sizes: PoolSizes) -> int:
    """Bound rank 0's Python objects for a full batch, a full queue and a full prefix cache."""
    running_tokens = sizes.total_slots * sizes.max_seq_len
    # Prompt log-probabilities are counted for one whole prompt, and one more step.
    scored_tokens = sizes.inputs.num_groups * (sizes.max_seq_len + sizes.token_budget)
    return (
        REQUEST_BYTES_PER_TOKEN * (sizes.max_queue_tokens + running_tokens)
        + LOGPROBS_BYTES_PER_PROMPT_TOKEN * scored_tokens
        + PREFIX_CACHE_BYTES_PER_BLOCK * sizes.inputs.num_groups * sizes.max_blocks
    )


def _gpu_parts(sizes: PoolSizes, rank: int) -> dict[str, int]:
    memory = sizes.inputs.memories[rank]
    world_size, tp_size = sizes.inputs.world_size, sizes.inputs.groups.tp_size
    estimate = NCCL_BYTES * ((world_size > 1) + (1 < tp_size < world_size))
    return {
        "driver": memory.process,
        "communicator": estimate if memory.communicator is None else memory.communicator,
        "graphs": _cuda_graph_bytes(sizes),
        "workspace": _gpu_workspace(sizes, sizes.token_budget),
        "temporaries": _temporaries(sizes, sizes.token_budget) + TORCH_ALLOCATOR_BYTES,
    }


def gpu_step_bytes(sizes: PoolSizes) -> int:
    """Bound what an eager step allocates beside the layers' results, with room for gaps."""
    rows = sizes.token_budget
    return _gpu_workspace(sizes, rows) + _temporaries(sizes, rows) + TORCH_ALLOCATOR_BYTES // 2


def _gpu_workspace(sizes: PoolSizes, rows: int) -> int:
    """Bound the GPU kernels' intermediate tensors in a step of that many rows."""
    model, footprint = sizes.inputs.model, sizes.inputs.model.footprint
    # For each expert that a row goes to, there are the activations, and the output before the sum.
    activations = footprint.expert_intermediate_size * model.itemsize
    expert_output = model.hidden_size * model.itemsize
    router_scores = model.num_experts * FLOAT32_BYTES
    experts = sizes.dispatched_rows(rows) * footprint.top_k * (activations + expert_output)
    # The layers declare the rest, such as attention's copy of the queries after RoPE.
    others = rows * (router_scores + footprint.gpu_row_bytes)
    splits = sizes.max_seq_len * footprint.split_bytes + SPLIT_GEMM_BYTES
    return experts + others + splits + footprint.fixed_bytes + _row_sums_bytes(sizes, rows)


def _cuda_graph_bytes(sizes: PoolSizes) -> int:
    """Bound the memory of the CUDA graphs, which allocate from a pool of their own.

    All graphs share the memory of the largest one's step, but each keeps its own logits.
    """
    if sizes.inputs.model.back_end != "triton" or sizes.inputs.options.enforce_eager:
        return 0
    captured_rows = graph_sizes(sizes.token_budget, sizes.max_logits)
    rows = max(captured_rows)
    activations = rows * _activation_row_bytes(sizes) + _dispatch_bytes(sizes, rows)
    largest_step = activations + _gpu_workspace(sizes, rows) + _temporaries(sizes, rows)
    graphs = [n for n in captured_rows for _ in ways_of_return(n, sizes.thresholds.routed)]
    logits_rows = sum(min(each, sizes.max_logits) for each in graphs)
    logits_rows *= sizes.inputs.num_groups
    return CUDA_GRAPH_BYTES + largest_step + logits_rows * sizes.logits_buffer.row_bytes


def _activation_row_bytes(sizes: PoolSizes) -> int:
    """Return what one row takes in all the layers' output buffers together."""
    footprint = sizes.inputs.model.footprint
    return sum(buffer.row_bytes for buffer in footprint.buffers | footprint.recurrent_buffers)


def _dispatch_bytes(sizes: PoolSizes, rows: int, name: str | None = None) -> int:
    """Return the size of the buffers for the rows of several attention groups, or of one buffer."""
    if sizes.inputs.num_groups == 1:
        return 0
    buffers = sizes.inputs.model.footprint.dispatch_buffers
    row_bytes = sum(each.row_bytes for each in buffers if name in (None, each.operation))
    return sizes.dispatched_rows(rows) * row_bytes


def _temporaries(sizes: PoolSizes, rows: int) -> int:
    """Bound the float32 tensors that a step of that many rows makes outside the arena."""
    inputs, model = sizes.inputs, sizes.inputs.model
    # Tensors of the hidden size: each residual and one more, three times over with a drafter on the
    # device, and two for each auxiliary hidden state that a draft model reads.
    hidden_tensors = model.num_residuals + 1
    if inputs.drafts_on_device:
        hidden_tensors *= 3
    hidden_tensors += 2 * model.footprint.aux_layers
    # Whole rows of logits are copied for the sampler, more often if they must be gathered.
    logits_copies = 2 if inputs.world_size == 1 else 6
    if inputs.options.logprobs_mode == "processed_logprobs":
        logits_copies += 1
    hidden_values = hidden_tensors * rows * model.hidden_size
    sampled_rows = min(SAMPLED_ROWS[inputs.memories[0].device], sizes.total_logits)
    logits_values = logits_copies * max(sampled_rows, LOGIT_ROWS) * model.vocab_size
    # Each row may have a mask of one bit for each token, which is copied on its way to the device.
    masks = MASK_COPIES * sizes.total_logits * model.vocab_size // 8
    # With several attention groups, their rows are gathered for the experts and for the LM head.
    gathered = GATHER_COPIES * _dispatch_bytes(sizes, rows, "dispatch")
    parts = 2 if sizes.thresholds.halved else 1
    gathered += (parts - 1) * rows * model.hidden_size * model.itemsize  # The halves, joined.
    if sizes.thresholds.routed:  # As they are sent, as they come, and in the order of their rows.
        gathered += 2 * parts * routed_bytes(model, inputs.groups, -(-rows // parts))
        gathered += rows * model.footprint.top_k * model.footprint.expert_width * model.itemsize
    # Gloo brings every rank's shard of a split layer to all ranks, whichever replica they are of.
    if inputs.on_cpu:
        replicas = inputs.world_size // inputs.groups.tp_size
        gathered += GATHER_COPIES * replicas * rows * max(model.footprint.gathered_bytes, default=0)
    return (hidden_values + logits_values) * FLOAT32_BYTES + masks + gathered
