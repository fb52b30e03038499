"""`make test-gpu`: the tests in this folder, then the benchmark, in one Markdown report."""

import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import torch

from tests.gpu.gpus import NUM_GPUS, RANKS
from tests.support.processes import torchrun

ONE_GPU = (
    "One GPU: two ranks shared it, and NCCL joined them through sockets. Not covered: binding "
    "ranks to different GPUs, NVLink and peer-to-peer transports, and the speed of several ranks."
)


def outcome(case):
    kinds = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
    return kinds[0] if kinds else "passed"


def main(path):
    if not NUM_GPUS:
        print("Skipped: the GPU tests need a GPU, and torch sees none.")
        return 0
    began, results = time.monotonic(), path.with_suffix(".xml")
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "tests/gpu",
        "-q",
        "--tb=short",
        f"--junitxml={results}",
    ]
    failed = subprocess.run(tests, timeout=900).returncode
    bench = subprocess.run(
        [*torchrun(NUM_GPUS), "-m", "lockstep.bench.gpu"],
        stdout=subprocess.PIPE,
        text=True,
        timeout=600,
    )
    counts = {}
    for case in ElementTree.parse(results).iter("testcase"):
        counts.setdefault(case.get("name").partition("[")[0], []).append(outcome(case))
    results.unlink()
    lines = [
        "# GPU report\n",
        f"{NUM_GPUS} x {torch.cuda.get_device_name()}; torch {torch.__version__}; Triton "
        f"{version('triton')}; NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}; "
        f"{time.monotonic() - began:.0f} s in all.\n",
        f"NCCL tests ran on {RANKS} GPUs.\n" if NUM_GPUS > 1 else ONE_GPU + "\n",
        "| Test | Cases |\n|---|---|",
        *(
            f"| {name} | {', '.join(f'{cases.count(o)} {o}' for o in sorted(set(cases)))} |"
            for name, cases in counts.items()
        ),
        "\n## Benchmark\n",
        bench.stdout if bench.returncode == 0 else "The benchmark failed.",
    ]
    path.write_text("\n".join(lines))
    print(path.read_text(), f"Written to {path}.", sep="\n")
    return failed or bench.returncode


if __name__ == "__main__":
    report = Path(sys.argv[1])
    report.parent.mkdir(parents=True, exist_ok=True)
    sys.exit(main(report))
