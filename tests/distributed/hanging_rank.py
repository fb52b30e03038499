"""Run under torchrun: `lockstep`, with a rank 1 whose first attention never returns.

Arguments: an empty folder, and then those of `lockstep`.
"""

import importlib
import os
import sys
import threading
from pathlib import Path

from lockstep.cli.main import main
from lockstep.model.layers.attention import Attention
from tests.support.processes import TIMEOUT_SECONDS, wait_for

folder, rank = Path(sys.argv.pop(1)), os.environ["RANK"]
if rank == "1":
    Attention.__call__ = lambda *_: threading.Event().wait(TIMEOUT_SECONDS)
# The ranks finish their imports and start together, so that a short --join-timeout is enough.
importlib.import_module("lockstep.launch.rank_main")
(folder / rank).touch()
wait_for(lambda: len(list(folder.iterdir())) == int(os.environ["WORLD_SIZE"]), TIMEOUT_SECONDS)
main()
