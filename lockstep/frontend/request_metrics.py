"""Histograms of the requests' latencies and lengths, under vLLM's names."""

import time
from dataclasses import dataclass

from prometheus_client import Histogram

from scheduler.request import Request, RequestOutput

SECONDS_BUCKETS = [
    *(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)),
    1000.0,
]
TOKEN_BUCKETS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
HISTOGRAMS = {
    "time_to_first_token_seconds": "Time from submission to the first token.",
    "inter_token_latency_seconds": "Time between a request's outputs in consecutive steps.",
    "request_time_per_output_token_seconds": "Mean time for each token after the first.",
    "e2e_request_latency_seconds": "Time from submission to the last token.",
    "request_queue_time_seconds": "Time from submission to the first step.",
    "request_prefill_time_seconds": "Time from the first step to the first token.",
    "request_decode_time_seconds": "Time from the first token to the last.",
    "request_inference_time_seconds": "Time from the first step to the last token.",
    "request_prompt_tokens": "A request's prompt tokens.",
    "request_generation_tokens": "A request's generated tokens.",
}


@dataclass(slots=True)
class _RequestTimes:
    """An open request's progress. The times are from the monotonic clock, and 0 until reached."""

    prompt_tokens: int
    submitted: float
    scheduled: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0
    generated_tokens: int = 0


class RequestMetrics:
    """Follows each request from submission to its end. Each choice counts as one request."""

    def __init__(self) -> None:
        self.histograms = {
            name: Histogram(
                f"lockstep:{name}",
                text,
                registry=None,
                buckets=SECONDS_BUCKETS if name.endswith("seconds") else TOKEN_BUCKETS,
            )
            for name, text in HISTOGRAMS.items()
        }
        self._open: dict[str, _RequestTimes] = {}

    def on_submit(self, request: Request) -> None:
        self._open[request.id] = _RequestTimes(len(request.prompt), time.monotonic())

    def on_scheduled(self, request_ids: list[str], when: float) -> None:
        """Note that these requests entered the batch. A return after preemption is ignored."""
        for request_id in request_ids:
            if (times := self._open.get(request_id)) and not times.scheduled:
                times.scheduled = when
                self._observe(request_queue_time_seconds=when - times.submitted)

    def on_output(self, output: RequestOutput) -> None:
        if not output.tokens:
            return
        times, now = self._open[output.request_id], time.monotonic()
        if times.generated_tokens:
            self.histograms["inter_token_latency_seconds"].observe(now - times.last_token)
        else:
            times.first_token = now
            self._observe(
                time_to_first_token_seconds=now - times.submitted,
                request_prefill_time_seconds=now - times.scheduled,
            )
        times.last_token = now
        times.generated_tokens += len(output.tokens)

    def on_finish(self, request_id: str, answered: bool) -> None:
        """Forget a request, and record its totals unless it failed or lost its client."""
        times = self._open.pop(request_id)
        if not answered:
            return
        decode_seconds = times.last_token - times.first_token
        self._observe(
            e2e_request_latency_seconds=times.last_token - times.submitted,
            request_decode_time_seconds=decode_seconds,
            request_inference_time_seconds=times.last_token - times.scheduled,
            request_prompt_tokens=times.prompt_tokens,
            request_generation_tokens=times.generated_tokens,
        )
        if times.generated_tokens > 1:
            self._observe(
                request_time_per_output_token_seconds=decode_seconds / (times.generated_tokens - 1)
            )

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self.histograms[name].observe(value)
