"""Samples the tokens of sequences that are not armed, and scores tokens for log-probabilities.

Every rank gathers those rows' logits on its device and does all of this for itself, so the
cross-check sees a sampler that goes wrong. Nothing here reads a value back to the host.
"""

from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from lockstep.model.batch import Batch
from lockstep.model.decoder import Decoder
from lockstep.model.evidence.fields import RowField
from lockstep.model.kernels.sampling_types import SamplingTables
from lockstep.ranks.crosscheck.drills import Drills
from lockstep.ranks.runner.block_tables import to_device
from lockstep.ranks.runner.model_runner import VerifyOutput
from lockstep.ranks.runner.slot_table import Rows
from lockstep.ranks.sampling.logprobs import Scores
from lockstep.ranks.sampling.masks import StepMasks
from lockstep.ranks.sampling.slots import SamplingSlots
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.step_plan import where

# Logits over the whole vocabulary exist for at most this many of a prompt's rows at a time,
LOGIT_ROWS = 32
# and for this many that are sampled. A GPU has a multiprocessor for each.
SAMPLED_ROWS = {"cpu": LOGIT_ROWS, "cuda": 128}


class SampledRow(NamedTuple):
    entry: int  # Its index in the plan.
    logits_index: int
    settings: bytes
    needs_processing: bool  # Whether it has a bias, a penalty or a mask.
    num_top: int | None  # Its `SamplingParams.logprobs`.


class Sampler:
    def __init__(self, decoder: Decoder, config: SchedulerConfig, drills: Drills) -> None:
        self._decoder = decoder
        self._lm_head = decoder.lm_head
        self._ops = decoder.lm_head.ops
        self.slots = SamplingSlots(config, self._lm_head.vocab_size, self._ops.device)
        self._processed_logprobs = config.processed_logprobs
        self._drills = drills
        self._no_masks = self._pack_masks([b""])

    def sample(
        self, rows: Rows, batch: Batch, verified: VerifyOutput, masks: StepMasks
    ) -> list[Scores]:
        """Replace the argmax of each row that is not armed, and score what was asked for.

        Only rank 0's `masks` count.
        """
        self.slots.start(rows.plan)
        scores, rows_per_group, batch = [], len(batch.metadata.tokens), batch.whole
        if indexes := where(rows.plan.entries.needs_sampler):
            masks = self._broadcast(masks)
            sampled = self._sampled_rows(rows, indexes, rows_per_group, masks)
            on_device = self._pack_masks(masks.masks) if masks.masks else self._no_masks
            slots, tokens = self.slots, batch.metadata.tokens
            tables = SamplingTables(slots.counts, slots.biases, tokens, on_device)
            at_once = SAMPLED_ROWS.get(self._ops.device.type, LOGIT_ROWS)
            for first in range(0, len(sampled), at_once):
                scores += self._sample_rows(
                    sampled[first : first + at_once], tables, batch, verified
                )
        # This comes last, because the LM head may overwrite `verified.local_logits`.
        return scores + self._score_prompts(rows, verified.forward.hidden)

    def _broadcast(self, mine: StepMasks) -> StepMasks:
        group = self._lm_head.group
        message = group.broadcast(msgspec.msgpack.encode(mine))
        return mine if group.rank == 0 else msgspec.msgpack.decode(message, type=StepMasks)

    def _pack_masks(self, masks: list[bytes]) -> Tensor:
        size = -(-self._lm_head.vocab_size // 32) * 4
        return self._upload([mask.ljust(size, b"\0") for mask in masks])

    def _upload(self, rows: list[bytes]) -> Tensor:
        words = torch.frombuffer(bytearray().join(rows), dtype=torch.int32)
        return to_device(words.view(len(rows), -1), self._ops.device)

    def _sampled_rows(
        self, rows: Rows, indexes: list[int], rows_per_group: int, masks: StepMasks
    ) -> list[SampledRow]:
        plan, entries, slots, sampled = rows.plan, rows.plan.entries, self.slots, []
        first_drafts = plan.padded(plan.first_rows, rows_per_group) + entries.num_tokens
        positions = rows.start + entries.num_tokens
        columns = entries.slot, entries.num_logits, plan.first_logits, first_drafts, positions
        for index, slot, num_logits, offset, first_draft, position in zip(
            indexes, *(column[indexes].tolist() for column in columns), strict=True
        ):
            for depth in range(num_logits):
                mask = masks.by_row.get(offset + depth, -1)
                drafts = range(first_draft, first_draft + depth)
                settings = slots.settings(slot, position + depth, drafts, mask)
                processed = mask >= 0 or slots.uses_tables(slot)
                num_top = slots.params[slot].logprobs
                sampled.append(SampledRow(index, offset + depth, settings, processed, num_top))
        return sampled

    def _sample_rows(
        self, rows: list[SampledRow], tables: SamplingTables, batch: Batch, verified: VerifyOutput
    ) -> list[Scores]:
        sampling, indexes = self._ops.sampling, [row.logits_index for row in rows]
        wanted: slice | Tensor = slice(indexes[0], indexes[-1] + 1)  # A view saves a copy.
        if indexes[-1] - indexes[0] >= len(indexes):
            wanted = to_device(torch.tensor(indexes), self._ops.device)
        batch_rows = batch.logits_indices[wanted]
        logits = processed = self._gather(verified.local_logits[wanted], batch_rows)
        settings = self._upload([row.settings for row in rows])
        if any(row.needs_processing for row in rows):
            processed = sampling.process_logits(logits, settings, tables)
        entries = [row.entry for row in rows]
        tokens = sampling.sample(self._drills.corrupt_logits(processed, entries), settings)
        # An argmax of -1 says that the row's logits are not finite, and it has to stay.
        argmax = verified.sampled_tokens[wanted]
        verified.sampled_tokens[wanted] = tokens.where(argmax >= 0, argmax)
        if all(row.num_top is None for row in rows):
            return []
        if self._processed_logprobs:
            logits = sampling.temper(processed, settings)
        scored = [(row.entry, row.num_top) for row in rows]
        return [self._score("logprobs", logits, tokens, batch_rows, scored)]

    def _score_prompts(self, step: Rows, hidden: Tensor) -> list[Scores]:
        """Score the token after each prompt row that needs log-probabilities."""
        scores, device, plan = [], self._ops.device, step.plan
        for index in where(plan.entries.num_prompt_logits) if plan.prompt_tokens else ():
            entry, group = plan.entry(index), plan.groups.item(index)
            first_row = plan.padded(plan.first_rows, len(hidden)).item(index)
            known = [*step.tokens_of(index), entry.next_prompt_token]
            for first in range(0, entry.num_prompt_logits, LOGIT_ROWS):
                end = min(first + LOGIT_ROWS, entry.num_prompt_logits)
                tokens = to_device(
                    torch.tensor(known[first + 1 : end + 1], dtype=torch.int32), device
                )
                rows = torch.arange(first_row + first, first_row + end, device=device)
                logits = self._gather(self._lm_head(self._hidden_of(group, rows, hidden)), rows)
                self._decoder.evidence.add(RowField.NOT_FINITE, rows, ~logits.sum(1).isfinite())
                slot = entry.slot
                if self._processed_logprobs:
                    settings = [self.slots.settings(slot, 0, range(0), -1)] * len(rows)
                    logits = self._ops.sampling.temper(logits, self._upload(settings))
                wanted = [(index, self.slots.params[slot].prompt_logprobs)] * len(rows)
                scores.append(self._score("prompt_logprobs", logits, tokens, rows, wanted))
        return scores

    def _hidden_of(self, owner: int, rows: Tensor, own_hidden: Tensor) -> Tensor:
        """Return the final hidden states of some rows, from the group that owns them."""
        group = self._lm_head.group
        if group.attention_groups.num_groups == 1:
            return own_hidden[rows]
        gathered = group.gather_rows(own_hidden[rows - owner * len(own_hidden)])
        hidden = gathered.narrow(0, owner * len(rows), len(rows))
        self._decoder.evidence.add_gathered(rows, hidden)
        return hidden

    def _gather(self, local_logits: Tensor, rows: Tensor) -> Tensor:
        """Gather whole rows of logits, and check that this rank's part came through unchanged."""
        logits, shard = self._lm_head.gather_logits(local_logits), self._lm_head.shard
        if self._lm_head.group.world_size > 1:
            # Comparing sums of the words is far quicker than comparing the words.
            parts = local_logits, logits[:, shard.start : shard.stop]
            sent, received = (part.view(torch.int32).sum(1, dtype=torch.int32) for part in parts)
            self._decoder.evidence.add(RowField.WRONG_LOGITS, rows, sent != received)
        return logits

    def _score(
        self,
        field: str,
        logits: Tensor,
        tokens: Tensor,
        rows: Tensor,
        wanted: list[tuple[int, int | None]],
    ) -> Scores:
        num_top = min(max(num_top or 1 for _, num_top in wanted), logits.shape[1])
        values = self._ops.sampling.score_tokens(logits, tokens, num_top)
        # So that the ranks compare their log-probabilities too.
        self._decoder.evidence.add(RowField.FINGERPRINT, rows, values.sum(1))
        return Scores(field, values, wanted)
