"""The part of a step that runs on the device. Only `wait` synchronises with it."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.collectives.group import Group
from lockstep.model.batch import AllGroups, Batch, Patch, Verdicts
from lockstep.model.decoder import Decoder
from lockstep.model.drafters.base import ForwardOutput
from lockstep.model.evidence.fields import RowAlarm
from lockstep.model.evidence.tables import Evidence
from lockstep.ranks.crosscheck.results import ResultShape
from lockstep.ranks.runner.block_tables import BlockTables, to_device
from lockstep.ranks.runner.inputs import GroupShape, HostBatch, InFlight, Layout
from lockstep.ranks.runner.slot_table import Rows
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.step_plan import INVALID

TIMEOUT_CHECK_SECONDS = 0.25

Mark = Callable[[], bool]


class VerifyOutput(NamedTuple):
    forward: ForwardOutput
    local_logits: Tensor  # [rows with logits, this rank's shard of the vocabulary]
    local_keys: Tensor  # [rows with logits]: the best of `local_logits`
    sampled_tokens: Tensor  # [rows with logits]: the argmax, until the sampler replaces it
    tokens_again: Tensor  # The same, found a second time. The verdicts do not read it.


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
        own_group, device = group.own_group, self.ops.device
        self.block_tables = block_tables or BlockTables(scheduler_config, own_group, device)
        # No warm-up step follows one in flight, so this is what compiles that kernel.
        zeros = torch.zeros(3, 8, dtype=torch.int32, device=device)
        self._patch(zeros[0], zeros[1, : len(Patch), None], zeros[2])

    def prepare_batch(self, rows: Rows, in_flight: InFlight | None = None) -> Batch:
        entries, shape = (
            rows.plan.entries,
            GroupShape.of(rows.plan, self.scheduler_config.num_groups),
        )
        inputs = self._lay_out(rows, shape, in_flight)
        flat = to_device(inputs.flat, self.ops.device)
        self._complete(inputs, flat, in_flight)
        batch = inputs.view(flat, rows.plan.max_drafts, int(entries.num_to_propose.max()))
        return batch.with_routed_return() if rows.plan.routed_return else batch

    def verify(self, batch: Batch) -> VerifyOutput:
        """Run the model on all rows, and take the argmax of those that need logits."""
        in_halves = self.scheduler_config.runs_in_halves(batch.metadata.tokens.shape[0])
        forward = self.decoder(batch.metadata, in_halves)
        if not len(batch.logits_indices):
            # The kernels that accept drafts index the sampled tokens, so there is always one.
            placeholder = batch.logits_indices.new_zeros(1)
            return VerifyOutput(
                forward, forward.residual[:0], placeholder[:0], placeholder, placeholder
            )
        lm_head, rows = self.decoder.lm_head, batch.whole.logits_indices
        hidden = forward.hidden.index_select(0, batch.logits_indices)
        if batch.all_groups:
            hidden = self.group.gather_rows(hidden).index_select(0, batch.all_groups.logits_places)
            self.decoder.evidence.add_gathered(rows, hidden)
        local_logits = lm_head.guarded(hidden)
        # A wrong key would reach all ranks alike, so each rank finds and sends its own twice.
        first, local_keys = lm_head.local_keys(local_logits), lm_head.local_keys(local_logits)
        keys = self.group.all_gather(torch.cat([first, local_keys]))
        table = self.decoder.evidence.rows
        self.ops.evidence.compare(table, rows, keys[self.group.rank], local_keys, RowAlarm.LOGITS)
        tokens = self.ops.global_argmax(keys, lm_head.vocab_size)
        return VerifyOutput(forward, local_logits, local_keys, *tokens.chunk(2))

    def reject_dropped_drafts(self, rows: Rows, batch: Batch, verified: VerifyOutput) -> None:
        """Make sure that no rank accepts drafts which were dropped after they had been planned."""
        plan, entries, whole = rows.plan, rows.plan.entries, batch.whole
        if not plan.max_drafts:
            return
        first_drafts = rows.tokens.take(plan.first_rows[:-1] + entries.num_tokens, mode="clip")
        if len(dropped := ((first_drafts == INVALID) & (entries.num_drafts > 0)).nonzero()[0]):
            at = to_device(torch.from_numpy(dropped), self.ops.device)
            sampled = verified.sampled_tokens[whole.first_logits_index[at]]
            whole.metadata.tokens[whole.last_known_row[at] + 1] = (sampled == 0).int()

    def propose(self, batch: Batch, verified: VerifyOutput) -> Tensor:
        """Take this rank's own verdicts, commit them, and draft from them.

        Returns the step's results as one tensor of int32, which `ResultLayout` describes.
        """
        whole, all_groups = batch.whole, batch.all_groups
        verdicts = own = self.ops.accept_drafts(verified.sampled_tokens, whole)
        self.ops.guards.end()
        if (rows := whole.logits_indices).shape[0]:
            tokens = verified.sampled_tokens, verified.tokens_again
            self.ops.evidence.compare(self.decoder.evidence.rows, rows, *tokens, RowAlarm.SAMPLER)
        if all_groups:
            own = Verdicts(*(each.index_select(0, all_groups.own_sequences) for each in verdicts))
        self.decoder.commit(batch, own.accepted)
        # A drafter may run the model's own layers, on rows that are not the step's.
        evidence = [*self._read(self.decoder.evidence, whole, verdicts)]
        if all_groups:
            evidence += self._read(self.decoder.group_evidence, batch, own)
        drafter, drafts = self.decoder.drafter, []
        if drafter and self.scheduler_config.adaptive_drafts and not batch.max_proposed:
            drafter.update_cache(verified.forward, batch, own)
        elif drafter:
            drafts = drafter(verified.forward, batch, own)
        if all_groups and drafts:
            drafts = self._gather_drafts(drafts, all_groups)
        parts = *evidence, verified.sampled_tokens, torch.stack([*verdicts, *drafts], 1)
        return torch.cat([part.view(-1).view(torch.int32) for part in parts])

    def _gather_drafts(self, drafts: list[Tensor], all_groups: AllGroups) -> list[Tensor]:
        gathered = self.group.gather_rows(torch.stack(drafts, 1))
        return list(gathered.index_select(0, all_groups.sequence_places).unbind(1))

    def _read(self, evidence: Evidence, batch: Batch, verdicts: Verdicts) -> tuple[Tensor, Tensor]:
        """Return the evidence by layer, and by sequence."""
        sums = self.ops.evidence.sum_by_sequence(evidence.rows, batch.metadata, verdicts)
        return evidence.layers, sums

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
        load, group = self.fetch(self.decoder.expert_load), self.group
        self.wait(self.mark())
        if group.attention_groups.num_groups == 1:
            return list(load.tolist())
        speaks_for_its_group = group.rank % group.attention_groups.size == 0
        messages = group.all_gather_bytes(load.numpy().tobytes() if speaks_for_its_group else b"")
        counts = np.frombuffer(b"".join(messages), np.int64)
        by_group = counts.reshape(group.attention_groups.num_groups, *load.shape)
        return list(by_group.sum(0).tolist())

    def fetch(self, tensor: Tensor) -> Tensor:
        """Begin a copy to the host. It is whole once a later `mark` has been waited for."""
        return tensor.to("cpu", non_blocking=True, copy=True)  # Into pinned memory.

    def fetch_routing(self, batch: Batch) -> Tensor | None:
        """Fetch the places of the experts of all groups' rows, if the model keeps them."""
        routed, num_rows = self.decoder.routed, len(batch.whole.metadata.tokens)
        return None if routed is None else self.fetch(routed[:, :num_rows])

    def mark(self) -> Mark:
        """Return a function that says whether the device has done all that it has been given."""
        if self.ops.device.type != "cuda":
            return lambda: True
        done = torch.cuda.Event()
        done.record()
        return done.query

    def wait(self, is_done: Mark) -> None:
        """Wait for the device to get that far, or raise when the step times out.

        A NCCL kernel whose peer has gone never ends, and torch's watchdog does not see those that
        a graph launches. So this polls where a read would block.
        """
        began = checked = time.monotonic()
        while not is_done():
            if (now := time.monotonic()) - checked > TIMEOUT_CHECK_SECONDS:
                self.group.check_timeout(now - began)
                checked = now

    def _lay_out(self, rows: Rows, shape: GroupShape, in_flight: InFlight | None) -> HostBatch:
        config, tables = self.scheduler_config, self.block_tables
        return Layout(rows, shape, config, self.group.own_group, tables).host_batch(in_flight)

    def _complete(self, inputs: HostBatch, flat: Tensor, in_flight: InFlight | None) -> None:
        if in_flight and (patches := inputs.patches(flat)) is not None:
            self._patch(flat, patches, in_flight.results)

    def _patch(self, flat: Tensor, patches: Tensor, results: Tensor) -> None:
        tables, block_size = self.block_tables.tensor, self.scheduler_config.block_size
        self.ops.patch_inputs(flat, patches, results, tables, block_size)
