"""Prometheus metrics, under vLLM's names where vLLM has the same thing."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from lockstep.frontend.engine_client import Engine


class Metrics(Collector):
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine = engine
        self._model = model
        self._prompt_tokens = 0
        self._generation_tokens = 0
        self._finished = Counter({"stop": 0, "length": 0})
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def count(self, prompt_tokens: int, generation_tokens: int, finish: str | None) -> None:
        self._prompt_tokens += prompt_tokens
        self._generation_tokens += generation_tokens
        if finish:
            self._finished["stop" if finish == "tool_calls" else finish] += 1

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        counts, gauge, total = self._engine.counts, GaugeMetricFamily, CounterMetricFamily
        for kind, name, text, value in (
            (gauge, "num_requests_running", "Requests in the batch.", counts.running),
            (gauge, "num_requests_waiting", "Requests in the queue.", counts.waiting),
            (gauge, "kv_cache_usage_perc", "Share of KV blocks held, to 1.", counts.kv_usage),
            (total, "prompt_tokens", "Prompt tokens.", self._prompt_tokens),
            (total, "generation_tokens", "Tokens generated.", self._generation_tokens),
            (total, "steps", "Steps run.", counts.steps),
            (total, "num_preemptions", "Sequences put back in the queue.", counts.preemptions),
            (total, "prefix_cache_queries", "Prompt tokens looked up.", counts.prefix_queries),
            (total, "prefix_cache_hits", "Prompt tokens found cached.", counts.prefix_hits),
            (total, "spec_decode_num_drafts", "Runs of drafts verified.", counts.draft_runs),
            (total, "spec_decode_num_draft_tokens", "Drafts verified.", counts.draft_tokens),
            (total, "spec_decode_num_accepted_tokens", "Drafts accepted.", counts.accepted_tokens),
        ):
            family = kind(f"lockstep:{name}", text, labels=["model_name"])
            family.add_metric([self._model], value)
            yield family

        labels = ["model_name", "finished_reason"]
        finished = total("lockstep:request_success", "Requests answered.", labels=labels)
        for reason, count in list(self._finished.items()):
            finished.add_metric([self._model, reason], count)
        yield finished

        verdicts = total("lockstep:verdicts", "Verdicts, by where the pick was.", labels=["path"])
        verdicts.add_metric(["device"], counts.device_verdicts)
        verdicts.add_metric(["host"], counts.host_verdicts)
        yield verdicts
        loops = total("lockstep:content_loops", "Loops the watchdog found.", labels=["outcome"])
        for outcome, count in counts.loops.items():
            loops.add_metric([outcome], count)
        yield loops
        yield total(
            "lockstep:verdict_mismatches", "Sequences ranks disagreed on.", counts.mismatches
        )
        yield from self._histograms()
        yield from self._inside()

    def _histograms(self) -> Iterator[Metric]:
        for histogram in self._engine.timings.histograms.values():
            (family,) = histogram.collect()
            family.samples = [
                sample._replace(labels=sample.labels | {"model_name": self._model})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
            yield family

    def _inside(self) -> Iterator[Metric]:
        total, load = CounterMetricFamily, self._engine.load
        phases = total("lockstep:step_phase_seconds", "Rank 0's time.", labels=["phase"])
        for phase, seconds in self._engine.seconds.items():
            phases.add_metric([phase], seconds)
        yield phases
        ranks = total("lockstep:rank_expert_rows", "Rows for a rank's experts.", labels=["rank"])
        for rank, rows in enumerate(load.by_rank):
            ranks.add_metric([str(rank)], rows)
        yield ranks
        experts = total("lockstep:expert_rows", "Rows for an expert.", labels=["layer", "expert"])
        for layer, counts in enumerate(load.by_expert):
            for expert, rows in enumerate(counts):
                experts.add_metric([str(layer), str(expert)], rows)
        yield experts
