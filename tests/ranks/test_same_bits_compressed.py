"""DeepSeek-V4 across the ends of groups and the wrap of its window, with unwritten rows NaN."""

from functools import cache

import pytest

from lockstep.scheduler.request import Request
from tests.support.rig import Rig, prompt, varied

REQUESTS = [
    Request("past 4", prompt(2), 12),
    Request("past 128", prompt(119), 24),
    Request("past 256", prompt(246), 24),
    Request("a later turn", prompt(246) + prompt(20, seed=1), 8),
]


@cache
def wanted(folder):
    return Rig(folder, enable_prefix_caching=False).bits(REQUESTS, together=False)


@pytest.mark.parametrize(
    ("variation", "more"),
    [
        ("chunks of 1", {}),
        ("chunks of 7", {"block_size": 100}),
        ("batched", {"max_prefill_tokens": 129}),
        ("four drafts", {"block_size": 128}),
        ("four drafts, replayed", {}),
        ("cache hits", {"max_batch_size": 1}),
        ("cache hits", {"max_batch_size": 1, "block_size": 128}),
        (
            "everything",
            {"kv_tokens": 388, "enable_prefix_caching": False, "max_prefill_tokens": 400},
        ),
    ],
)
def test_the_same_bits_however_it_is_run(v4, variation, more):
    rig = varied(v4, "float32", variation, max_seq_len=300, **more)
    assert rig.bits(REQUESTS) == wanted(v4)
    stats = rig.scheduler.stats()
    assert "drafts" not in variation or 10 < stats.accepted_tokens < stats.draft_tokens - 10
    assert variation != "cache hits" or stats.prefix_hits >= 128
    assert bool(stats.preemptions) == ("kv_tokens" in more)
