"""How the depth of the decode-rollback ring follows from the memory that is left."""

import random
from dataclasses import replace

import pytest

from lockstep.ranks.preflight.rollback_ring import FALLBACK_DEPTHS, RollbackRing

# Each slot of depth takes 10 bytes.
RING = RollbackRing(
    requested=8,
    pinned=False,
    batch_size=2,
    state_bytes=5,
    headroom=0,
    kv_floor=100,
)


@pytest.mark.parametrize(
    ("changes", "depth"),
    [
        ({"headroom": 180}, 8),
        ({"headroom": 179}, 4),
        ({"headroom": 139}, 2),
        ({"headroom": 110}, 1),
        ({"headroom": 109}, 0),
        ({"headroom": -5}, 0),
        ({"headroom": 160, "requested": 6}, 6),
        ({"headroom": 159, "requested": 6}, 4),
        ({"pinned": True}, 8),
        ({"state_bytes": 0}, 8),
    ],
)
def test_the_depth_is_the_largest_that_fits(changes, depth):
    assert replace(RING, **changes).depth == depth


def test_the_warning_has_the_formula_the_former_size_and_the_flag():
    warning = replace(RING, headroom=179).warning
    assert "4 slots x 2 sequences x 5 B = 40 B" in warning
    assert "= 80 B; --ssm-decode-ring-slots 8" in warning


def test_never_more_than_was_asked_and_a_warning_exactly_when_less():
    rng, shrunk = random.Random(0), 0
    for _ in range(3000):
        ring = RollbackRing(
            requested=rng.randrange(12),
            pinned=rng.random() < 0.2,
            batch_size=rng.randint(1, 4),
            state_bytes=rng.randrange(4),
            headroom=rng.randint(-20, 150),
            kv_floor=rng.randrange(30),
        )
        assert ring.depth == ring.requested or (
            ring.depth < ring.requested and ring.depth in FALLBACK_DEPTHS
        )
        assert bool(ring.warning) == (ring.depth < ring.requested)
        assert not (ring.pinned and ring.warning)
        shrunk += bool(ring.warning)
    assert shrunk > 300
