"""The masks of allowed tokens for a step. Rank 0 makes them, and broadcasts them to all ranks."""

from weakref import WeakKeyDictionary, WeakValueDictionary

import msgspec
import numpy as np

from ranks.sampling.constraints import Constraints
from ranks.sampling.grammar import Grammar, GrammarError
from ranks.sampling.token_limits import NoTokenLeft, TokenLimits
from scheduler.request import ErrorCode, Failure, RequestOutput, SamplingParams
from scheduler.scheduler import Scheduler
from scheduler.sequence import Sequence
from scheduler.step_plan import SequenceResult, StepPlan


class StepMasks(msgspec.Struct, array_like=True):
    masks: list[bytes] = []  # All different. Each has one bit for each token, lowest first.
    by_row: dict[int, int] = {}  # For a row of the step's logits that has one, its mask's index.


class MaskMaker:
    """Keeps each sequence's `Constraints`, for as long as the scheduler keeps the sequence."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._constraints: WeakKeyDictionary[Sequence, Constraints] = WeakKeyDictionary()
        # By the identities of the two lists, which an entry keeps alive through its `params`.
        self._limits: WeakValueDictionary[tuple[int, int], TokenLimits] = WeakValueDictionary()
        # By entry of this step's plan: the first row that got no mask, and why.
        self._failures: dict[int, tuple[int, Failure]] = {}

    def add_sequence(self, sequence: Sequence, grammar: Grammar | None = None) -> None:
        vocab_size = self._scheduler.config.vocab_size
        limits = self._shared_limits(sequence.request.sampling)
        self._constraints[sequence] = Constraints(sequence.request, vocab_size, grammar, limits)

    def _shared_limits(self, params: SamplingParams) -> TokenLimits | None:
        if not params.has_token_limits:
            return None
        key = id(params.bad_words), id(params.allowed_token_ids)
        if (limits := self._limits.get(key)) is None:
            limits = self._limits[key] = TokenLimits(params, self._scheduler.config.vocab_size)
        return limits

    def make_masks(self, plan: StepPlan) -> StepMasks:
        indexes: dict[bytes, int] = {}
        by_row = {}
        for index, (entry, offset) in enumerate(plan.with_logits_offsets()):
            if not entry.is_sampled:
                continue
            sequence = self._scheduler.sequence(entry.request_id)
            constraints = self._constraints[sequence]
            for token in sequence.tokens[constraints.length :]:
                constraints.push(token)
            banned = sequence.loop_detector.banned if sequence.loop_detector else {}
            row = 0
            try:
                for mask in constraints.masks(entry.drafts, banned):
                    if mask is not None:
                        bits = np.packbits(mask, bitorder="little").tobytes()
                        by_row[offset + row] = indexes.setdefault(bits, len(indexes))
                    row += 1
            except GrammarError as error:
                failure = Failure(ErrorCode.INVALID_GRAMMAR, f"The grammar cannot go on: {error}")
                self._failures[index] = row, failure
            except NoTokenLeft as error:
                self._failures[index] = row, Failure(ErrorCode.INVALID_PROMPT, str(error))
        return StepMasks(list(indexes), by_row)

    def apply_failures(self, results: list[SequenceResult]) -> None:
        """Fail each sequence that came as far as a row whose mask could not be made."""
        while self._failures:
            index, (row, failure) = self._failures.popitem()
            if len(results[index].tokens) > row:
                results[index] = SequenceResult(failure=failure)

    def follow_rewinds(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            if output.rewound_to:
                self._constraints[self._scheduler.sequence(output.request_id)].restart()
