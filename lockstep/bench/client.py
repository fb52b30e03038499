"""Workloads, timed at the client's end of the HTTP connection."""

import itertools
import json
import time
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO

from prometheus_client.parser import text_string_to_metric_families

PREFILL_TOKENS = 512
SINGLE_TOKENS = 64
STREAMS = 16
STREAM_PROMPT_TOKENS = 128
STREAM_TOKENS = 32
LONG_TOKENS = 5120
CHAT_TOKENS = 100
MAX_PROMPTS = 128  # In one request.
PATIENCE_SECONDS = 1800

_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "bio": {"type": "string"},
    },
    "required": ["name", "age", "bio"],
    "additionalProperties": False,
}
GREEDY: dict[str, object] = {"temperature": 0}
SAMPLED: dict[str, object] = {"temperature": 0.8, "top_p": 0.95}
SCHEMA = GREEDY | {
    "structured_outputs": {"json": {"type": "array", "items": _PERSON, "minItems": 9}}
}

# The model continues each of these to make the prompts. Random ids, or one text many times, would
# use the experts far less evenly than real traffic does.
OPENINGS = (
    "The harbour froze early that winter, and the fishermen",
    "To make a good risotto, begin by warming the stock",
    "A hash table resolves collisions in one of two ways:",
    "The committee met on Tuesday to review the budget for",
    "Photosynthesis begins when a molecule of chlorophyll",
    "In the second half the visitors changed their formation and",
    "The tenant shall give written notice no later than",
    "Die Stadt liegt am Ufer eines breiten Flusses, und",
    "After the fall of Constantinople, many scholars",
    "Let f be a continuous function on a closed interval. Then",
    "The patient arrived with a fever and a persistent cough, so",
    "Dear neighbours, the street will be closed next weekend because",
    "La cosecha de este año fue mejor de lo esperado, aunque",
    "Bond yields rose sharply after the central bank",
    "The symphony opens with a slow theme in the cellos, which",
    "Before you set out on the ridge walk, check the weather and",
)


class BenchError(Exception):
    pass


class NoOverlap(BenchError):
    pass


@dataclass
class Stream:
    sent: float
    tokens: list[int]
    arrivals: list[float]  # One for each token.


class Client:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._turns = itertools.count()

    def write_prompts(self) -> list[list[int]]:
        with ThreadPoolExecutor(STREAMS) as pool:
            streams = pool.map(
                lambda text: self._stream(text, STREAM_PROMPT_TOKENS, SAMPLED), OPENINGS
            )
            return [stream.tokens for stream in streams]

    def prefill(self, prompts: list[list[int]]) -> float:
        prompt = list(itertools.chain(*self._fresh(prompts)))[:PREFILL_TOKENS]
        stream = self._stream(prompt, 1)
        return len(prompt) / (stream.arrivals[0] - stream.sent)

    def decode_one(self, prompts: list[list[int]]) -> float:
        return _rate([self._stream(self._fresh(prompts)[0][:16], SINGLE_TOKENS + 1)])

    def decode_many(self, prompts: list[list[int]]) -> float:
        return self._together(self._fresh(prompts), STREAM_TOKENS + 4, GREEDY)

    def decode_as(self, picking: dict[str, object], count: int, prompts: list[list[int]]) -> float:
        """Short prompts, so that the runs to be compared follow each other closely."""
        return self._together([prompt[:16] for prompt in prompts[:count]], STREAM_TOKENS, picking)

    def steps(self, prompt: list[int]) -> float:
        """A second, for one stream."""
        times = sorted(set(self._stream(prompt, STREAM_TOKENS).arrivals))
        return (len(times) - 1) / (times[-1] - times[0])

    def long_context(self, prompts: list[list[int]]) -> tuple[float, float]:
        """The rates of prefill, and of decoding after it."""
        text = itertools.cycle(itertools.chain(*self._fresh(prompts)))
        stream = self._stream(list(itertools.islice(text, LONG_TOKENS)), STREAM_TOKENS + 1)
        return LONG_TOKENS / (stream.arrivals[0] - stream.sent), _rate([stream])

    def in_turns(self, prompts: list[list[int]], clients: int, requests: int) -> list[Stream]:
        """Answers differ in length, so that the clients do not stay in step."""
        asked = [self._fresh(prompts)[0] for _ in range(requests)]
        counts = [SINGLE_TOKENS // 2 + number * 7 % SINGLE_TOKENS for number in range(requests)]
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(self._stream, asked, counts))

    def chat(self, text: str) -> Stream:
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": CHAT_TOKENS}
        return self._timed("/v1/chat/completions", body | GREEDY)

    def logprobs(self, text: str) -> list[float]:
        """Of the text's first tokens."""
        with self._open("/tokenize", {"prompt": text[: 8 * PREFILL_TOKENS]}) as response:
            prompt = json.load(response)["tokens"][:PREFILL_TOKENS]
        body = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
        with self._open("/v1/completions", body) as response:
            return list(json.load(response)["choices"][0]["logprobs"]["token_logprobs"][1:])

    def counted(self, prompts: list[list[int]], batch: int) -> dict[str, float]:
        """What the counters rise by in a few steps with that many sequences decoding."""
        text = list(itertools.chain(*prompts))
        texts = [text[7 * n : 7 * n + 4] for n in range(batch)]
        body = GREEDY | {"max_tokens": 500, "ignore_eos": True, "stream": True}
        with ExitStack() as stack:
            for first in range(0, batch, MAX_PROMPTS):
                some = texts[first : first + MAX_PROMPTS]
                last = stack.enter_context(self._open("/v1/completions", body | {"prompt": some}))
            events, readings = (line for line in last if line.startswith(b"data: {")), []
            for steps in (3, max(SINGLE_TOKENS // batch, 12)):
                list(itertools.islice(events, steps * len(some)))
                readings.append(self.metrics())
        return {name: value - readings[0][name] for name, value in readings[1].items()}

    def metrics(self) -> dict[str, float]:
        """By name, summed over labels. A phase follows its name."""
        values: dict[str, float] = defaultdict(float)
        for family in text_string_to_metric_families(self.get("/metrics").decode()):
            for name, labels, value, *_ in family.samples:
                values[f"{name.removeprefix('lockstep:')} {labels.get('phase', '')}".strip()] += (
                    value
                )
        return values

    def get(self, route: str) -> bytes:
        with self._open(route, None) as response:
            return response.read()

    @contextmanager
    def _open(self, route: str, body: object) -> Iterator[IO[bytes]]:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self._url + route, data, {"content-type": "application/json"}
        )
        try:
            with self._opener.open(request, timeout=PATIENCE_SECONDS) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise BenchError(f"the server answered {error.code}: {error.read(300)!r}") from None

    def _together(self, prompts: list[list[int]], count: int, picking: dict[str, object]) -> float:
        """A very small model can end one stream before another begins, and gets longer ones."""

        def rate(tokens: int) -> float:
            with ThreadPoolExecutor(len(prompts)) as pool:
                return _rate(list(pool.map(lambda p: self._stream(p, tokens, picking), prompts)))

        try:
            return rate(count)
        except NoOverlap:
            return rate(16 * count)

    def _fresh(self, prompts: list[list[int]]) -> list[list[int]]:
        """The prompts in another order and rotation, so that no prefix has been seen before."""
        turn = next(self._turns)
        shift, first = turn % STREAM_PROMPT_TOKENS, turn % len(prompts)
        return [p[shift:] + p[:shift] for p in prompts[first:] + prompts[:first]]

    def _stream(
        self, prompt: str | list[int], count: int, picking: dict[str, object] = GREEDY
    ) -> Stream:
        body = {"prompt": prompt, "max_tokens": count, "seed": 0, "ignore_eos": True}
        return self._timed("/v1/completions", body | picking)

    def _timed(self, route: str, asked: dict[str, object]) -> Stream:
        body = asked | {
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        stream = Stream(time.perf_counter(), [], [])
        with self._open(route, body) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                now, chunk = time.perf_counter(), json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise BenchError(chunk["error"]["message"])
                for choice in chunk["choices"]:
                    stream.tokens += choice["token_ids"]
                    stream.arrivals += [now] * len(choice["token_ids"])
                details = (chunk.get("usage") or {}).get("prompt_tokens_details") or {}
                if body["max_tokens"] == 1 and details.get("cached_tokens"):
                    raise BenchError("the prompt was cached: use --no-enable-prefix-caching")
        return stream


def _rate(streams: list[Stream]) -> float:
    """Tokens a second while all the streams are decoding.

    Each stream is timed between two of its own tokens, so the window's edges count no token twice
    or for free.
    """
    begin = max(stream.arrivals[0] for stream in streams)
    end = min(stream.arrivals[-1] for stream in streams)
    rate = 0.0
    for stream in streams:
        inside = [arrival for arrival in stream.arrivals if begin <= arrival <= end]
        if len(set(inside)) < 2:
            raise NoOverlap(f"the {len(streams)} streams never decoded at the same time")
        rate += sum(arrival > inside[0] for arrival in inside) / (inside[-1] - inside[0])
    return rate
