"""The validation subprocess, which tries grammars before rank 0 sees them, and checks answers.

A grammar of a few kilobytes can overflow llguidance's stack, fill the memory or keep it busy for
ever, and none of that can be caught in the process where it happens. So this process only loads the
tokenizer. It forks a child for each trial, which dies in rank 0's place.

Messages are lines of JSON on the standard streams. The first line of input holds the arguments of
`GrammarCompiler`, and each later one a `Trial` or a `Cancel`. A line of output is a `Report`, or is
empty and shows that the process is alive.
"""

import json
import os
import resource
import select
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, NoReturn

import llguidance
import msgspec
import psutil
from llguidance.gbnf_to_lark import any_to_lark

from lockstep.frontend.grammar.misfits import misfit
from lockstep.frontend.grammar.validator_protocol import (
    HEARTBEAT_SECONDS,
    Cancel,
    Outcome,
    Report,
    Trial,
)
from lockstep.launch.processes import die_with_parent
from lockstep.ranks.sampling.grammar import GrammarCompiler, PutOff
from lockstep.ranks.sampling.mask_thread import MaskClock

# Below the ranks, but beside a busy one it still gets a quarter of a core.
NICENESS = 5
# This is a quarter of the stack of rank 0's threads, so a grammar that passes here is safe there.
STACK_BYTES = 2 << 20
NUM_TEST_TOKENS = 16
# The signals of a trial that has run out of time, of stack, or of memory.
LIMIT_SIGNALS = (signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
READ_BYTES = 1 << 16


def grammar_source(text: str, frame: str | None) -> str:
    """Convert Lark or GBNF to what rank 0 compiles. A `frame` refers to it as @answer."""
    if frame is None:
        return llguidance.grammar_from("grammar", text)
    grammars = [{"lark_grammar": frame}, {"name": "answer", "lark_grammar": any_to_lark(text)}]
    return json.dumps({"grammars": grammars})


def try_grammar(compiler: GrammarCompiler, trial: Trial) -> Report:
    """Compile a grammar, and follow it for a few tokens within rank 0's budget for a mask."""
    try:
        source = grammar_source(trial.text, trial.frame)
        grammar = compiler.compile_now(source)
        clock = MaskClock()
        for _ in range(NUM_TEST_TOKENS):
            grammar.push(int(grammar.allowed(clock.check).nonzero()[0][-1]))
    except MemoryError:
        return Report(trial.id, Outcome.OVER_LIMIT)
    except PutOff:  # On rank 0 it would get a new lexer, but here it has had one to itself.
        return Report(trial.id, Outcome.INVALID, "its terminals are too complex to match")
    except Exception as error:  # The GBNF parser raises plain `Exception`.
        return Report(trial.id, Outcome.INVALID, str(error) or type(error).__name__)
    return Report(trial.id, Outcome.VALID, source)


def try_answer(trial: Trial, schema: str) -> Report:
    try:
        fault = misfit(trial.text, schema)
    except (MemoryError, RecursionError):
        return Report(trial.id, Outcome.OVER_LIMIT)
    except Exception as error:  # A malformed schema can cause any of Python's exceptions.
        fault = f"the schema is malformed ({type(error).__name__}: {error})"
    return Report(trial.id, Outcome.INVALID if fault else Outcome.VALID, fault or "")


def run_child(compiler: GrammarCompiler, trial: Trial, pipe: int) -> NoReturn:
    """Write the trial's report to the pipe, or die of one of its limits."""
    try:
        # The front end must see the streams close when the parent dies, and no words of a crash.
        for stream in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        max_data = psutil.Process().memory_info().data + trial.max_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (max_data, max_data))
        signal.setitimer(signal.ITIMER_PROF, trial.max_seconds)
        threading.stack_size(STACK_BYTES)  # Only a new thread gets the smaller stack.
        if trial.schema is None:
            report = ThreadPoolExecutor(1).submit(try_grammar, compiler, trial).result()
        else:
            report = try_answer(trial, trial.schema)
        with open(pipe, "wb") as file:
            file.write(msgspec.json.encode(report))
        os._exit(0)
    finally:
        os.abort()


class Child(NamedTuple):
    pid: int
    trial_id: int
    output: bytearray


class TrialServer:
    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._children: dict[int, Child] = {}  # By the pipe that its report comes through.

    def serve(self) -> None:
        """Run trials until the input ends."""
        unread = b""
        while True:
            _send(b"")
            for ready in select.select([0, *self._children], [], [], HEARTBEAT_SECONDS)[0]:
                data = os.read(ready, READ_BYTES)
                if ready == 0 and not data:
                    for child in self._children.values():
                        os.kill(child.pid, signal.SIGKILL)
                    return
                if ready == 0:
                    *lines, unread = (unread + data).split(b"\n")
                    for line in lines:
                        self._handle(msgspec.json.decode(line, type=Trial | Cancel))
                elif data:
                    self._children[ready].output.extend(data)
                else:
                    self._finish(ready)
            for child in self._children.values():
                if psutil.Process(child.pid).status() == psutil.STATUS_STOPPED:
                    os.kill(child.pid, signal.SIGKILL)

    def _handle(self, message: Trial | Cancel) -> None:
        if isinstance(message, Cancel):
            for child in self._children.values():
                if child.trial_id == message.id:
                    os.kill(child.pid, signal.SIGKILL)
            return
        read_end, write_end = os.pipe()
        if (pid := os.fork()) == 0:
            run_child(self._compiler, message, write_end)
        os.close(write_end)
        self._children[read_end] = Child(pid, message.id, bytearray())

    def _finish(self, pipe: int) -> None:
        os.close(pipe)
        child = self._children.pop(pipe)
        status = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
        if status == 0:
            _send(bytes(child.output))
        else:
            outcome = Outcome.OVER_LIMIT if -status in LIMIT_SIGNALS else Outcome.INTERRUPTED
            _send(msgspec.json.encode(Report(child.trial_id, outcome)))


def _send(line: bytes) -> None:
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # It ends quietly with the front end.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.setpgid(0, 0)  # So that one signal ends it together with its children.
    die_with_parent()
    os.nice(NICENESS)
    # Nothing more is sent before the first heartbeat, so this buffer swallows no trial.
    compiler = GrammarCompiler(*json.loads(sys.stdin.buffer.readline()))
    TrialServer(compiler).serve()


if __name__ == "__main__":
    main()
