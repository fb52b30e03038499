"""Mixed requests on two real ranks, with too little cache and with clients that leave."""

import json
import random
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

import openai
import pytest
from msgspec.structs import replace

from lockstep.scheduler.request import Request, SamplingParams
from tests.support.processes import Server, alive, wait_for
from tests.support.rig import Rig, prompt

CLIENTS, PROMPTS, TOKENS, READINGS = 16, 150, 24, 5
OPTIONS = "--speculative mtp --num-drafts 2 --max-batch-size 8 --max-seq-len 256"
SAMPLINGS = {
    "greedy": SamplingParams(),
    "sampled": SamplingParams(0.8),
    "penalised": SamplingParams(1, 0.9, top_k=20, presence_penalty=0.5, repetition_penalty=1.2),
}
MAX_GROWTH = 8 << 20
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}


class Traffic:
    """Each method sends one kind of request for prompt `n`, and checks the answer."""

    def __init__(self, server, prompts, expected):
        self.server, self.prompts, self.expected = server, prompts, expected

    def greedy(self, n, count):
        assert self.server.tokens(self.prompts[n], count) == self.expected[f"greedy {n}"][:count]

    def streamed(self, n, count):
        chunks = self.server.complete(self.prompts[n], count, stream=True)
        tokens = [token for chunk in chunks for token in chunk.choices[0].token_ids]
        assert tokens == self.expected[f"greedy {n}"][:count]

    def sampled(self, n, count):
        tokens = self.server.tokens(self.prompts[n], count, temperature=0.8, seed=n)
        assert tokens == self.expected[f"sampled {n}"][:count]

    def penalised(self, n, count):
        extra = {"top_k": 20, "repetition_penalty": 1.2}
        settings = {"temperature": 1, "top_p": 0.9, "presence_penalty": 0.5, "seed": n}
        tokens = self.server.tokens(self.prompts[n], count, extra=extra, **settings)
        assert tokens == self.expected[f"penalised {n}"][:count]

    def two_choices_with_logprobs(self, n, count):
        for choice in self.server.complete(self.prompts[n], count, logprobs=2, n=2).choices:
            assert choice.token_ids == self.expected[f"greedy {n}"][:count]
            assert len(choice.logprobs.token_logprobs) == count

    def structured(self, n, count):
        schema = {"name": "a", "schema": SCHEMA | {"additionalProperties": False}}
        (choice,) = self.server.client.chat.completions.create(
            model=self.server.model,
            messages=[{"role": "user", "content": str(n)}],
            response_format={"type": "json_schema", "json_schema": schema},
            max_tokens=60,
        ).choices
        assert choice.finish_reason == "length" or json.loads(choice.message.content)["a"] in (1, 2)

    def refused(self, n, count):
        with pytest.raises(openai.BadRequestError):
            self.server.complete(*[([10**6], 1), ([3], 300), ([], 1)][n % 3])

    def left_mid_stream(self, n, count):
        with self.server.complete(self.prompts[n], 150, stream=True) as chunks:
            next(chunks)

    def left_at_once(self, n, count):
        body, url = json.dumps({"prompt": self.prompts[n], "max_tokens": 150}), self.server.url
        head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
        with socket.create_connection((urlsplit(url).hostname, urlsplit(url).port), 30) as client:
            client.sendall((head + body).encode())

    def send(self, seed):
        """Send one request of a random kind, and return that kind."""
        rng = random.Random(seed)
        kinds = ["greedy", "streamed", "sampled"] * 2 + [
            "penalised",
            "two_choices_with_logprobs",
            "structured",
            "refused",
        ]
        kind = rng.choice([*kinds, "left_mid_stream", "left_at_once"])
        getattr(self, kind)(rng.randrange(PROMPTS), rng.randint(1, TOKENS))
        return kind


def mixed_traffic(model, count, seed):
    """Send `count` requests, check that memory does not grow, and return the statistics."""
    rng = random.Random(seed)
    prefixes = [prompt(32, n) for n in range(5)]
    prompts = [rng.choice([[], *prefixes]) + prompt(rng.randint(1, 60), n) for n in range(PROMPTS)]
    requests = [
        Request(f"{name} {n}", tokens, TOKENS, sampling=replace(sampling, seed=n))
        for n, tokens in enumerate(prompts)
        for name, sampling in SAMPLINGS.items()
    ]
    rig = Rig(model, speculative="mtp")
    expected = {name: answer.tokens for name, answer in rig.run(requests, together=False).items()}
    cache_size = f"--kv-cache-memory-bytes {30 * rig.plan.sizes.inputs.block_bytes}"
    kinds, memory = Counter(), []
    with Server(model, f"{OPTIONS} {cache_size}") as server, ThreadPoolExecutor(CLIENTS) as pool:
        traffic = Traffic(server, prompts, expected)
        for part in range(READINGS):
            kinds += Counter(pool.map(traffic.send, range(seed + part, seed + count, READINGS)))
            wait_for(partial(_idle, server))
            server.track_descendants()
            memory.append(
                sum(_private_memory(process) for process in server.processes if alive(process))
            )
        counters = ("verdict_mismatches", "num_preemptions", "prefix_cache_hits", "steps")
        counts = {name: int(server.metric(f"{name}_total")) for name in counters}
        assert counts["verdict_mismatches"] == 0
        assert {event["level"] for event in server.events()} <= {"info"}
        assert memory[-1] - memory[1] < MAX_GROWTH, memory
        server.process.terminate()
        assert server.finish(30) == 0
    return dict(kinds) | counts | {"MB after each fifth": [round(size / 1e6, 1) for size in memory]}


def _idle(server):
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    return not any(map(server.metric, gauges))


def _private_memory(process):
    info = process.memory_info()
    return info.rss - info.shared
