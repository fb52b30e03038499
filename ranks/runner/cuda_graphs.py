"""Runs small steps as CUDA graphs, which launch a whole phase's kernels and collectives at once.

NCCL requires that all ranks capture and replay alike, so the plan alone selects the graph. Verify
and propose are separate graphs, which leaves room between them for the sampler.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from lockstep.collectives.group import Group
from lockstep.collectives.order import Tag
from lockstep.model.batch import Batch
from lockstep.model.decoder import Decoder
from lockstep.ranks.runner.inputs import GroupShape, InFlight, most_patches
from lockstep.ranks.runner.model_runner import ModelRunner, VerifyOutput
from lockstep.ranks.runner.slot_table import Rows, SlotTable
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.step_plan import StepPlan

MAX_ROWS = 512
SMALLEST_TILE_ROWS = 16

T = TypeVar("T")


def graph_sizes(token_budget: int, decode_rows: int) -> list[int]:
    """List the numbers of rows to capture. Powers of two suffice, as padding costs very little.

    The sizes leave a GEMM's tile a row for its probe. So a full batch of `decode_rows` has a size
    of its own, or it would be padded to twice its rows.
    """
    most = min(token_budget, MAX_ROWS)
    powers = {1 << power for power in range(most.bit_length())} - {most}
    sizes = {size - (size >= SMALLEST_TILE_ROWS) for size in powers} | {decode_rows}
    return sorted({min(size, most) for size in sizes} | {most})


def captured_sizes(config: SchedulerConfig, num_drafts: int) -> list[int]:
    return graph_sizes(config.token_budget, config.max_batch_size * (num_drafts + 1))


def ways_of_return(size: int, min_routed_rows: int | None) -> list[bool]:
    """List the values that `StepPlan.routed_return` can have in a step of that size."""
    return [False] if min_routed_rows is None or size < min_routed_rows else [False, True]


@dataclass
class Graph(Generic[T]):
    replay: Callable[[], None]
    result: T  # Each replay fills these same tensors.
    collectives: list[Tag]


@dataclass
class CapturedStep:
    """The graphs for one number of rows in each attention group."""

    verify: Graph[VerifyOutput]
    # By the number of drafts proposed: the most, and with adaptive drafts also none.
    propose: dict[int, tuple[Batch, Graph[Tensor]]]


class CudaGraphRunner(ModelRunner):
    """Pads a step to the next captured size and replays that. Larger steps run eagerly."""

    @torch.inference_mode()
    def __init__(
        self, group: Group, decoder: Decoder, scheduler_config: SchedulerConfig, num_drafts: int
    ) -> None:
        super().__init__(group, decoder, scheduler_config)
        self._pool: Any = None
        self._sizes = captured_sizes(scheduler_config, num_drafts)
        self._num_drafts = num_drafts
        self._current: CapturedStep | None = None
        self._no_rows = SlotTable(scheduler_config).begin(StepPlan(0))
        largest = self._shape(self._sizes[-1])
        size = len(self._lay_out(self._no_rows, largest, None).flat)
        size += most_patches(largest, scheduler_config.num_groups)
        # All graphs read from it.
        self._inputs = torch.zeros(size, dtype=torch.int32, device=self.ops.device)
        # The largest goes first, so that the others fit in the memory that it leaves in the pool.
        self._captured = {
            (size, routed): self._capture_step(size, routed)
            for size in reversed(self._sizes)
            for routed in ways_of_return(size, scheduler_config.min_routed_rows)
        }

    def prepare_batch(self, rows: Rows, in_flight: InFlight | None = None) -> Batch:
        num_rows = GroupShape.of(rows.plan, self.scheduler_config.num_groups).rows
        size = next((size for size in self._sizes if size >= num_rows), 0)
        self._current = self._captured.get((size, rows.plan.routed_return))
        if self._current is None:
            return super().prepare_batch(rows, in_flight)
        inputs = self._lay_out(rows, self._shape(size), in_flight)
        flat = inputs.flat.pin_memory() if self._inputs.is_cuda else inputs.flat
        self._inputs[: len(flat)].copy_(flat, non_blocking=True)
        self._complete(inputs, self._inputs, in_flight)
        wanted = rows.plan.entries.num_to_propose.max()
        return next(batch for depth, (batch, _) in self._current.propose.items() if depth >= wanted)

    def verify(self, batch: Batch) -> VerifyOutput:
        if self._current is None:
            return super().verify(batch)
        return self._replay(self._current.verify)

    def propose(self, batch: Batch, verified: VerifyOutput) -> Tensor:
        if self._current is None:
            return super().propose(batch, verified)
        _, graph = self._current.propose[batch.max_proposed]
        return self._replay(graph)

    def _shape(self, size: int) -> GroupShape:
        slots, drafts = self.scheduler_config.max_batch_size, self._num_drafts
        return GroupShape(size, *(min(size, slots * each) for each in (1, drafts + 1, drafts)))

    def _capture_step(self, size: int, routed: bool) -> CapturedStep:
        config = self.scheduler_config
        inputs = self._lay_out(self._no_rows, self._shape(size), None)
        self._inputs[: len(inputs.flat)].copy_(inputs.flat)
        batch = inputs.view(self._inputs, self._num_drafts, config.max_proposed)
        batch = batch.with_routed_return() if routed else batch
        captured = CapturedStep(self._record(partial(ModelRunner.verify, self, batch)), {})
        depths = {0, config.max_proposed} if config.adaptive_drafts else {config.max_proposed}
        for depth in sorted(depths):
            batch = replace(batch, max_proposed=depth)
            propose = partial(ModelRunner.propose, self, batch, captured.verify.result)
            captured.propose[depth] = batch, self._record(propose)
        return captured

    def _record(self, work: Callable[[], T]) -> Graph[T]:
        work()  # Kernels compile, and NCCL connects, on first use. Neither can be captured.
        self.wait(self.mark())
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
        for tag in graph.collectives:  # They must still show in the step's trace and digest.
            self.group.record(tag.kind, tag.size)
        return graph.result
