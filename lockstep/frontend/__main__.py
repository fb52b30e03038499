"""The entry point of the front-end process. It gets `FrontendArgs` on standard input."""

import os
import sys

import msgspec
import uvloop

from lockstep import logs
from lockstep.config import FrontendArgs

# Transformers imports torch if it can find it, which would cost this process seconds and hundreds
# of megabytes for nothing.
sys.modules["torch"] = None  # type: ignore[assignment]
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

from lockstep.frontend.main import main  # noqa: E402

# The event loop gives up the GIL at each read and write, and by default waits 5 ms to get it back
# from a worker thread.
sys.setswitchinterval(0.0005)
args = msgspec.json.decode(sys.stdin.buffer.readline(), type=FrontendArgs)
logs.configure(args.job.logs, process="front end")
logs.adopt_library_logs()
uvloop.run(main(args))
os._exit(0)
