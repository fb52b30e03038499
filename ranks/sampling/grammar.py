"""Grammars, through llguidance. They are compiled beside the step loop, never in it."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

# So that one slow grammar does not hold up all the others.
COMPILERS = 2


class GrammarError(Exception):
    pass


class Grammar:
    """One sequence's place in its grammar."""

    def __init__(self, tokenizer: LLTokenizer, source: str, vocab_size: int) -> None:
        self._matcher = LLMatcher(tokenizer, source, log_level=0)
        self._ends = frozenset(tokenizer.eos_tokens)
        self._vocab_size = vocab_size
        self.allowed()  # The first mask does much of the work.

    def restart(self) -> None:
        self._matcher.reset()

    def push(self, token: int) -> None:
        if token not in self._ends:  # With ignore_eos, ends repeat.
            self._matcher.consume_token(token)

    def allowed(self) -> NDArray[np.bool_]:
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            # The rest is the parser's state, which can quote the answer.
            raise GrammarError(self._matcher.get_error().partition("<state>")[0].strip())
        allowed = np.unpackbits(words, count=self._vocab_size, bitorder="little").view(np.bool_)
        if not allowed.any():
            raise GrammarError("it allows no token of this model")
        return allowed


class GrammarCompiler:
    def __init__(self, tokenizer_json: str, eos_tokens: list[int], vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(COMPILERS)
        self._tokenizer: LLTokenizer | None = None
        self._problem = ""
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, vocab_size, eos_tokens or None)
        except ValueError as error:  # The model can still serve everything else.
            self._problem = f"llguidance cannot use this model's tokenizer ({error})"

    def compile(self, source: str) -> Future[Grammar]:
        """llguidance releases the interpreter's lock while it works."""
        return self._threads.submit(self.compile_now, source)

    def compile_now(self, source: str) -> Grammar:
        if self._tokenizer is None:
            raise GrammarError(self._problem)
        return Grammar(self._tokenizer, source, self._vocab_size)
