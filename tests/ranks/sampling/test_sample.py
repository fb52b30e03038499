"""The sampled distribution, against the exact one. Other back ends must give the same tokens."""

import numpy as np
import pytest
import torch

from lockstep.model.kernels.selector import choose_kernels
from lockstep.scheduler.request import SamplingParams
from tests.support.operands import normal
from tests.support.sampling_contract import draws

CHANCES = np.array([0.1, 0.4, 0.05, 0.25, 0.1, 0.1])
TOKENS = [0, 15, 16, 30, 80, 99]
LOGITS = torch.full((100,), -1e4)
LOGITS[TOKENS] = torch.tensor(CHANCES).log().float()


@pytest.fixture(scope="module")
def ops():
    return choose_kernels("native", torch.device("cpu"), torch.float32, 1)


def assert_follows(tokens, chances):
    """Apply Pearson's test, at five standard deviations."""
    counts, expected = np.bincount(tokens, minlength=len(chances)), len(tokens) * chances
    assert not counts[chances == 0].any()
    statistic = ((counts - expected)[chances > 0] ** 2 / expected[chances > 0]).sum()
    freedom = np.count_nonzero(chances) - 1
    assert statistic <= freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0, 0]),
        ({"top_p": 0.6}, [0, 0.4, 0, 0.25, 0, 0]),
        ({"top_p": 0.8}, [0.1, 0.4, 0, 0.25, 0.1, 0]),
        ({"top_p": 1e-12}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 3}, [0.1, 0.4, 0, 0.25, 0, 0]),
        ({"top_k": 5000}, CHANCES),
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.25, 0.1, 0.1]),
        ({"min_p": 1.0}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0, 0]),
    ],
)
def test_frequencies_follow_the_distribution(ops, settings, weights):
    chances = np.zeros(len(LOGITS))
    chances[TOKENS] = np.divide(weights, sum(weights))
    sampling = SamplingParams(**{"temperature": 1, "seed": 1} | settings)
    assert_follows(draws(ops, LOGITS, sampling, 20_000), chances)


@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_a_long_tail_gets_its_share(ops, top_p):
    logits = normal(300).sort(descending=True).values
    chances = (logits.double() / 0.8).softmax(0).numpy()
    chances[chances.cumsum() - chances >= top_p] = 0
    assert_follows(draws(ops, logits, SamplingParams(0.8, top_p), 100_000), chances / chances.sum())


def test_neighbouring_positions_and_seeds_draw_independently(ops):
    first, second = (draws(ops, torch.zeros(8), SamplingParams(1, seed=s), 20_000) for s in (4, 5))
    for other in (second, first.roll(1), second.roll(1)):
        assert_follows(8 * first + other, np.full(64, 1 / 64))


def test_a_flat_distribution_keeps_its_nucleus(ops):
    flat = torch.zeros(49155)
    assert draws(ops, flat, SamplingParams(1, 1e-12), 1) == 0
    assert draws(ops, flat, SamplingParams(1, 0.001), 300).max() == 49
