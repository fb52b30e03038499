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
from ranks.runner.inputs import ALIGNMENT, lay_out
from ranks.runner.model_runner import DeviceStep, Verified
from scheduler.config import Limits
from scheduler.step_plan import StepPlan

MOST_ROWS = 512

T = TypeVar("T")


def graph_sizes(token_budget: int) -> list[int]:
    """Powers of two: masked rows cost very little. Short prompts fit too."""
    rows = min(token_budget, MOST_ROWS)
    return [min(1 << power, rows) for power in range((rows - 1).bit_length() + 1)]


@dataclass
class Graph(Generic[T]):
    replay: Callable[[], None]
    result: T  # Each replay fills these same tensors.
    collectives: list[Tag]


@dataclass
class Captured:
    verify: Graph[Verified]
    # By how many drafts it proposes: all that it can, or where they must pay, also none.
    propose: dict[int, tuple[Batch, Graph[Tensor]]]


class GraphedStep(DeviceStep):
    @torch.inference_mode()
    def __init__(self, group: Group, decoder: Decoder, limits: Limits, num_drafts: int) -> None:
        super().__init__(group, decoder, limits)
        self._pool: Any = None
        self._captured: dict[int, Captured] = {}
        self._current: Captured | None = None
        self._sizes = graph_sizes(limits.token_budget)
        self._num_drafts = num_drafts
        tables = limits.max_batch_size * math.ceil(limits.max_seq_len / limits.block_size)
        # The largest first, so that the others fit in the memory that it leaves in the pool.
        for size in reversed(self._sizes):
            staged = lay_out(StepPlan(0), limits.block_size, limits.states)
            staged.pad(size, self.limits.max_batch_size, self._num_drafts)
            flat = staged.flat()
            if not self._captured:
                self._inputs = flat.new_zeros(len(flat) + tables + ALIGNMENT).to(self.ops.device)
            self._inputs[: len(flat)].copy_(flat)
            batch = staged.view(self._inputs, num_drafts, limits.propose)
            verify = self._record(partial(DeviceStep.verify, self, batch))
            self._captured[size] = Captured(verify, {})
            for depth in sorted({limits.propose, 0 if limits.drafts_must_pay else limits.propose}):
                batch = replace(batch, most_proposed=depth)
                propose = self._record(partial(DeviceStep.propose, self, batch, verify.result))
                self._captured[size].propose[depth] = batch, propose

    def stage(self, plan: StepPlan) -> Batch:
        rows = sum(entry.rows for entry in plan.entries)
        size = next((size for size in self._sizes if size >= rows), 0)
        self._current = self._captured.get(size)
        if self._current is None:
            return super().stage(plan)
        staged = lay_out(plan, self.limits.block_size, self.limits.states)
        staged.pad(size, self.limits.max_batch_size, self._num_drafts)
        flat = staged.flat()
        self._inputs[: len(flat)].copy_(flat, non_blocking=True)
        wanted = max(entry.propose for entry in plan.entries)
        return next(batch for depth, (batch, _) in self._current.propose.items() if depth >= wanted)

    def verify(self, batch: Batch) -> Verified:
        return self._replay(self._current.verify) if self._current else super().verify(batch)

    def propose(self, batch: Batch, verified: Verified) -> Tensor:
        if self._current is None:
            return super().propose(batch, verified)
        return self._replay(self._current.propose[batch.most_proposed][1])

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
