"""Prometheus metrics. Those that vLLM has too are also served under its names and labels."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from lockstep.frontend.control.controller import Controller
from lockstep.frontend.engine_client import EngineClient

# vLLM's earlier names, which the router and the dashboards of its production stack still read.
EARLIER_VLLM_NAMES = {
    "kv_cache_usage_perc": "gpu_cache_usage_perc",
    "prefix_cache_queries": "gpu_prefix_cache_queries",
    "prefix_cache_hits": "gpu_prefix_cache_hits",
    "inter_token_latency_seconds": "time_per_output_token_seconds",
}
# vLLM numbers its data-parallel engines. All of Lockstep's ranks make one.
VLLM_ENGINE = {"engine": "0"}
# A scrape works and pauses in turn. A token takes several turns of the event loop to reach its
# client, so a pause of one turn would not let it through.
WORK_SECONDS = 0.0003
PAUSE_SECONDS = 0.001


@dataclass
class _OneFamily(Collector):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


class Metrics:
    """Builds the text of /metrics from rank 0's latest statistics and the front end's counts."""

    def __init__(
        self, engine: EngineClient, controller: Controller, model_name: str, expert_metrics: bool
    ) -> None:
        self._controller = controller
        self._engine = engine
        self._model_name = model_name
        self._expert_metrics = expert_metrics
        self._prompt_tokens = 0
        self._generation_tokens = 0
        self._finished = Counter({"stop": 0, "length": 0})

    def count(self, prompt_tokens: int, generation_tokens: int, finish_reason: str | None) -> None:
        """Count the tokens of one delta, and the choice's finish reason if it has finished."""
        self._prompt_tokens += prompt_tokens
        self._generation_tokens += generation_tokens
        if finish_reason:
            self._finished["stop" if finish_reason == "tool_calls" else finish_reason] += 1

    async def render(self) -> bytes:
        """Return the text, which is built in small parts so that streams go on between them.

        A thread would not do: it keeps the interpreter's lock for milliseconds at a time.
        """
        parts, resumed = [], time.monotonic()
        for part in self._parts():
            parts.append(part)
            if time.monotonic() - resumed > WORK_SECONDS:
                await asyncio.sleep(PAUSE_SECONDS)
                resumed = time.monotonic()
        return b"".join(parts)

    def _parts(self) -> Iterator[bytes]:
        for families in (
            self._scheduler_metrics,
            self._histograms,
            self._cache_config,
            self._fault_metrics,
            self._state_metrics,
            self._step_metrics,
            self._group_metrics,
        ):
            yield from (generate_latest(_OneFamily(family)) for family in families())
        if self._expert_metrics:
            yield from self._expert_rows()

    def _names(self, name: str) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield each full name of a metric that vLLM has too, with its labels under that name."""
        labels = {"model_name": self._model_name}
        yield f"lockstep:{name}", labels
        yield f"vllm:{name}", labels | VLLM_ENGINE
        if name in EARLIER_VLLM_NAMES:
            yield f"vllm:{EARLIER_VLLM_NAMES[name]}", labels | VLLM_ENGINE

    def _scheduler_metrics(self) -> Iterator[Metric]:
        stats, cached_tokens = self._engine.stats, self._engine.request_metrics.cached_tokens
        waiting = stats.waiting + self._engine.outbox.num_unsent
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, text, value in (
            (gauge, "num_requests_running", "Requests in the batch.", stats.running),
            (gauge, "num_requests_waiting", "Requests in the queue.", waiting),
            (gauge, "kv_cache_usage_perc", "KV blocks in use, from 0 to 1.", stats.kv_usage),
            (counter, "prompt_tokens", "Prompt tokens.", self._prompt_tokens),
            (counter, "prompt_tokens_cached", "Those of them that were cached.", cached_tokens),
            (counter, "generation_tokens", "Tokens generated.", self._generation_tokens),
            (counter, "num_preemptions", "Sequences put back in the queue.", stats.preemptions),
            (
                counter,
                "return_overflows",
                "Sequences that found no return slot.",
                stats.overflows,
            ),
            (counter, "prefix_cache_queries", "Prompt tokens looked up.", stats.prefix_queries),
            (counter, "prefix_cache_hits", "Prompt tokens found cached.", stats.prefix_hits),
            (counter, "spec_decode_num_drafts", "Runs of drafts verified.", stats.draft_runs),
            (counter, "spec_decode_num_draft_tokens", "Drafts verified.", stats.draft_tokens),
            (counter, "spec_decode_num_accepted_tokens", "Drafts accepted.", stats.accepted_tokens),
        ):
            for full_name, labels in self._names(name):
                family = kind(full_name, text, labels=list(labels))
                family.add_metric(list(labels.values()), value)
                yield family

        for full_name, labels in self._names("request_success"):
            finished = counter(full_name, "Requests answered.", labels=[*labels, "finished_reason"])
            for reason, count in self._finished.items():
                finished.add_metric([*labels.values(), reason], count)
            yield finished

    def _histograms(self) -> Iterator[Metric]:
        for name, histogram in self._engine.request_metrics.histograms.items():
            for full_name, labels in self._names(name):
                is_vllms = full_name.startswith("vllm:")
                buckets = histogram.buckets(histogram.vllm_bounds if is_vllms else histogram.bounds)
                family = HistogramMetricFamily(full_name, histogram.text, labels=list(labels))
                family.add_metric(list(labels.values()), buckets, histogram.sum)
                yield family

    def _cache_config(self) -> Iterator[Metric]:
        """Yield the KV cache's size once it is known, as the Gateway API's router reads it."""
        if not self._engine.state.has_started:
            return
        limits = self._engine.limits
        labels = VLLM_ENGINE | {
            "block_size": str(limits.block_size),
            "num_gpu_blocks": str(limits.num_blocks),
            "enable_prefix_caching": str(limits.prefix_caching),
        }
        info = GaugeMetricFamily(
            "vllm:cache_config_info", "The KV cache's settings.", labels=list(labels)
        )
        info.add_metric(list(labels.values()), 1)
        yield info

    def _fault_metrics(self) -> Iterator[Metric]:
        counter, stats = CounterMetricFamily, self._engine.stats
        yield counter(
            "lockstep:verdict_mismatches",
            "Sequences that failed the cross-check.",
            stats.mismatches,
        )
        faults = counter(
            "lockstep:rank_faults",
            "Those sequences, by the rank and the part at fault.",
            labels=["rank", "part"],
        )
        for labels, count in stats.faults.items():
            faults.add_metric(labels, count)
        yield faults
        yield counter(
            "lockstep:not_finite", "Sequences with NaN or infinity on all ranks.", stats.not_finite
        )

    def _state_metrics(self) -> Iterator[Metric]:
        """Yield the restarts of the ranks, and what a trainer has done."""
        engine, controller = self._engine, self._controller
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        left_out = max(engine.first_world_size - engine.limits.world_size, 0)
        for kind, name, text, value in (
            (counter, "restarts", "Restarts of the ranks after a fault.", engine.state.restarts),
            (gauge, "ranks_left_out", "Ranks that the server has gone on without.", left_out),
            (counter, "resumed_requests", "Answers resumed in mid-text.", engine.resumed_requests),
            (counter, "weight_updates", "Changes of the weights.", controller.num_updates),
            (gauge, "paused", "1 while paused or asleep.", engine.state.is_stopped),
        ):
            yield kind(f"lockstep:{name}", text, value)

    def _step_metrics(self) -> Iterator[Metric]:
        """Yield what the steps did, where they spent their time, and each rank's load."""
        counter, stats, load = CounterMetricFamily, self._engine.stats, self._engine.expert_load
        steps = counter("lockstep:steps", "Steps run.", labels=["model_name"])
        steps.add_metric([self._model_name], stats.steps)
        yield steps
        verdicts = counter(
            "lockstep:verdicts",
            "Verdicts: armed (device), or through the sampler (host).",
            labels=["path"],
        )
        verdicts.add_metric(["device"], stats.device_verdicts)
        verdicts.add_metric(["host"], stats.host_verdicts)
        yield verdicts
        loops = counter(
            "lockstep:content_loops", "Repetition loops detected in answers.", labels=["outcome"]
        )
        for outcome, count in stats.loops.items():
            loops.add_metric([outcome], count)
        yield loops
        phases = counter(
            "lockstep:step_phase_seconds",
            "Rank 0's time in each phase of the step.",
            labels=["phase"],
        )
        for phase, seconds in self._engine.phase_seconds.items():
            phases.add_metric([phase], seconds)
        yield phases
        ranks = counter(
            "lockstep:rank_expert_rows", "Rows routed to a rank's experts.", labels=["rank"]
        )
        for rank, rows in enumerate(load.by_rank):
            ranks.add_metric([str(rank)], rows)
        yield ranks

    def _group_metrics(self) -> Iterator[Metric]:
        """Yield each attention group's load and cache."""
        for kind, name, field, text in (
            (GaugeMetricFamily, "requests_running", "running", "Requests in a group's batch."),
            (GaugeMetricFamily, "kv_cache_usage_perc", "kv_usage", "Its KV blocks in use, 0 to 1."),
            (CounterMetricFamily, "rows", "rows", "Rows that a group has computed."),
        ):
            family = kind(f"lockstep:group_{name}", text, labels=["group"])
            for index, group in enumerate(self._engine.stats.groups):
                family.add_metric([str(index)], getattr(group, field))
            yield family

    def _expert_rows(self) -> Iterator[bytes]:
        """Yield the text of the experts' series, a layer at a time.

        It is written directly, since the library takes 25 times as long over a large model's.
        """
        header = CounterMetricFamily("lockstep:expert_rows", "Rows routed to an expert.")
        yield generate_latest(_OneFamily(header))
        for layer, counts in enumerate(self._engine.expert_load.by_expert):
            yield "".join(
                f'lockstep:expert_rows_total{{expert="{expert}",layer="{layer}"}} {rows}.0\n'
                for expert, rows in enumerate(counts)
            ).encode()
