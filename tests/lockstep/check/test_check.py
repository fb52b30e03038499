"""`lockstep check` on this host's CPU, sound and damaged."""

import os
import re

import pytest

from tests.support.processes import LOCKSTEP, Command, alive, wait_for

pytestmark = pytest.mark.slow

CHECK = [*LOCKSTEP, "check", "--device", "cpu"]
# Python runs this as each process starts. It damages the tuned kernels of rank 1.
DAMAGE = """
import os
if os.environ.get("RANK") == "1":
    from lockstep.model.kernels.cpu.ops import CpuKernels
    attend = CpuKernels.attend

    def wrong(self, *arguments):
        out = attend(self, *arguments)
        damage = out[-1:].mul_ if "batch" in os.environ["DAMAGE"] else out.mul_
        self.rewrite(out, damage, 1.5)  # As wrong arithmetic would, it gets past the guard.
        return out

    CpuKernels.attend = wrong
"""


def verdicts(output):
    return {
        re.sub(r" \(.*\)", "", line[8:]): line[:8].strip()
        for line in output.splitlines()
        if line[:8] in ("ok      ", "FAILED  ")
    }


@pytest.mark.parametrize(("ranks", "comparisons"), [(1, 4), (2, 9)])
def test_a_sound_host_passes_without_a_network(ranks, comparisons, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('A file in the working folder.')")
    # On one core, since threads would spin against those of other tests.
    command = [
        "taskset",
        "-c",
        min(os.sched_getaffinity(0)),
        LOCKSTEP[0],
        "-P",
        *CHECK[1:],
        "--ranks",
        ranks,
    ]
    with Command(command, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"}) as run:
        assert run.finish() == 0
        assert list(verdicts(run.output).values()) == ["ok"] * comparisons and run.log == ""
        assert re.search(r"GEMM of one row, FP8 +[\d.,]+ GB/s, \d+% of a plain read", run.output)
        assert ("Sum of one row over the ranks" in run.output) == (ranks > 1)


@pytest.mark.parametrize(
    ("damage", "claim"),
    [("always", "agrees with the reference"), ("by batch", "has the same bits in any batch")],
)
def test_a_rank_whose_attention_is_wrong_is_named(damage, claim, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DAMAGE)
    with Command(CHECK, env={"PYTHONPATH": str(tmp_path), "DAMAGE": damage}) as run:
        assert run.finish() == 1
        found = verdicts(run.output)
        assert found[f"qwen3_moe {claim}: not on rank 1"] == "FAILED"
        assert found["qwen3_moe has the same bits on all ranks together"] == "FAILED"
        assert {verdict for name, verdict in found.items() if "deepseek" in name} == {"ok"}


def test_a_missing_gpu_is_said_in_one_line():
    with Command([*LOCKSTEP, "check", "--device", "cuda"], env={"CUDA_VISIBLE_DEVICES": ""}) as run:
        assert run.finish() == 1
        assert "torch sees 0 CUDA GPU(s)" in run.log and len(run.log.splitlines()) == 1


def test_a_hang_is_reported_and_leaves_no_process():
    with Command([*CHECK, "--timeout", 15]) as run:
        ranks = wait_for(
            lambda: [
                each
                for each in run.process.children(True)
                if alive(each) and "RANK" in each.environ()
            ],
            60,
        )
        ranks[0].suspend()
        assert run.finish(60) == 1
        assert "FAILED: the check hung" in run.output
