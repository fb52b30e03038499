"""Prometheus metrics, under vLLM's names where vLLM has the same thing."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from lockstep.frontend.engine_client import EngineClient


class Metrics(Collector):
    """Builds the text of /metrics from rank 0's latest statistics and the front end's counts."""

    def __init__(self, engine: EngineClient, model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name
        self._prompt_tokens = 0
        self._generation_tokens = 0
        self._finished = Counter({"stop": 0, "length": 0})
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def count(self, prompt_tokens: int, generation_tokens: int, finish_reason: str | None) -> None:
        """Count the tokens of one delta, and the choice's finish reason if it has finished."""
        self._prompt_tokens += prompt_tokens
        self._generation_tokens += generation_tokens
        if finish_reason:
            self._finished["stop" if finish_reason == "tool_calls" else finish_reason] += 1

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._scheduler_metrics()
        yield from self._fault_metrics()
        yield from self._histograms()
        yield from self._step_metrics()

    def _scheduler_metrics(self) -> Iterator[Metric]:
        stats = self._engine.stats
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, text, value in (
            (gauge, "num_requests_running", "Requests in the batch.", stats.running),
            (gauge, "num_requests_waiting", "Requests in the queue.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "KV blocks in use, from 0 to 1.", stats.kv_usage),
            (counter, "prompt_tokens", "Prompt tokens.", self._prompt_tokens),
            (counter, "generation_tokens", "Tokens generated.", self._generation_tokens),
            (counter, "steps", "Steps run.", stats.steps),
            (counter, "num_preemptions", "Sequences put back in the queue.", stats.preemptions),
            (counter, "prefix_cache_queries", "Prompt tokens looked up.", stats.prefix_queries),
            (counter, "prefix_cache_hits", "Prompt tokens found cached.", stats.prefix_hits),
            (counter, "spec_decode_num_drafts", "Runs of drafts verified.", stats.draft_runs),
            (counter, "spec_decode_num_draft_tokens", "Drafts verified.", stats.draft_tokens),
            (counter, "spec_decode_num_accepted_tokens", "Drafts accepted.", stats.accepted_tokens),
        ):
            family = kind(f"lockstep:{name}", text, labels=["model_name"])
            family.add_metric([self._model_name], value)
            yield family

        labels = ["model_name", "finished_reason"]
        finished = counter("lockstep:request_success", "Requests answered.", labels=labels)
        for reason, count in list(self._finished.items()):
            finished.add_metric([self._model_name, reason], count)
        yield finished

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

    def _histograms(self) -> Iterator[Metric]:
        """Yield the request histograms, with the `model_name` label added."""
        for histogram in self._engine.request_metrics.histograms.values():
            (family,) = histogram.collect()
            family.samples = [
                sample._replace(labels=sample.labels | {"model_name": self._model_name})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
            yield family

    def _step_metrics(self) -> Iterator[Metric]:
        """Yield where the steps spend their time, and how the load spreads over the experts."""
        counter, load = CounterMetricFamily, self._engine.expert_load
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
        experts = counter(
            "lockstep:expert_rows", "Rows routed to an expert.", labels=["layer", "expert"]
        )
        for layer, counts in enumerate(load.by_expert):
            for expert, rows in enumerate(counts):
                experts.add_metric([str(layer), str(expert)], rows)
        yield experts
