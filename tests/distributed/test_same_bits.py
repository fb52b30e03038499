import pytest

from tests.support.processes import run_on_ranks
from tests.support.rig import alone


@pytest.mark.parametrize(("ranks", "transport"), [(2, "shm"), (3, "shm"), (4, "shm"), (3, "gloo")])
def test_any_number_of_ranks_gives_one_ranks_bits(granite, glm, request, ranks, transport):
    runs = [
        f"{folder}:{dtype}:{variation}"
        for folder in (granite, glm)
        for dtype in ("bfloat16", "float32")
        for variation in ("batched", "everything")
        if ranks == 2 or (dtype == "float32") == (variation == "batched")
    ]
    if transport == "shm" and ranks < 4:
        qwen, *others = map(
            request.getfixturevalue, ("qwen", "qwen35", "mamba", "qwen3", "v3", "v4")
        )
        runs += [f"{folder}:float32:everything" for folder in others]
        runs += [f"{folder}:bfloat16:everything, replayed" for folder in (qwen, others[-1])]
    reports = run_on_ranks(ranks, "tests.distributed.on_ranks", transport, *runs)
    assert [report["run"] for report in reports] == runs
    for report in reports:
        assert report["transport"] == transport
        assert report["bits"] == alone(*report["run"].split(":")[:2]), report["run"]
