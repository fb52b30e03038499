"""Starts a server for a benchmark, and measures the memory and CPU time that it uses."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil

from lockstep.bench.client import TIMEOUT_SECONDS, BenchError
from lockstep.config import API_KEY_VARIABLES

IDLE_SECONDS = 10
EXIT_TIMEOUT_SECONDS = 40
ON_CPU = "--device cpu"
# With these flags every token is computed, so a rate does not depend on the text.
PACED_FLAGS = "--speculative off --no-enable-prefix-caching"
# With paced prompts, the first of many streams can end before the last has begun.
BASELINE_FLAGS = f"{PACED_FLAGS} --no-adaptive-prefill"
# A context that holds every workload but the long one.
WORKLOAD_CONTEXT = 1024


@dataclass
class Server:
    """A running `lockstep serve`, whose log is a file of JSON lines."""

    process: psutil.Process
    log: Path
    url: str = ""

    def events(self, name: str) -> list[dict[str, Any]]:
        """Return the log's events of that name, leaving out a line that is half written."""
        lines = self.log.read_text(errors="replace").split("\n")[:-1]
        found = (line for line in lines if f'"event": "{name}"' in line)
        return [json.loads(line[line.index("{") :]) for line in found]

    def last_time(self, name: str) -> float:
        """Return when the log's last event of that name happened, by `time.time`."""
        return datetime.fromisoformat(self.events(name)[-1]["timestamp"]).timestamp()

    def rank(self, rank: int) -> psutil.Process:
        """Return a rank's process. Without a launcher that is the server's own."""
        for child in self.process.children():
            with suppress(psutil.Error):
                if child.cmdline()[1:2] == ["-u"] and child.environ()["RANK"] == str(rank):
                    return child
        return self.process

    def resident_bytes(self, rank: int) -> tuple[int, int]:
        """Return the rank's resident bytes, now and at their peak."""
        lines = Path(f"/proc/{self.rank(rank).pid}/status").read_text().splitlines()
        status = dict(line.split(":", 1) for line in lines)
        now, peak = (int(status[key].split()[0]) * 1024 for key in ("VmRSS", "VmHWM"))
        return now, peak

    def idle_load(self) -> float:
        """Wait a while, and return the share of one core that all the server's processes used."""
        processes = [self.process, *self.process.children(recursive=True)]

        def cpu_seconds() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        before = cpu_seconds()
        time.sleep(IDLE_SECONDS)
        return (cpu_seconds() - before) / IDLE_SECONDS


def quantization_flag(quantization: str | None) -> str:
    return f"--quantization {quantization}" if quantization else ""


@contextmanager
def run_server(
    model: str, ranks: int, threads: int, options: str = BASELINE_FLAGS
) -> Iterator[Server]:
    """Start a server on a free port, wait until it serves, and stop it afterwards."""
    options += f" --ranks {ranks} --threads {threads} --port 0 --log-format json"
    command = [sys.executable, "-P", "-m", "lockstep", "serve", model, *options.split()]
    # The suites send no key to the servers that they start, which listen only on loopback.
    env = {name: value for name, value in os.environ.items() if name not in API_KEY_VARIABLES}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log, env=env)
        try:
            server = Server(psutil.Process(process.pid), Path(log.name))
            server.url = _await_url(process, server)
            yield server
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(EXIT_TIMEOUT_SECONDS)


def _await_url(process: subprocess.Popen[bytes], server: Server) -> str:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if serving := server.events("serving"):
            return str(serving[0]["url"])
        time.sleep(0.05)
    raise BenchError(f"the server did not start:\n{server.log.read_text(errors='replace')[-1000:]}")
