"""The part of a step that runs on the device. Only `wait` and `read` synchronise with it."""

import time
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.collectives.group import Group
from lockstep.model.batch import AllGroups, Batch, Verdicts
from lockstep.model.decoder import Decoder
from lockstep.model.drafters.base import ForwardOutput
from lockstep.model.evidence.fields import LayerField, RowField
from lockstep.ranks.crosscheck.results import ResultShape
from lockstep.ranks.runner.block_tables import BlockTables
from lockstep.ranks.runner.group_inputs import GroupLayout, GroupShape
from lockstep.ranks.runner.inputs import HostBatch, prepare_inputs
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.step_plan import StepPlan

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
        if (num_groups := self.scheduler_config.num_groups) == 1:
            return self._own_inputs(plan).to_device()
        layout = GroupLayout(plan, num_groups)
        return self._padded_inputs(layout, layout.shape, fixed_size=False).to_device()

    def verify(self, batch: Batch) -> VerifyOutput:
        """Run the model on all rows, and take the argmax of those that need logits."""
        forward = self.decoder(batch.metadata)
        if not len(batch.logits_indices):
            # The kernels that accept drafts index the sampled tokens, so there is always one.
            placeholder = batch.logits_indices.new_zeros(1)
            return VerifyOutput(forward, forward.residual[:0], placeholder[:0], placeholder)
        lm_head, rows = self.decoder.lm_head, batch.whole.logits_indices
        hidden = forward.hidden.index_select(0, batch.logits_indices)
        if batch.all_groups:
            hidden = self.group.gather_rows(hidden).index_select(0, batch.all_groups.logits_places)
            self.decoder.evidence.add_gathered(rows, hidden)
        local_logits = lm_head(hidden)
        keys = lm_head.gather_keys(local_logits)
        # A wrong key would reach all ranks alike, so each rank finds its own a second time.
        local_keys = keys[self.group.rank]
        is_wrong = lm_head.local_keys(local_logits).ne_(local_keys)
        self.decoder.evidence.add(RowField.WRONG_LOGITS, rows, is_wrong)
        tokens = self.ops.global_argmax(keys, lm_head.vocab_size)
        return VerifyOutput(forward, local_logits, local_keys, tokens)

    def propose(self, batch: Batch, verified: VerifyOutput) -> Tensor:
        """Take this rank's own verdicts, commit them, and draft from them.

        Returns the step's results as one tensor, which `ResultLayout` describes.
        """
        whole, all_groups = batch.whole, batch.all_groups
        verdicts = own = self.ops.accept_drafts(verified.sampled_tokens, whole)
        if all_groups:
            own = Verdicts(*(each.index_select(0, all_groups.own_sequences) for each in verdicts))
        self.decoder.commit(batch, own.accepted)
        drafter, drafts = self.decoder.drafter, []
        if drafter and self.scheduler_config.adaptive_drafts and not batch.max_proposed:
            drafter.update_cache(verified.forward, batch, own)
        elif drafter:
            drafts = drafter(verified.forward, batch, own)
        if all_groups and drafts:
            drafts = self._gather_drafts(drafts, all_groups)
        evidence = self.decoder.evidence
        tokens = verified.sampled_tokens, torch.stack([*verdicts, *drafts], 1).view(-1)
        parts = (
            evidence.layers,
            evidence.by_sequence(whole.metadata, verdicts.position),
            torch.cat(tokens).long(),  # Parts of one type are joined in one launch.
            *(self._group_evidence(batch, own) if all_groups else ()),
        )
        return torch.cat([part.view(-1) for part in parts])

    def _gather_drafts(self, drafts: list[Tensor], all_groups: AllGroups) -> list[Tensor]:
        gathered = self.group.gather_rows(torch.stack(drafts, 1))
        return list(gathered.index_select(0, all_groups.sequence_places).unbind(1))

    def _group_evidence(self, batch: Batch, verdicts: Verdicts) -> tuple[Tensor, Tensor]:
        evidence = self.decoder.group_evidence
        if (wrong := self.decoder.wrong_weights) is not None:
            evidence.layers[:-1, LayerField.WRONG_ANSWER] = wrong.amax(1)
        return evidence.layers, evidence.by_sequence(batch.metadata, verdicts.position)

    def result_shape(self, batch: Batch) -> ResultShape:
        """Return the shape of what `propose` returns for this batch."""
        return ResultShape(
            layers=len(self.decoder.evidence.layers),
            sequences=len(batch.whole.num_drafts),
            logits=max(len(batch.whole.logits_indices), 1),
            drafts=batch.max_proposed,
            group_sequences=len(batch.num_drafts) if batch.all_groups else 0,
        )

    def gather_expert_load(self) -> list[list[int]]:
        """Return the rows that all groups have routed to each layer's experts, as a collective."""
        load, group = self.read(self.decoder.expert_load), self.group
        speaks_for_its_group = group.rank % group.attention_groups.size == 0
        messages = group.all_gather_bytes(load.numpy().tobytes() if speaks_for_its_group else b"")
        counts = np.frombuffer(b"".join(messages), np.int64)
        by_group = counts.reshape(group.attention_groups.num_groups, *load.shape)
        return list(by_group.sum(0).tolist())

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

    def _own_inputs(self, plan: StepPlan) -> HostBatch:
        config, own = self.scheduler_config, plan.entries_of(self.group.own_group)
        plan = StepPlan(plan.step, plan.entries[own.start : own.stop])
        return prepare_inputs(plan, self.block_tables, config.block_size, config.state_layout)

    def _padded_inputs(self, layout: GroupLayout, shape: GroupShape, fixed_size: bool) -> HostBatch:
        """Lay out this rank's group's entries, and with several groups also the whole plan."""
        inputs = self._own_inputs(layout.plan)
        inputs.pad(shape, fixed_size)
        if self.scheduler_config.num_groups > 1:
            inputs.whole_fields = layout.fields(shape, self.group.own_group, fixed_size)
        return inputs
