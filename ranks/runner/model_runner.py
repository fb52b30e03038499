"""The part of a step that runs on the device. Only `wait` and `read` synchronise with it."""

import time
from typing import NamedTuple

import torch
from torch import Tensor

from collectives.group import Group
from model.batch import Batch
from model.decoder import Decoder
from model.drafters.base import ForwardOutput
from model.evidence.fields import RowField
from ranks.crosscheck.results import ResultShape
from ranks.runner.block_tables import BlockTables
from ranks.runner.inputs import HostBatch, prepare_inputs
from scheduler.config import SchedulerConfig
from scheduler.step_plan import StepPlan

TIMEOUT_CHECK_SECONDS = 0.25


class VerifyOutput(NamedTuple):
    forward: ForwardOutput
    local_logits: Tensor  # [rows with logits, this rank's shard of the vocabulary]
    local_keys: Tensor  # [rows with logits]: the best of `local_logits`, as the ranks gathered it
    sampled_tokens: Tensor  # [rows with logits]: the argmax, until the sampler replaces it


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
        if not len(batch.logits_indices):
            # The kernels that accept drafts index the sampled tokens, so there is always one.
            placeholder = batch.logits_indices.new_zeros(1)
            return VerifyOutput(forward, forward.residual[:0], placeholder[:0], placeholder)
        lm_head, rows = self.decoder.lm_head, batch.logits_indices
        local_logits = lm_head(forward.hidden.index_select(0, rows))
        keys = lm_head.gather_keys(local_logits)
        # A wrong key would reach all ranks alike, so each rank finds its own a second time.
        local_keys = keys[self.group.rank]
        is_wrong = local_keys != lm_head.local_keys(local_logits)
        self.decoder.evidence.add(RowField.WRONG_LOGITS, rows, is_wrong)
        tokens = self.ops.global_argmax(keys, lm_head.vocab_size)
        return VerifyOutput(forward, local_logits, local_keys, tokens)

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
        evidence = self.decoder.evidence
        parts = (
            evidence.layers,
            evidence.by_sequence(batch.metadata, verdicts.position),
            verified.sampled_tokens,
            torch.stack([*verdicts, *drafts], 1),
        )
        return torch.cat([part.view(-1) for part in parts])

    def result_shape(self, batch: Batch) -> ResultShape:
        """Return the shape of what `propose` returns for this batch."""
        num_logits = max(len(batch.logits_indices), 1)
        num_layers = len(self.decoder.evidence.layers)
        return ResultShape(num_layers, len(batch.num_drafts), num_logits, batch.max_proposed)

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
