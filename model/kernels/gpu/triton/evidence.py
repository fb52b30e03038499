"""The cross-check's fingerprints and checksums. See `EvidenceKernels`. One program is one row."""

import triton
import triton.language as tl

from lockstep.model.evidence import fields
from lockstep.model.evidence.fields import LayerField, RowField
from lockstep.model.kernels.gpu.triton.bits import INFINITY_BITS, INT31, weighted_sum
from lockstep.model.kernels.reference import evidence

MIX_FACTOR = tl.constexpr(evidence.MIX_FACTOR)
TOKEN_FACTOR = tl.constexpr(fields.TOKEN_FACTOR)
TILE_VALUES, COMPARED_VALUES = tl.constexpr(1024), tl.constexpr(32)

ROW_FIELDS = tl.constexpr(len(RowField))
FINGERPRINT = tl.constexpr(RowField.FINGERPRINT.value)
NOT_FINITE = tl.constexpr(RowField.NOT_FINITE.value)
WRONG_EXPERT = tl.constexpr(RowField.WRONG_EXPERT.value)
ALARM = tl.constexpr(RowField.ALARM.value)
NEXT_TOKEN = tl.constexpr(RowField.NEXT_TOKEN.value)
ROW_SENT = tl.constexpr(RowField.SENT.value)
ROW_RECEIVED = tl.constexpr(RowField.RECEIVED.value)
ROW_INEXACT = tl.constexpr(RowField.INEXACT.value)

RESIDUAL = tl.constexpr(LayerField.RESIDUAL.value)
NORMED = tl.constexpr(LayerField.NORMED.value)
ROUTING = tl.constexpr(LayerField.ROUTING.value)
WRONG_ANSWER = tl.constexpr(LayerField.WRONG_ANSWER.value)
LAYER_SENT = tl.constexpr(LayerField.SENT.value)
LAYER_RECEIVED = tl.constexpr(LayerField.RECEIVED.value)
LAYER_INEXACT = tl.constexpr(LayerField.INEXACT.value)
SENT_WORDS = tl.constexpr(LayerField.SENT_WORDS.value)


@triton.jit
def _mix(value: tl.tensor) -> tl.tensor:
    value = value.to(tl.uint64, bitcast=True)
    value = (value ^ (value >> 32)) * MIX_FACTOR
    return (value ^ (value >> 32)).to(tl.int64, bitcast=True)


@triton.jit
def _hash_row(
    values: tl.tensor, row: tl.tensor, SIZE: tl.constexpr, FIRST_COLUMN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the weighted sum of a row's float32 words, and whether any of them is not finite."""
    total, largest = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    for first in tl.static_range(0, SIZE, TILE_VALUES):
        columns = first + tl.arange(0, TILE_VALUES)
        floats = tl.load(values + row * SIZE + columns, columns < SIZE, 0).to(tl.float32)
        words = floats.to(tl.uint32, bitcast=True).to(tl.int64)
        total += weighted_sum(words, columns + FIRST_COLUMN)
        largest = tl.maximum(largest, tl.max(words & INT31, 0))
    return total, largest >= INFINITY_BITS


@triton.jit
def _record(
    running: tl.tensor, layer_hash: tl.tensor, total: tl.tensor, not_finite: tl.tensor
) -> tl.tensor:
    """Add a row's hash to its layer's, and return the row's new running fingerprint."""
    hashed = tl.where(not_finite, 0, _mix(total))
    tl.atomic_add(layer_hash, hashed, sem="relaxed")
    return _mix(running + hashed)


@triton.jit
def fingerprint_row(
    by_row: tl.tensor,
    layer: tl.tensor,
    wrong_experts: tl.tensor,
    row: tl.tensor,
    residual: tl.tensor,
    normed: tl.tensor,
    router_logits: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    RESIDUAL_SIZE: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_K_PADDED: tl.constexpr,
    NUM_PLACED: tl.constexpr,
) -> None:
    own = by_row + row * ROW_FIELDS
    running = tl.load(own + FINGERPRINT)
    total, not_finite = _hash_row(residual, row, RESIDUAL_SIZE, 0)
    running, count = _record(running, layer + RESIDUAL, total, not_finite), not_finite.to(tl.int64)
    total, not_finite = _hash_row(normed, row, HIDDEN_SIZE, 0)
    running = _record(running, layer + NORMED, total, not_finite)
    count += not_finite.to(tl.int64)
    if router_logits is not None:
        total, not_finite = _hash_row(router_logits, row, NUM_EXPERTS, 0)
        of_ids, _ = _hash_row(ids, row, TOP_K, NUM_EXPERTS)
        of_weights, bad_weights = _hash_row(routing_weights, row, TOP_K, NUM_EXPERTS + TOP_K)
        not_finite |= bad_weights
        running = _record(running, layer + ROUTING, total + of_ids + of_weights, not_finite)
        count += not_finite.to(tl.int64)

        k = tl.arange(0, TOP_K_PADDED)
        chosen = tl.load(ids + row * TOP_K + k, k < TOP_K, -1)
        wrong = tl.max(tl.load(wrong_experts + chosen, (chosen >= 0) & (chosen < NUM_PLACED), 0), 0)
        tl.atomic_add(own + WRONG_EXPERT, wrong, wrong != 0, sem="relaxed")
        tl.atomic_add(layer + WRONG_ANSWER, wrong, wrong != 0, sem="relaxed")
    tl.atomic_add(own + NOT_FINITE, count, count != 0, sem="relaxed")
    tl.debug_barrier()  # Every thread must have read the old fingerprint.
    tl.store(own + FINGERPRINT, running)


@triton.jit
def fingerprint(
    by_row: tl.tensor,
    layer: tl.tensor,
    wrong_experts: tl.tensor,
    positions: tl.tensor,
    residual: tl.tensor,
    normed: tl.tensor,
    router_logits: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    RESIDUAL_SIZE: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_K_PADDED: tl.constexpr,
    NUM_PLACED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if tl.load(positions + row) < 0:
        return
    fingerprint_row(
        by_row, layer, wrong_experts, row, residual, normed, router_logits, ids, routing_weights,
        RESIDUAL_SIZE, HIDDEN_SIZE, NUM_EXPERTS, TOP_K, TOP_K_PADDED, NUM_PLACED,
    )  # fmt: skip


@triton.jit
def checksum_row(
    by_row: tl.tensor,
    layer: tl.tensor,
    row: tl.tensor,
    position: tl.tensor,
    values: tl.tensor,
    limit: float,
    GRID: tl.constexpr,
    SENT: tl.constexpr,
) -> None:
    """`values` are the row's sums, padded with zeros."""
    own = by_row + row * ROW_FIELDS
    field = own + (ROW_SENT if SENT else ROW_RECEIVED)
    running = tl.load(field)
    steps = values * (1 / GRID)
    is_exact = (tl.abs(values) < limit) & (tl.floor(steps) == steps)
    inexact = tl.max(tl.where(is_exact, 0, 1), 0).to(tl.int64)
    total = weighted_sum(tl.where(is_exact, steps, 0.0).to(tl.int64), tl.arange(0, values.shape[0]))
    total = (total + inexact) * (2 * position.to(tl.int64) + 1)
    tl.atomic_add(layer + (LAYER_SENT if SENT else LAYER_RECEIVED), total, sem="relaxed")
    if SENT:
        tl.atomic_add(own + ROW_INEXACT, inexact, inexact != 0, sem="relaxed")
        tl.atomic_add(layer + LAYER_INEXACT, inexact, inexact != 0, sem="relaxed")
        words = values.to(tl.int64, bitcast=True)
        folded = (words ^ words >> 32).to(tl.uint32).to(tl.int64)
        tl.atomic_add(layer + SENT_WORDS, tl.sum(words + folded * folded, 0), sem="relaxed")
    tl.debug_barrier()  # Every thread must have read the old checksum.
    tl.store(field, running * MIX_FACTOR + total)


@triton.jit
def checksum(
    by_row: tl.tensor,
    layer: tl.tensor,
    positions: tl.tensor,
    sums: tl.tensor,
    limit: float,
    GRID: tl.constexpr,
    SENT: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    HIDDEN_PADDED: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, HIDDEN_PADDED)
    position = tl.load(positions + row)
    if position >= 0:
        values = tl.load(sums + row * HIDDEN_SIZE + columns, columns < HIDDEN_SIZE, 0.0)
        checksum_row(by_row, layer, row, position, values, limit, GRID, SENT)


@triton.jit
def check_rows(
    words: tl.tensor,
    hashes: tl.tensor,
    indexes: tl.tensor,
    wrong: tl.tensor,
    places: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    index = tl.load(indexes + tl.program_id(0)).to(tl.int64)
    if index >= 0:
        total = tl.zeros((), tl.int64)
        for first in tl.static_range(0, WIDTH, TILE_VALUES):
            columns = first + tl.arange(0, TILE_VALUES)
            row = tl.load(words + index * WIDTH + columns, columns < WIDTH, 0)
            total += weighted_sum(row.to(tl.uint32, bitcast=True).to(tl.int64), columns)
        found, known = total << 1 | 1, tl.load(hashes + index)
        tl.debug_barrier()  # Every thread must have read the old hash.
        tl.store(hashes + index, found, known == 0)
        flag = wrong + tl.load(places + tl.program_id(0))
        tl.atomic_max(flag, 1, (known != 0) & (known != found), sem="relaxed")


@triton.jit(
    do_not_specialize=["code", "width"], do_not_specialize_on_alignment=["rows", "first", "second"]
)
def compare(
    table: tl.tensor, rows: tl.tensor, first: tl.tensor, second: tl.tensor, code: int, width: int
) -> None:
    """Grid: (rows, copies)."""
    first += tl.program_id(1) * tl.num_programs(0) * width
    differs = tl.zeros((COMPARED_VALUES,), tl.int1)
    for start in range(0, width, COMPARED_VALUES):
        columns = start + tl.arange(0, COMPARED_VALUES)
        at, mask = tl.program_id(0) * width + columns, columns < width
        differs |= tl.load(first + at, mask, 0) != tl.load(second + at, mask, 0)
    flag = table + tl.load(rows + tl.program_id(0)) * ROW_FIELDS + ALARM
    tl.atomic_max(flag, code, tl.max(differs.to(tl.int32), 0) > 0, sem="relaxed")


@triton.jit
def sum_by_sequence(
    sums: tl.tensor,
    rows: tl.tensor,
    sequence_ids: tl.tensor,
    positions: tl.tensor,
    lengths: tl.tensor,
    next_tokens: tl.tensor,
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, ROW_FIELDS)
    sequence = tl.load(sequence_ids + row)
    position, length = tl.load(positions + row), tl.load(lengths + sequence)
    if position < length:
        token = tl.load(next_tokens + sequence).to(tl.int64) * TOKEN_FACTOR
        tl.store(sums + sequence * ROW_FIELDS + NEXT_TOKEN, token, position == length - 1)
        values = tl.load(rows + row * ROW_FIELDS + columns)
        own = sums + sequence * ROW_FIELDS + columns
        tl.atomic_add(own, values, columns < ALARM, sem="relaxed")
        tl.atomic_max(own, values, (columns == ALARM) & (values != 0), sem="relaxed")
