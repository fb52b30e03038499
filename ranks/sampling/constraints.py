"""Which tokens one sequence may sample next: its grammar, and the limits of its request."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from lockstep.ranks.sampling.grammar import Grammar, Mask
from lockstep.ranks.sampling.token_limits import TokenLimits
from lockstep.scheduler.reasoning import ReasoningStage, ReasoningState, initial_reasoning_state
from lockstep.scheduler.request import Request

Banned = Mapping[int, Sequence[int]]  # Tokens, by position.


class Constraints:
    """Serves one sequence, on rank 0. Every token of the answer must be pushed once, in order."""

    def __init__(
        self, request: Request, vocab_size: int, grammar: Grammar | None, limits: TokenLimits | None
    ) -> None:
        self._request = request
        self._reasoning = request.sampling.reasoning
        self._vocab_size = vocab_size
        self.grammar = grammar
        self._limits = limits
        self._answer: list[int] = []
        self._state = initial_reasoning_state(self._reasoning)

    @property
    def length(self) -> int:
        """The length of the prompt and the pushed tokens together."""
        return (self._request.sampling.answer_start or len(self._request.prompt)) + len(
            self._answer
        )

    def restart(self) -> None:
        """Go back to the end of the prompt. After a rewind, push the remaining answer again."""
        self._return_to(0, initial_reasoning_state(self._reasoning), 0)

    def push(self, token: int) -> None:
        stage_before = self._state.stage
        if self._reasoning:
            self._state = self._reasoning.advance(self._state, token)
        thinking = ReasoningStage.THINKING in (stage_before, self._state.stage)
        if self.grammar and not thinking and not self._state.after_lead:
            self.grammar.push(token)
        self._answer.append(token)

    def masks(
        self, drafts: Sequence[int], banned: Banned, check_time: Callable[[], None]
    ) -> Iterator[Mask | None]:
        """Yield the mask for the next token, and then for the token after each draft.

        A row counts only if the drafts before it are accepted, so its mask can be made before any
        token is sampled. It stops at a draft that is not allowed, or that would end the answer.
        None allows every token. `Grammar.allowed` explains `check_time`.
        """
        before = len(self._answer), self._state, self.grammar.begin_drafts() if self.grammar else 0
        try:
            for draft in [*drafts, None]:
                yield (mask := self._mask(banned.get(self.length, ()), check_time))
                if draft is None or draft in self._request.stop_tokens:
                    break
                if mask is not None and not mask[draft]:
                    break
                self.push(draft)
        finally:
            self._return_to(*before)

    def _return_to(self, answer_length: int, state: ReasoningState, grammar_length: int) -> None:
        del self._answer[answer_length:]
        self._state = state
        if self.grammar:
            self.grammar.truncate(grammar_length)

    def _mask(self, banned: Sequence[int], check_time: Callable[[], None]) -> Mask | None:
        allowed = self._required_tokens(check_time)
        if self._limits:
            allowed = self._limits.narrow(allowed, self._answer)
        if suppressed := [*self._suppressed_tokens(), *banned]:
            fewer = np.ones(self._vocab_size, np.bool_) if allowed is None else allowed.copy()
            fewer[suppressed] = False
            if fewer.any():  # A grammar or a limit that allows nothing else takes priority.
                return fewer
        return allowed

    def _required_tokens(self, check_time: Callable[[], None]) -> Mask | None:
        """Return what the reasoning budget or the grammar allows, or None if neither applies."""
        reasoning, state = self._reasoning, self._state
        thinking = state.stage is ReasoningStage.THINKING
        budget = reasoning.max_tokens if reasoning else None
        if reasoning and thinking and budget is not None and state.length >= budget:
            forced: Mask = np.arange(self._vocab_size) == reasoning.end_token
            return forced
        if self.grammar is None or thinking:
            return None
        allowed = self.grammar.allowed(check_time)
        if reasoning and state.stage is ReasoningStage.BEFORE:
            allowed[reasoning.start_token] = True
            if (lead_token := reasoning.allowed_lead(state)) is not None:
                allowed[lead_token] = True
        return allowed

    def _suppressed_tokens(self) -> list[int]:
        """List the tokens that would end the reasoning or the answer too early."""
        reasoning, state, request = self._reasoning, self._state, self._request
        stop_tokens = list(request.stop_tokens)
        thinking = state.stage is ReasoningStage.THINKING
        if reasoning and thinking and state.length < reasoning.min_tokens:
            return [*stop_tokens, reasoning.end_token]
        # Under a grammar a sequence may not stop while it reasons, and after that the grammar
        # decides. Without one, it may not stop directly after reasoning, with an empty answer.
        answer_is_due = thinking if self.grammar else state.stage is ReasoningStage.JUST_OUT
        too_short = len(self._answer) < request.sampling.min_tokens
        return stop_tokens if answer_is_due or too_short else []
