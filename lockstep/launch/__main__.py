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
    args = replace(args, options=info.layout.applied_to(replace(args.options, drill=())))
    info.layout.hide_unused_gpus(host=int(os.environ["GROUP_RANK"]))
# The hub may have moved on, and the files are all here. But on fewer ranks, one host of several
# may need other shards.
if info.last_served and (info.layout == info.last_served or os.environ["GROUP_WORLD_SIZE"] == "1"):
    os.environ["HF_HUB_OFFLINE"] = "1"
run_process(partial(start_rank, args, info), args.is_server)
