"""Rank 0's picks, on the host, for the sequences that are not armed."""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from scheduler.plan import Entry
from scheduler.request import Sampling

Logits = NDArray[np.float32]

STRETCH = 256


def draw(seed: int, position: int) -> float:
    """Uniform in [0, 1). Keyed by position, so batches, drafts and preemption cannot shift it."""
    digest = hashlib.blake2b(struct.pack("<qq", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def pick(logits: Logits, sampling: Sampling, position: int) -> int:
    """The token for `position`, or -1 if a logit is not finite."""
    top = logits.max()
    if not (np.isfinite(top) and np.isfinite(logits.min())):
        return -1
    if sampling.temperature == 0:
        return int(logits.argmax())
    with np.errstate(over="ignore", under="ignore"):
        weights = logits - top
        weights *= np.float32(1 / max(sampling.temperature, 1e-30))
        np.exp(weights, out=weights)
    if sampling.top_p < 1:
        _keep_nucleus(weights, sampling.top_p)
    # First a stretch of the vocabulary, then a token in it: a running sum over all of it is slow.
    stretches = np.add.reduceat(weights, np.arange(0, len(weights), STRETCH))
    stretch, within = _locate(stretches, draw(sampling.seed, position))
    first = stretch * STRETCH
    return first + _locate(weights[first : first + STRETCH], within)[0]


def picks_for(entry: Entry, rows: Logits, sampling: Sampling) -> list[int]:
    """A pick for each scored row. Rows behind a rejected draft only repeat the last one."""
    position = entry.start + len(entry.tokens)
    picks = [pick(rows[0], sampling, position)]
    for draft, row in zip(entry.drafts, rows[1:], strict=True):
        if draft != picks[-1]:
            break
        picks.append(pick(row, sampling, position + len(picks)))
    return picks + picks[-1:] * (len(rows) - len(picks))


def _locate(weights: Logits, fraction: float) -> tuple[int, float]:
    """The weight in which `fraction` of their sum falls, and how far into it."""
    totals = weights.cumsum(dtype=np.float64)
    target = min(fraction, 1 - 2**-52) * totals[-1]
    index = int(totals.searchsorted(target, side="right"))
    before = totals[index - 1] if index else 0.0
    return index, float((target - before) / (totals[index] - before))


def _keep_nucleus(weights: Logits, top_p: float) -> None:
    """Zero all but the fewest heaviest that reach `top_p`; among equals the lowest ids stay."""
    ordered = np.sort(weights)[::-1]
    totals = ordered.cumsum(dtype=np.float64)
    count = int(totals.searchsorted(top_p * totals[-1])) + 1
    least = ordered[count - 1]
    weights[weights < least] = 0
    weights[np.flatnonzero(weights == least)[count - np.count_nonzero(weights > least) :]] = 0
