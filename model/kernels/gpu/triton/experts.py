"""The routed experts of one rank: sort the choices, run two grouped GEMMs, and sum the outputs.

A choice is one of a row's TOP_K experts. The k-th choice of a row has the index `row * TOP_K + k`.
"""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.arrivals import arrives_last
from lockstep.model.kernels.gpu.triton.evidence import checksum_row, fingerprint_row
from lockstep.model.kernels.gpu.triton.gemm import multiply_tile
from lockstep.model.kernels.gpu.triton.products import lanes_of
from lockstep.model.kernels.gpu.triton.twice import twice

CHOICES_PER_PASS = tl.constexpr(1024)
COMBINE_COLUMNS = tl.constexpr(256)
# The choices of a batch of up to this many rows are not sorted, which saves a launch.
UNSORTED_ROWS = tl.constexpr(64)


@triton.jit(do_not_specialize=["num_rows", "first_expert"])
def sort_choices(
    expert_choices: tl.tensor,
    expert_counts: tl.tensor,
    ids: tl.tensor,
    num_rows: int,
    first_expert: int,
    TOP_K: tl.constexpr,
) -> None:
    """List each local expert's choices, in ascending order, and count them.

    Grid: (local experts,). `expert_choices` is [local experts, rows].
    """
    expert = tl.program_id(0)
    num_choices = tl.zeros((), tl.int32)
    for start in range(0, num_rows * TOP_K, CHOICES_PER_PASS):
        choices = start + tl.arange(0, CHOICES_PER_PASS)
        matches = tl.load(ids + choices, choices < num_rows * TOP_K, -1) == first_expert + expert
        indices = num_choices + tl.cumsum(matches.to(tl.int32), 0) - 1
        tl.store(expert_choices + expert * num_rows + indices, choices, matches)
        num_choices += tl.sum(matches.to(tl.int32), 0)
    tl.store(expert_counts + expert, num_choices)


@triton.jit(do_not_specialize=["num_rows", "first_expert", "num_local_experts"])
def expert_gemm(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    expert_choices: tl.tensor,
    expert_counts: tl.tensor,
    counters: tl.tensor,
    num_rows: int,
    first_expert: int,
    num_local_experts: int,
    EXPERTS_PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_K_PADDED: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    bias: tl.tensor,
    answers: tl.tensor,
    probe: tl.tensor,
    wrong: tl.tensor,
    output_sums: tl.tensor,
    row_sums: tl.tensor,
    alarms: tl.tensor,
    words: tl.tensor,
    OUT_FEATURES: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    SWIGLU: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    SQUARED_RELU: tl.constexpr,
    FORMAT_CODE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    SCALES_OFFSET: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_K: tl.constexpr,
    STAGES: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    """Multiply each choice's input row by its expert's weights, into one output row per choice.

    CHOICES_PER_ROW consecutive choices read the same row of `x`.

    Grid: (column tiles, programs). With sorted choices, the programs take turns at the row tiles of
    all experts. Without, a program finds one expert's choices itself: program i has expert i, or if
    there are fewer choices than experts, that of choice i unless an earlier choice has it too.
    """
    PROBES: tl.constexpr = 0 if probe is None else 1
    if expert_choices is None:
        k = tl.arange(0, TOP_K_PADDED)[None, :]
        every_choice = tl.arange(0, UNSORTED_ROWS)[:, None] * TOP_K + k
        every_id = tl.load(ids + every_choice, (every_choice < num_rows * TOP_K) & (k < TOP_K), -1)
        by_choice = tl.num_programs(1) < num_local_experts
        chosen = tl.where(
            by_choice, tl.load(ids + tl.program_id(1)), first_expert + tl.program_id(1)
        )
        by_row = tl.max(tl.where(every_id == chosen, every_choice, -1), 1)
        places = tl.where(by_row >= 0, tl.cumsum((by_row >= 0).to(tl.int32), 0) - 1, -1)
        is_first = tl.max(tl.where(places == 0, by_row, -1), 0) == tl.program_id(1)
        expert, num_choices = chosen - first_expert, tl.max(places, 0) + 1
        is_served = (is_first | ~by_choice) & (expert >= 0) & (expert < num_local_experts)
        num_tiles = tl.cdiv(num_choices + PROBES, TILE_ROWS)
        first_tile, end, stride = 0, tl.where(is_served & (num_choices > 0), num_tiles, 0), 1
    else:
        experts = tl.arange(0, EXPERTS_PADDED)
        counts = tl.load(expert_counts + experts, experts < num_local_experts, 0)
        tile_ends = tl.cumsum(tl.where(counts > 0, tl.cdiv(counts + PROBES, TILE_ROWS), 0), 0)
        first_tile, end, stride = tl.program_id(1), tl.max(tile_ends, 0), tl.num_programs(1)
    for row_tile in range(first_tile, end, stride):
        if expert_choices is None:
            start, matrix = row_tile * TILE_ROWS, expert
            num_real = num_choices - start
            counter = counters + row_tile * tl.num_programs(1) + tl.program_id(1)
            lanes = lanes_of(num_real, TILE_ROWS, words is not None)
            choices = tl.sum(tl.where(places == start + lanes[:, None], by_row, 0), 1)
        else:
            matrix = tl.sum((tile_ends <= row_tile).to(tl.int32), 0)
            start = (row_tile - tl.max(tl.where(experts < matrix, tile_ends, 0), 0)) * TILE_ROWS
            num_real, counter = tl.load(expert_counts + matrix) - start, counters + row_tile
            lanes = lanes_of(num_real, TILE_ROWS, words is not None)
            own = expert_choices + matrix * num_rows + start
            choices = tl.load(own + lanes, lanes < num_real, 0)
        flag = wrong if wrong is None else wrong + matrix
        multiply_tile(
            out, x, weights, choices, lanes, num_real, tl.program_id(0), matrix, counter, None,
            None, 0, 1, bias, answers, probe, flag, output_sums, row_sums, alarms, words,
            CHOICES_PER_ROW, TOP_K, OUT_FEATURES, IN_FEATURES,
            OUT_FEATURES, IN_FEATURES, SWIGLU, LIMIT, ALPHA, UP_OFFSET, SQUARED_RELU, FORMAT_CODE,
            GROUP_SIZE, WEIGHT_STRIDE, SCALES_OFFSET, TILE_COLUMNS, TILE_K, STAGES, NATIVE_FP8,
            INTERPRETED,
        )  # fmt: skip


@triton.jit
def _on_grid(outputs: tl.tensor, factors: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    weighted = outputs.to(tl.float32) * factors
    return tl.sum(tl.floor(weighted.to(tl.float64) * (1 / GRID) + 0.5), 0) * GRID


@triton.jit(do_not_specialize=["first_expert", "num_local_experts"])
def sum_experts(
    alarms: tl.tensor,
    words: tl.tensor,
    out: tl.tensor,
    y: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    counters: tl.tensor,
    first_expert: int,
    num_local_experts: int,
    HIDDEN_SIZE: tl.constexpr,
    HIDDEN_PADDED: tl.constexpr,
    GRID: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_K_PADDED: tl.constexpr,
    limit: tl.tensor,
    by_row: tl.tensor,
    layer: tl.tensor,
    wrong_experts: tl.tensor,
    positions: tl.tensor,
    residual: tl.tensor,
    normed: tl.tensor,
    router_logits: tl.tensor,
    RESIDUAL_SIZE: tl.constexpr,
    NORMED_SIZE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    NUM_PLACED: tl.constexpr,
) -> None:
    """Add up each row's weighted expert outputs, each rounded to a multiple of GRID.

    Grid: (rows, programs that share a row's columns). The sum is exact in float64, so its order
    does not matter. With `by_row` it also takes the row's fingerprint, and the checksum of its
    sums.
    """
    row = tl.program_id(0).to(tl.int64)
    k = tl.arange(0, TOP_K_PADDED)
    choices = row * TOP_K + k
    expert = tl.load(ids + choices, k < TOP_K, -1)
    is_local = (expert >= first_expert) & (expert < first_expert + num_local_experts)
    factors = tl.load(routing_weights + choices, is_local, 0.0)[:, None]
    for tile in range(tl.program_id(1), tl.cdiv(HIDDEN_SIZE, COMBINE_COLUMNS), tl.num_programs(1)):
        columns = tile * COMBINE_COLUMNS + tl.arange(0, COMBINE_COLUMNS)
        mask = is_local[:, None] & (columns < HIDDEN_SIZE)[None, :]
        outputs = tl.load(y + choices[:, None] * HIDDEN_SIZE + columns[None, :], mask, 0.0)
        total = tl.zeros(columns.shape, tl.float64)
        total = twice(alarms, words, row, total, _on_grid, (outputs, factors, GRID))
        tl.store(out + row * HIDDEN_SIZE + columns, total, columns < HIDDEN_SIZE)
    if by_row is not None:
        position = tl.load(positions + row)
        if position < 0:
            return
        if tl.program_id(1) == 0:
            fingerprint_row(
                by_row, layer, wrong_experts, row, residual, normed, router_logits, ids,
                routing_weights, RESIDUAL_SIZE, NORMED_SIZE, NUM_EXPERTS, TOP_K, TOP_K_PADDED,
                NUM_PLACED,
            )  # fmt: skip
        tl.debug_barrier()  # The sums are read back as they were stored.
        if tl.num_programs(1) > 1:  # noqa: SIM102 (`and` would count the program in anyway)
            if not arrives_last(counters + row, tl.num_programs(1)):
                return
        whole = tl.arange(0, HIDDEN_PADDED)
        own = out + row * HIDDEN_SIZE + whole
        sums = tl.load(own, whole < HIDDEN_SIZE, 0.0, cache_modifier=".cg")
        checksum_row(by_row, layer, row, position, sums, limit, GRID, True)
