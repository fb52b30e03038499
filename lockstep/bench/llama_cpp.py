"""Runs the client's workloads on llama.cpp, timed by its own benchmark programs."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from lockstep.bench import client
from lockstep.bench.client import BenchError


@dataclass
class LlamaCpp:
    """Each workload mirrors the method of `Client` that has the same name."""

    folder: Path  # Holds llama-bench and llama-batched-bench.
    gguf: Path
    threads: int

    def check(self) -> None:
        """Raise if a program or the model is missing."""
        for path in (self.folder / "llama-bench", self.folder / "llama-batched-bench", self.gguf):
            if not path.is_file():
                raise BenchError(f"{path} does not exist")

    def prefill(self) -> float:
        return self._single(prompt_tokens=client.PREFILL_TOKENS, new_tokens=0)

    def decode_one(self) -> float:
        return self._single(prompt_tokens=0, new_tokens=client.SINGLE_STREAM_TOKENS)

    def decode_many(self) -> float:
        return self._batched(client.STREAM_PROMPT_TOKENS, client.STREAMS)["speed_tg"]

    def long_context(self) -> tuple[float, float]:
        record = self._batched(client.LONG_PROMPT_TOKENS, 1)
        return record["speed_pp"], record["speed_tg"]

    def _single(self, prompt_tokens: int, new_tokens: int) -> float:
        arguments = f"-p {prompt_tokens} -n {new_tokens} -r 1 -o jsonl"
        return self._run("llama-bench", arguments)["avg_ts"]

    def _batched(self, prompt_tokens: int, streams: int) -> dict[str, float]:
        sizes = f"-c 8192 -npp {prompt_tokens} -ntg {client.STREAM_TOKENS} -npl {streams}"
        return self._run("llama-batched-bench", f"{sizes} --output-format jsonl")

    def _run(self, program: str, arguments: str) -> dict[str, float]:
        command = [self.folder / program, "-m", self.gguf, "-t", str(self.threads)]
        done = subprocess.run(
            [*map(str, command), *arguments.split()],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=client.TIMEOUT_SECONDS,
        )
        records = [line for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode or not records:
            raise BenchError(f"{program} failed: {done.stderr[-500:]}")
        return dict(json.loads(records[-1]))
