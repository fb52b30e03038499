"""A pytest plugin that fills Triton's cache while other tests sleep.

As a program, it compiles for each target in turn, on whatever processor time is left over.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

TARGETS = [*(("bfloat16", each) for each in (80, 89, 90, 100, 120)), ("float32", 80)]
FILE = "test_triton_compiles.py"


def pytest_collection_finish(session):
    files = {item.path.name for item in session.items}
    if FILE in files and len(files) > 1 and os.environ.get("PYTEST_XDIST_WORKER", "gw0") == "gw0":
        compiler = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=session.config.rootpath,
            env=os.environ | {"TRITON_INTERPRET": "0"},
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        session.config.add_cleanup(lambda: _end(compiler))


def _end(compiler):
    with suppress(ProcessLookupError):
        os.killpg(compiler.pid, signal.SIGKILL)
    compiler.wait(60)


if __name__ == "__main__":
    os.nice(19)
    if os.getsid(0) == os.getpid():  # Where Linux shares time between sessions, only this counts.
        with suppress(OSError):
            Path("/proc/self/autogroup").write_text("19")
    from tests.model.kernels.compile_ahead import main

    for target in reversed(TARGETS):  # The tests begin at the other end.
        main(*target)
