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
from typing import Any

import psutil

from lockstep.bench.client import PATIENCE_SECONDS, BenchError

IDLE_SECONDS = 10
EXIT_SECONDS = 40
CPU = "--device cpu"
PLAIN = "--speculative off --no-enable-prefix-caching"


@dataclass
class Server:
    process: psutil.Process
    log: Path
    url: str = ""

    def events(self, name: str) -> list[dict[str, Any]]:
        lines = self.log.read_text(errors="replace").split("\n")[:-1]
        found = (line for line in lines if f'"event": "{name}"' in line)
        return [json.loads(line[line.index("{") :]) for line in found]

    def memory(self, rank: int) -> tuple[int, int]:
        """That rank's resident bytes, now and at their peak."""
        ranks = (p for p in self.process.children() if p.environ().get("RANK") == str(rank))
        lines = Path(f"/proc/{next(ranks, self.process).pid}/status").read_text().splitlines()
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
def started(model: str, ranks: int, threads: int, options: str = PLAIN) -> Iterator[Server]:
    options += f" --ranks {ranks} --threads {threads} --port 0 --log-format json"
    command = [sys.executable, "-P", "-m", "lockstep", "serve", model, *options.split()]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log)
        try:
            server = Server(psutil.Process(process.pid), Path(log.name))
            server.url = _await_url(process, server)
            yield server
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(EXIT_SECONDS)


def _await_url(process: subprocess.Popen[bytes], server: Server) -> str:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if serving := server.events("serving"):
            return str(serving[0]["url"])
        time.sleep(0.2)
    raise BenchError(f"the server did not start:\n{server.log.read_text(errors='replace')[-1000:]}")
