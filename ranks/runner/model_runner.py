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
from ranks.runner.block_tables import BlockTables
from ranks.runner.inputs import HostBatch, prepare_inputs
from scheduler.config import SchedulerConfig
from scheduler.step_plan import StepPlan

TIMEOUT_CHECK_SECONDS = 0.25


class VerifyOutput(NamedTuple):
    forward: ForwardOutput
    fingerprints: Tensor  # [rows]
    local_logits: Tensor  # [rows with logits, this rank's shard of the vocabulary]
    sampled_tokens: Tensor  # [rows with logits]: the argmax, until rank 0's sampler replaces it


class ModelRunner:
    """Runs the model eagerly. A step calls `prepare_batch`, then `verify`, then `propose`."""

    def __init__(
        self,
        group: Group,
        decoder: Decoder,
        scheduler_config: SchedulerConfig,
        block_tables: BlockTables | None = None,
    ) -> None:
        """Pass another runner's `block_tables` to take over its running sequences."""
        self.group = group
        self.decoder = decoder
        self.scheduler_config = scheduler_config
        self.ops = decoder.stack.ops
        self.block_tables = block_tables or BlockTables.for_config(
            scheduler_config, self.ops.device
        )

    def prepare_batch(self, plan: StepPlan) -> Batch:
        return self._prepare_inputs(plan).to_device()

    def verify(self, batch: Batch) -> VerifyOutput:
        """Run the model on all rows, and take the argmax of those that need logits."""
        forward = self.decoder(batch.metadata)
        fingerprints = self.ops.fingerprint(forward.residual)
        if not len(batch.logits_indices):
            # The kernels that accept drafts index the sampled tokens, so there is always one.
            placeholder = batch.logits_indices.new_zeros(1)
            return VerifyOutput(forward, fingerprints, forward.residual[:0], placeholder)
        lm_head = self.decoder.lm_head
        local_logits = lm_head(forward.hidden.index_select(0, batch.logits_indices))
        return VerifyOutput(forward, fingerprints, local_logits, lm_head.argmax(local_logits))

    def propose(self, batch: Batch, verified: VerifyOutput) -> Tensor:
        """Take this rank's own verdicts, commit them, and draft from them.

        Returns the step's results as one tensor, which `ResultLayout` describes.
        """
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
        """Return the shape of what `propose` returns for this batch."""
        num_logits = max(len(batch.logits_indices), 1)
        return ResultShape(len(batch.metadata.tokens), num_logits, batch.max_proposed)

    def wait(self) -> None:
        """Wait for the device to finish its work, or raise when the step times out.

        A NCCL kernel whose peer has gone never ends, and torch's watchdog does not see those that
        a graph launches. So this polls where a read would block.
        """
        if self.ops.device.type != "cuda":
            return
        done = torch.cuda.Event()
        done.record()
        began = checked = time.monotonic()
        while not done.query():
            if (now := time.monotonic()) - checked > TIMEOUT_CHECK_SECONDS:
                self.group.check_timeout(now - began)
                checked = now

    def read(self, tensor: Tensor) -> Tensor:
        """Copy a tensor to the host, within the step's timeout."""
        on_host = tensor.to("cpu", non_blocking=True)  # Into pinned memory, so it does not block.
        self.wait()
        return on_host

    def _prepare_inputs(self, plan: StepPlan) -> HostBatch:
        config = self.scheduler_config
        return prepare_inputs(plan, self.block_tables, config.block_size, config.state_layout)
