"""What every suite is given: the benchmark's arguments, and a way to start servers."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from lockstep.bench.client import Client
from lockstep.bench.llama_cpp import IkLlamaCpp, LlamaCpp
from lockstep.bench.server import BASELINE_FLAGS, Server, run_server


@dataclass
class BenchContext:
    """The context in which the suites run."""

    model: str
    threads: int  # For all of a server's ranks together.
    runs: int
    url: str | None  # A running server to measure, instead of starting one.
    llama_cpp: LlamaCpp | None
    llama_cpp_q8: LlamaCpp | None
    api_key: str | None = None  # For the server at `url`.
    # By the value of --quantization that its GGUF is set against.
    ik_llama_cpp: dict[str | None, IkLlamaCpp] = field(default_factory=dict)
    vllm: Path | None = None  # The virtual environment that holds vLLM.
    formats: list[str] | None = None  # The weight formats of the `limit` suite.
    packed_dir: Path | None = None  # Keeps the packed copies of the model between benchmarks.
    contexts: Sequence[int] = ()  # The prompts' lengths in the `long` suite.
    # Holds a suite's servers and temporary files, and is closed after each suite.
    stack: ExitStack = field(default_factory=ExitStack)
    _prompts: list[list[int]] = field(default_factory=list)

    def server(
        self, options: str = BASELINE_FLAGS, ranks: int = 1, model: str | None = None
    ) -> Server:
        """Start a server that runs until `stack` is closed."""
        threads = max(self.threads // ranks, 1)
        return self.stack.enter_context(run_server(model or self.model, ranks, threads, options))

    def client(
        self, options: str = BASELINE_FLAGS, ranks: int = 1, model: str | None = None
    ) -> Client:
        """Return a client of the server at `url` if there is one, or else of a new server."""
        return Client(self.url or self.server(options, ranks, model).url, self.api_key)

    def prompts(self, client: Client) -> list[list[int]]:
        """Return the prompts that all suites share. The first call has the model write them."""
        self._prompts = self._prompts or client.generate_prompts()
        return self._prompts
