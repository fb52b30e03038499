"""Samples the tokens of sequences that are not armed, and scores tokens for log-probabilities.

Every rank gathers those rows' logits on its device and does all of this for itself, so the
cross-check sees a sampler that goes wrong. One or two ranks cannot vote, so they do it
twice. Nothing here reads a value back to the host.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from lockstep.model.batch import Batch
from lockstep.model.decoder import Decoder
from lockstep.model.evidence.digests import column_factors, digests_of
from lockstep.model.evidence.fields import RowAlarm, RowField
from lockstep.model.kernels.sampling_types import SamplingTables
from lockstep.ranks.crosscheck.drills import Drills
from lockstep.ranks.runner.block_tables import to_device
from lockstep.ranks.runner.model_runner import VerifyOutput
from lockstep.ranks.runner.slot_table import Rows
from lockstep.ranks.sampling.digests import Digests
from lockstep.ranks.sampling.logprobs import Scores
from lockstep.ranks.sampling.masks import StepMasks, replay_key
from lockstep.ranks.sampling.slots import SamplingSlots
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.step_plan import StepPlan, where

# Logits over the whole vocabulary exist for at most this many of a prompt's rows at a time,
LOGIT_ROWS = 32
# and for this many that are sampled. A GPU has a multiprocessor for each.
SAMPLED_ROWS = {"cpu": LOGIT_ROWS, "cuda": 128}

MIN_RANKS_TO_VOTE = 3

Findings = list[Scores | Digests]


class SampledRow(NamedTuple):
    entry: int  # Its index in the plan.
    logits_index: int
    settings: bytes
    needs_processing: bool  # Whether it has a bias, a penalty or a mask.
    num_top: int | None  # Its `SamplingParams.logprobs`.
    wants_digest: bool


class Sampler:
    def __init__(self, decoder: Decoder, config: SchedulerConfig, drills: Drills) -> None:
        self._decoder = decoder
        self._lm_head = decoder.lm_head
        self._ops = decoder.lm_head.ops
        self.slots = SamplingSlots(config, self._lm_head.vocab_size, self._ops.device)
        self._processed_logprobs = config.processed_logprobs
        self._drills = drills
        self._repeats = self._lm_head.group.world_size < MIN_RANKS_TO_VOTE
        self._no_masks = self._pack_masks([b""])
        self._factors = column_factors(self._lm_head.vocab_size, self._ops.device)

    def sample(
        self, rows: Rows, batch: Batch, verified: VerifyOutput, masks: StepMasks
    ) -> Findings:
        """Replace the argmax of each row that is not armed, and find what else was asked for.

        Only rank 0's `masks` count.
        """
        plan, hidden, slots = rows.plan, verified.forward.hidden, self.slots
        slots.start(plan)
        found: Findings = []
        rows_per_group, batch = len(batch.metadata.tokens), batch.whole
        indexes = where(plan.entries.needs_sampler)
        replays = where(plan.entries.replays) if plan.prompt_tokens else []
        if indexes or replays:
            masks = self._broadcast(masks)
            sampled = self._sampled_rows(rows, indexes, rows_per_group, masks)
            on_device = self._pack_masks(masks.masks) if masks.masks else self._no_masks
            tables = SamplingTables(slots.counts, slots.biases, batch.metadata.tokens, on_device)
            at_once = SAMPLED_ROWS.get(self._ops.device.type, LOGIT_ROWS)
            for first in range(0, len(sampled), at_once):
                found += self._sample_rows(
                    sampled[first : first + at_once], tables, batch, verified
                )
        # These come last, because the LM head may overwrite `verified.local_logits`.
        for index in replays:
            found += self._replay(rows, index, hidden, tables, masks)
        for index in where(plan.entries.num_prompt_logits) if plan.prompt_tokens else ():
            found += self._score_prompt(rows, index, hidden)
        return found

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
                wanted = slots.params[slot].logprobs, slots.params[slot].digests
                sampled.append(SampledRow(index, offset + depth, settings, processed, *wanted))
        return sampled

    def _sample_rows(
        self, rows: list[SampledRow], tables: SamplingTables, batch: Batch, verified: VerifyOutput
    ) -> Iterator[Scores | Digests]:
        sampling, indexes = self._ops.sampling, [row.logits_index for row in rows]
        wanted: slice | Tensor = slice(indexes[0], indexes[-1] + 1)  # A view saves a copy.
        if indexes[-1] - indexes[0] >= len(indexes):
            wanted = to_device(torch.tensor(indexes), self._ops.device)
        batch_rows = batch.logits_indices[wanted]
        logits = self._gather(verified.local_logits[wanted], batch_rows)
        settings = self._upload([row.settings for row in rows])

        def process() -> Tensor:
            is_needed = any(row.needs_processing for row in rows)
            return sampling.process_logits(logits, settings, tables) if is_needed else logits

        processed, entries = process(), [row.entry for row in rows]
        tokens = sampling.sample(self._drills.corrupt_logits(processed, entries), settings)
        again = sampling.sample(processed := process(), settings) if self._repeats else tokens
        # An argmax of -1 says that the row's logits are not finite, and it has to stay.
        for picks, drawn in ((verified.sampled_tokens, tokens), (verified.tokens_again, again)):
            argmax = picks[wanted]
            picks[wanted] = drawn.where(argmax >= 0, argmax)
        if any(row.wants_digest for row in rows):
            owners = [row.entry if row.wants_digest else None for row in rows]
            yield Digests(self._digest(logits, tokens, batch_rows), owners)
        if any(row.num_top is not None for row in rows):
            if self._processed_logprobs:
                logits = sampling.temper(processed, settings)
            scored = [(row.entry, row.num_top) for row in rows]
            yield self._score("logprobs", logits, tokens, batch_rows, scored)

    def _score_prompt(self, step: Rows, index: int, hidden: Tensor) -> Iterator[Scores]:
        """Score the token after each of an entry's rows that needs log-probabilities."""
        entry = step.plan.entry(index)
        known, slot = [*step.tokens_of(index), entry.next_prompt_token], entry.slot
        wanted = range(entry.num_prompt_logits)
        for part, rows, logits in self._prompt_logits(step.plan, index, wanted, hidden):
            following = torch.tensor(known[part.start + 1 : part.stop + 1], dtype=torch.int32)
            if self._processed_logprobs:
                settings = [self.slots.settings(slot, 0, range(0), -1)] * len(rows)
                logits = self._ops.sampling.temper(logits, self._upload(settings))
            tokens = to_device(following, self._ops.device)
            scored = [(index, self.slots.params[slot].prompt_logprobs)] * len(rows)
            yield self._score("prompt_logprobs", logits, tokens, rows, scored)

    def _replay(
        self, step: Rows, index: int, hidden: Tensor, tables: SamplingTables, masks: StepMasks
    ) -> Iterator[Digests]:
        """Draw the token after each of an entry's rows in the answer, as decoding would have.

        For penalties, the answer's tokens among the rows at hand count as drafts do.
        """
        plan, entry, slots, sampling = (
            step.plan,
            step.plan.entry(index),
            self.slots,
            self._ops.sampling,
        )
        known, answer_start = step.tokens_of(index), slots.params[entry.slot].answer_start
        first_row = plan.padded(plan.first_rows, len(hidden)).item(index)
        wanted = range(entry.first_replayed(answer_start), entry.num_tokens)
        for part, rows, logits in self._prompt_logits(plan, index, wanted, hidden):
            uncounted = max(part.start, answer_start - entry.start)
            packed = []
            for row in part:
                drafts = range(first_row + uncounted, first_row + row + 1)
                mask = masks.by_row.get(replay_key(plan, index) + row, -1)
                packed.append(slots.settings(entry.slot, entry.start + row + 1, drafts, mask))
            settings = self._upload(packed)
            tokens = sampling.sample(sampling.process_logits(logits, settings, tables), settings)
            slots.count(entry.slot, known[uncounted : part.stop])
            yield Digests(self._digest(logits, tokens, rows), [index] * len(part), is_replay=True)

    def _prompt_logits(
        self, plan: StepPlan, index: int, wanted: range, hidden: Tensor
    ) -> Iterator[tuple[range, Tensor, Tensor]]:
        """Yield a few of an entry's rows at a time, with their places in the batch and logits."""
        first_row = plan.padded(plan.first_rows, len(hidden)).item(index)
        for first in range(0, len(wanted), LOGIT_ROWS):
            part = wanted[first : first + LOGIT_ROWS]
            ends = first_row + part.start, first_row + part.stop
            rows = torch.arange(*ends, dtype=torch.int32, device=self._ops.device)
            own = self._hidden_of(plan.groups.item(index), rows, hidden)
            logits = self._gather(self._lm_head.guarded(own), rows)
            self._decoder.evidence.add(RowField.NOT_FINITE, rows, ~logits.sum(1).isfinite())
            yield part, rows, logits

    def _digest(self, logits: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        values = torch.stack([tokens, digests_of(logits, self._factors)], 1)
        self._decoder.evidence.add(RowField.FINGERPRINT, rows, values.sum(1))
        return values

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
        """Gather whole rows of logits, and check that each rank's part came through unchanged."""
        group = self._lm_head.group
        if group.world_size == 1:
            return local_logits
        logits, sent, received = self._lm_head.gather_logits(local_logits)
        self._compare(rows, sent.T.contiguous(), received.T.contiguous())
        self._compare(rows, sent[group.rank], received[group.rank], RowAlarm.LOGITS)
        return logits

    def _compare(
        self, rows: Tensor, first: Tensor, second: Tensor, alarm: RowAlarm = RowAlarm.SAMPLER
    ) -> None:
        self._ops.evidence.compare(self._decoder.evidence.rows, rows, first, second, alarm)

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
        if self._repeats:
            self._compare(rows, values, self._ops.sampling.score_tokens(logits, tokens, num_top))
        # So that the ranks compare their log-probabilities too.
        self._decoder.evidence.add(RowField.FINGERPRINT, rows, values.sum(1))
        return Scores(field, values, wanted)
