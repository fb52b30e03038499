"""Penalties, sampling and log-probabilities. See `SamplingKernels`.

Nothing here sorts. One program takes one row, and makes several passes over its logits.
"""

import triton
import triton.language as tl

from lockstep.model.kernels import sampling_types
from lockstep.model.kernels.gpu.triton.bits import key_token, to_keys
from lockstep.model.kernels.sampling_types import Score, Setting

TILE_LOGITS = tl.constexpr(4096)
MASS_SCALE = tl.constexpr(sampling_types.MASS_SCALE)
SERIES_LIMIT = tl.constexpr(sampling_types.SERIES_LIMIT)
HASH_FACTOR_0, HASH_FACTOR_1 = map(tl.constexpr, sampling_types.HASH_FACTORS)
# No key is outside these.
LEAST_KEY, GREATEST_KEY = tl.constexpr(-(2**63) + 1), tl.constexpr(2**63 - 1)

SETTINGS = tl.constexpr(len(Setting))
SLOT = tl.constexpr(Setting.SLOT.value)
FIRST_DRAFT = tl.constexpr(Setting.FIRST_DRAFT.value)
NUM_DRAFTS = tl.constexpr(Setting.NUM_DRAFTS.value)
MASK = tl.constexpr(Setting.MASK.value)
TOP_K = tl.constexpr(Setting.TOP_K.value)
NOISE_KEY_0 = tl.constexpr(Setting.NOISE_KEY_0.value)
NOISE_KEY_1 = tl.constexpr(Setting.NOISE_KEY_1.value)
INVERSE_TEMPERATURE = tl.constexpr(Setting.INVERSE_TEMPERATURE.value)
TOP_P = tl.constexpr(Setting.TOP_P.value)
MIN_P = tl.constexpr(Setting.MIN_P.value)
REPETITION_PENALTY = tl.constexpr(Setting.REPETITION_PENALTY.value)
PRESENCE_PENALTY = tl.constexpr(Setting.PRESENCE_PENALTY.value)
FREQUENCY_PENALTY = tl.constexpr(Setting.FREQUENCY_PENALTY.value)

TOTAL_MASS = tl.constexpr(Score.TOTAL_MASS.value)
RANK = tl.constexpr(Score.RANK.value)
TOKEN_KEY = tl.constexpr(Score.TOKEN_KEY.value)
TOP_KEYS = tl.constexpr(Score.TOP_KEYS.value)


@triton.jit
def _load_float(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def process_logits(
    out: tl.tensor,
    logits: tl.tensor,
    settings: tl.tensor,
    counts: tl.tensor,
    biases: tl.tensor,
    tokens: tl.tensor,
    masks: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    """Grid: (rows, tiles of logits)."""
    row = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * TILE_LOGITS + tl.arange(0, TILE_LOGITS)
    own, exists = settings + row * SETTINGS, ids < VOCAB_SIZE
    x = tl.load(logits + row * VOCAB_SIZE + ids, exists, 0.0)
    slot, mask = tl.load(own + SLOT).to(tl.int64), tl.load(own + MASK).to(tl.int64)
    if slot >= 0:
        seen = tl.load(counts + slot * VOCAB_SIZE + ids, exists, 0)
        drafts = tokens + tl.load(own + FIRST_DRAFT)
        for draft in range(tl.load(own + NUM_DRAFTS)):
            seen += tl.where(ids == tl.load(drafts + draft), 2, 0)
        x += tl.load(biases + slot * VOCAB_SIZE + ids, exists, 0.0)
        penalty = _load_float(own + REPETITION_PENALTY)
        x = tl.where(seen > 0, tl.where(x > 0, tl.div_rn(x, penalty), x * penalty), x)
        frequency = _load_float(own + FREQUENCY_PENALTY) * (seen >> 1).to(tl.float32)
        x = tl.where(seen > 1, x - (_load_float(own + PRESENCE_PENALTY) + frequency), x)
    if mask >= 0:
        words = tl.load(masks + mask * ((VOCAB_SIZE + 31) // 32) + ids // 32, exists, 0)
        x = tl.where((words >> (ids % 32)) & 1 != 0, x, float("-inf"))
    tl.store(out + row * VOCAB_SIZE + ids, x, exists)


@triton.jit
def _load_tile(
    logits: tl.tensor, first: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's ids, logits and keys. Past the vocabulary, keys are LEAST_KEY."""
    ids = first + tl.arange(0, TILE_LOGITS)
    x = tl.load(logits + ids, ids < VOCAB_SIZE, float("-inf"))
    return ids, x, tl.where(ids < VOCAB_SIZE, to_keys(x, ids), LEAST_KEY)


@triton.jit
def _largest_key_below(logits: tl.tensor, bound: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    largest = tl.full((TILE_LOGITS,), LEAST_KEY, tl.int64)
    for first in range(0, VOCAB_SIZE, TILE_LOGITS):
        _, _, keys = _load_tile(logits, first, VOCAB_SIZE)
        largest = tl.maximum(largest, tl.where(keys < bound, keys, LEAST_KEY))
    return tl.max(largest, 0)


@triton.jit
def _count_above(logits: tl.tensor, bound: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    counts = tl.zeros((TILE_LOGITS,), tl.int32)
    for first in range(0, VOCAB_SIZE, TILE_LOGITS):
        _, _, keys = _load_tile(logits, first, VOCAB_SIZE)
        counts += (keys > bound).to(tl.int32)
    return tl.sum(counts, 0)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (low >> 1) + (high >> 1) + (low & high & 1)


@triton.jit
def _guess_top_k_bound(
    logits: tl.tensor, top: tl.tensor, k: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tl.tensor:
    """In one pass, find a bound that at least `k` keys are above, and for a small `k` seldom more.

    Each lane of the tile keeps its two largest keys, and it bisects among those, in registers.
    """
    first = tl.full((TILE_LOGITS,), LEAST_KEY, tl.int64)
    second = first
    for start in range(0, VOCAB_SIZE, TILE_LOGITS):
        _, _, keys = _load_tile(logits, start, VOCAB_SIZE)
        first, second = tl.maximum(first, keys), tl.maximum(second, tl.minimum(first, keys))
    low, high = tl.full((), LEAST_KEY, tl.int64), top
    count = tl.full((), 2 * TILE_LOGITS, tl.int32)
    while (count > k) & (low + 1 < high):
        middle = _middle(low, high)
        above = tl.sum((first > middle).to(tl.int32) + (second > middle).to(tl.int32), 0)
        low, high = tl.where(above >= k, middle, low), tl.where(above >= k, high, middle)
        count = tl.where(above >= k, above, count)
    return low


@triton.jit
def _top_k_bound(
    logits: tl.tensor, top: tl.tensor, k: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tl.tensor:
    """Return a bound that exactly `k` keys are above. All keys differ, so there is one.

    If the guess has too many above it, this bisects from there, with a pass for each step.
    """
    low, high = tl.full((), LEAST_KEY, tl.int64), top
    count = tl.full((), VOCAB_SIZE, tl.int32)
    if k < VOCAB_SIZE:
        low = _guess_top_k_bound(logits, top, k, VOCAB_SIZE)
        count = _count_above(logits, low, VOCAB_SIZE)
    while (count > k) & (low + 1 < high):
        middle = _middle(low, high)
        above = _count_above(logits, middle, VOCAB_SIZE)
        low, high = tl.where(above >= k, middle, low), tl.where(above >= k, high, middle)
        count = tl.where(above >= k, above, count)
    return low


@triton.jit
def _weights(x: tl.tensor, largest: tl.tensor, factor: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    """Return the tokens' weights, with 0 for those that min_p drops or that have no mass."""
    weights = tl.exp((x - largest) * factor)
    return tl.where(weights >= tl.maximum(min_p, 1 / MASS_SCALE), weights, 0.0)


@triton.jit
def _mass_above(
    logits: tl.tensor,
    bound: tl.tensor,
    largest: tl.tensor,
    factor: tl.tensor,
    min_p: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> tl.tensor:
    masses = tl.zeros((TILE_LOGITS,), tl.int64)
    for first in range(0, VOCAB_SIZE, TILE_LOGITS):
        _, x, keys = _load_tile(logits, first, VOCAB_SIZE)
        weights = tl.where(keys > bound, _weights(x, largest, factor, min_p), 0.0)
        masses += (weights * MASS_SCALE).to(tl.int64)
    return tl.sum(masses, 0)


@triton.jit
def _nucleus_mass(
    logits: tl.tensor,
    bound: tl.tensor,
    largest: tl.tensor,
    own: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> tl.tensor:
    """Return the mass that top_p asks for, of that of the keys above `bound`."""
    factor, min_p = _load_float(own + INVERSE_TEMPERATURE), _load_float(own + MIN_P)
    total = _mass_above(logits, bound, largest, factor, min_p, VOCAB_SIZE).to(tl.float64)
    return tl.maximum(tl.ceil(total * _load_float(own + TOP_P).to(tl.float64)).to(tl.int64), 1)


@triton.jit
def _hash(words: tl.tensor) -> tl.tensor:
    words = (words ^ (words >> 16)) * HASH_FACTOR_0
    words = (words ^ (words >> 13)) * HASH_FACTOR_1
    return words ^ (words >> 16)


@triton.jit
def _draw_above(
    logits: tl.tensor,
    bound: tl.tensor,
    largest: tl.tensor,
    own: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> tl.tensor:
    """Return the token with the largest weight / noise among the keys above `bound`, or -1."""
    factor, min_p = _load_float(own + INVERSE_TEMPERATURE), _load_float(own + MIN_P)
    key_0 = tl.load(own + NOISE_KEY_0).to(tl.uint32, bitcast=True)
    key_1 = tl.load(own + NOISE_KEY_1).to(tl.uint32, bitcast=True)
    best = tl.zeros((TILE_LOGITS,), tl.int64)
    for first in range(0, VOCAB_SIZE, TILE_LOGITS):
        ids, x, keys = _load_tile(logits, first, VOCAB_SIZE)
        weights = tl.where(keys > bound, _weights(x, largest, factor, min_p), 0.0)
        u = (_hash(_hash(ids.to(tl.uint32) ^ key_0) + key_1).to(tl.float32) + 0.5) * 2.0**-32
        series = u * (1.0 + u * (0.5 + u * (1 / 3 + u * 0.25)))
        noise = tl.where(u < SERIES_LIMIT, series, -tl.log(tl.maximum(1.0 - u, 2.0**-24)))
        best = tl.maximum(best, to_keys(weights / noise, ids))
    winner = tl.max(best, 0)
    return tl.where(winner >> 32 > 0, key_token(winner), -1)


@triton.jit
def sample(
    out: tl.tensor, logits: tl.tensor, settings: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> None:
    """Grid: (rows,).

    For top_p it draws among too many tokens, and then tests whether the winner is one to keep. If
    so, it would also have won among the kept ones alone. If not, only larger logits can be kept,
    and it draws again among those, with the same noise.
    """
    row = tl.program_id(0).to(tl.int64)
    logits, own = logits + row * VOCAB_SIZE, settings + row * SETTINGS
    top = _largest_key_below(logits, tl.full((), GREATEST_KEY, tl.int64), VOCAB_SIZE)
    token, factor = key_token(top), _load_float(own + INVERSE_TEMPERATURE)
    if factor > 0:
        largest, top_k = tl.load(logits + token), tl.load(own + TOP_K)
        top_p, min_p = _load_float(own + TOP_P), _load_float(own + MIN_P)
        bound = _top_k_bound(logits, top, tl.where(top_k > 0, top_k, VOCAB_SIZE), VOCAB_SIZE)
        token = _draw_above(logits, bound, largest, own, VOCAB_SIZE)
        if top_p < 1:
            wanted = _nucleus_mass(logits, bound, largest, own, VOCAB_SIZE)
            searching = token >= 0
            while searching:
                bound = to_keys(tl.load(logits + token), token)
                searching = _mass_above(logits, bound, largest, factor, min_p, VOCAB_SIZE) >= wanted
                if searching:
                    token = _draw_above(logits, bound, largest, own, VOCAB_SIZE)
    tl.store(out + row, token)


@triton.jit
def temper(
    out: tl.tensor, logits: tl.tensor, settings: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> None:
    """Grid: (rows,). For top_p it bisects for the highest bound that has enough mass above it."""
    row = tl.program_id(0).to(tl.int64)
    logits, own = logits + row * VOCAB_SIZE, settings + row * SETTINGS
    top = _largest_key_below(logits, tl.full((), GREATEST_KEY, tl.int64), VOCAB_SIZE)
    largest, factor = tl.load(logits + key_token(top)), _load_float(own + INVERSE_TEMPERATURE)
    top_p, min_p = _load_float(own + TOP_P), _load_float(own + MIN_P)
    top_k = tl.load(own + TOP_K)
    top_k = tl.where(top_k > 0, top_k, VOCAB_SIZE)
    drops = (factor > 0) & ((top_k < VOCAB_SIZE) | (top_p < 1) | (min_p > 0))
    factor, dropped_weight = tl.where(factor > 0, factor, 1.0), tl.where(drops, 0.0, -1.0)
    bound = _top_k_bound(logits, top, tl.where(drops, top_k, VOCAB_SIZE), VOCAB_SIZE)
    if drops & (top_p < 1):
        wanted, high = _nucleus_mass(logits, bound, largest, own, VOCAB_SIZE), top
        while bound + 1 < high:
            middle = _middle(bound, high)
            enough = _mass_above(logits, middle, largest, factor, min_p, VOCAB_SIZE) >= wanted
            bound, high = tl.where(enough, middle, bound), tl.where(enough, high, middle)
    for first in range(0, VOCAB_SIZE, TILE_LOGITS):
        ids, x, keys = _load_tile(logits, first, VOCAB_SIZE)
        dropped = (keys <= bound) | (_weights(x, largest, factor, min_p) <= dropped_weight)
        tempered = tl.where(dropped, float("-inf"), (x - largest) * factor)
        tl.store(out + row * VOCAB_SIZE + ids, tempered, ids < VOCAB_SIZE)


@triton.jit(do_not_specialize=["num_top"])
def score_tokens(
    out: tl.tensor, logits: tl.tensor, tokens: tl.tensor, num_top: int, VOCAB_SIZE: tl.constexpr
) -> None:
    """Grid: (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    logits, score = logits + row * VOCAB_SIZE, out + row * (num_top + TOP_KEYS)
    key = _largest_key_below(logits, tl.full((), GREATEST_KEY, tl.int64), VOCAB_SIZE)
    largest = tl.load(logits + key_token(key))
    tl.store(score + TOP_KEYS, key)
    for index in range(1, num_top):
        key = _largest_key_below(logits, key, VOCAB_SIZE)
        tl.store(score + TOP_KEYS + index, key)
    least = tl.full((), LEAST_KEY, tl.int64)
    tl.store(score + TOTAL_MASS, _mass_above(logits, least, largest, 1.0, 0.0, VOCAB_SIZE))
    token = tl.maximum(tl.load(tokens + row), 0)
    own = tl.load(logits + token)
    tl.store(score + TOKEN_KEY, to_keys(own, token))
    # Token 0 would have the largest key of all that tie with this logit.
    tl.store(score + RANK, 1 + _count_above(logits, to_keys(own, tl.zeros_like(token)), VOCAB_SIZE))
