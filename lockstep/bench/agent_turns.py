"""Times what a server adds to each turn of an agent, whose chat is long and has many tools."""

import itertools
import json
import tempfile
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from lockstep.bench.client import GREEDY, OPENINGS, Client
from lockstep.bench.context import BenchContext
from lockstep.bench.front_end import ONE_LAYER
from lockstep.bench.report import Row, Table
from lockstep.bench.server import ON_CPU
from lockstep.bench.synthetic import write_random
from lockstep.bench.trials import Trials, interleaved, ratios
from lockstep.model.loading import hub

CHAT_BYTES, TOOLS = 100_000, 100
CONTEXT = 1 << 17
AS_IDS = "The same prompt as token ids"


def agent_table(bench: BenchContext) -> Table:
    """Serve one layer with the model's tokenizer. All but each turn's last message is cached."""
    with tempfile.TemporaryDirectory() as folder, bench.stack:
        tokenizer = AutoTokenizer.from_pretrained(hub.fetch_config_files(bench.model))
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": CONTEXT}
        write_random(Path(folder), ONE_LAYER | sizes, fp8=False)
        tokenizer.save_pretrained(folder)
        client = bench.client(f"{ON_CPU} --max-seq-len {CONTEXT} --max-num-seqs 1", model=folder)
        agent = _Agent(client)
        trials: Trials = {
            ("A chat", ""): partial(agent.as_chat, "auto"),
            ("A chat that requires a call", ""): partial(agent.as_chat, "required"),
            (AS_IDS, ""): agent.as_ids,
        }
        interleaved(trials, 1)  # This fills the caches of prefixes and grammars.
        times = interleaved(trials, bench.runs)
    rows: list[Row] = [
        {"Request": name, "Milliseconds": ours, "Against ids": ratios(ours, times[AS_IDS, ""])}
        for (name, _), ours in times.items()
    ]
    title = f"The first token of a turn, after {CHAT_BYTES // 1000} kB of chat with {TOOLS} tools."
    return Table(title, rows)


class _Agent:
    """Each method takes a turn, and returns the milliseconds to its first token."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._turns = itertools.count()
        text = " ".join(OPENINGS)
        self._history = [
            {"role": role, "content": f"{number}. {text}"}
            for number in range(CHAT_BYTES // (2 * len(text)))
            for role in ("user", "assistant")
        ]
        self._tools = [_tool(number) for number in range(TOOLS)]

    def as_chat(self, tool_choice: str) -> float:
        return self._first_token("chat/completions", self._chat() | {"tool_choice": tool_choice})

    def as_ids(self) -> float:
        prompt = json.loads(self._client.post("/tokenize", self._chat()))["tokens"]
        return self._first_token("completions", {"prompt": prompt})

    def _chat(self) -> dict[str, object]:
        question = {"role": "user", "content": f"Go on with step {next(self._turns)}."}
        return {"messages": [*self._history, question], "tools": self._tools}

    def _first_token(self, route: str, body: dict[str, object]) -> float:
        stream = self._client.timed_request(f"/v1/{route}", body | GREEDY | {"max_tokens": 2})
        return 1000 * (stream.arrivals[0] - stream.sent)


def _tool(number: int) -> dict[str, object]:
    fields = {
        "path": {"type": "string", "description": OPENINGS[number % len(OPENINGS)]},
        f"limit_{number}": {"type": "integer"},
        "mode": {"enum": ["read", "write"]},
    }
    parameters = {"type": "object", "properties": fields, "required": ["path"]}
    return {"type": "function", "function": {"name": f"tool_{number}", "parameters": parameters}}
