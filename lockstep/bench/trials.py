"""Runs trials in turn, so that a change in the machine's speed reaches them all alike."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable

from tqdm import tqdm

# By workload and by what it runs on: a function that measures one rate, and the rates of all runs.
Trials = dict[tuple[str, str], Callable[[], float]]
Rates = dict[tuple[str, str], list[float]]


def interleaved(trials: Trials, runs: int) -> Rates:
    """Run every trial once, and repeat that `runs` times."""
    rates = defaultdict(list)
    for key in tqdm(list(trials) * runs, desc="Measuring", unit="trial", disable=None):
        rates[key].append(trials[key]())
    return rates


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def ratios(ours: list[float], theirs: list[float]) -> list[float]:
    """Divide run by run, so that each figure is compared with the one measured next to it."""
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def ratio_of_medians(ours: list[float], theirs: list[float] | None) -> float | None:
    return statistics.median(ours) / statistics.median(theirs) if theirs else None
