"""Runs a benchmark's module under torchrun, for measurements that must be made inside the ranks."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec

from lockstep import logs
from lockstep.bench.client import BenchError
from lockstep.collectives.group import Group
from lockstep.collectives.rank_info import RankInfo
from lockstep.collectives.rendezvous import rendezvous, upgrade_transports
from lockstep.ranks.options import Options
from lockstep.ranks.startup.startup import Startup
from lockstep.ranks.step import Executor

TIMEOUT_SECONDS = 3600

Load = Callable[[Options], tuple[Startup, Executor]]


def torchrun_command(module: str, ranks: int, **arguments: object) -> list[str]:
    """Return the command that runs a module on this host, with the arguments as one in JSON."""
    torchrun = (
        f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
        f" --log-dir {os.devnull}"
    )
    return [sys.executable, "-P", *torchrun.split(), "-m", module, json.dumps(arguments)]


def run_on_ranks(module: str, ranks: int, **arguments: object) -> Any:
    """Run a module that calls `rank_main`, and return what its function returned on rank 0."""
    command = torchrun_command(module, ranks, **arguments)
    run = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    if run.returncode:
        raise BenchError(f"the ranks failed:\n{run.stderr[-4000:]}")
    return json.loads(run.stdout.splitlines()[-1])


def rank_main(function: Callable[..., object]) -> NoReturn:
    """On each rank, call `function` with a way to load models on CPUs, and with the arguments."""
    rank_info = RankInfo.from_environment()
    logs.configure(logs.LogSettings("error"), rank=rank_info.rank)
    joined = rendezvous(rank_info)
    upgrade_transports(joined, shared_memory=True)

    def load(options: Options) -> tuple[Startup, Executor]:
        group = Group(rank_info.rank, rank_info.world_size, joined.host)
        # The group has its shared memory already.
        options = msgspec.structs.replace(options, device="cpu", shared_memory=False)
        startup = Startup(options, rank_info, group)
        startup.read_config()
        executor = startup.load()
        startup.finish()
        return startup, executor

    result = function(load, **json.loads(sys.argv[1]))
    if rank_info.rank == 0:
        print(json.dumps(result), flush=True)
    os._exit(0)  # In a normal exit, a communicator's destructor can wait for ever.
