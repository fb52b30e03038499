"""One rank's process, from start-up to the end that it proposes to its sentry."""

from typing import NoReturn

import structlog
import torch

from collectives.order import CollectiveError, Disagreement
from collectives.rank_info import RankInfo
from collectives.rendezvous import rendezvous
from lockstep.config import Job
from lockstep.launch.frontend_process import FrontEnd
from lockstep.monitor.client import Guard
from lockstep.monitor.protocol import Mismatch, Stop
from ranks.engine import Engine
from ranks.leader.loop import Leader
from ranks.leader.protocol import EngineReady
from ranks.options import Options
from ranks.startup.consensus import StartupError
from ranks.startup.startup import Startup

log = structlog.get_logger()

# How torch's CPU allocator, and C++ code under torch, say it.
NO_MEMORY = ("can't allocate memory", "bad_alloc")


def run_rank(options: Options, job: Job, rank_info: RankInfo, guard: Guard) -> NoReturn:
    stop: Stop | None
    try:
        group = rendezvous(rank_info, job.oversight.join_timeout, guard.invitation, guard.meet)
        stop = _serve(Startup(options, rank_info, group, guard.recorder), job, guard)
    except StartupError:
        stop = Stop(1)
    except Disagreement as error:
        stop = Stop(1, str(error))
    except (CollectiveError, torch.distributed.DistError) as error:
        stop = Stop(1, str(error).partition("\n")[0], symptom=True)
    except Exception as error:
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if exhausted or any(words in str(error) for words in NO_MEMORY):
            stop = guard.fault("ran out of memory")
        else:
            stop = guard.fault("failed", f"{type(error).__name__}, which its log has in full")
        guard.tell(stop)  # First, since a traceback takes memory too.
        log.exception("the rank cannot go on")
    guard.end(stop)


def _serve(startup: Startup, job: Job, guard: Guard) -> Stop | None:
    leads = startup.rank_info.rank == 0
    front = startup.consensus.run(lambda: FrontEnd(job, guard) if leads else None)
    folder = startup.read_config()
    startup.consensus.run(lambda: front.start(folder) if front else None)
    executor = startup.load()
    executor.cross_check.on_mismatch = lambda step: guard.tell(Mismatch(step))

    def make_engine(front: FrontEnd) -> Engine:
        return Engine.from_startup(startup, executor, front.await_hello().tokenizer)

    engine = startup.consensus.run(lambda: make_engine(front) if front else None)
    startup.finish()
    if front is None or engine is None:
        executor.run_worker()
        return None
    leader = Leader(engine, front.link, startup.options.step_timeout)
    config = startup.scheduler_config
    front.link.send(EngineReady(*(getattr(config, name) for name in EngineReady.__struct_fields__)))
    return Stop(leader.run())
