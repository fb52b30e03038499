"""A server started for a benchmark, and what its processes use."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from lockstep.bench.client import PATIENCE_SECONDS, BenchError

IDLE_SECONDS = 10
EXIT_SECONDS = 40


@dataclass
class Server:
    url: str
    process: psutil.Process

    def worker_memory(self) -> tuple[int, int]:
        """Rank 1's resident bytes, now and at their peak."""
        worker = next(p for p in self.process.children() if p.environ().get("RANK") == "1")
        lines = Path(f"/proc/{worker.pid}/status").read_text().splitlines()
        status = dict(line.split(":", 1) for line in lines)
        now, peak = (int(status[key].split()[0]) * 1024 for key in ("VmRSS", "VmHWM"))
        return now, peak

    def idle_load(self) -> float:
        """The share of one core that all its processes together use."""
        processes = [self.process, *self.process.children(recursive=True)]

        def used() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        before = used()
        time.sleep(IDLE_SECONDS)
        return (used() - before) / IDLE_SECONDS


@contextmanager
def started(model: str, ranks: int, threads: int) -> Iterator[Server]:
    options = (
        f"--ranks {ranks} --threads {threads} --port 0 --log-format json "
        "--speculative off --no-enable-prefix-caching"
    )
    command = [sys.executable, "-P", "-m", "lockstep", "serve", model, *options.split()]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log)
        try:
            yield Server(_await_url(process, Path(log.name)), psutil.Process(process.pid))
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(EXIT_SECONDS)


def _await_url(process: subprocess.Popen[bytes], log: Path) -> str:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        for line in log.read_text(errors="replace").split("\n")[:-1]:
            if '"event": "serving"' in line:
                return str(json.loads(line[line.index("{") :])["url"])
        time.sleep(0.2)
    raise BenchError(f"the server did not start:\n{log.read_text(errors='replace')[-1000:]}")
