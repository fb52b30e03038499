"""Samples tokens and computes log-probabilities on rank 0's host, for sequences not armed."""

from collections import defaultdict
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from ranks.crosscheck.results import INVALID
from ranks.sampling.grammar import Grammar, GrammarError
from ranks.sampling.logits_processor import LogitsProcessor
from ranks.sampling.sample import Logits, top_indices
from scheduler.request import ErrorCode, Failure, RequestOutput, TokenLogprobs
from scheduler.scheduler import Scheduler
from scheduler.sequence import Sequence
from scheduler.step_plan import ScheduledSequence


def token_logprobs(logits: Logits, token: int, num_top: int) -> TokenLogprobs:
    """Score a token under the model's own distribution, before any penalty, mask or temperature."""
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    top = top_indices(logprobs, num_top)
    rank = int(np.count_nonzero(logprobs > logprobs[token])) + 1
    top_ids, top_logprobs = top.astype(np.int32).tobytes(), logprobs[top].tobytes()
    return TokenLogprobs(float(logprobs[token]), rank, top_ids, top_logprobs)


class Sampler:
    """Keeps each sequence's sampling state, for as long as the scheduler keeps the sequence.

    That state moves on before the step's cross-check. This is safe because a sequence that fails
    the check ends.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._processors: WeakKeyDictionary[Sequence, LogitsProcessor] = WeakKeyDictionary()
        self._prompt_logprobs: WeakKeyDictionary[Sequence, list[TokenLogprobs]]
        self._prompt_logprobs = WeakKeyDictionary()
        # By request id, the fields that `annotate` is to set in this step's output.
        self._annotations: dict[str, dict[str, object]] = defaultdict(dict)

    def add_sequence(self, sequence: Sequence, grammar: Grammar | None = None) -> None:
        self._processors[sequence] = LogitsProcessor(sequence.request, grammar)

    def sample(self, entry: ScheduledSequence, logits: Logits) -> list[int]:
        """Return a token for each row of logits. Rows after a rejected draft repeat the last."""
        if not (np.isfinite(logits.max()) and np.isfinite(logits.min())):
            return [INVALID] * len(logits)
        sequence = self._scheduler.sequence(entry.request_id)
        if sequence.needs_prompt_logprobs:
            # `add_prompt_logits` has yet to add this step's rows to this same list.
            prompt_logprobs = self._prompt_logprobs.setdefault(sequence, [])
            self._annotations[entry.request_id]["prompt_logprobs"] = prompt_logprobs
        try:
            tokens = self._sample_until_rejected(sequence, entry.drafts, logits)
        except GrammarError as error:
            failure = Failure(ErrorCode.INVALID_GRAMMAR, f"The grammar cannot go on: {error}")
            fields: dict[str, object] = {"failure": failure, "tokens": [], "finish_reason": None}
            self._annotations[entry.request_id] = fields
            tokens = [0]  # The step goes on with any token, and then `annotate` ends the request.
        return tokens + tokens[-1:] * (len(logits) - len(tokens))

    def add_prompt_logits(self, entry: ScheduledSequence, start: int, logits: Logits) -> None:
        """Score the prompt's tokens, from the logits of its rows from position `start` on."""
        sequence = self._scheduler.sequence(entry.request_id)
        request = sequence.request
        tokens = request.prompt[start + 1 : start + 1 + len(logits)]
        num_top = request.sampling.prompt_logprobs or 0
        # This replaces and does not append, because a preempted prompt is computed again.
        self._prompt_logprobs.setdefault(sequence, [])[start:] = [
            token_logprobs(row, token, num_top) for row, token in zip(logits, tokens, strict=True)
        ]

    def annotate(self, outputs: list[RequestOutput]) -> list[RequestOutput]:
        """Add log-probabilities and grammar failures to the scheduler's outputs for this step."""
        annotations, self._annotations = self._annotations, defaultdict(dict)
        for output in outputs:
            if output.rewound_to:
                self._processors[self._scheduler.sequence(output.request_id)].restart()
        for request_id, fields in annotations.items():
            if "failure" in fields:
                self._scheduler.abort_request(request_id)
        return [
            msgspec.structs.replace(output, **annotations[output.request_id])
            if output.request_id in annotations
            else output
            for output in outputs
        ]

    def _sample_until_rejected(
        self, sequence: Sequence, drafts: list[int], logits: Logits
    ) -> list[int]:
        processor, num_top = self._processors[sequence], sequence.request.sampling.logprobs
        for token in sequence.tokens[processor.length :]:  # From steps in which it was armed.
            processor.push(token)
        banned = sequence.loop_detector.banned if sequence.loop_detector else {}
        tokens, logprobs = [], []
        for row, draft in zip(logits, [*drafts, None], strict=True):
            scratch = row if num_top is None else row.copy()
            token = processor.next_token(scratch, banned.get(processor.length, []))
            processor.push(token)
            tokens.append(token)
            if num_top is not None:
                logprobs.append(token_logprobs(row, token, num_top))
            if token != draft:
                break
        if logprobs:
            self._annotations[sequence.request.id]["logprobs"] = logprobs
        return tokens
