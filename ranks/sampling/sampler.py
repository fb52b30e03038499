"""Samples the tokens of sequences that are not armed, and scores tokens for log-probabilities.

Each of a row's two samplers does all of this twice, so one that goes wrong names itself. All ranks
then take their own verdicts from the tokens. Nothing here reads a value back to the host.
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
from lockstep.model.kernels.sampling_types import SamplingTables, Score
from lockstep.ranks.crosscheck.drills import Drills
from lockstep.ranks.runner.block_tables import to_device
from lockstep.ranks.runner.model_runner import VerifyOutput
from lockstep.ranks.runner.slot_table import Rows
from lockstep.ranks.sampling.digests import Digests
from lockstep.ranks.sampling.logprobs import Scores
from lockstep.ranks.sampling.masks import StepMasks, replay_key
from lockstep.ranks.sampling.samplers import Round, in_rounds, sampled_slots, samplers_by_slot
from lockstep.ranks.sampling.slots import SamplingSlots
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.step_plan import INVALID, StepPlan, where

# Logits over the whole vocabulary exist for at most this many of a prompt's rows at a time,
LOGIT_ROWS = 32
# and on each rank for this many that are sampled. A GPU has a multiprocessor for each.
SAMPLED_ROWS = {"cpu": LOGIT_ROWS, "cuda": 128}
# The columns of a row's results. The `Score` values take the last, if any row wants them.
TOKEN, DIGEST, NOT_FINITE, SCORES = range(4)

Findings = list[Scores | Digests]


class SampledRow(NamedTuple):
    entry: int  # Its index in the plan.
    slot: int
    place: int  # Among the step's logits, or for a prompt among its entry's rows.
    settings: bytes  # Only its samplers have them.
    needs_processing: bool = False  # Whether it has a bias, a penalty or a mask.
    num_top: int | None = None  # How many top log-probabilities it wants, if any.
    wants_digest: bool = False
    token: int | None = None  # Set for a prompt's token, which is scored and not drawn.


class Sampler:
    def __init__(self, decoder: Decoder, config: SchedulerConfig, drills: Drills) -> None:
        self._decoder = decoder
        self._lm_head = decoder.lm_head
        self._ops = decoder.lm_head.ops
        group = self._lm_head.group
        layout = group.attention_groups, config.max_batch_size
        self._samplers, own = samplers_by_slot(*layout), sampled_slots(*layout, group.rank)
        self.slots = SamplingSlots(config, own, self._lm_head.vocab_size, self._ops.device)
        self._processed_logprobs = config.processed_logprobs
        self._drills = drills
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
        scored = where(plan.entries.num_prompt_logits) if plan.prompt_tokens else []
        if not (indexes or replays or scored):
            return found
        masks = self._broadcast(masks) if indexes or replays else StepMasks()
        on_device = self._pack_masks(masks.masks) if masks.masks else self._no_masks
        tables = SamplingTables(slots.counts, slots.biases, batch.metadata.tokens, on_device)
        sampled = self._sampled_rows(rows, indexes, rows_per_group, masks)
        at_once = SAMPLED_ROWS.get(self._ops.device.type, LOGIT_ROWS)
        for own in in_rounds([self._samplers[row.slot] for row in sampled], at_once):
            found += self._sample_rows([sampled[n] for n in own], tables, batch, verified)
        # These come last, because the LM head may overwrite `verified.local_logits`.
        for index in replays:
            found += self._replay(rows, index, hidden, tables, masks)
        for index in scored:
            found += self._score_prompt(rows, index, hidden, tables)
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
                sampled.append(
                    SampledRow(index, slot, offset + depth, settings, processed, *wanted)
                )
        return sampled

    def _sample_rows(
        self, rows: list[SampledRow], tables: SamplingTables, batch: Batch, verified: VerifyOutput
    ) -> Iterator[Scores | Digests]:
        indexes = [row.place for row in rows]
        wanted: slice | Tensor = slice(indexes[0], indexes[-1] + 1)  # A view saves a copy.
        if indexes[-1] - indexes[0] >= len(indexes):
            wanted = to_device(torch.tensor(indexes), self._ops.device)
        batch_rows = batch.logits_indices[wanted]
        results = self._run(rows, verified.local_logits[wanted], batch_rows, tables)
        # What was damaged on its way may name no token.
        tokens = results[:, TOKEN].clamp(INVALID, self._lm_head.vocab_size - 1).int()
        # An argmax of -1 says that the row's logits are not finite, and it has to stay.
        for picks in (verified.sampled_tokens, verified.tokens_again):
            argmax = picks[wanted]
            picks[wanted] = tokens.where(argmax >= 0, argmax)
        if any(row.wants_digest for row in rows):
            owners = [row.entry if row.wants_digest else None for row in rows]
            yield Digests(results[:, :NOT_FINITE], owners)
        if results.shape[1] > SCORES:
            yield Scores("logprobs", results[:, SCORES:], [(r.entry, r.num_top) for r in rows])

    def _score_prompt(
        self, step: Rows, index: int, hidden: Tensor, tables: SamplingTables
    ) -> Iterator[Scores]:
        """Score the token after each of an entry's rows that needs log-probabilities."""
        entry = step.plan.entry(index)
        known, slot = [*step.tokens_of(index), entry.next_prompt_token], entry.slot
        settings = self.slots.settings(slot, 0, range(0), -1)
        num_top = self.slots.params[slot].prompt_logprobs
        for part in _in_parts(range(entry.num_prompt_logits)):
            rows = [
                SampledRow(index, slot, row, settings, num_top=num_top, token=known[row + 1])
                for row in part
            ]
            results = self._run_prompt_rows(step.plan, rows, hidden, tables)
            yield Scores("prompt_logprobs", results[:, SCORES:], [(index, num_top)] * len(rows))

    def _replay(
        self, step: Rows, index: int, hidden: Tensor, tables: SamplingTables, masks: StepMasks
    ) -> Iterator[Digests]:
        """Draw the token after each of an entry's rows in the answer, as decoding would have.

        For penalties, the answer's tokens among the rows at hand count as drafts do.
        """
        plan, entry, slots = step.plan, step.plan.entry(index), self.slots
        known, answer_start = step.tokens_of(index), slots.params[entry.slot].answer_start
        first_row = plan.padded(plan.first_rows, len(hidden)).item(index)
        for part in _in_parts(range(entry.first_replayed(answer_start), entry.num_tokens)):
            uncounted, rows = max(part.start, answer_start - entry.start), []
            for row in part:
                drafts = range(first_row + uncounted, first_row + row + 1)
                mask = masks.by_row.get(replay_key(plan, index) + row, -1)
                settings = slots.settings(entry.slot, entry.start + row + 1, drafts, mask)
                rows.append(SampledRow(index, entry.slot, row, settings, True, wants_digest=True))
            results = self._run_prompt_rows(plan, rows, hidden, tables)
            slots.count(entry.slot, known[uncounted : part.stop])
            yield Digests(results[:, :NOT_FINITE], [index] * len(part), is_replay=True)

    def _run_prompt_rows(
        self, plan: StepPlan, rows: list[SampledRow], hidden: Tensor, tables: SamplingTables
    ) -> Tensor:
        """Do what `_run` does for rows of one entry that have yet to go through the LM head."""
        index = rows[0].entry
        first = plan.padded(plan.first_rows, len(hidden)).item(index) + rows[0].place
        places = torch.arange(first, first + len(rows), dtype=torch.int32, device=self._ops.device)
        own = self._hidden_of(plan.groups.item(index), places, hidden)
        results = self._run(rows, self._lm_head.guarded(own), places, tables, has_argmax=False)
        self._decoder.evidence.add(RowField.NOT_FINITE, places, results[:, NOT_FINITE])
        return results

    def _run(
        self,
        rows: list[SampledRow],
        local_logits: Tensor,
        batch_rows: Tensor,
        tables: SamplingTables,
        has_argmax: bool = True,
    ) -> Tensor:
        """Have each row's samplers work out its results, and return those of all rows.

        The argmax of a row that has one already shows whether its logits are finite.
        """
        wanted = (row.num_top or 1 for row in rows if row.num_top is not None)
        num_top = min(max(wanted, default=0), self._lm_head.vocab_size)
        turn = Round(self._decoder, [self._samplers[row.slot] for row in rows], batch_rows)
        logits, own = turn.scatter(local_logits), [rows[n] for n in turn.own]
        width = SCORES + (num_top and Score.TOP_KEYS + num_top)
        results = torch.zeros(len(own), width, dtype=torch.int64, device=logits.device)
        if own:
            self._evaluate(results, own, logits, turn.own_batch_rows, tables)
        if own and not has_argmax:
            results[:, NOT_FINITE] = ~logits.sum(1).isfinite()
        results = turn.gather(results)
        self._decoder.evidence.add(RowField.FINGERPRINT, batch_rows, results[:, DIGEST:].sum(1))
        return results

    def _evaluate(
        self,
        results: Tensor,
        rows: list[SampledRow],
        logits: Tensor,
        batch_rows: Tensor,
        tables: SamplingTables,
    ) -> None:
        """Fill in the rows' tokens, digests and scores."""
        sampling, settings = self._ops.sampling, self._upload([row.settings for row in rows])

        def process() -> Tensor:
            is_needed = any(row.needs_processing for row in rows)
            return sampling.process_logits(logits, settings, tables) if is_needed else logits

        processed = process()
        if rows[0].token is None:
            entries = [row.entry for row in rows]
            tokens = sampling.sample(self._drills.corrupt_logits(processed, entries), settings)
            self._compare(batch_rows, tokens, sampling.sample(processed := process(), settings))
        else:
            given = torch.tensor([row.token for row in rows], dtype=torch.int32)
            tokens = to_device(given, self._ops.device)
        results[:, TOKEN] = tokens
        if any(row.wants_digest for row in rows):
            results[:, DIGEST] = digests_of(logits, self._factors)
        if (num_top := results.shape[1] - SCORES - Score.TOP_KEYS) > 0:
            if self._processed_logprobs:
                logits = sampling.temper(processed, settings)
            results[:, SCORES:] = scores = sampling.score_tokens(logits, tokens, num_top)
            self._compare(batch_rows, scores, sampling.score_tokens(logits, tokens, num_top))

    def _hidden_of(self, owner: int, rows: Tensor, own_hidden: Tensor) -> Tensor:
        """Return the final hidden states of some rows, from the group that owns them."""
        group = self._lm_head.group
        if group.attention_groups.num_groups == 1:
            return own_hidden[rows]
        gathered = group.gather_rows(own_hidden[rows - owner * len(own_hidden)])
        hidden = gathered.narrow(0, owner * len(rows), len(rows))
        self._decoder.evidence.add_gathered(rows, hidden)
        return hidden

    def _compare(self, rows: Tensor, first: Tensor, second: Tensor) -> None:
        table = self._decoder.evidence.rows
        self._ops.evidence.compare(table, rows, first, second, RowAlarm.SAMPLER)


def _in_parts(rows: range) -> Iterator[range]:
    return (rows[first : first + LOGIT_ROWS] for first in range(0, len(rows), LOGIT_ROWS))
