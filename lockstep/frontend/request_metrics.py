"""Histograms of the requests' latencies and lengths."""

import itertools
import time
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.frontend.submission import Submission
from lockstep.scheduler.request import RequestOutput

SECONDS = [
    *(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)),
    1000.0,
]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
CHOICES = [1, 2, 5, 10, 20]
# Under vLLM's names the times have vLLM's buckets, since queries name a bucket by its bound, and
# add up the buckets of several servers.
VLLM_FIRST_TOKEN = [
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
]  # fmt: skip
VLLM_NEXT_TOKEN = [
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
]  # fmt: skip
VLLM_REQUEST = [
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
]  # fmt: skip
# Each histogram's description, its buckets, and its buckets under vLLM's name.
HISTOGRAMS: dict[str, tuple[str, Sequence[float], Sequence[float]]] = {
    "time_to_first_token_seconds":
        ("Time from submission to the first token.", SECONDS, VLLM_FIRST_TOKEN),
    "inter_token_latency_seconds":
        ("Time between a request's outputs in consecutive steps.", SECONDS, VLLM_NEXT_TOKEN),
    "request_time_per_output_token_seconds":
        ("Mean time for each token after the first.", SECONDS, VLLM_NEXT_TOKEN),
    "e2e_request_latency_seconds":
        ("Time from submission to the last token.", SECONDS, VLLM_REQUEST),
    "request_queue_time_seconds":
        ("Time from submission to the first step.", SECONDS, VLLM_REQUEST),
    "request_prefill_time_seconds":
        ("Time from the first step to the first token.", SECONDS, VLLM_REQUEST),
    "request_decode_time_seconds":
        ("Time from the first token to the last.", SECONDS, VLLM_REQUEST),
    "request_inference_time_seconds":
        ("Time from the first step to the last token.", SECONDS, VLLM_REQUEST),
    "request_prompt_tokens": ("A request's prompt tokens.", TOKENS, TOKENS),
    "request_prefill_kv_computed_tokens": ("Those of them that were not cached.", TOKENS, TOKENS),
    "request_generation_tokens": ("A request's generated tokens.", TOKENS, TOKENS),
    "request_params_max_tokens": ("The most tokens that a request could generate.", TOKENS, TOKENS),
    "request_max_num_generation_tokens": ("A prompt's longest choice, in tokens.", TOKENS, TOKENS),
    "request_params_n": ("The number of a prompt's choices.", CHOICES, CHOICES),
}  # fmt: skip


class Histogram:
    """Counts each value once, and reports the counts in either of two sets of buckets."""

    def __init__(self, text: str, bounds: Sequence[float], vllm_bounds: Sequence[float]) -> None:
        self.text, self.bounds, self.vllm_bounds = text, bounds, vllm_bounds
        self.sum = 0.0
        self._all_bounds = sorted({*bounds, *vllm_bounds})
        self._counts = [0] * (len(self._all_bounds) + 1)

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._all_bounds, value)] += 1
        self.sum += value

    def buckets(self, bounds: Sequence[float]) -> list[tuple[str, float]]:
        """Return each bound as Prometheus writes it, with the number of values up to it."""
        *totals, count = itertools.accumulate(self._counts)
        up_to = dict(zip(self._all_bounds, totals, strict=True))
        return [*((str(float(bound)), up_to[bound]) for bound in bounds), ("+Inf", count)]


@dataclass(slots=True)
class _Choices:
    """The requests that are the choices of one prompt."""

    count: int
    answered: int = 0
    most_tokens: int = 0


@dataclass(slots=True)
class _Progress:
    """An open request's progress. The times are from the monotonic clock, and 0 until reached."""

    choices: _Choices
    prompt_tokens: int
    max_tokens: int | None
    submitted: float
    scheduled: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0
    cached_tokens: int = 0
    generated_tokens: int = 0


class RequestMetrics:
    """Follows each request from submission to its end. Each choice counts as one request."""

    def __init__(self) -> None:
        self.histograms = {name: Histogram(*spec) for name, spec in HISTOGRAMS.items()}
        self.cached_tokens = 0
        self._open: dict[str, _Progress] = {}

    def on_submit(self, submission: Submission) -> None:
        now, n = time.monotonic(), submission.n
        for first in range(0, len(submission.requests), n):
            choices = _Choices(n)
            for each in submission.requests[first : first + n]:
                self._open[each.id] = _Progress(choices, len(each.prompt), each.max_tokens, now)

    def on_scheduled(self, request_ids: list[str], when: float) -> None:
        """Note that these requests entered the batch. A return after preemption is ignored."""
        for request_id in request_ids:
            if (progress := self._open.get(request_id)) and not progress.scheduled:
                progress.scheduled = when
                self._observe(request_queue_time_seconds=when - progress.submitted)

    def on_output(self, output: RequestOutput) -> None:
        if not output.tokens:
            return
        progress, now = self._open[output.request_id], time.monotonic()
        if progress.generated_tokens:
            self.histograms["inter_token_latency_seconds"].observe(now - progress.last_token)
        else:
            progress.first_token, progress.cached_tokens = now, output.cached_tokens
            self.cached_tokens += output.cached_tokens
            self._observe(
                time_to_first_token_seconds=now - progress.submitted,
                request_prefill_time_seconds=now - progress.scheduled,
            )
        progress.last_token = now
        progress.generated_tokens += len(output.tokens)

    def on_finish(self, request_id: str, answered: bool) -> None:
        """Forget a request, and record its totals unless it failed or lost its client."""
        progress = self._open.pop(request_id)
        if not answered:
            return
        tokens, choices = progress.generated_tokens, progress.choices
        decode_seconds = progress.last_token - progress.first_token
        self._observe(
            e2e_request_latency_seconds=progress.last_token - progress.submitted,
            request_decode_time_seconds=decode_seconds,
            request_inference_time_seconds=progress.last_token - progress.scheduled,
            request_prompt_tokens=progress.prompt_tokens,
            request_prefill_kv_computed_tokens=progress.prompt_tokens - progress.cached_tokens,
            request_generation_tokens=tokens,
        )
        if tokens > 1:
            self._observe(request_time_per_output_token_seconds=decode_seconds / (tokens - 1))
        if progress.max_tokens:
            self._observe(request_params_max_tokens=progress.max_tokens)
        choices.answered += 1
        choices.most_tokens = max(choices.most_tokens, tokens)
        if choices.answered == choices.count:
            self._observe(
                request_max_num_generation_tokens=choices.most_tokens,
                request_params_n=choices.count,
            )

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self.histograms[name].observe(value)
