"""Each request's waits and lengths, as vLLM's histograms. Each choice counts as a request."""

import time
from dataclasses import dataclass

from prometheus_client import Histogram

from scheduler.request import Request, RequestOutput

SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)] + [1000.0]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
HISTOGRAMS = {
    "time_to_first_token_seconds": "From submission to the first token.",
    "inter_token_latency_seconds": "Between one step's tokens and the next's.",
    "request_time_per_output_token_seconds": "A request's mean, after its first token.",
    "e2e_request_latency_seconds": "From submission to the last token.",
    "request_queue_time_seconds": "From submission to the first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "From the first step to the last token.",
    "request_prompt_tokens": "A request's prompt tokens.",
    "request_generation_tokens": "A request's generated tokens.",
}


@dataclass(slots=True)
class _Times:
    prompt_tokens: int
    submitted: float
    started: float = 0.0
    first: float = 0.0
    last: float = 0.0
    tokens: int = 0


class Timings:
    def __init__(self) -> None:
        self.histograms = {
            name: Histogram(
                f"lockstep:{name}",
                text,
                registry=None,
                buckets=[round(b, 4) for b in (SECONDS if name.endswith("seconds") else TOKENS)],
            )
            for name, text in HISTOGRAMS.items()
        }
        self._open: dict[str, _Times] = {}

    def submitted(self, request: Request) -> None:
        self._open[request.id] = _Times(len(request.prompt), time.monotonic())

    def started(self, requests: list[str], when: float) -> None:
        for request in requests:
            if (times := self._open.get(request)) and not times.started:
                times.started = when
                self._observe(request_queue_time_seconds=when - times.submitted)

    def heard(self, output: RequestOutput) -> None:
        if not output.tokens:
            return
        times, now = self._open[output.request_id], time.monotonic()
        if times.tokens:
            self.histograms["inter_token_latency_seconds"].observe(now - times.last)
        else:
            times.first = now
            self._observe(
                time_to_first_token_seconds=now - times.submitted,
                request_prefill_time_seconds=now - times.started,
            )
        times.last = now
        times.tokens += len(output.tokens)

    def ended(self, request: str, answered: bool) -> None:
        times = self._open.pop(request)
        if not answered:
            return
        decoding = times.last - times.first
        self._observe(
            e2e_request_latency_seconds=times.last - times.submitted,
            request_decode_time_seconds=decoding,
            request_inference_time_seconds=times.last - times.started,
            request_prompt_tokens=times.prompt_tokens,
            request_generation_tokens=times.tokens,
        )
        if times.tokens > 1:
            self._observe(request_time_per_output_token_seconds=decoding / (times.tokens - 1))

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self.histograms[name].observe(value)
