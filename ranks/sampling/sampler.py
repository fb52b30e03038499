"""Rank 0's picks and log-probabilities, on the host, for the sequences that are not armed."""

from collections import defaultdict
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from ranks.crosscheck.results import INVALID
from ranks.sampling.grammar import Grammar, GrammarError
from ranks.sampling.logits_processor import LogitsProcessor
from ranks.sampling.sample import Logits, largest
from scheduler.request import ErrorCode, Failure, Request, RequestOutput, TokenLogprobs
from scheduler.scheduler import Scheduler
from scheduler.sequence import Sequence
from scheduler.step_plan import ScheduledSequence


def score(logits: Logits, token: int, top: int) -> TokenLogprobs:
    """Of the model's own distribution, before any penalty, mask or temperature."""
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    best = largest(shifted, top)
    rank = int(np.count_nonzero(shifted > shifted[token])) + 1
    ids, logprobs = best.astype(np.int32).tobytes(), shifted[best].tobytes()
    return TokenLogprobs(float(shifted[token]), rank, ids, logprobs)


class Sampler:
    """Picks are made before the cross-check. That is safe, since a sequence that fails it ends."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._pickers: WeakKeyDictionary[Sequence, LogitsProcessor] = WeakKeyDictionary()
        self._prompt_scores: WeakKeyDictionary[Sequence, list[TokenLogprobs]] = WeakKeyDictionary()
        self._notes: dict[str, dict[str, object]] = defaultdict(dict)  # For this step's outputs.

    def add(self, request: Request, grammar: Grammar | None = None) -> Failure | None:
        """Queue the request with the scheduler, or say why not."""
        failure = self._scheduler.add_request(request)
        if not failure:
            self._pickers[self._scheduler.sequence(request.id)] = LogitsProcessor(request, grammar)
        return failure

    def picks(self, entry: ScheduledSequence, rows: Logits) -> list[int]:
        """A pick for each scored row. Rows behind a rejected draft only repeat the last one."""
        if not (np.isfinite(rows.max()) and np.isfinite(rows.min())):
            return [INVALID] * len(rows)
        sequence = self._scheduler.sequence(entry.request_id)
        picker, top = self._pickers[sequence], sequence.request.sampling.logprobs
        for token in sequence.tokens[picker.length :]:  # Those from steps in which it was armed.
            picker.push(token)
        if (
            sequence.needs_prompt_logprobs
        ):  # The same list, which this step's last rows have yet to join.
            prompt_scores = self._prompt_scores.setdefault(sequence, [])
            self._notes[entry.request_id]["prompt_logprobs"] = prompt_scores
        picks, scores = [], []
        bars = sequence.loop_detector.banned if sequence.loop_detector else {}
        for row, draft in zip(rows, [*entry.drafts, None], strict=True):
            try:
                token = picker.pick(row if top is None else row.copy(), bars.get(picker.length, []))
            except GrammarError as error:
                failure = Failure(ErrorCode.INVALID_GRAMMAR, f"The grammar cannot go on: {error}")
                self._notes[entry.request_id] = {
                    "failure": failure,
                    "tokens": [],
                    "finish_reason": None,
                }
                return [0] * len(rows)  # The step goes on with any token, and `annotate` ends it.
            picker.push(token)
            picks.append(token)
            if top is not None:
                scores.append(score(row, token, top))
            if token != draft:
                break
        if scores:
            self._notes[entry.request_id]["logprobs"] = scores
        return picks + picks[-1:] * (len(rows) - len(picks))

    def score_prompt(self, entry: ScheduledSequence, first: int, rows: Logits) -> None:
        """`rows` are the logits from position `first` on. A preempted prompt comes by again."""
        sequence = self._scheduler.sequence(entry.request_id)
        prompt, top = sequence.request.prompt, sequence.request.sampling.prompt_logprobs or 0
        scores = self._prompt_scores.setdefault(sequence, [])
        tokens = prompt[first + 1 : first + 1 + len(rows)]
        scores[first:] = [score(row, token, top) for row, token in zip(rows, tokens, strict=True)]

    def annotate(self, outputs: list[RequestOutput]) -> list[RequestOutput]:
        """The scheduler's outputs for this step, with what only the host knows of them."""
        notes, self._notes = self._notes, defaultdict(dict)
        for output in outputs:
            if output.rewound_to:
                self._pickers[self._scheduler.sequence(output.request_id)].restart()
        for request, note in notes.items():
            if "failure" in note:
                self._scheduler.abort_request(request)
        return [
            msgspec.structs.replace(output, **notes[output.request_id])
            if output.request_id in notes
            else output
            for output in outputs
        ]
