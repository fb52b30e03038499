"""Runs a host's ranks under torchrun, once, in the launcher's own process."""

import logging
import os
from typing import NamedTuple

from torch import distributed
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from lockstep.launch.hosts import Gathered, HostsConfig

# `gather_hosts` has just found every host, so each only has to import torch within this time.
RENDEZVOUS_TIMEOUT_SECONDS = 120


class Exit(NamedTuple):
    status: int = 0
    cause: str = ""
    by_signal: bool = False


def run_torchrun(hosts: HostsConfig, ranks: int, gathered: Gathered) -> Exit:
    """Run this host's ranks until they exit.

    Call this off the main thread, where torchrun installs no signal handlers. Its handler for
    SIGTERM would kill the ranks 30 seconds into their drain, and then report a failure.
    """
    # A rank that fails has already logged why, so torchrun's own tracebacks would add nothing.
    logging.disable(logging.ERROR)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Otherwise a user's file in the working folder could hide a library from the ranks.
    os.environ["PYTHONSAFEPATH"] = "1"
    listener, address = gathered.listener, gathered.address
    port = listener.getsockname()[1] if listener else hosts.master_port
    # torchrun finds this store and shares it. One that it made would listen on every interface.
    store = listener and distributed.TCPStore(
        address,
        port,
        world_size=None,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    torchrun_flags = [
        f"--nnodes={hosts.nnodes}",
        f"--node-rank={hosts.node_rank}",
        f"--nproc-per-node={ranks}",
        f"--rdzv-endpoint={f'[{address}]' if ':' in address else address}:{port}",
        f"--rdzv-conf=timeout={RENDEZVOUS_TIMEOUT_SECONDS}",
        # With any other value torchrun makes a folder, which nothing would remove after a kill.
        f"--log-dir={os.devnull}",
    ]
    try:
        run.run(run.parse_args([*torchrun_flags, "-m", "lockstep.launch"]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode > 0:
            return Exit(failure.exitcode, f"rank {rank} exited with status {failure.exitcode}")
        return Exit(1, f"rank {rank} was killed by {failure.signal_name()}", by_signal=True)
    except Exception as error:
        return Exit(1, f"torchrun failed: {str(error).partition(chr(10))[0]}")
    finally:
        del store
    return Exit()
