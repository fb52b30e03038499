"""The entry point of a rank that the launcher has started. It takes no arguments."""

import os
from functools import partial

import msgspec
from msgspec.structs import replace

from lockstep.config import LAUNCHER_VARIABLE, LauncherInfo
from lockstep.launch.entry import run_process, start_rank

info = msgspec.json.decode(os.environ[LAUNCHER_VARIABLE], type=LauncherInfo)
args = info.rank_args
if info.restarts:  # A drill stands for a faulty rank, which has been replaced.
    args = replace(args, options=replace(args.options, drill=()))
run_process(partial(start_rank, args, info), args.is_server)
