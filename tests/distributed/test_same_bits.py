import pytest

from tests.support.processes import run_on_ranks
from tests.support.rig import alone


@pytest.mark.parametrize(("ranks", "transport"), [(2, "shm"), (3, "shm"), (4, "shm"), (3, "gloo")])
def test_any_number_of_ranks_gives_one_ranks_bits(
    granite, glm, qwen, qwen35, mamba, ranks, transport
):
    runs = [
        f"{folder}:{dtype}:{variation}"
        for folder in (granite, glm)
        for dtype in ("bfloat16", "float32")
        for variation in ("batched", "everything")
        if transport == "shm" or (dtype == "float32") == (variation == "batched")
    ]
    if transport == "shm" and ranks < 4:
        runs += [f"{folder}:float32:everything" for folder in (qwen, qwen35, mamba)]
        runs += [f"{folder}:bfloat16:everything, replayed" for folder in (qwen, mamba)]
    reports = run_on_ranks(ranks, "tests.distributed.on_ranks", transport, *runs)
    assert [report["run"] for report in reports] == runs
    for report in reports:
        assert report["transport"] == transport
        assert report["bits"] == alone(*report["run"].split(":")[:2]), report["run"]
