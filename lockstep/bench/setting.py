"""What every suite is given: the model, the cores, the peers, and servers on demand."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from lockstep.bench.client import Client
from lockstep.bench.llama_cpp import LlamaCpp
from lockstep.bench.server import PLAIN, Server, started


@dataclass
class Setting:
    model: str
    threads: int
    runs: int
    url: str | None
    peer: LlamaCpp | None
    q8_peer: LlamaCpp | None
    stack: ExitStack = field(default_factory=ExitStack)  # It is closed after each suite.
    _prompts: list[list[int]] = field(default_factory=list)

    def server(self, options: str = PLAIN, ranks: int = 1, model: str | None = None) -> Server:
        each = max(self.threads // ranks, 1)
        return self.stack.enter_context(started(model or self.model, ranks, each, options))

    def client(self, options: str = PLAIN, ranks: int = 1, model: str | None = None) -> Client:
        return Client(self.url or self.server(options, ranks, model).url)

    def prompts(self, client: Client) -> list[list[int]]:
        self._prompts = self._prompts or client.write_prompts()
        return self._prompts
