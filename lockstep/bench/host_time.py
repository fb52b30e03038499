"""Times rank 0's host in decoding steps, with a stand-in for the device and for the other ranks.

The loop, the scheduler, the step, the inputs and the cross-check are the real ones. The device's
results are made up, and every other rank agrees with them.
"""

import gc
import time
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from lockstep.collectives.group import Group
from lockstep.collectives.messages import DIGEST_BYTES, seal
from lockstep.collectives.order import Kind, Phase, Tag
from lockstep.collectives.transports.base import HostTransport
from lockstep.model.batch import Batch
from lockstep.model.kernels.reference.ops import TorchKernels
from lockstep.ranks.crosscheck.agreement import Summary
from lockstep.ranks.crosscheck.drills import Drills
from lockstep.ranks.crosscheck.results import ResultLayout
from lockstep.ranks.engine import Engine
from lockstep.ranks.leader.loop import Leader
from lockstep.ranks.leader.protocol import Shutdown, ToFrontend, ToRank
from lockstep.ranks.runner.inputs import InFlight
from lockstep.ranks.runner.model_runner import Mark, ModelRunner, VerifyOutput
from lockstep.ranks.runner.slot_table import Rows
from lockstep.ranks.step import Executor
from lockstep.ranks.tracing.flight_recorder import FlightRecorder
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.request import Request
from lockstep.scheduler.scheduler import Scheduler

STEPS = 96
BLOCK_SIZE = 16
# Rank 0's time for a sequence does not depend on its context, except to hash each new block.
PROMPT_TOKENS = 32
PROPOSE_SHARE = 0.05  # Of the stand-in's step.


class HostTime(NamedTuple):
    """Means over the steps. The first four are seconds, by the phases of the metrics."""

    schedule: float  # With the update, and the encoding of the outputs.
    announce: float  # With the inputs.
    propose: float
    verdict: float  # With any wait for the device.
    plan_bytes: int
    exchanged_bytes: int  # What each rank receives in the exchange.

    @property
    def seconds(self) -> float:
        return self.schedule + self.announce + self.propose + self.verdict


class _Agreeing(HostTransport):
    name = "stand-in"

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self.received = {Kind.BROADCAST: 0, Kind.EXCHANGE: 0}  # In the last of each kind.

    def all_gather_bytes(self, tag: Tag, message: bytes) -> list[bytes]:
        theirs = b""
        if tag.phase == Phase.VERDICT:
            summary = msgspec.msgpack.decode(message[DIGEST_BYTES:], type=Summary)
            theirs = msgspec.msgpack.encode(replace(summary, k2_columns=b""))
        if tag.phase != Phase.START:
            theirs = seal(theirs)
        messages = [message] + [theirs] * (self._world_size - 1)
        self.received[Kind(tag.kind)] = sum(map(len, messages))
        return messages

    def all_reduce(self, tag: Tag, tensor: Tensor) -> None:
        raise NotImplementedError("no model runs")


class _StandIn(ModelRunner):
    """Always gives token 0. Like a GPU, it queues its work and takes `step_seconds` over it."""

    def __init__(
        self, group: Group, config: SchedulerConfig, num_layers: int, step_seconds: float
    ) -> None:
        ops = TorchKernels(torch.device("cpu"), torch.float32)
        decoder: Any = SimpleNamespace(
            stack=SimpleNamespace(ops=ops),
            lm_head=SimpleNamespace(ops=ops, group=group, vocab_size=1, shard=range(1)),
            evidence=SimpleNamespace(layers=range(num_layers + 1)),
            routed=None,
            rows_by_rank=list,
        )
        super().__init__(group, decoder, config)
        self._step_seconds, self._busy_until = step_seconds, 0.0
        logits = torch.zeros(1, 1)
        keys = ops.local_argmax(logits, 0).expand(config.total_slots)
        forward: Any = SimpleNamespace(hidden=None)
        self._verified = VerifyOutput(forward, logits.expand(len(keys), 1), keys, keys, keys)

    def prepare_batch(self, rows: Rows, in_flight: InFlight | None = None) -> Batch:
        self._rows = rows
        return super().prepare_batch(rows, in_flight)

    def verify(self, batch: Batch) -> VerifyOutput:
        self._enqueue(1 - PROPOSE_SHARE)
        return self._verified

    def propose(self, batch: Batch, verified: VerifyOutput) -> Tensor:
        self._enqueue(PROPOSE_SHARE)
        plan = self._rows.plan
        layout = ResultLayout(plan, self.result_shape(batch))
        words = np.zeros(layout.size + layout.sampled.start, np.int32)
        verdicts = words[layout.first_verdict_on_device :].reshape(-1, layout.width)
        verdicts[: plan.num_entries, -1] = plan.entries.start + plan.entries.num_rows
        return torch.from_numpy(words)

    def gather_expert_load(self) -> list[list[int]]:
        self.wait(self.mark())
        return []

    def mark(self) -> Mark:
        end = self._busy_until
        return lambda: time.perf_counter() >= end

    def _patch(self, flat: Tensor, patches: Tensor, results: Tensor) -> None:
        """That is the device's work."""

    def _enqueue(self, share: float) -> None:
        self._busy_until = max(self._busy_until, time.perf_counter()) + share * self._step_seconds


class _FrontEnd:
    """Takes rank 0's messages, and stops it after `STEPS`."""

    def __init__(self) -> None:
        self._steps = 0

    def receive(self, wait: float) -> list[ToRank]:
        self._steps += 1
        return [Shutdown(0)] * (self._steps == STEPS)

    def send(self, message: ToFrontend) -> None:
        msgspec.msgpack.encode(message)


def host_time(
    ranks: int,
    num_groups: int,
    num_sequences: int,
    num_layers: int,
    step_seconds: float = 0.0,
    runs_ahead: bool = True,
    context: int = PROMPT_TOKENS,
) -> HostTime:
    """Time steps in which that many greedy sequences decode, in all groups together."""
    gc.freeze()  # As a rank does with its imports.
    slots, length = -(-num_sequences // num_groups), context + 2 * STEPS
    config = SchedulerConfig(
        vocab_size=1, max_seq_len=length, max_batch_size=slots, token_budget=slots * context,
        prefill_budget=slots * context, block_size=BLOCK_SIZE, num_groups=num_groups,
        num_blocks=slots * -(-length // BLOCK_SIZE), runs_ahead=runs_ahead,
    )  # fmt: skip
    group = Group(0, ranks, others := _Agreeing(ranks))
    group.divide(num_groups)
    runner = _StandIn(group, config, num_layers, step_seconds)
    executor = Executor(group, FlightRecorder())
    executor.attach(runner, Drills([], runner.decoder, BLOCK_SIZE))
    engine = Engine(executor, Scheduler(config))
    for number in range(num_sequences):
        # The lengths differ, so every step needs some new blocks. The id is as long as a real
        # request's, and the salt keeps the blocks apart.
        prompt = [0] * (context - number // num_groups % BLOCK_SIZE)
        engine.add_request(Request(f"{number:040}", prompt, cache_salt=str(number)))
    for _ in range(3):
        engine.step()
    plan_bytes = others.received[Kind.BROADCAST]
    executor.timer.reset()
    Leader(engine, cast(Any, _FrontEnd()), cast(Any, None), step_timeout=60).run()
    assert engine.scheduler.stats().running == num_sequences
    spent = {phase: seconds / STEPS for phase, seconds in executor.timer.seconds.items()}
    phases = spent["schedule"], spent["announce"], spent["verify"] + spent["propose"]
    return HostTime(*phases, spent["verdict"], plan_bytes, others.received[Kind.EXCHANGE])
