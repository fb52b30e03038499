"""Structured output through llguidance. Grammars compile in threads, never in the step."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

# More than one, so that a slow grammar does not hold up all the others.
COMPILER_THREADS = 2

Mask = NDArray[np.bool_]  # For each token, whether it is allowed.


class GrammarError(Exception):
    pass


class Grammar:
    """Tracks how far one sequence has come in its grammar."""

    def __init__(self, tokenizer: LLTokenizer, source: str, vocab_size: int) -> None:
        self._new_matcher = partial(LLMatcher, tokenizer, source, log_level=0)
        self._matcher = self._new_matcher()
        self._eos_tokens = frozenset(tokenizer.eos_tokens)
        self._vocab_size = vocab_size
        self._tokens: list[int] = []
        self.allowed()  # The first mask is the slowest, so the compiler's thread computes it.

    @property
    def length(self) -> int:
        return len(self._tokens)

    def push(self, token: int) -> None:
        if token not in self._eos_tokens:  # With ignore_eos, such a token can repeat.
            self._matcher.consume_token(token)
            self._tokens.append(token)

    def truncate(self, length: int) -> None:
        """Go back to where it had that length."""
        surplus = self.length - length
        del self._tokens[length:]
        # A matcher that has failed stays so, and some grammars cannot be rolled back.
        if surplus and not self._matcher.rollback(surplus):
            self._matcher = self._new_matcher()
            self._matcher.consume_tokens(self._tokens)

    def allowed(self) -> Mask:
        """Return the mask of the tokens that may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            # What follows <state> can quote the answer, so it is left out.
            raise GrammarError(self._matcher.get_error().partition("<state>")[0].strip())
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        if not allowed.any():
            raise GrammarError("it allows no token of this model")
        return allowed


class GrammarCompiler:
    def __init__(self, tokenizer_json: str, eos_tokens: list[int], vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(COMPILER_THREADS)
        self._tokenizer: LLTokenizer | None = None
        self._tokenizer_error = ""
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, vocab_size, eos_tokens or None)
        except ValueError as error:  # The model can still serve everything else.
            self._tokenizer_error = f"llguidance cannot use this model's tokenizer ({error})"

    def compile(self, source: str) -> Future[Grammar]:
        """Compile in a thread. llguidance releases the GIL, so steps go on meanwhile."""
        return self._threads.submit(self.compile_now, source)

    def compile_now(self, source: str) -> Grammar:
        if self._tokenizer is None:
            raise GrammarError(self._tokenizer_error)
        return Grammar(self._tokenizer, source, self._vocab_size)
