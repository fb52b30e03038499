"""Takes a row of logits to a token: bias, penalties, grammar, reasoning limits, then sampling.

Rows with and without drafts go through this same code.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ranks.sampling.grammar import Grammar
from ranks.sampling.sample import Logits, sample
from scheduler.reasoning import ReasoningStage, initial_reasoning_state
from scheduler.request import Request


class LogitsProcessor:
    """Serves one sequence. Every token of the answer must be pushed once, in order."""

    def __init__(self, request: Request, grammar: Grammar | None = None) -> None:
        self._request = request
        self._sampling = request.sampling
        self._grammar = grammar
        self._clear()

    def _clear(self) -> None:
        prompt, sampling = self._request.prompt, self._sampling
        self.length = len(prompt)  # Of the prompt and the pushed tokens together.
        self._reasoning_state = initial_reasoning_state(sampling.reasoning)
        self._answer_counts: Counter[int] = Counter()
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()

    def restart(self) -> None:
        """Go back to the end of the prompt, after a rewind. Push the remaining answer again."""
        if self._grammar:
            self._grammar.restart()
        self._clear()

    def push(self, token: int) -> None:
        stage_before = self._reasoning_state.stage
        if reasoning := self._sampling.reasoning:
            self._reasoning_state = reasoning.advance(self._reasoning_state, token)
        thinking = ReasoningStage.THINKING in (stage_before, self._reasoning_state.stage)
        if self._grammar and not thinking:
            self._grammar.push(token)
        self._answer_counts[token] += 1
        self._seen.add(token)
        self.length += 1

    def next_token(self, logits: Logits, banned: Sequence[int] = ()) -> int:
        """Choose the next token. The logits must be finite, and are overwritten."""
        reasoning, state = self._sampling.reasoning, self._reasoning_state
        thinking = state.stage is ReasoningStage.THINKING
        budget = reasoning.max_tokens if reasoning else None
        if reasoning and thinking and budget is not None and state.length >= budget:
            return reasoning.end_token
        self._apply_bias_and_penalties(logits)
        if self._grammar and not thinking:
            allowed = self._grammar.allowed()
            if reasoning and state.stage is ReasoningStage.BEFORE:
                allowed[reasoning.start_token] = True
            logits = np.where(allowed, logits, np.float32(-np.inf))
        if suppressed := [*self._suppressed_tokens(), *banned]:
            saved = logits[suppressed]
            logits[suppressed] = -np.inf
            if logits.max() == -np.inf:  # The grammar allows nothing else, and it takes priority.
                logits[suppressed] = saved
        return sample(logits, self._sampling, self.length)

    def _apply_bias_and_penalties(self, logits: Logits) -> None:
        sampling = self._sampling
        if bias := sampling.logit_bias:
            logits[list(bias)] += np.fromiter(bias.values(), np.float32)
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.intp)
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = np.fromiter(self._answer_counts.values(), np.float32)
            penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
            logits[np.fromiter(self._answer_counts, np.intp)] -= penalties

    def _suppressed_tokens(self) -> list[int]:
        """List the tokens that would end the reasoning or the answer too early."""
        reasoning, state = self._sampling.reasoning, self._reasoning_state
        stop_tokens = list(self._request.stop_tokens)
        thinking = state.stage is ReasoningStage.THINKING
        if reasoning and thinking and state.length < reasoning.min_tokens:
            return [*stop_tokens, reasoning.end_token]
        # Under a grammar a sequence may not stop while it reasons, and after that the grammar
        # decides. Without one, it may not stop directly after reasoning, with an empty answer.
        answer_is_due = thinking if self._grammar else state.stage is ReasoningStage.JUST_OUT
        too_short = self.length - len(self._request.prompt) < self._sampling.min_tokens
        return stop_tokens if answer_is_due or too_short else []
