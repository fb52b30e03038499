import pytest

from lockstep.collectives.expert_placement import shard_range
from tests.support.processes import run_on_ranks


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.slow
def test_data_arrives_and_a_wrong_order_names_both_sides(transport):
    reports = run_on_ranks(3, "tests.collectives.on_ranks", transport)
    assert len(reports) == 3
    ours = "rank 0 is in the sum of 32 bytes in verify of step 7, but rank 2 is in the sum of "
    for errors in (report["errors"] for report in reports):
        assert errors["phase"] == ours + "32 bytes in propose of step 7"
        assert errors["size"] == ours + "720000 bytes in verify of step 7"
        assert "broadcast in verify of step 7, but rank 2 is in the exchange" in errors["kind"]
        assert "8 bytes in verify of step 8 where rank 2 ran the sum of 16" in errors["digest"]
    for errors in (report["errors"] for report in reports if report["rank"] < 2):
        assert "did not reach the exchange in verify of step 7 within 1 s" in errors["late"]
        assert transport == "gloo" or errors["late"].startswith("rank 2")


@pytest.mark.parametrize(("count", "world_size"), [(32, 2), (7, 3), (4, 4), (160, 64)])
def test_shards_cover_everything_once_and_evenly(count, world_size):
    shards = [shard_range(count, rank, world_size) for rank in range(world_size)]
    assert [item for part in shards for item in part] == list(range(count))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1
