"""Each slot's sampling parameters, and on the device its token counts and logit biases."""

import hashlib
import struct

import numpy as np
import torch
from torch import Tensor

from lockstep.model.kernels.sampling_types import Setting
from lockstep.ranks.runner.block_tables import to_device
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.request import SamplingParams
from lockstep.scheduler.step_plan import SlotStart, StepPlan, StepResults, where

SETTINGS = struct.Struct("=5i8s6f")  # The values of `Setting`. The eight bytes are the noise keys.
assert SETTINGS.size == 4 * len(Setting)
SEED_AND_POSITION = struct.Struct("<qq")
MIN_TEMPERATURE = 1e-30  # So that its inverse fits a float32.
IN_PROMPT, IN_ANSWER = 1, 2  # What a token adds to `counts`.


class SamplingSlots:
    """Follows the plans. `SamplingTables` describes `counts` and `biases`."""

    def __init__(
        self, config: SchedulerConfig, own: list[int], vocab_size: int, device: torch.device
    ) -> None:
        """Only the `own` slots, which this rank samples, get rows in the tables."""
        self._rows = {slot: row for row, slot in enumerate(own)}
        self._has_penalties = np.zeros(config.total_slots, bool)
        self.params = [SamplingParams()] * config.total_slots
        self.counts = torch.zeros(len(own), vocab_size, dtype=torch.int32, device=device)
        self.biases = torch.zeros(len(own), vocab_size, device=device)

    def start(self, plan: StepPlan) -> None:
        """Take in the sequences that get their slots in this step."""
        for slot, start in plan.starts.items():
            self._start_slot(slot, start)

    def commit(self, plan: StepPlan, results: StepResults) -> None:
        """Count the step's tokens, for the sequences that have a penalty."""
        vocab_size, slots = self.counts.shape[1], plan.entries.slot
        indexes = [
            self._rows[slots.item(index)] * vocab_size + token
            for index in where(self._has_penalties[slots])
            for token in results.tokens(plan, index)
            if token >= 0  # That of a sequence which failed a step earlier may be INVALID.
        ]
        self._add(self.counts.view(-1), indexes, [IN_ANSWER] * len(indexes))

    def count(self, slot: int, tokens: list[int]) -> None:
        """Count tokens of an answer that is replayed."""
        if self._has_penalties[slot]:
            self._add(self.counts[self._rows[slot]], tokens, [IN_ANSWER] * len(tokens))

    def uses_tables(self, slot: int) -> bool:
        return self.params[slot].has_penalties or bool(self.params[slot].logit_bias)

    def settings(self, slot: int, position: int, drafts: range, mask: int) -> bytes:
        """Pack the `Setting` values for the token at `position`, after those rows of drafts.

        The noise depends on the seed and the position alone. So batching, drafts and preemption
        cannot change which noise a token gets.
        """
        if slot not in self._rows:
            return b""
        params = self.params[slot]
        temperature = params.temperature
        return SETTINGS.pack(
            self._rows[slot] if self.uses_tables(slot) else -1,
            drafts.start,
            len(drafts),
            mask,
            params.top_k,
            hashlib.blake2b(SEED_AND_POSITION.pack(params.seed, position), digest_size=8).digest(),
            1 / max(temperature, MIN_TEMPERATURE) if temperature else 0.0,
            params.top_p,
            params.min_p,
            params.repetition_penalty,
            params.presence_penalty,
            params.frequency_penalty,
        )

    def _start_slot(self, slot: int, sampling: SlotStart) -> None:
        params = self.params[slot] = sampling.params
        if (row := self._rows.get(slot)) is None:
            return
        self._has_penalties[slot] = params.has_penalties
        if not self.uses_tables(slot):
            return
        prompt, answer = sampling.prompt_tokens, sampling.answer_tokens
        amounts = [IN_PROMPT] * len(prompt) + [IN_ANSWER] * len(answer)
        self._add(self.counts[row].zero_(), prompt + answer, amounts)
        bias = params.logit_bias
        self._add(self.biases[row].zero_(), list(bias), list(bias.values()))

    def _add(self, table: Tensor, indexes: list[int], amounts: list[int] | list[float]) -> None:
        if indexes:
            on_host = torch.tensor(indexes), torch.tensor(amounts, dtype=table.dtype)
            table.index_add_(0, *(to_device(tensor, table.device) for tensor in on_host))
