"""The stages of `make gpu-check`, and the files in which each keeps what it has found."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.gpu.gpus import DEVICE, NUM_GPUS
from tests.support.processes import LOCKSTEP, torchrun

# These two are commands, whose output goes into the report as it is.
CHECK, BENCHMARK = "check", "benchmark"
# Compiling kernels takes most of the time, so stages use many processes, on the same GPU.
MAX_WORKERS = 12
# Each stage's tests, and the most processes that may run them, with the most valuable stage first.
TESTS = {
    "kernels": ("test_kernels.py", MAX_WORKERS),
    "families": ("test_families.py", MAX_WORKERS),
    "formats": ("test_formats.py", MAX_WORKERS),
    "features": ("test_features.py", MAX_WORKERS),
    "ranks": ("test_nccl.py", 1),  # These have time limits that a busy GPU would miss.
    "real-weights": ("test_real_weights.py", 1),
}
STAGES = [CHECK, *TESTS, BENCHMARK]
PASSED, FAILED, CUT_OFF, NOT_RUN = "passed", "failed", "cut off", "not run"


@dataclass(frozen=True)
class Stage:
    name: str
    folder: Path

    def file(self, kind):
        """Return the path of the stage's `state`, `outcomes`, `stdout` or `stderr`."""
        return self.folder / f"{self.name}.{kind}"

    def read(self, kind):
        return self.file(kind).read_text(errors="replace") if self.file(kind).exists() else ""

    @property
    def state(self):
        """How the stage last ended. The state's file has the details on a second line."""
        return self.read("state").partition("\n")[0] or NOT_RUN

    def command(self):
        if self.name == CHECK:
            return [*LOCKSTEP, "check", "--device", DEVICE]
        if self.name == BENCHMARK:
            return [*torchrun(NUM_GPUS), "-m", "lockstep.bench.gpu"]
        tests, most_workers = TESTS[self.name]
        workers = min(most_workers, len(os.sched_getaffinity(0)) * 3 // 4)
        return [
            *(sys.executable, "-m", "pytest", Path(__file__).with_name(tests), "-q", "--tb=short"),
            *("-p", "tests.gpu.outcomes", f"--outcomes={self.file('outcomes')}"),
            f"--numprocesses={workers if workers > 1 else 0}",
        ]
