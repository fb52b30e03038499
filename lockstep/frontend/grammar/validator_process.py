"""The validation subprocess, which compiles grammars before rank 0 sees them.

A grammar of a few kilobytes can overflow llguidance's stack or keep it busy for ever, and neither
can be caught in the process where it happens. This process dies in rank 0's place.

Messages are lines of JSON on the standard streams. The first line of input holds the arguments of
`GrammarCompiler`, and each later one a grammar.
"""

import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import llguidance

from ranks.sampling.grammar import GrammarCompiler

MAX_CPU_SECONDS = 3
# This is a quarter of the stack of rank 0's threads, so a grammar that passes here is safe there.
STACK_BYTES = 2 << 20
NUM_TEST_TOKENS = 8


def try_grammar(compiler: GrammarCompiler, text: str) -> dict[str, str]:
    """Compile a grammar and follow it for a few tokens. Returns its "source", or an "error"."""
    try:
        source = llguidance.grammar_from("grammar", text)  # This converts GBNF to Lark.
        grammar = compiler.compile_now(source)
        for _ in range(NUM_TEST_TOKENS):
            grammar.push(int(grammar.allowed().nonzero()[0][-1]))
    except Exception as error:  # The GBNF parser raises plain `Exception`.
        return {"error": str(error) or type(error).__name__}
    return {"source": source}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    compiler = GrammarCompiler(*json.loads(sys.stdin.readline()))
    thread = ThreadPoolExecutor(1)  # Only a new thread gets the smaller stack.
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)  # SIGPROF kills this process.
        print(
            json.dumps(thread.submit(try_grammar, compiler, json.loads(line)).result()), flush=True
        )


if __name__ == "__main__":
    main()
