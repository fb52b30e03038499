"""Small steps as CUDA graphs, which launch a whole phase's kernels and collectives at once.

NCCL requires that all ranks capture and replay alike, so the plan alone picks the graph.
Verify and propose are separate graphs, which leaves room between them for rank 0's picks.
"""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from collectives.group import Group
from collectives.order import Tag
from model.batch import Batch
from model.decoder import Decoder
from ranks.runner.inputs import ALIGNMENT, prepare_inputs
from ranks.runner.model_runner import ModelRunner, VerifyOutput
from scheduler.config import SchedulerConfig
from scheduler.step_plan import StepPlan

MAX_ROWS = 512

T = TypeVar("T")


def graph_sizes(token_budget: int) -> list[int]:
    """Powers of two: masked rows cost very little. Short prompts fit too."""
    rows = min(token_budget, MAX_ROWS)
    return [min(1 << power, rows) for power in range((rows - 1).bit_length() + 1)]


@dataclass
class Graph(Generic[T]):
    replay: Callable[[], None]
    result: T  # Each replay fills these same tensors.
    collectives: list[Tag]


@dataclass
class Captured:
    verify: Graph[VerifyOutput]
    # By how many drafts it proposes: all that it can, or where they must pay, also none.
    propose: dict[int, tuple[Batch, Graph[Tensor]]]


class CudaGraphRunner(ModelRunner):
    @torch.inference_mode()
    def __init__(
        self, group: Group, decoder: Decoder, scheduler_config: SchedulerConfig, num_drafts: int
    ) -> None:
        super().__init__(group, decoder, scheduler_config)
        self._pool: Any = None
        self._captured: dict[int, Captured] = {}
        self._current: Captured | None = None
        self._sizes = graph_sizes(scheduler_config.token_budget)
        self._num_drafts = num_drafts
        tables = scheduler_config.max_batch_size * math.ceil(
            scheduler_config.max_seq_len / scheduler_config.block_size
        )
        # The largest first, so that the others fit in the memory that it leaves in the pool.
        for size in reversed(self._sizes):
            staged = prepare_inputs(
                StepPlan(0), scheduler_config.block_size, scheduler_config.state_layout
            )
            staged.pad(size, self.scheduler_config.max_batch_size, self._num_drafts)
            flat = staged.flat()
            if not self._captured:
                self._inputs = flat.new_zeros(len(flat) + tables + ALIGNMENT).to(self.ops.device)
            self._inputs[: len(flat)].copy_(flat)
            batch = staged.view(self._inputs, num_drafts, scheduler_config.max_proposed)
            verify = self._record(partial(ModelRunner.verify, self, batch))
            self._captured[size] = Captured(verify, {})
            for depth in sorted(
                {
                    scheduler_config.max_proposed,
                    0 if scheduler_config.adaptive_drafts else scheduler_config.max_proposed,
                }
            ):
                batch = replace(batch, max_proposed=depth)
                propose = self._record(partial(ModelRunner.propose, self, batch, verify.result))
                self._captured[size].propose[depth] = batch, propose

    def prepare_batch(self, plan: StepPlan) -> Batch:
        rows = sum(entry.num_rows for entry in plan.entries)
        size = next((size for size in self._sizes if size >= rows), 0)
        self._current = self._captured.get(size)
        if self._current is None:
            return super().prepare_batch(plan)
        staged = prepare_inputs(
            plan, self.scheduler_config.block_size, self.scheduler_config.state_layout
        )
        staged.pad(size, self.scheduler_config.max_batch_size, self._num_drafts)
        flat = staged.flat()
        self._inputs[: len(flat)].copy_(flat, non_blocking=True)
        wanted = max(entry.num_to_propose for entry in plan.entries)
        return next(batch for depth, (batch, _) in self._current.propose.items() if depth >= wanted)

    def verify(self, batch: Batch) -> VerifyOutput:
        return self._replay(self._current.verify) if self._current else super().verify(batch)

    def propose(self, batch: Batch, verified: VerifyOutput) -> Tensor:
        if self._current is None:
            return super().propose(batch, verified)
        return self._replay(self._current.propose[batch.max_proposed][1])

    def _record(self, work: Callable[[], T]) -> Graph[T]:
        work()  # Kernels compile, and NCCL connects, on first use. Neither can be captured.
        self.wait()
        self.group.begin(0)
        replay, result = self._capture(work)
        replay()  # Capturing runs nothing, and the next graph's first run reads these results.
        return Graph(replay, result, list(self.group.trace))

    def _capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # A CUDA object that is collected meanwhile can spoil the capture.
        try:
            # NCCL's watchdog thread goes on making CUDA calls of its own.
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                result = work()
        finally:
            gc.enable()
        self._pool = graph.pool()
        return graph.replay, result

    def _replay(self, graph: Graph[T]) -> T:
        graph.replay()
        for tag in graph.collectives:
            self.group.record(tag.kind, tag.size)
        return graph.result
