"""Structured output through llguidance: compiled grammars, and a sequence's place in one."""

import json
import re
import time
from collections.abc import Callable
from weakref import WeakSet

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

# The processor time for one mask. llguidance's own limits count the parser's items, and those do
# not tell a slow grammar from a large one: an ambiguous grammar takes 0.4 s for 16,000 items, where
# a GBNF grammar of single characters takes 0.01 s for 42,000.
MAX_MASK_SECONDS = 0.15
MASK_TOO_COSTLY = (
    f"finding the tokens that it allows takes over {MAX_MASK_SECONDS} s for one step. Make it less "
    "ambiguous, and match text with terminals, not with rules of single characters"
)
MAX_COMPILED_BYTES = 64 << 20

# llguidance does not report its memory, so that is estimated from the work that it does report.
BASE_BYTES = 256 << 10
BYTES_PER_SOURCE_CHARACTER = 16
BYTES_PER_LEXER_FUEL = 80
# Text that a grammar leaves no choice about is parsed ahead, in the lexer and in each matcher.
LEXER_BYTES_PER_FORCED_BYTE = 400
MATCHER_BYTES_PER_FORCED_BYTE = 16
# Memory grows only with work, so it is estimated again after this much.
MEASURE_EVERY_SECONDS = 0.01

Mask = NDArray[np.bool_]  # For each token, whether it is allowed.


class GrammarError(Exception):
    pass


class PutOff(Exception):
    """The mask cannot be made in this step, through no fault of the sequence."""


class CompiledGrammar:
    """What all sequences with one grammar share.

    Their matchers are copies of one, and have one lexer, which grows as they use it. An error in
    the lexer breaks them all, so the grammar is then `spoiled` and has to be compiled again.
    """

    def __init__(self, tokenizer: LLTokenizer, source: str, vocab_size: int) -> None:
        self.eos_tokens = frozenset(tokenizer.eos_tokens)
        self.spoiled = False
        self.users: WeakSet[Grammar] = WeakSet()  # Those that have a matcher.
        self._vocab_size = vocab_size
        self._base_bytes = BASE_BYTES + BYTES_PER_SOURCE_CHARACTER * len(source)
        self._lexer_fuel = self._forced_bytes = 0
        self._unmeasured_seconds = 0.0
        self._start = LLMatcher(tokenizer, source, log_level=0)
        began = time.thread_time()
        self.first_mask = self.mask(self._start)
        self.first_mask_seconds = time.thread_time() - began
        self._measure(self._start)
        if self.num_bytes > MAX_COMPILED_BYTES:
            raise GrammarError(f"it takes over {MAX_COMPILED_BYTES >> 20} MiB of memory")

    @property
    def num_bytes(self) -> int:
        """An estimate of its memory, with that of the matchers made from it."""
        per_forced_byte = MATCHER_BYTES_PER_FORCED_BYTE * len(self.users)
        per_forced_byte += LEXER_BYTES_PER_FORCED_BYTE
        lexer_bytes = BYTES_PER_LEXER_FUEL * self._lexer_fuel
        return self._base_bytes + lexer_bytes + per_forced_byte * self._forced_bytes

    def new_matcher(self) -> LLMatcher:
        return self._start.deep_copy()

    def mask(self, matcher: LLMatcher) -> Mask:
        """Return the tokens that may come next for one of its matchers."""
        began = time.perf_counter()
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            # What follows <state> can quote the answer, so it is left out.
            message = matcher.get_error().partition("<state>")[0].strip()
            self.spoiled |= "lexer error" in message or "panic" in message
            raise GrammarError(message)
        self._unmeasured_seconds += time.perf_counter() - began
        if self._unmeasured_seconds > MEASURE_EVERY_SECONDS:
            self._measure(matcher)
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        if not allowed.any():
            raise GrammarError("it allows no token of this model")
        return allowed

    def _measure(self, matcher: LLMatcher) -> None:
        """Read a matcher's counters. Only an error's text has them, so a copy is made to fail."""
        self._unmeasured_seconds = 0.0
        copy = matcher.deep_copy()
        if not copy.is_stopped():
            self._forced_bytes = max(self._forced_bytes, len(copy.compute_ff_bytes()))
        copy.consume_token(self._vocab_size)
        if counters := re.search(r"^Parser: (\{.*?\})", copy.get_error(), re.MULTILINE | re.DOTALL):
            self._lexer_fuel = max(self._lexer_fuel, json.loads(counters[1])["lexer_cost"])


class Grammar:
    """Tracks how far one sequence has come in its grammar. All the work is done in `allowed`.

    It goes back by way of a copy, and never by llguidance's `rollback`. Some grammars have none,
    and it keeps the last mask, which it can then give for another text of the same length.
    """

    def __init__(self, compiled: CompiledGrammar | None = None) -> None:
        self.compiled = compiled
        self._tokens: list[int] = []
        self._matcher: LLMatcher | None = None
        self._consumed = 0  # How many tokens the matcher has taken.
        self._first_draft = 0
        # A matcher from before the drafts, and its length.
        self._saved: tuple[LLMatcher, int] | None = None
        self._spoiled_at: int | None = None

    @property
    def length(self) -> int:
        return len(self._tokens)

    def use(self, compiled: CompiledGrammar | None) -> None:
        """Go on with another compilation of the same source. None frees the memory until then."""
        self.compiled, self._matcher, self._saved = compiled, None, None

    def push(self, token: int) -> None:
        assert self.compiled
        if token not in self.compiled.eos_tokens:  # With ignore_eos, such a token can repeat.
            self._tokens.append(token)

    def begin_drafts(self) -> int:
        """Say that the next tokens will be taken back. Returns the length to truncate to."""
        self._first_draft = self.length
        return self.length

    def truncate(self, length: int) -> None:
        """Go back to where it had that length."""
        del self._tokens[length:]
        if self._consumed > length:
            self._matcher = None
        if self._saved and self._saved[1] > length:
            self._saved = None

    def allowed(self, check_time: Callable[[], None] = lambda: None) -> Mask:
        """Return the mask of the tokens that may come next.

        `check_time` is called between the calls of llguidance, and may raise to interrupt.
        """
        compiled = self.compiled
        assert compiled
        if not self._tokens:
            return compiled.first_mask.copy()
        if compiled.spoiled:
            raise PutOff
        matcher = self._catch_up(compiled, check_time)
        try:
            allowed = compiled.mask(matcher)
        except GrammarError:
            self._matcher = None  # A matcher that has failed stays so.
            # Others may have filled the lexer, so it gets one more try, with a new one.
            if compiled.spoiled and self._spoiled_at != self.length:
                self._spoiled_at = self.length
                raise PutOff from None
            raise
        check_time()
        return allowed

    def _catch_up(self, compiled: CompiledGrammar, check_time: Callable[[], None]) -> LLMatcher:
        """Return a matcher that has taken exactly `_tokens`."""
        if self._matcher is None:
            self._matcher, self._consumed = self._saved or (compiled.new_matcher(), 0)
            self._saved = None
            compiled.users.add(self)
        matcher = self._matcher
        while self._consumed < self.length:
            if self._consumed == self._first_draft:
                self._saved = matcher.deep_copy(), self._consumed
            matcher.consume_token(self._tokens[self._consumed])
            self._consumed += 1
            check_time()
        return matcher


class GrammarCompiler:
    def __init__(self, tokenizer_json: str, eos_tokens: list[int], vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._tokenizer_error = ""
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, vocab_size, eos_tokens or None)
        except ValueError as error:  # The model can still serve everything else.
            self._tokenizer_error = f"llguidance cannot use this model's tokenizer ({error})"

    def compile(self, source: str) -> CompiledGrammar:
        """This can take seconds. llguidance releases the GIL meanwhile."""
        if self._tokenizer is None:
            raise GrammarError(self._tokenizer_error)
        return CompiledGrammar(self._tokenizer, source, self._vocab_size)

    def compile_now(self, source: str) -> Grammar:
        """Compile a grammar for one sequence alone, outside any cache."""
        return Grammar(self.compile(source))
