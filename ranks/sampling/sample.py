"""A random token from a row of logits."""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from scheduler.request import SamplingParams

Logits = NDArray[np.float32]

STRETCH = 256


def draw(seed: int, position: int) -> float:
    """Uniform in [0, 1). Keyed by position, so batches, drafts and preemption cannot shift it."""
    digest = hashlib.blake2b(struct.pack("<qq", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def sample(logits: Logits, sampling: SamplingParams, position: int) -> int:
    """Applies temperature, then min_p, top_k and top_p. Among equals the lowest ids are kept."""
    if sampling.temperature == 0:
        return int(logits.argmax())
    with np.errstate(over="ignore", under="ignore"):
        weights = logits - logits.max()
        weights *= np.float32(1 / max(sampling.temperature, 1e-30))
        np.exp(weights, out=weights)
    fraction = draw(sampling.seed, position)
    if sampling.min_p or sampling.top_k or sampling.top_p < 1:
        kept = _kept(weights, sampling)
        return int(kept[_locate(weights[kept], fraction)[0]])
    # First a stretch of the vocabulary, then a token in it: a running sum over all of it is slow.
    stretches = np.add.reduceat(weights, np.arange(0, len(weights), STRETCH))
    stretch, within = _locate(stretches, fraction)
    first = stretch * STRETCH
    return first + _locate(weights[first : first + STRETCH], within)[0]


def largest(values: Logits, count: int) -> NDArray[np.intp]:
    """The places of the `count` largest, in order; the lowest place first among equals."""
    if count == 0:
        return np.arange(0)
    rank = max(len(values) - count, 0)
    places = np.flatnonzero(values >= np.partition(values, rank)[rank])
    return places[np.argsort(-values[places], kind="stable")[:count]]


def _kept(weights: Logits, sampling: SamplingParams) -> NDArray[np.intp]:
    if sampling.min_p or sampling.top_k:
        ids = largest(weights, sampling.top_k) if sampling.top_k else np.flatnonzero(weights)
        ids = ids[weights[ids] >= sampling.min_p]
        total = float(weights[ids].sum())
    else:
        # Everything lighter than this adds up to less than the tail, so it need not be sorted.
        total = float(weights.sum())
        ids = np.flatnonzero(weights >= (1 - sampling.top_p) * total / len(weights))
    if sampling.top_p == 1:
        return ids
    ordered = np.sort(weights[ids])[::-1]
    count = int(ordered.cumsum(dtype=np.float64).searchsorted(sampling.top_p * total)) + 1
    return ids[largest(weights[ids], count)]


def _locate(weights: Logits, fraction: float) -> tuple[int, float]:
    """The weight in which `fraction` of their sum falls, and how far into it."""
    totals = weights.cumsum(dtype=np.float64)
    target = min(fraction, 1 - 2**-52) * totals[-1]
    index = int(totals.searchsorted(target, side="right"))
    before = totals[index - 1] if index else 0.0
    return index, float((target - before) / (totals[index] - before))
