import pytest

from lockstep.bench.client import BenchError, Stream, _rate
from lockstep.bench.limit import bytes_read
from lockstep.bench.synthetic import write_random
from tests.support import checkpoints
from tests.support.processes import LOCKSTEP, Command
from tests.support.rig import Rig, plain_tokens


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


@pytest.mark.parametrize("family", ["deepseek_v4", "qwen3_next"])
def test_a_random_checkpoint_is_served_and_its_bytes_are_counted(family, tmp_path):
    fields = checkpoints.COMMON | checkpoints.FAMILIES[family] | {"model_type": family}
    reads = []
    for fp8 in (False, True):
        (folder := tmp_path / str(fp8)).mkdir()
        write_random(folder, fields, fp8)
        assert len(set(plain_tokens(folder, [5, 6, 7], 8))) > 1
        weights, read = bytes_read(folder)
        assert read < weights == Rig(folder, kernels="torch").plan.terms(0).weights
        reads.append(read)
    assert reads[1] < 0.9 * reads[0]
