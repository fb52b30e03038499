"""`--ranks N`: run this same command under torchrun, without its tracebacks."""

import logging
import os
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def launch(ranks: int, arguments: list[str]) -> int:
    logging.disable(logging.ERROR)  # A rank that fails has said why.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    group = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    try:
        run.run(run.parse_args([*group, "-m", "--", "lockstep", *arguments]))
    except SignalException as signalled:
        return 128 + signalled.sigval
    except ChildFailedError as failed:
        rank, failure = failed.get_first_failure()
        if failure.exitcode < 0:
            print(f"lockstep: rank {rank} was killed by {failure.signal_name()}", file=sys.stderr)
        return 1
    return 0
