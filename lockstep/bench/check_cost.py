"""The `crosscheck` suite: what the whole cross-check costs, against a step that has none of it.

Two engines share one copy of the weights, run the same requests, and take turns step by step. So
whatever else slows the machine slows both. They compute the same bits, so they share a KV cache.
"""

import statistics
import time
from copy import copy
from dataclasses import fields, is_dataclass, replace
from itertools import cycle
from pydoc_data.topics import topics
from typing import Any, cast

import torch
from tokenizers import Tokenizer

from lockstep.bench.client import PREFILL_TOKENS, STREAMS, BenchError
from lockstep.bench.context import BenchContext
from lockstep.bench.on_ranks import Load, rank_main, run_on_ranks
from lockstep.bench.report import Row, Table
from lockstep.bench.speed import WORKLOADS
from lockstep.model.loading import hub
from lockstep.ranks.crosscheck.drills import Drills
from lockstep.ranks.engine import Engine
from lockstep.ranks.options import Options
from lockstep.ranks.runner.model_runner import ModelRunner
from lockstep.ranks.sampling.masks import StepMasks
from lockstep.ranks.step import NO_MASKS, Executor, Proposed
from lockstep.ranks.tracing.flight_recorder import FlightRecorder
from lockstep.scheduler.request import Request
from lockstep.scheduler.step_plan import StepPlan, StepResults

# For each workload: its streams, the tokens of each prompt, and the tokens of each answer.
SIZES = {
    "decode_one": (1, 16, 65),
    "prefill": (1, PREFILL_TOKENS, 1),
    "decode_many": (STREAMS, 16, 17),
}
LAYOUTS = ((1, None), (2, None), (1, "int8"), (1, "int4"))  # Ranks and quantisation.
CHECKS = ("known", "evidence", "group_evidence", "alarm", "sums")


class UncheckedExecutor(Executor):
    """Runs greedy steps without evidence, known answers or an exchange."""

    def __init__(self, checked: ModelRunner) -> None:
        decoder, config = checked.decoder, checked.scheduler_config
        runner = ModelRunner(checked.group, decoder, config)
        super().__init__(checked.group, FlightRecorder())
        self.attach(runner, Drills([], decoder, config.block_size))
        self._stack = replace(decoder.stack, layers=_unchecked(decoder.stack.layers, {}))
        self._lm_head = _unchecked(decoder.lm_head, {})

    @torch.inference_mode()
    def launch(self, plan: StepPlan, before: Proposed | None = None) -> Any:
        assert self.loaded
        batch = self.runner.prepare_batch(rows := self.loaded.slots.begin(plan))
        hidden = self._stack(self.runner.decoder.embedding(batch.metadata.tokens), batch.metadata)
        logits = self._lm_head(hidden.index_select(0, batch.logits_indices))
        tokens, end = self._lm_head.argmax(logits).numpy(), rows.start + plan.entries.num_tokens
        results = StepResults(0 * tokens, tokens, end, tokens[:, None][:, :0], tokens)
        self.loaded.slots.commit(plan, results)
        return results

    def propose(self, step: Any, masks: StepMasks = NO_MASKS) -> Any:
        return step

    def finish(self, step: Any) -> StepResults:
        return cast(StepResults, step)


def _unchecked(part: Any, copies: dict[int, Any]) -> Any:
    """Return a copy that shares its tensors, and has no known answers and no evidence.

    What layers share, such as an indexer, their `copies` share too.
    """
    if type(part) in (list, tuple):
        return type(part)(_unchecked(each, copies) for each in part)
    if not is_dataclass(part):
        return part
    if id(part) not in copies:
        copies[id(part)] = own = copy(part)
        for name in {*(each.name for each in fields(part)), "alarm", "pages"}:
            if (value := getattr(part, name, None)) is not None:
                object.__setattr__(own, name, None if name in CHECKS else _unchecked(value, copies))
    return copies[id(part)]


def crosscheck_suite(bench: BenchContext) -> list[Table]:
    """Time each workload with and without the cross-check, in each of the layouts."""
    rows: list[Row] = []
    for ranks, quantization in LAYOUTS:
        costs = run_on_ranks(
            __name__, ranks, model=bench.model, threads=max(bench.threads // ranks, 1),
            runs=bench.runs, quantization=quantization,
        )  # fmt: skip
        layout: Row = {"Ranks": ranks, "Weights": quantization or "stored"}
        rows += (
            {"Workload": WORKLOADS[name], **layout, "Time added, %": by_run}
            for name, by_run in costs.items()
        )
    return [Table("The cost of the whole cross-check.", rows)]


def _measure(
    load: Load, model: str, threads: int, runs: int, quantization: Any
) -> dict[str, list[float]]:
    options = Options(
        model, threads=threads, speculative="off", enable_prefix_caching=False, max_seq_len=1024,
        async_scheduling=False, quantization=quantization,
    )  # fmt: skip
    startup, checked = load(options)
    if startup.scheduler_config.state_layout:
        raise BenchError("the crosscheck suite needs a model without recurrent state")
    executors = checked, UncheckedExecutor(checked.runner)
    if checked.group.rank:
        turns, stopped = cycle(executors), 0
        while stopped < len(executors):
            (executor := next(turns)).end(step := executor.begin(None))
            stopped += step.plan.shutdown
        return {}
    engines = [Engine.from_startup(startup, executor) for executor in executors]
    prompts = natural_prompts(model, STREAMS)
    costs = {
        # The first run warms up, because the first use of a page of memory is a fault.
        name: [_percent_added(engines, prompts, *sizes) for _ in range(runs + 1)][1:]
        for name, sizes in SIZES.items()
    }
    for engine in engines:
        engine.stop_workers()
    return costs


def natural_prompts(model: str, count: int) -> list[list[int]]:
    """Return the longest parts of Python's language reference, which every installation has."""
    tokenizer = Tokenizer.from_file(str(hub.fetch_config_files(model) / "tokenizer.json"))
    texts = sorted(set(topics.values()), key=len, reverse=True)[:count]
    return [tokenizer.encode(text).ids for text in texts]


def _percent_added(
    engines: list[Engine], prompts: list[list[int]], streams: int, prompt_tokens: int, tokens: int
) -> float:
    """Return the median over the steps that decode, or else that of the one that prefills."""
    for engine in engines:
        for number, prompt in enumerate(prompts[:streams]):
            engine.add_request(Request(str(number), prompt[:prompt_tokens], tokens))
    ratios = []
    while engines[0].has_unfinished_requests:
        seconds, results = [], []
        for engine in engines:
            began = time.perf_counter()
            results.append(list(engine.step().outputs))
            seconds.append(time.perf_counter() - began)
        if results[0] != results[1]:
            raise BenchError("the steps with and without the cross-check gave different tokens")
        ratios.append(seconds[0] / seconds[1])
    return 100 * (statistics.median(ratios[1:] or ratios) - 1)


if __name__ == "__main__":
    rank_main(_measure)
