"""Times rank 0's host in a decoding step of many attention groups, with no device and no network.

The engine, scheduler, step, inputs and cross-check are the real ones. The device's results are made
up, and every other rank answers what this one said.
"""

import statistics
import time
from types import SimpleNamespace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from lockstep.bench.host_time import BLOCK_SIZE, roomy_config
from lockstep.collectives.group import Group
from lockstep.collectives.order import Tag
from lockstep.collectives.transports.base import HostTransport
from lockstep.model.batch import Batch
from lockstep.model.kernels.reference.ops import TorchKernels
from lockstep.ranks.crosscheck.drills import Drills
from lockstep.ranks.crosscheck.results import VERDICT_FIELDS, ResultLayout
from lockstep.ranks.engine import Engine
from lockstep.ranks.runner.model_runner import ModelRunner, VerifyOutput
from lockstep.ranks.step import Executor
from lockstep.ranks.tracing.flight_recorder import FlightRecorder
from lockstep.scheduler.request import Request
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.step_plan import StepPlan

STEPS = 48
# Rank 0's time for a sequence does not depend on its context, except to hash each new block.
PROMPT_TOKENS = 32


class HostTime(NamedTuple):
    """Seconds in a step, by what the host does."""

    schedule: float
    announce: float  # With the decoding of the plan, which every other rank does.
    inputs: float
    cross_check: float
    update: float
    hidden: float  # While a GPU runs the step.
    exchanged_bytes: int  # What each rank receives in the cross-check.

    @property
    def exposed(self) -> float:
        """The time for which a GPU would wait."""
        return sum(self[:5])


class _Echo(HostTransport):
    name = "echo"

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self.last_message = b""

    def all_gather_bytes(self, tag: Tag, message: bytes) -> list[bytes]:
        self.last_message = message
        return [message] * self._world_size

    def all_reduce(self, tag: Tag, tensor: Tensor) -> None:
        raise NotImplementedError("no model runs")


class _NoDevice(ModelRunner):
    """Always gives token 0. It notes when a GPU would be given the step, and be read."""

    def prepare_batch(self, plan: StepPlan) -> Batch:
        self.plan, self.announced = plan, time.perf_counter()
        return super().prepare_batch(plan)

    def verify(self, batch: Batch) -> VerifyOutput:
        self.launched = time.perf_counter()
        logits = torch.zeros(1, 1).expand(len(self.plan.entries), 1)
        keys = self.ops.local_argmax(logits, 0)
        return VerifyOutput(SimpleNamespace(hidden=None), logits, keys, keys)  # type: ignore[arg-type]

    def propose(self, batch: Batch, verified: VerifyOutput) -> Tensor:
        layout = ResultLayout(self.plan, self.result_shape(batch))
        values = np.zeros(layout.size, np.int64)
        positions = values[layout.verdicts].reshape(-1, VERDICT_FIELDS)[:, -1]
        positions[: len(self.plan.entries)] = [
            each.start + each.num_rows for each in self.plan.entries
        ]
        return torch.from_numpy(values)

    def read(self, tensor: Tensor) -> Tensor:
        self.finished = time.perf_counter()
        return tensor


def host_time(ranks: int, num_groups: int, num_sequences: int, num_layers: int) -> HostTime:
    """Return the mean times of steps in which that many greedy sequences decode, in all groups."""
    engine, runner, echo = _start_decoding(ranks, num_groups, num_sequences, num_layers)
    scheduler, executor, decoder = (
        engine.scheduler,
        engine.executor,
        msgspec.msgpack.Decoder(StepPlan),
    )
    steps = []
    for _ in range(STEPS):
        began = time.perf_counter()
        plan = scheduler.schedule()
        scheduled = time.perf_counter()
        _, results = executor.step(plan)
        checked = time.perf_counter()
        msgspec.msgpack.encode(scheduler.update(plan, results))
        updated = time.perf_counter()
        message = msgspec.msgpack.encode(plan)
        decoding = time.perf_counter()
        decoder.decode(message)
        announce = runner.announced - scheduled + time.perf_counter() - decoding
        inputs, cross_check = runner.launched - runner.announced, checked - runner.finished
        hidden = runner.finished - runner.launched
        steps.append((scheduled - began, announce, inputs, cross_check, updated - checked, hidden))
        assert not any(result.failure for result in results)
    means = map(statistics.mean, zip(*steps, strict=True))
    return HostTime._make([*means, ranks * len(echo.last_message)])


def _start_decoding(
    ranks: int, num_groups: int, num_sequences: int, num_layers: int
) -> tuple[Engine, _NoDevice, _Echo]:
    """Run all prompts. Their lengths differ, so every step needs some new blocks."""
    slots = -(-num_sequences // num_groups)
    config = roomy_config(slots, PROMPT_TOKENS, STEPS, vocab_size=1, num_groups=num_groups)
    group = Group(0, ranks, echo := _Echo(ranks))
    group.divide(num_groups)
    ops = TorchKernels(torch.device("cpu"), torch.float32)
    decoder: Any = SimpleNamespace(
        stack=SimpleNamespace(ops=ops),
        lm_head=SimpleNamespace(ops=ops, group=group, vocab_size=1, shard=range(1)),
        evidence=SimpleNamespace(layers=range(num_layers + 1)),
    )
    runner = _NoDevice(group, decoder, config)
    executor = Executor(group, FlightRecorder())
    executor.attach(runner, Drills([], decoder, BLOCK_SIZE))
    engine = Engine(executor, Scheduler(config))
    for number in range(num_sequences):
        prompt = [0] * (PROMPT_TOKENS - number // num_groups % BLOCK_SIZE)
        # The id is as long as a real request's, and the salt keeps the blocks apart.
        engine.add_request(Request(f"{number:040}", prompt, cache_salt=str(number)))
    engine.step()
    return engine, runner, echo
