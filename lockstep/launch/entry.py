"""How the command's process and each rank's begin and end. torch is imported only when needed."""

import gc
import os
import resource
import sys
from collections.abc import Callable
from typing import NoReturn

from lockstep import logs
from lockstep.collectives.rank_info import RankInfo
from lockstep.config import Job, LauncherInfo, RankArgs
from lockstep.launch.imports import freeze_imports
from lockstep.launch.signals import Interrupted, exit_status_for, raise_on_signals
from lockstep.monitor.client import MonitorClient

# The garbage collector runs after this many new objects. A large step's plan allocates fewer, so
# no step has to wait while the collector walks every sequence's tokens.
GC_THRESHOLD = 25_000
WANTED_FILES = 32_768  # Each connection takes one, and a shell often allows only 1,024.


def run_process(run: Callable[[], int], is_server: bool) -> NoReturn:
    """Call `run`, and exit with the status that it returns."""
    raise_on_signals()
    gc.set_threshold(GC_THRESHOLD)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(WANTED_FILES, hard)), hard))
    try:
        status = run()
    except Interrupted as interrupt:
        status = exit_status_for(interrupt.signum, is_server)
    sys.stdout.flush()
    sys.stderr.flush()
    # In a normal exit, a communicator's destructor can wait for ever on a rank that has gone.
    os._exit(status)


def start_rank(args: RankArgs, started_by: Job | LauncherInfo) -> NoReturn:
    """Run as one rank: of a command's own job, or under the launcher, which has the job.

    The monitor starts first, so that it covers the slow import of torch.
    """
    rank_info = RankInfo.from_environment()
    logs.configure(args.logs, rank=rank_info.rank)
    launcher = started_by if isinstance(started_by, LauncherInfo) else None
    monitor = MonitorClient(rank_info, args, launcher)
    with freeze_imports():
        from lockstep.launch.rank_main import run_rank

    logs.adopt_library_logs()
    run_rank(args, started_by, rank_info, monitor)
