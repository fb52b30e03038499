import numpy as np
import pytest

from ranks.sampling import pick
from scheduler.request import Sampling

CHANCES = np.array([0.1, 0.4, 0.05, 0.25, 0.1, 0.1])
TOKENS = [0, 255, 256, 300, 800, 999]
LOGITS = np.full(1000, -1e4, np.float32)
LOGITS[TOKENS] = np.log(CHANCES)


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, 1, CHANCES),
        (0.5, 1, CHANCES**2),
        (1, 0.6, [0, 0.4, 0, 0.25, 0, 0]),
        (1, 0.8, [0.1, 0.4, 0, 0.25, 0.1, 0]),
        (1, 1e-12, [0, 1, 0, 0, 0, 0]),
        (1e-300, 1, [0, 1, 0, 0, 0, 0]),
    ],
)
def test_frequencies_follow_the_distribution(temperature, top_p, weights):
    picks = [pick(LOGITS, Sampling(temperature, top_p, seed=1), place) for place in range(4000)]
    picks = [TOKENS.index(token) for token in picks]
    found, wanted = np.bincount(picks, minlength=6) / len(picks), np.divide(weights, sum(weights))
    assert np.abs(found - wanted).max() < 0.025
    assert not found[wanted == 0].any()


def test_seeds_give_different_draws():
    runs = {
        tuple(pick(LOGITS, Sampling(1, 1, seed), n) for n in range(20)) for seed in range(-5, 5)
    }
    assert len(runs) == 10


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_gives_no_token(bad):
    assert pick(np.append(LOGITS, np.float32(bad)), Sampling(1), 0) == -1
