"""The part of a step that runs on the device. Only `wait` and `read` synchronise with it."""

import time
from typing import NamedTuple

import torch
from torch import Tensor

from collectives.group import Group
from model.batch import Batch
from model.decoder import Decoder
from model.drafters.base import ForwardOutput
from ranks.crosscheck.results import ResultShape
from ranks.runner.inputs import prepare_batch
from scheduler.config import SchedulerConfig
from scheduler.step_plan import StepPlan

CHECK_SECONDS = 0.25


class VerifyOutput(NamedTuple):
    forward: ForwardOutput
    fingerprints: Tensor  # Each row's fingerprint.
    local_logits: Tensor  # This rank's share of the scored rows' logits.
    sampled_tokens: Tensor


class ModelRunner:
    def __init__(self, group: Group, decoder: Decoder, scheduler_config: SchedulerConfig) -> None:
        self.group = group
        self.decoder = decoder
        self.scheduler_config = scheduler_config
        self.ops = decoder.stack.ops

    def prepare_batch(self, plan: StepPlan) -> Batch:
        return prepare_batch(
            plan,
            self.scheduler_config.block_size,
            self.ops.device,
            self.scheduler_config.state_layout,
        )

    def verify(self, batch: Batch) -> VerifyOutput:
        forward = self.decoder(batch.metadata)
        prints = self.ops.fingerprint(forward.residual)
        if not len(batch.logits_indices):
            return VerifyOutput(
                forward, prints, forward.residual[:0], batch.logits_indices.new_zeros(1)
            )
        scores = self.decoder.lm_head(forward.hidden.index_select(0, batch.logits_indices))
        return VerifyOutput(forward, prints, scores, self.decoder.lm_head.argmax(scores))

    def propose(self, batch: Batch, verified: VerifyOutput) -> Tensor:
        """Take this rank's own verdicts, commit them, and draft from them."""
        verdicts = self.ops.accept_drafts(verified.sampled_tokens, batch)
        self.decoder.commit(batch, verdicts.accepted)
        drafter, drafts = self.decoder.drafter, []
        if drafter and self.scheduler_config.adaptive_drafts and not batch.max_proposed:
            drafter.update_cache(verified.forward, batch, verdicts)
        elif drafter:
            drafts = drafter(verified.forward, batch, verdicts)
        by_sequence = torch.stack([*verdicts, *drafts], 1).flatten()
        return torch.cat([verified.fingerprints, verified.sampled_tokens, by_sequence])

    def result_shape(self, batch: Batch) -> ResultShape:
        """Of what `propose` returns."""
        return ResultShape(
            len(batch.metadata.tokens), max(len(batch.logits_indices), 1), batch.max_proposed
        )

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
                self.group.check_timeout(now - began)
                checked = now

    def read(self, tensor: Tensor) -> Tensor:
        on_host = tensor.to("cpu", non_blocking=True)  # Into pinned memory, so it does not block.
        self.wait()
        return on_host
