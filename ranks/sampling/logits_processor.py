"""The one pipeline that takes a row of logits to a token, for plain and speculative rows alike."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ranks.sampling.grammar import Grammar
from ranks.sampling.sample import Logits, sample
from scheduler.reasoning import ReasoningStage, initial_reasoning_state
from scheduler.request import Request


class LogitsProcessor:
    """For one sequence. It sees each token once, in order, whichever path picked it."""

    def __init__(self, request: Request, grammar: Grammar | None = None) -> None:
        self._request = request
        self._sampling = request.sampling
        self._grammar = grammar
        self._begin()

    def restart(self) -> None:
        """After a rewind. The tokens that stand are to be pushed again."""
        if self._grammar:
            self._grammar.restart()
        self._begin()

    def _begin(self) -> None:
        request, sampling = self._request, self._sampling
        self.length = len(request.prompt)
        self._thought = initial_reasoning_state(sampling.reasoning)
        self._counts: Counter[int] = Counter()
        self._seen = set(request.prompt) if sampling.repetition_penalty != 1 else set()

    def push(self, token: int) -> None:
        before = self._thought.stage
        if thinking := self._sampling.reasoning:
            self._thought = thinking.advance(self._thought, token)
        if self._grammar and ReasoningStage.THINKING not in (before, self._thought.stage):
            self._grammar.push(token)
        self._counts[token] += 1
        self._seen.add(token)
        self.length += 1

    def pick(self, logits: Logits, barred: Sequence[int] = ()) -> int:
        """The next token, from finite logits, which are overwritten."""
        thinking, thought = self._sampling.reasoning, self._thought
        ceiling = (
            thinking.max_tokens if thinking and thought.stage is ReasoningStage.THINKING else None
        )
        if thinking and ceiling is not None and thought.length >= ceiling:
            return thinking.end_token
        self._adjust(logits)
        if self._grammar and thought.stage is not ReasoningStage.THINKING:
            allowed = self._grammar.allowed()
            if thinking and thought.stage is ReasoningStage.BEFORE:
                allowed[thinking.start_token] = True
            logits = np.where(allowed, logits, np.float32(-np.inf))
        if held := [*self._held(), *barred]:
            released = logits[held]
            logits[held] = -np.inf
            if logits.max() == -np.inf:  # A grammar that has ended outranks them.
                logits[held] = released
        return sample(logits, self._sampling, self.length)

    def _adjust(self, logits: Logits) -> None:
        sampling = self._sampling
        if bias := sampling.logit_bias:
            logits[list(bias)] += np.fromiter(bias.values(), np.float32)
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.intp)
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            costs = sampling.presence_penalty + sampling.frequency_penalty * counts
            logits[np.fromiter(self._counts, np.intp)] -= costs

    def _held(self) -> list[int]:
        """Tokens that may not come yet."""
        thinking, thought = self._sampling.reasoning, self._thought
        stops = list(self._request.stop_tokens)
        if (
            thinking
            and thought.stage is ReasoningStage.THINKING
            and thought.length < thinking.min_tokens
        ):
            return [*stops, thinking.end_token]
        answer_is_owed = thought.stage is (
            ReasoningStage.THINKING if self._grammar else ReasoningStage.JUST_OUT
        )
        too_short = self.length - len(self._request.prompt) < self._sampling.min_tokens
        return stops if answer_is_owed or too_short else []
