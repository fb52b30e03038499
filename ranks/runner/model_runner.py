"""The part of a step that runs on the device. Only `wait` and `read` synchronise with it."""

import time
from typing import NamedTuple

import torch
from torch import Tensor

from collectives.group import Group
from model.batch import Batch
from model.decoder import Decoder
from model.drafters.base import Forward
from ranks.crosscheck.results import Extent
from ranks.runner.inputs import stage
from scheduler.config import Limits
from scheduler.step_plan import StepPlan

CHECK_SECONDS = 0.25


class Verified(NamedTuple):
    forward: Forward
    prints: Tensor  # Each row's fingerprint.
    scores: Tensor  # This rank's share of the scored rows' logits.
    picks: Tensor


class DeviceStep:
    def __init__(self, group: Group, decoder: Decoder, limits: Limits) -> None:
        self.group = group
        self.decoder = decoder
        self.limits = limits
        self.ops = decoder.stack.ops

    def stage(self, plan: StepPlan) -> Batch:
        return stage(plan, self.limits.block_size, self.ops.device, self.limits.states)

    def verify(self, batch: Batch) -> Verified:
        forward = self.decoder(batch.rows)
        prints = self.ops.fingerprint(forward.stream)
        if not len(batch.scored):
            return Verified(forward, prints, forward.stream[:0], batch.scored.new_zeros(1))
        scores = self.decoder.head(forward.hidden.index_select(0, batch.scored))
        return Verified(forward, prints, scores, self.decoder.head.argmax(scores))

    def propose(self, batch: Batch, verified: Verified) -> Tensor:
        """Take this rank's own verdicts, commit them, and draft from them."""
        verdicts = self.ops.judge(verified.picks, batch)
        self.decoder.commit(batch, verdicts.accepted)
        drafter, drafts = self.decoder.drafter, []
        if drafter and self.limits.drafts_must_pay and not batch.most_proposed:
            drafter.keep_up(verified.forward, batch, verdicts)
        elif drafter:
            drafts = drafter(verified.forward, batch, verdicts)
        by_sequence = torch.stack([*verdicts, *drafts], 1).flatten()
        return torch.cat([verified.prints, verified.picks, by_sequence])

    def extent(self, batch: Batch) -> Extent:
        """Of what `propose` returns."""
        return Extent(len(batch.rows.tokens), max(len(batch.scored), 1), batch.most_proposed)

    def wait(self) -> None:
        """For the device to catch up, but not for ever.

        A NCCL kernel whose peer has gone never ends, and torch's watchdog does not see those that
        a graph launches. So this polls where a read would block.
        """
        if self.ops.device.type != "cuda":
            return
        done = torch.cuda.Event()
        done.record()
        began = checked = time.monotonic()
        while not done.query():
            if (now := time.monotonic()) - checked > CHECK_SECONDS:
                self.group.check_patience(now - began)
                checked = now

    def read(self, tensor: Tensor) -> Tensor:
        on_host = tensor.to("cpu", non_blocking=True)  # Into pinned memory, so it does not block.
        self.wait()
        return on_host
