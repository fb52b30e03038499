"""A process that tries grammars before rank 0 sees them. It is meant to die of a bad one.

A grammar of a few kilobytes can overflow llguidance's stack or keep it busy for ever, and neither
can be caught in the process where it happens. Messages are lines of JSON on the standard streams.
"""

import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import llguidance

from ranks.sampling.grammar import GrammarCompiler

CPU_SECONDS = 3
# A quarter of what rank 0's threads have, so that what passes here has room to spare there.
STACK_BYTES = 2 << 20
TOKENS = 8


def attempt(compiler: GrammarCompiler, text: str) -> dict[str, str]:
    try:
        source = llguidance.grammar_from("grammar", text)  # GBNF becomes Lark.
        grammar = compiler.compile_now(source)
        for _ in range(TOKENS):
            grammar.push(int(grammar.allowed().nonzero()[0][-1]))
    except Exception as error:  # The GBNF reader raises the bare Exception.
        return {"problem": str(error) or type(error).__name__}
    return {"source": source}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    compiler, thread = GrammarCompiler(*json.loads(sys.stdin.readline())), ThreadPoolExecutor(1)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Its signal is fatal.
        print(json.dumps(thread.submit(attempt, compiler, json.loads(line)).result()), flush=True)


if __name__ == "__main__":
    main()
