"""The routed experts of one rank: sort the choices, run two grouped GEMMs, and sum the outputs.

A choice is one of a row's TOP_K experts. The k-th choice of a row has the index `row * TOP_K + k`.
"""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.gemm import gemm_tile

CHOICES_PER_PASS = tl.constexpr(1024)
COMBINE_COLUMNS = tl.constexpr(256)
# The choices of a batch of up to this many rows are not sorted, which saves a launch.
UNSORTED_ROWS = tl.constexpr(16)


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


@triton.jit
def _nth_used_expert(
    expert_counts: tl.tensor, n: tl.tensor, num_experts: tl.tensor, EXPERTS_PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the n-th expert that has any choices, and their number, or 0 if there is none."""
    experts = tl.arange(0, EXPERTS_PADDED)
    counts = tl.load(expert_counts + experts, experts < num_experts, 0)
    is_nth = (counts > 0) & (tl.cumsum((counts > 0).to(tl.int32), 0) == n + 1)
    return tl.sum(tl.where(is_nth, experts, 0), 0), tl.sum(tl.where(is_nth, counts, 0), 0)


@triton.jit(do_not_specialize=["num_rows", "first_expert", "num_local_experts"])
def expert_gemm(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    expert_choices: tl.tensor,
    expert_counts: tl.tensor,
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
    TILE_ROWS: tl.constexpr,
    TILE_K: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    """Multiply each choice's input row by its expert's weights, into one output row per choice.

    CHOICES_PER_ROW consecutive choices read the same row of `x`.

    With sorted choices the grid is (column tiles, the most experts that can be in use), and program
    (_, i) serves the i-th expert that has any. Without them it is (column tiles, choices), and
    program (_, i) serves the expert of choice i, unless an earlier choice has the same expert.
    """
    if expert_choices is None:
        every_choice = tl.arange(0, UNSORTED_ROWS * TOP_K_PADDED)
        chosen = tl.load(ids + tl.program_id(1))
        matches = tl.load(ids + every_choice, every_choice < num_rows * TOP_K, -1) == chosen
        places = tl.where(matches, tl.cumsum(matches.to(tl.int32), 0) - 1, -1)
        is_first = tl.sum(tl.where(places == 0, every_choice, 0), 0) == tl.program_id(1)
        expert = chosen - first_expert
        is_served = is_first & (expert >= 0) & (expert < num_local_experts)
        num_choices = tl.where(is_served, tl.max(places, 0) + 1, 0)
    else:
        expert, num_choices = _nth_used_expert(
            expert_counts, tl.program_id(1), num_local_experts, EXPERTS_PADDED
        )
    weight = weights + expert.to(tl.int64) * (OUT_FEATURES * WEIGHT_STRIDE * (2 if SWIGLU else 1))
    all_rows = num_choices
    if probe is not None:
        all_rows += (num_choices > 0).to(tl.int32)
    for start in range(0, all_rows, TILE_ROWS):
        indices = start + tl.arange(0, TILE_ROWS)
        row_mask = indices < num_choices
        if expert_choices is None:
            is_at_index = places[None, :] == indices[:, None]
            choices = tl.sum(tl.where(is_at_index, every_choice[None, :], 0), 1)
        else:
            choices = tl.load(expert_choices + expert * num_rows + indices, row_mask, 0)
        y, columns = gemm_tile(
            x,
            choices // CHOICES_PER_ROW,
            num_choices - start,
            weight,
            tl.program_id(0),
            bias,
            answers,
            probe,
            wrong,
            expert,
            OUT_FEATURES,
            IN_FEATURES,
            SWIGLU,
            LIMIT,
            ALPHA,
            UP_OFFSET,
            SQUARED_RELU,
            FORMAT_CODE,
            GROUP_SIZE,
            WEIGHT_STRIDE,
            SCALES_OFFSET,
            TILE_ROWS,
            TILE_K,
            INTERPRETED,
        )
        out_pointers = out + choices.to(tl.int64)[:, None] * OUT_FEATURES + columns[None, :]
        tl.store(out_pointers, y, row_mask[:, None] & (columns < OUT_FEATURES)[None, :])


@triton.jit(do_not_specialize=["first_expert", "num_local_experts"])
def sum_experts(
    out: tl.tensor,
    y: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    first_expert: int,
    num_local_experts: int,
    HIDDEN_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_K_PADDED: tl.constexpr,
    GRID: tl.constexpr,
) -> None:
    """Add up each row's weighted expert outputs, each rounded to a multiple of GRID.

    Grid: (rows, column tiles). The sum is exact in float64, so its order does not matter.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COMBINE_COLUMNS + tl.arange(0, COMBINE_COLUMNS)
    k = tl.arange(0, TOP_K_PADDED)
    choices = row * TOP_K + k
    expert = tl.load(ids + choices, k < TOP_K, -1)
    is_local = (expert >= first_expert) & (expert < first_expert + num_local_experts)
    mask = is_local[:, None] & (columns < HIDDEN_SIZE)[None, :]
    outputs = tl.load(y + choices[:, None] * HIDDEN_SIZE + columns[None, :], mask, 0.0)
    weighted = (outputs * tl.load(routing_weights + choices, is_local, 0.0)[:, None]).to(tl.float64)
    total = tl.sum(tl.floor(weighted * (1 / GRID) + 0.5), 0) * GRID
    tl.store(out + row * HIDDEN_SIZE + columns, total, columns < HIDDEN_SIZE)
