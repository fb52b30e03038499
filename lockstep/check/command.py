"""Starts the check's ranks, passes their report on, and ends them if they hang."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from lockstep.bench.on_ranks import torchrun_command
from lockstep.check.answers import write_models
from lockstep.launch import processes

CPU_RANKS = 2
VERDICT_FILE = "verdict"


def check(device: str, ranks: int | None, timeout: float) -> int:
    """Print the report, and return the exit status."""
    ranks = ranks or (device != "cpu" and torch.cuda.device_count()) or CPU_RANKS
    with tempfile.TemporaryDirectory(prefix="lockstep-check-") as name:
        write_models(folder := Path(name), ranks)
        command = torchrun_command("lockstep.check.rank", ranks, folder=name, device=device)
        # A user's file in the working folder must not hide a library from the ranks.
        environment = (
            {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
            | dict(os.environ)
            | {"PYTHONSAFEPATH": "1"}
        )
        with subprocess.Popen(command, env=environment) as process:
            try:
                process.wait(timeout)
            except subprocess.TimeoutExpired:
                print(f"FAILED: the check hung. It had not ended after {timeout:g} s.", flush=True)
                return 1
            finally:
                # A rank that is stuck in a driver may not answer a gentler signal.
                processes.kill(processes.descendants())
        if not (folder / VERDICT_FILE).exists():
            print("FAILED: a rank ended before the check did. Its error is above.", file=sys.stderr)
            return 1
        return int((folder / VERDICT_FILE).read_text())
