"""One rank's process, from start-up to its exit status."""

import signal

import structlog

from collectives.join import Placement, join
from collectives.order import CollectiveError
from lockstep.child import FrontEnd
from lockstep.jobs import Job
from ranks.grammars import Compiler
from ranks.link import FrontEndGone
from ranks.loop import SHUTTING_DOWN, Leader, follow
from ranks.messages import Ready
from ranks.options import Options
from ranks.startup import Startup, StartupError
from scheduler.request import Code, Failure
from scheduler.scheduler import Scheduler

log = structlog.get_logger()


def run_rank(options: Options, job: Job) -> int:
    # Until the loop takes over, SIGTERM unwinds like Ctrl-C, so that the front end is closed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    front: FrontEnd | None = None
    farewell, status = SHUTTING_DOWN, 1
    try:
        placement = Placement.from_environment()
        startup = Startup(options, placement, join(placement))
        leads = placement.rank == 0
        front = startup.together(lambda: FrontEnd(job, options) if leads else None)
        _serve(startup, front)
        status = 0
    except StartupError:
        pass
    except (CollectiveError, FrontEndGone) as error:
        log.critical(f"stopping: {error}")
        farewell = Failure(Code.UNAVAILABLE, f"The server has stopped: {error}.")
    except Exception:
        log.exception("stopping after an unexpected error")
        farewell = Failure(Code.UNAVAILABLE, "The server has stopped after an internal error.")
    finally:
        if front and front.close(farewell):
            status = 1
    return status


def _serve(startup: Startup, front: FrontEnd | None) -> None:
    folder = startup.describe()
    startup.together(lambda: front.start(folder) if front else None)
    executor = startup.load()
    limits = startup.limits

    def greet(front: FrontEnd) -> tuple[Compiler, Scheduler]:
        hello = front.await_hello()
        compiler = Compiler(hello.tokenizer_json, hello.eos_tokens, limits.vocab_size)
        return compiler, startup.scheduler(hello.enders)

    greeted = startup.together(lambda: greet(front) if front else None)
    startup.finish()
    if front is None or greeted is None:
        follow(executor)
        return
    compiler, scheduler = greeted
    leader = Leader(executor, scheduler, compiler, front.link, startup.options.step_timeout)
    front.link.send(Ready(*(getattr(limits, name) for name in Ready.__struct_fields__)))
    leader.run()
