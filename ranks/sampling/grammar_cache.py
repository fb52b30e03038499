"""Compiles each grammar once, in a thread, and keeps all grammars within one amount of memory."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

from lockstep.ranks.sampling.grammar import (
    MAX_COMPILED_BYTES,
    CompiledGrammar,
    GrammarCompiler,
    GrammarError,
)

# More than one, so that a slow grammar does not hold up all the others.
COMPILER_THREADS = 2
CACHE_BYTES = 192 << 20
# The cache, and the grammars that are being compiled.
GRAMMAR_MEMORY_BYTES = CACHE_BYTES + COMPILER_THREADS * MAX_COMPILED_BYTES
# New grammars leave a part of the cache for the others to grow in. Those that take over a
# sixteenth of it also leave a part for ordinary schemas.
LARGE_SHARE, FILL_WITH_LARGE, FILL_WITH_SMALL = 1 / 16, 0.7, 0.9


class GrammarCache:
    """Grammars that no request wants stay until the room is needed. A wanted one waits for room."""

    def __init__(self, compiler: GrammarCompiler, max_bytes: int = CACHE_BYTES) -> None:
        self._compiler = compiler
        self._max_bytes = max_bytes
        self._threads = ThreadPoolExecutor(COMPILER_THREADS)
        self._compiling: dict[str, Future[None]] = {}
        self._lock = threading.Lock()  # The compiler's threads share all that follows.
        # For each wanted source, its size when it was last compiled, or 0.
        self._wanted: dict[str, int] = {}
        self._compiled: dict[str, CompiledGrammar] = {}  # Wanted ones.
        # The others and their sizes, with the least recently wanted first.
        self._spare: dict[str, tuple[CompiledGrammar, int]] = {}
        self._spare_bytes = 0

    def want(self, source: str) -> None:
        """Have the grammar compiled and kept, until `release`."""
        with self._lock:
            self._wanted[source] = 0
            if source in self._spare:
                self._compiled[source] = self._take_spare(source)
            elif source not in self._compiling:
                self._compiling[source] = self._threads.submit(self._compile, source)

    def release(self, source: str) -> None:
        with self._lock:
            del self._wanted[source]
            compiled = self._compiled.pop(source, None)
            if compiled and not compiled.spoiled:
                self._spare[source] = compiled, (size := compiled.num_bytes)
                self._spare_bytes += size
                self._evict_spare()
        if source in self._compiling and self._compiling[source].cancel():
            del self._compiling[source]

    def get(self, source: str) -> CompiledGrammar | None:
        return self._compiled.get(source)

    def update(self) -> dict[str, str]:
        """Drop what has grown too large, and compile what has room. Call it between steps.

        Returns the error of each wanted source that has failed to compile.
        """
        errors = {}
        for source in [source for source, future in self._compiling.items() if future.done()]:
            try:
                self._compiling.pop(source).result()
            except GrammarError as error:
                if source in self._wanted:
                    errors[source] = str(error)
        with self._lock:
            self._shrink()
            used = self._used_bytes() + sum(
                self._wanted.get(source, 0) for source in self._compiling
            )
            for source, size in self._wanted.items():
                is_missing = source not in self._compiled and source not in self._compiling
                if is_missing and source not in errors and self._has_room(used, size):
                    self._compiling[source] = self._threads.submit(self._compile, source)
                    used += size
        return errors

    def _compile(self, source: str) -> None:
        """Compile, and keep the result if there is room. Only compiling shows its size."""
        compiled = self._compiler.compile(source)
        with self._lock:
            if source not in self._wanted:
                return
            self._wanted[source] = compiled.num_bytes
            if self._has_room(self._used_bytes(), compiled.num_bytes):
                self._compiled[source] = compiled
                self._evict_spare()

    def _has_room(self, used: int, size: int) -> bool:
        fill = FILL_WITH_LARGE if size > LARGE_SHARE * self._max_bytes else FILL_WITH_SMALL
        return not used or used + size <= fill * self._max_bytes

    def _shrink(self) -> None:
        """Drop what is spoiled, and get back within the limit.

        A grammar's lexer is a cache, so one that is compiled again is small again.
        """
        compiled = self._compiled
        for source in [source for source in compiled if compiled[source].spoiled]:
            del compiled[source]
        while self._used_bytes() > self._max_bytes:
            del compiled[max(compiled, key=lambda source: compiled[source].num_bytes)]
        self._evict_spare()

    def _evict_spare(self) -> None:
        room = self._max_bytes - self._used_bytes()
        while self._spare and self._spare_bytes > room:
            self._take_spare(next(iter(self._spare)))

    def _take_spare(self, source: str) -> CompiledGrammar:
        compiled, size = self._spare.pop(source)
        self._spare_bytes -= size
        return compiled

    def _used_bytes(self) -> int:
        return sum(compiled.num_bytes for compiled in self._compiled.values())
