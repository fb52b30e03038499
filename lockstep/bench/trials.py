"""Trials that take turns, so that a change in the machine's speed reaches them all alike."""

import statistics
from collections import defaultdict
from collections.abc import Callable

from tqdm import tqdm

Trials = dict[tuple[str, str], Callable[[], float]]
Rates = dict[tuple[str, str], list[float]]


def interleaved(trials: Trials, runs: int) -> Rates:
    rates = defaultdict(list)
    for key in tqdm(list(trials) * runs, desc="Measuring", unit="trial", disable=None):
        rates[key].append(trials[key]())
    return rates


def ratios(ours: list[float], theirs: list[float]) -> list[float]:
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def cell(runs: list[float], digits: int = 1) -> str:
    return "{1:.{0}f} ({2:.{0}f} to {3:.{0}f})".format(
        digits, statistics.median(runs), min(runs), max(runs)
    )
