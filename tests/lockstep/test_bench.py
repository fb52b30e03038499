import pytest

from lockstep.bench.client import BenchError, Stream, _rate
from tests.support.processes import LOCKSTEP, Command


def test_the_rate_counts_only_the_time_when_all_streams_decode():
    early = Stream(0, [], [1.0, 5.0, 5.5, 6.0, 6.5])
    late = Stream(0, [], [5.0, 5.5, 6.0, 6.5, 6.6, 6.7])
    assert _rate([early, late]) == pytest.approx(4.0)
    with pytest.raises(BenchError, match="never decoded at the same time"):
        _rate([early, Stream(0, [], [7.0, 8.0])])


def test_bench_reports_every_workload(granite):
    with Command(
        [*LOCKSTEP, "bench", granite, "--runs", 1], env={"CUDA_VISIBLE_DEVICES": ""}
    ) as run:
        assert run.finish() == 0
        rows = [
            line.split(" | ")
            for line in run.output.splitlines()
            if " tokens | " in line or "stream" in line
        ]
        assert len(rows) == 6
        assert all(float(row[2].split()[0]) > 0 and row[3] == "not run" for row in rows)
        assert "GB resident" in run.output
        assert run.output.count("| Sampled |") == run.output.count("| JSON schema |") == 2
