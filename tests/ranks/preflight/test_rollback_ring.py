import random
from dataclasses import replace

import pytest

from ranks.preflight.rollback_ring import LADDER, RollbackRing

USUAL = RollbackRing(8, pinned=False, batch=2, state_bytes=5, predicted=True, headroom=0, floor=100)


@pytest.mark.parametrize(
    ("changes", "depth"),
    [
        ({"headroom": 180}, 8),
        ({"headroom": 179}, 4),
        ({"headroom": 139}, 2),
        ({"headroom": 110}, 1),
        ({"headroom": 109}, 0),
        ({"headroom": -5}, 0),
        ({"headroom": 160, "asked": 6}, 6),
        ({"headroom": 159, "asked": 6}, 4),
        ({"pinned": True}, 8),
        ({"state_bytes": 0}, 8),
        ({"predicted": False, "floor": 0, "headroom": 45}, 4),
        ({"predicted": False, "floor": 0, "headroom": 0}, 0),
        ({"predicted": False, "floor": 0, "headroom": -1}, 8),
    ],
)
def test_the_ladder(changes, depth):
    assert replace(USUAL, **changes).depth == depth


def test_the_warning_has_the_formula_the_former_size_and_the_flag():
    warning = replace(USUAL, headroom=179).warning
    assert "4 slots x 2 sequences x 5 B = 40 B" in warning
    assert "= 80 B; --ssm-decode-ring-slots 8" in warning


def test_never_more_than_was_asked_and_a_warning_exactly_when_less():
    rng, shrunk = random.Random(0), 0
    for _ in range(3000):
        sizes = (rng.randint(1, 4), rng.randrange(4), rng.random() < 0.5, rng.randint(-20, 150))
        ring = RollbackRing(rng.randrange(12), rng.random() < 0.2, *sizes, rng.randrange(30))
        assert ring.depth == ring.asked or (ring.depth < ring.asked and ring.depth in LADDER)
        assert bool(ring.warning) == (ring.depth < ring.asked)
        assert not (ring.pinned and ring.warning)
        shrunk += bool(ring.warning)
    assert shrunk > 300
