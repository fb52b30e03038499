"""The hard limits of `allowed_token_ids` and `bad_words` on what a request may sample."""

from collections import defaultdict

import numpy as np

from lockstep.ranks.sampling.grammar import Mask
from lockstep.scheduler.request import SamplingParams


class NoTokenLeft(Exception):
    pass


class TokenLimits:
    """It never changes, so all choices of a request can share one."""

    def __init__(self, params: SamplingParams, vocab_size: int) -> None:
        self.params = params
        self._allowed: Mask = np.full(vocab_size, params.allowed_token_ids is None)
        self._allowed[params.allowed_token_ids or []] = True
        # The last tokens of the bad words, by the tokens before them.
        self._endings: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *prefix, last in params.bad_words:
            self._endings[tuple(prefix)].append(last)
        self._allowed[self._endings.pop((), [])] = False
        # By an answer's last token, the lengths of the prefixes that the answer might end in.
        self._prefix_lengths: dict[int, set[int]] = defaultdict(set)
        for known in self._endings:
            self._prefix_lengths[known[-1]].add(len(known))

    def narrow(self, mask: Mask | None, answer: list[int]) -> Mask:
        """Return the tokens of `mask` that may follow `answer`. Raises if there are none."""
        allowed = self._allowed.copy() if mask is None else mask & self._allowed
        for length in self._prefix_lengths.get(answer[-1], ()) if answer else ():
            if length <= len(answer) and (endings := self._endings.get(tuple(answer[-length:]))):
                allowed[endings] = False
        if not allowed.any():
            raise NoTokenLeft(
                f"No token can follow the answer's first {len(answer)}: `allowed_token_ids` and "
                "`bad_words` rule out all that the request otherwise allows there. Loosen them."
            )
        return allowed
