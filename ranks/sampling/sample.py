"""Draws a random token from a row of logits, with temperature, min-p, top-k and top-p."""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from scheduler.request import SamplingParams

Logits = NDArray[np.float32]

SEGMENT_TOKENS = 256


def uniform(seed: int, position: int) -> float:
    """Return a number in [0, 1) that depends only on the seed and the token's position.

    So batching, drafts and preemption cannot change which number a token gets.
    """
    digest = hashlib.blake2b(struct.pack("<qq", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def sample(logits: Logits, sampling: SamplingParams, position: int) -> int:
    """Apply temperature, then min_p, top_k and top_p, and draw. Ties keep the lowest ids."""
    if sampling.temperature == 0:
        return int(logits.argmax())
    with np.errstate(over="ignore", under="ignore"):
        weights = logits - logits.max()
        weights *= np.float32(1 / max(sampling.temperature, 1e-30))
        np.exp(weights, out=weights)
    fraction = uniform(sampling.seed, position)
    if sampling.min_p or sampling.top_k or sampling.top_p < 1:
        kept = _kept_ids(weights, sampling)
        return int(kept[_locate(weights[kept], fraction)[0]])
    # A running sum over the whole vocabulary is slow, so find a segment and then a token in it.
    segments = np.add.reduceat(weights, np.arange(0, len(weights), SEGMENT_TOKENS))
    segment, within = _locate(segments, fraction)
    first = segment * SEGMENT_TOKENS
    return first + _locate(weights[first : first + SEGMENT_TOKENS], within)[0]


def top_indices(values: Logits, count: int) -> NDArray[np.intp]:
    """Return the indices of the `count` largest values, largest first. Ties go by index."""
    if count == 0:
        return np.arange(0)
    rank = max(len(values) - count, 0)
    indices = np.flatnonzero(values >= np.partition(values, rank)[rank])
    return indices[np.argsort(-values[indices], kind="stable")[:count]]


def _kept_ids(weights: Logits, sampling: SamplingParams) -> NDArray[np.intp]:
    """Return the tokens that min_p, top_k and top_p leave. The largest weight must be 1."""
    if sampling.min_p or sampling.top_k:
        ids = top_indices(weights, sampling.top_k) if sampling.top_k else np.flatnonzero(weights)
        ids = ids[weights[ids] >= sampling.min_p]
        total = float(weights[ids].sum())
    else:
        # All weights below this add up to less than top_p cuts off, so they need not be sorted.
        total = float(weights.sum())
        ids = np.flatnonzero(weights >= (1 - sampling.top_p) * total / len(weights))
    if sampling.top_p == 1:
        return ids
    ordered = np.sort(weights[ids])[::-1]
    count = int(ordered.cumsum(dtype=np.float64).searchsorted(sampling.top_p * total)) + 1
    return ids[top_indices(weights[ids], count)]


def _locate(weights: Logits, fraction: float) -> tuple[int, float]:
    """Return the index at which the running sum passes `fraction` of the total.

    The second value is how far into that weight it does so, again as a fraction.
    """
    totals = weights.cumsum(dtype=np.float64)
    target = min(fraction, 1 - 2**-52) * totals[-1]
    index = int(totals.searchsorted(target, side="right"))
    before = totals[index - 1] if index else 0.0
    return index, float((target - before) / (totals[index] - before))
