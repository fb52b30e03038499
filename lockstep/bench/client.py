"""The benchmark's HTTP client, and the workloads that it times from its end of the connection."""

import itertools
import json
import statistics
import time
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

PREFILL_TOKENS = 512
# The tokens that are decoded when one stream runs alone.
SINGLE_STREAM_TOKENS = 64
# The concurrent workload: its streams, each one's prompt, and the tokens that each decodes.
STREAMS = 16
STREAM_PROMPT_TOKENS = 128
STREAM_TOKENS = 32
SHORT_PROMPT_TOKENS = 16
CHAT_TOKENS = 100
# The workload in which prompts arrive: its streams, the tokens that each decodes, the steps that
# they take between two prompts, and the last tokens, during which no new prompt is sent.
BUSY_STREAMS = 4
BUSY_STREAM_TOKENS = 160
QUIET_STEPS = 24
CLOSING_TOKENS = 40
MAX_PROMPTS_PER_REQUEST = 128
TIMEOUT_SECONDS = 1800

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
    """The benchmark cannot go on. The message is for the user."""


class NoOverlap(BenchError):
    """Streams that were to decode together never did so at the same time."""


@dataclass
class Stream:
    """One streamed reply, with the times at which it was requested and arrived."""

    sent: float
    tokens: list[int]
    # One for each token. A chunk's share a time: those of a step, or of several if the server's
    # front end had fallen behind.
    arrivals: list[float]

    @property
    def chunk_times(self) -> list[float]:
        return sorted(set(self.arrivals))


class WorkloadRates(NamedTuple):
    """An engine's tokens a second in one run, by the name of the workload's method."""

    prefill: float
    decode_one: float
    decode_many: float


class BatchRates(NamedTuple):
    """The tokens a second of streams that start together."""

    prefill: float
    decode: float


class Client:
    """Runs workloads on one server. Unless a method says otherwise, it returns tokens a second."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._api_key = api_key
        self.url = url.rstrip("/").removesuffix("/v1")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._rotations = itertools.count()

    def generate_prompts(self) -> list[list[int]]:
        """Have the model write one prompt of natural text for each stream."""
        with ThreadPoolExecutor(STREAMS) as pool:
            streams = pool.map(
                lambda text: self._complete(text, STREAM_PROMPT_TOKENS, SAMPLED), OPENINGS
            )
            return [stream.tokens for stream in streams]

    def prefill(self, prompts: list[list[int]]) -> float:
        """Time one prompt, up to its first token."""
        stream = self._first_token(prompts)
        return PREFILL_TOKENS / (stream.arrivals[0] - stream.sent)

    def decode_one(self, prompts: list[list[int]]) -> float:
        """Time the decoding of one stream."""
        prompt = self._uncached(prompts)[0][:SHORT_PROMPT_TOKENS]
        return self._together([prompt], SINGLE_STREAM_TOKENS + 1).decode

    def decode_many(self, prompts: list[list[int]]) -> float:
        """Time the decoding of all the prompts at once."""
        return self.decode_all(self._uncached(prompts))

    def workload_rates(self, prompts: list[list[int]]) -> WorkloadRates:
        """Time each workload once. The short ones come last, next to those of the next engine."""
        decode_many = self.decode_many(prompts)
        return WorkloadRates(self.prefill(prompts), self.decode_one(prompts), decode_many)

    def decode_with(
        self, sampling: dict[str, object], streams: int, prompts: list[list[int]]
    ) -> float:
        """Time the decoding of that many streams with the given sampling parameters.

        The prompts are cut short, so that the runs to be compared follow each other closely.
        """
        short = [prompt[:SHORT_PROMPT_TOKENS] for prompt in prompts[:streams]]
        return self._together(short, STREAM_TOKENS, sampling).decode

    def step_rate(self, prompt: list[int]) -> float:
        """Return one stream's steps a second, however many tokens each step yields."""
        return 1 / statistics.fmean(chunk_gaps([self._complete(prompt, STREAM_TOKENS)]))

    def token_times(self, tokens: int) -> list[float]:
        """Return when each chunk of one stream arrives."""
        return self._complete([1], tokens).chunk_times

    def batched(self, texts: list[list[int]], prompt_tokens: int, streams: int) -> BatchRates:
        """Time streams that start together, each with another prompt made from the texts."""
        prompts: list[list[int]] = []
        while len(prompts) < streams:
            prompts += joined_prompts(self._uncached(texts), prompt_tokens)
        # The first streams decode while the last are still in prefill.
        return self._together(prompts[:streams], STREAM_TOKENS + 1 + streams // 4)

    def prefill_all(self, prompts: list[list[int]]) -> float:
        """Send all the prompts at once, and time them up to the last one's first token."""
        return _prefill_rate(prompts, self._complete_all(prompts, 1))

    def decode_all(self, prompts: list[list[int]]) -> float:
        """Time the decoding of all the prompts at once. The server may have them cached."""
        return self._together(prompts, STREAM_TOKENS + 4).decode

    def closed_loop(self, prompts: list[list[int]], clients: int, requests: int) -> list[Stream]:
        """Send requests from several clients, each of which waits for a reply before its next."""
        queue = [self._uncached(prompts)[0] for _ in range(requests)]
        # The answers differ in length, so that the clients do not stay in step.
        lengths = [
            SINGLE_STREAM_TOKENS // 2 + number * 7 % SINGLE_STREAM_TOKENS
            for number in range(requests)
        ]
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(self._complete, queue, lengths))

    def decode_while_prompts_arrive(
        self, prompts: list[list[int]]
    ) -> tuple[list[Stream], list[Stream]]:
        """Return a few streams that decode, and the requests of the prompts that come meanwhile.

        Each prompt is sent QUIET_STEPS steps after the last one's answer. Without that pause every
        step would hold a prompt, and the median gap would be as long as the longest.
        """
        first, *others = (p[:SHORT_PROMPT_TOKENS] for p in self._uncached(prompts)[:BUSY_STREAMS])
        arrived: list[Future[Stream]] = []
        quiet_steps = 0

        def pace(stream: Stream) -> None:
            nonlocal quiet_steps
            quiet_steps = 0 if arrived and not arrived[-1].done() else quiet_steps + 1
            ending = len(stream.tokens) > BUSY_STREAM_TOKENS - CLOSING_TOKENS
            if not arrived if ending else quiet_steps >= QUIET_STEPS:
                arrived.append(pool.submit(self._first_token, prompts))
                quiet_steps = 0

        with ThreadPoolExecutor(BUSY_STREAMS) as pool:
            decoding = [pool.submit(self._complete, each, BUSY_STREAM_TOKENS) for each in others]
            pacer = self._complete(first, BUSY_STREAM_TOKENS, after_step=pace)
        return [pacer, *(each.result() for each in decoding)], [each.result() for each in arrived]

    def chat(self, text: str) -> Stream:
        """Stream the greedy answer to one chat message."""
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": CHAT_TOKENS}
        return self.timed_request("/v1/chat/completions", body | GREEDY)

    def logprobs(self, text: str) -> list[float]:
        """Return the log-probabilities of the text's first tokens."""
        with self._open("/tokenize", {"prompt": text[: 8 * PREFILL_TOKENS]}) as response:
            prompt = json.load(response)["tokens"][:PREFILL_TOKENS]
        body = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
        with self._open("/v1/completions", body) as response:
            return list(json.load(response)["choices"][0]["logprobs"]["token_logprobs"][1:])

    def metric_increases(self, prompts: list[list[int]], batch: int) -> dict[str, float]:
        """Return how much each metric rises over a few steps in which `batch` sequences decode."""
        text = list(itertools.chain(*prompts))
        short_prompts = [text[7 * n : 7 * n + 4] for n in range(batch)]
        body = GREEDY | {"max_tokens": 500, "ignore_eos": True, "stream": True}
        with ExitStack() as stack:
            for first in range(0, batch, MAX_PROMPTS_PER_REQUEST):
                group = short_prompts[first : first + MAX_PROMPTS_PER_REQUEST]
                last = stack.enter_context(self._open("/v1/completions", body | {"prompt": group}))
            # Once the last request decodes, all do. Each step gives each of its prompts one event.
            events = (line for line in last if line.startswith(b"data: {"))

            def metrics_after(steps: int) -> dict[str, float]:
                list(itertools.islice(events, steps * len(group)))
                return self.metrics()

            before = metrics_after(3)
            after = metrics_after(max(SINGLE_STREAM_TOKENS // batch, 12))
        return {name: value - before[name] for name, value in after.items()}

    def metrics(self) -> dict[str, float]:
        """Read the server's metrics by name, without the prefix.

        Samples are summed over their labels, except `phase`, which is added to the name.
        """
        values: dict[str, float] = defaultdict(float)
        for family in text_string_to_metric_families(self.get("/metrics").decode()):
            for name, labels, value, *_ in family.samples:
                key = f"{name.removeprefix('lockstep:')} {labels.get('phase', '')}".strip()
                values[key] += value
        return values

    def get(self, route: str) -> bytes:
        with self._open(route, None) as response:
            return response.read()

    def post(self, route: str, body: object) -> bytes:
        with self._open(route, body) as response:
            return response.read()

    def stream(
        self, prompt: list[int], max_tokens: int, after_step: Callable[[Stream], None]
    ) -> Stream:
        return self._complete(prompt, max_tokens, after_step=after_step)

    @contextmanager
    def _open(self, route: str, body: object) -> Iterator[IO[bytes]]:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + route, data, {"content-type": "application/json"}
        )
        if self._api_key:
            request.add_unredirected_header("authorization", f"Bearer {self._api_key}")
        try:
            with self._opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                yield response
        except urllib.error.HTTPError as error:
            if error.code == 401:
                problem = "refused the API key" if self._api_key else "needs an API key"
                raise BenchError(
                    f"the server {problem}: give --api-key, or set LOCKSTEP_API_KEY"
                ) from None
            raise BenchError(f"the server answered {error.code}: {error.read(300)!r}") from None

    def _together(
        self, prompts: list[list[int]], max_tokens: int, sampling: dict[str, object] = GREEDY
    ) -> BatchRates:

        def rates(tokens: int) -> BatchRates:
            streams = self._complete_all(prompts, tokens, sampling)
            return BatchRates(_prefill_rate(prompts, streams), decode_rate(streams))

        try:
            return rates(max_tokens)
        except NoOverlap:
            # A very small model can end one stream before another begins, so it gets longer ones.
            return rates(16 * max_tokens)

    def _complete_all(
        self, prompts: list[list[int]], max_tokens: int, sampling: dict[str, object] = GREEDY
    ) -> list[Stream]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda each: self._complete(each, max_tokens, sampling), prompts))

    def _first_token(self, prompts: list[list[int]]) -> Stream:
        """Ask for one token after a prompt of PREFILL_TOKENS."""
        return self._complete(list(itertools.chain(*self._uncached(prompts)))[:PREFILL_TOKENS], 1)

    def _uncached(self, prompts: list[list[int]]) -> list[list[int]]:
        """Rotate the list and each prompt in it, so that the server has seen no prefix before."""
        rotation = next(self._rotations)
        shift, first = rotation % STREAM_PROMPT_TOKENS, rotation % len(prompts)
        return [p[shift:] + p[:shift] for p in prompts[first:] + prompts[:first]]

    def _complete(
        self,
        prompt: str | list[int],
        max_tokens: int,
        sampling: dict[str, object] = GREEDY,
        after_step: Callable[[Stream], None] | None = None,
    ) -> Stream:
        body = {"prompt": prompt, "max_tokens": max_tokens, "seed": 0, "ignore_eos": True}
        return self.timed_request("/v1/completions", body | sampling, after_step)

    def timed_request(
        self,
        route: str,
        fields: dict[str, object],
        after_step: Callable[[Stream], None] | None = None,
    ) -> Stream:
        body = fields | {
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
                    if after_step:
                        after_step(stream)
                # A request for one token measures prefill, which a cache hit would falsify.
                details = (chunk.get("usage") or {}).get("prompt_tokens_details") or {}
                if body["max_tokens"] == 1 and details.get("cached_tokens"):
                    raise BenchError("the prompt was cached: use --no-enable-prefix-caching")
        return stream


def joined_prompts(texts: list[list[int]], length: int) -> list[list[int]]:
    """Make a prompt of that length from each text and those after it.

    Each leaves out its first token, so that it is not cached even where the texts are.
    """
    rotations = (itertools.chain(*texts[n:], *texts[:n]) for n in range(len(texts)))
    return [list(itertools.islice(itertools.cycle(each), 1, length + 1)) for each in rotations]


def _prefill_rate(prompts: list[list[int]], streams: list[Stream]) -> float:
    seconds = max(each.arrivals[0] for each in streams) - min(each.sent for each in streams)
    return sum(map(len, prompts)) / seconds


def chunk_gaps(streams: list[Stream]) -> list[float]:
    """Return the times between each stream's chunks."""
    gaps = [b - a for stream in streams for a, b in itertools.pairwise(stream.chunk_times)]
    if not gaps:
        raise BenchError("each answer came in one chunk: use a larger model")
    return gaps


def decode_rate(streams: list[Stream]) -> float:
    """Return the streams' total tokens a second, over the time in which all of them decode.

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
