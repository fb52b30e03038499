"""The `resume` suite: kills and freezes ranks under a mixed load, and compares every answer.

Two ranks serve a tiny GLM with random weights and its MTP module. Each fault strikes a random rank
at a random moment, while all the requests are open.
"""

import json
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from tqdm import trange

from lockstep.bench.client import SCHEMA, TIMEOUT_SECONDS, BenchError, Client
from lockstep.bench.context import BenchContext
from lockstep.bench.report import Row, Table
from lockstep.bench.server import ON_CPU
from lockstep.bench.shapes import TINY_SHAPES
from lockstep.bench.synthetic import write_random

RANKS = 2
FAULTS_PER_RUN = 20
FAULTS = {"Killed": psutil.Process.kill, "Frozen": psutil.Process.suspend}
TOKENS = 120
TEMPLATE = "{{messages[-1].content}}<think>"
TOOL = {
    "type": "function",
    "function": {
        "name": "dial",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"number": {"type": "string", "pattern": f"^[0-9]{{{TOKENS // 2}}}$"}},
            "required": ["number"],
        },
    },
}
CHAT = {"messages": [{"role": "user", "content": "Call."}], "max_tokens": 3 * TOKENS}
TEXT = {"prompt": "The harbour froze early that winter", "ignore_eos": True}
UNSEEDED = TEXT | {"seed": None, "logprobs": 0}
LOAD: list[dict[str, Any]] = [
    TEXT | {"temperature": 0, "stream": True},
    TEXT | {"n": 3, "top_p": 0.9, "logprobs": 2},
    TEXT | {"presence_penalty": 1, "repetition_penalty": 1.2, "stream": True},
    TEXT | {"prompt": "A long prompt. " * 40, "temperature": 0, "prompt_logprobs": 1},
    TEXT | SCHEMA | {"temperature": 1, "ignore_eos": False},
    CHAT | {"tools": [TOOL], "tool_choice": TOOL, "thinking_token_budget": TOKENS // 2},
    CHAT | {"min_thinking_tokens": TOKENS, "max_tokens": TOKENS, "stream": True},
    UNSEEDED,
]


def resume_suite(bench: BenchContext) -> list[Table]:
    """Cause 20 faults for each run, all on one server."""
    folder = Path(bench.stack.enter_context(tempfile.TemporaryDirectory()))
    shape = TINY_SHAPES["glm4_moe"] | {"model_type": "glm4_moe", "max_position_embeddings": 2048}
    write_random(folder, shape, fp8=False, with_mtp=True, markers=("<think>", "</think>"))
    count, rng = FAULTS_PER_RUN * bench.runs, random.Random(0)
    options = f"{ON_CPU} --max-restarts {count} --step-timeout 2 --flight-dir {folder}/flights"
    options += f" --chat-template {TEMPLATE} --tool-call-parser hermes --max-prefill-tokens 64"
    server = bench.server(options, RANKS, str(folder))
    client, pool = Client(server.url), bench.stack.enter_context(ThreadPoolExecutor(len(LOAD)))
    expected = [_answer(client, body) for body in LOAD]

    totals = {(fault, rank): Counter[str]() for fault in FAULTS for rank in range(RANKS)}
    for number in trange(count, desc="Faults", unit="fault", disable=None):
        fault, rank = rng.choice(list(totals))
        before, process = client.metrics(), server.rank(rank)
        answers = [pool.submit(_answer, client, body) for body in LOAD]
        _wait_for(client, "steps_total", before["steps_total"] + rng.randint(1, TOKENS // 3))
        FAULTS[fault](process)
        _wait_for(client, "restarts_total", number + 1)
        equal = sum(each.result() == wanted for each, wanted in zip(answers, expected, strict=True))
        _answer(client, TEXT | {"max_tokens": 1})  # This waits for the ranks, if no other did.
        resumed = client.metrics()["resumed_requests_total"] - before["resumed_requests_total"]
        totals[fault, rank].update(
            {"Faults": 1, "Answers": len(LOAD), "Equal": equal, "Choices resumed": int(resumed)}
        )
    rows: list[Row] = [
        {"Fault": f"{fault}, rank {rank}", **own} for (fault, rank), own in totals.items() if own
    ]
    rows.append(
        {
            "Fault": "All",
            **{key: sum(own[key] for own in totals.values()) for key in list(rows[0])[1:]},
        }
    )
    return [Table("Answers that equal the undisturbed ones, after a restart of the ranks.", rows)]


def _answer(client: Client, fields: dict[str, Any]) -> object:
    """Return what must not depend on a restart. For a request that fails, that is its error."""
    route = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    body = {"max_tokens": TOKENS, "seed": 1, "return_token_ids": True} | fields
    try:
        reply = client.post(route, body).decode()
    except BenchError as error:
        return error
    if body.get("stream"):
        chunks = (json.loads(line[6:]) for line in reply.split("\n") if line[:7] == "data: {")
        return [
            token for each in chunks for c in each.get("choices", ()) for token in c["token_ids"]
        ]
    choices = json.loads(reply)["choices"]
    for call in choices[0].get("message", {}).get("tool_calls", ()):
        del call["id"]
    return _is_consistent(client, choices[0]) if fields is UNSEEDED else choices


def _is_consistent(client: Client, choice: dict[str, Any]) -> bool:
    """An unseeded answer has nothing to equal, but its scores show a lost or doubled token."""
    prompt = json.loads(client.post("/tokenize", {"prompt": TEXT["prompt"]}))["tokens"]
    body = {"prompt": prompt + choice["token_ids"], "max_tokens": 0, "echo": True, "logprobs": 0}
    scored = json.loads(client.post("/v1/completions", body))["choices"][0]["logprobs"]
    return bool(scored["token_logprobs"][-TOKENS:] == choice["logprobs"]["token_logprobs"])


def _wait_for(client: Client, metric: str, value: float) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while client.metrics()[metric] < value:
        if time.monotonic() > deadline:
            raise BenchError(f"{metric} did not reach {value:g}")
        time.sleep(0.01)
