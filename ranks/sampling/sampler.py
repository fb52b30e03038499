"""Rank 0's picks and log-probabilities, on the host, for the sequences that are not armed."""

from collections import defaultdict
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from ranks.crosscheck.results import INVALID
from ranks.sampling.grammar import Grammar, GrammarError
from ranks.sampling.logits_processor import Picker
from ranks.sampling.sample import Logits, largest
from scheduler.request import Code, Failure, Output, Request, Score
from scheduler.scheduler import Scheduler
from scheduler.sequence import Sequence
from scheduler.step_plan import Entry


def score(logits: Logits, token: int, top: int) -> Score:
    """Of the model's own distribution, before any penalty, mask or temperature."""
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    best = largest(shifted, top)
    rank = int(np.count_nonzero(shifted > shifted[token])) + 1
    ids, logprobs = best.astype(np.int32).tobytes(), shifted[best].tobytes()
    return Score(float(shifted[token]), rank, ids, logprobs)


class Sampler:
    """Picks are made before the cross-check. That is safe, since a sequence that fails it ends."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._pickers: WeakKeyDictionary[Sequence, Picker] = WeakKeyDictionary()
        self._prompt_scores: WeakKeyDictionary[Sequence, list[Score]] = WeakKeyDictionary()
        self._notes: dict[str, dict[str, object]] = defaultdict(dict)  # For this step's outputs.

    def add(self, request: Request, grammar: Grammar | None = None) -> Failure | None:
        """Queue the request with the scheduler, or say why not."""
        failure = self._scheduler.add(request)
        if not failure:
            self._pickers[self._scheduler.sequence(request.id)] = Picker(request, grammar)
        return failure

    def picks(self, entry: Entry, rows: Logits) -> list[int]:
        """A pick for each scored row. Rows behind a rejected draft only repeat the last one."""
        if not (np.isfinite(rows.max()) and np.isfinite(rows.min())):
            return [INVALID] * len(rows)
        sequence = self._scheduler.sequence(entry.request)
        picker, top = self._pickers[sequence], sequence.request.sampling.logprobs
        for token in sequence.tokens[picker.length :]:  # Those from steps in which it was armed.
            picker.push(token)
        if sequence.scores_prompt:  # The same list, which this step's last rows have yet to join.
            prompt_scores = self._prompt_scores.setdefault(sequence, [])
            self._notes[entry.request]["prompt_scores"] = prompt_scores
        picks, scores = [], []
        bars = sequence.watchdog.barred if sequence.watchdog else {}
        for row, draft in zip(rows, [*entry.drafts, None], strict=True):
            try:
                token = picker.pick(row if top is None else row.copy(), bars.get(picker.length, []))
            except GrammarError as error:
                failure = Failure(Code.INVALID_GRAMMAR, f"The grammar cannot go on: {error}")
                self._notes[entry.request] = {"failure": failure, "tokens": [], "finish": None}
                return [0] * len(rows)  # The step goes on with any token, and `annotate` ends it.
            picker.push(token)
            picks.append(token)
            if top is not None:
                scores.append(score(row, token, top))
            if token != draft:
                break
        if scores:
            self._notes[entry.request]["scores"] = scores
        return picks + picks[-1:] * (len(rows) - len(picks))

    def score_prompt(self, entry: Entry, first: int, rows: Logits) -> None:
        """`rows` are the logits from position `first` on. A preempted prompt comes by again."""
        sequence = self._scheduler.sequence(entry.request)
        prompt, top = sequence.request.prompt, sequence.request.sampling.prompt_logprobs or 0
        scores = self._prompt_scores.setdefault(sequence, [])
        tokens = prompt[first + 1 : first + 1 + len(rows)]
        scores[first:] = [score(row, token, top) for row, token in zip(rows, tokens, strict=True)]

    def annotate(self, outputs: list[Output]) -> list[Output]:
        """The scheduler's outputs for this step, with what only the host knows of them."""
        notes, self._notes = self._notes, defaultdict(dict)
        for output in outputs:
            if output.rewound_to:
                self._pickers[self._scheduler.sequence(output.request)].restart()
        for request, note in notes.items():
            if "failure" in note:
                self._scheduler.abort(request)
        return [
            msgspec.structs.replace(output, **notes[output.request])
            if output.request in notes
            else output
            for output in outputs
        ]
