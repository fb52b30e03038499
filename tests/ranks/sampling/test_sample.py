import numpy as np
import pytest

from ranks.sampling.sample import sample
from scheduler.request import SamplingParams

CHANCES = np.array([0.1, 0.4, 0.05, 0.25, 0.1, 0.1])
TOKENS = [0, 255, 256, 300, 800, 999]
LOGITS = np.full(1000, -1e4, np.float32)
LOGITS[TOKENS] = np.log(CHANCES)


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
def test_frequencies_follow_the_distribution(settings, weights):
    sampling = SamplingParams(**{"temperature": 1, "seed": 1} | settings)
    picks = [TOKENS.index(sample(LOGITS, sampling, place)) for place in range(4000)]
    found, wanted = np.bincount(picks, minlength=6) / len(picks), np.divide(weights, sum(weights))
    assert np.abs(found - wanted).max() < 0.025
    assert not found[wanted == 0].any()


def test_seeds_give_different_draws():
    runs = {
        tuple(sample(LOGITS, SamplingParams(1, 1, s), n) for n in range(20)) for s in range(-5, 5)
    }
    assert len(runs) == 10


def test_a_flat_distribution_keeps_its_nucleus():
    flat = np.zeros(49155, np.float32)
    assert sample(flat, SamplingParams(1, 1e-12), 0) == 0
    assert max(sample(flat, SamplingParams(1, 0.001), place) for place in range(300)) == 49
