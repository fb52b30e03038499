"""The `receipts` suite: what a receipt costs its answer, and how soon it is verified."""

import json
import time
from functools import partial

from lockstep.bench.client import SAMPLED, SHORT_PROMPT_TOKENS, BenchError, Client
from lockstep.bench.context import BenchContext
from lockstep.bench.report import Row, Table
from lockstep.bench.trials import Trials, interleaved, ratios

ANSWER_TOKENS = 500


def receipts_suite(bench: BenchContext) -> list[Table]:
    """Generate one answer with and without a receipt, and verify it, all through HTTP."""
    client = bench.client()
    prompt = bench.prompts(client)[0][:SHORT_PROMPT_TOKENS]
    plain = SAMPLED | {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "seed": 0}
    asking = plain | {"receipt": True}
    reply = json.loads(client.post("/v1/completions", asking))
    trials: Trials = {
        ("generate", "plain"): partial(_seconds, client, "/v1/completions", plain),
        ("generate", "receipt"): partial(_seconds, client, "/v1/completions", asking),
        ("verify", "receipt"): partial(_seconds, client, "/v1/verify", reply),
    }
    without, generating, verifying = interleaved(trials, bench.runs).values()
    row: Row = {
        "Generating, s": without,
        "With a receipt, over that": ratios(generating, without),
        "Verifying, s": verifying,
        "Generating over verifying": ratios(without, verifying),
    }
    return [Table(f"One sampled answer of {ANSWER_TOKENS} tokens.", [row])]


def _seconds(client: Client, route: str, body: object) -> float:
    began, answer = time.perf_counter(), json.loads(client.post(route, body))
    if answer.get("verified") is False:
        raise BenchError(f"a receipt was not verified: {answer['results'][0]['message']}")
    return time.perf_counter() - began
