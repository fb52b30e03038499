"""Runs the client's workloads on llama.cpp and ik_llama.cpp, timed by their own programs."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from lockstep.bench import client
from lockstep.bench.client import BatchRates, BenchError, WorkloadRates

# This makes glibc's allocator ask for transparent huge pages, which Lockstep's weights also have.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
BATCH_CONTEXT = 8192


@dataclass
class Programs:
    """A build of llama.cpp or of its fork, and the model that it is to run."""

    folder: Path  # Holds llama-bench and llama-batched-bench.
    gguf: Path
    threads: int

    def check(self) -> None:
        """Raise if a program or the model is missing."""
        for path in (self.folder / "llama-bench", self.folder / "llama-batched-bench", self.gguf):
            if not path.is_file():
                raise BenchError(f"{path} does not exist")

    def _run(
        self, program: str, arguments: str, variables: dict[str, str] | None = None
    ) -> subprocess.CompletedProcess[str]:
        command = [self.folder.absolute() / program, "-m", self.gguf.absolute(), "-t", self.threads]
        # ik_llama.cpp leaves a log in its working directory.
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run(
                [*map(str, command), *arguments.split()],
                cwd=folder,
                env=os.environ | (variables or {}),
                capture_output=True,
                text=True,
                errors="replace",
                timeout=client.TIMEOUT_SECONDS,
            )
        if done.returncode:
            raise _failure(done)
        return done


class LlamaCpp(Programs):
    """llama.cpp with its defaults. Each workload mirrors the method of `Client` of that name."""

    def prefill(self) -> float:
        return self._single(prompt_tokens=client.PREFILL_TOKENS, new_tokens=0)

    def decode_one(self) -> float:
        return self._single(prompt_tokens=0, new_tokens=client.SINGLE_STREAM_TOKENS)

    def decode_many(self) -> float:
        return self.batched(client.STREAM_PROMPT_TOKENS, client.STREAMS).decode

    def batched(self, prompt_tokens: int, streams: int) -> BatchRates:
        sizes = _batch_sizes(prompt_tokens, streams)
        record = self._record("llama-batched-bench", f"{sizes} --output-format jsonl")
        return BatchRates(record["speed_pp"], record["speed_tg"])

    def _single(self, prompt_tokens: int, new_tokens: int) -> float:
        arguments = f"-p {prompt_tokens} -n {new_tokens} -r 1 -o jsonl"
        return self._record("llama-bench", arguments)["avg_ts"]

    def _record(self, program: str, arguments: str) -> dict[str, float]:
        done = self._run(program, arguments)
        records = [line for line in done.stdout.splitlines() if line.startswith("{")]
        if not records:
            raise _failure(done)
        return dict(json.loads(records[-1]))


class IkLlamaCpp(Programs):
    """ik_llama.cpp, with its weights repacked as they load and held in huge pages."""

    def workload_rates(self) -> WorkloadRates:
        """Time each workload once. Prefill and one stream share one loading of the model."""
        prefill, decode_one = self._single()
        many = self.batched(client.STREAM_PROMPT_TOKENS, client.STREAMS)
        return WorkloadRates(prefill, decode_one, many.decode)

    def first_token(self) -> None:
        """Load the model, and make one token."""
        self._run("llama-bench", "-p 0 -n 1 -rtr 1 -r 1", HUGE_PAGES)

    def _single(self) -> tuple[float, float]:
        sizes = f"-p {client.PREFILL_TOKENS} -n {client.SINGLE_STREAM_TOKENS}"
        done = self._run("llama-bench", f"{sizes} -rtr 1 -r 1 -o json", HUGE_PAGES)
        # The loader writes lines of its own among the JSON, so each field is found by its name.
        lines = (line.strip().rstrip(",").partition(": ") for line in done.stdout.splitlines())
        rates = [float(value) for name, _, value in lines if name == '"avg_ts"']
        if len(rates) != 2:
            raise _failure(done)
        return rates[0], rates[1]

    def batched(self, prompt_tokens: int, streams: int) -> BatchRates:
        # Its flash attention aborts with many sequences.
        flags = f"{_batch_sizes(prompt_tokens, streams)} -rtr -fa {'off' if streams > 1 else 'on'}"
        done = self._run("llama-batched-bench", flags, HUGE_PAGES)
        # The result is a Markdown table in the log: the titles, a rule, and one row.
        table = [
            [cell.strip() for cell in line.split("|")]
            for line in done.stderr.splitlines()
            if line.startswith("|")
        ]
        if len(table) != 3 or "S_TG t/s" not in table[0]:
            raise _failure(done)
        row = dict(zip(table[0], table[2], strict=True))
        return BatchRates(float(row["S_PP t/s"]), float(row["S_TG t/s"]))


def _batch_sizes(prompt_tokens: int, streams: int) -> str:
    context = max(BATCH_CONTEXT, streams * (prompt_tokens + client.STREAM_TOKENS))
    return f"-c {context} -npp {prompt_tokens} -ntg {client.STREAM_TOKENS} -npl {streams}"


def _failure(done: subprocess.CompletedProcess[str]) -> BenchError:
    problem = f"failed with status {done.returncode}" if done.returncode else "printed no result"
    return BenchError(f"{done.args[0]} {problem}: {done.stderr[-500:]}")
