"""The main function of a rank's process: start up, serve, and tell the monitor how it ended."""

import contextlib
import os
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil
import structlog
import torch

from lockstep.collectives.order import CollectiveError, Disagreement
from lockstep.collectives.rank_info import RankInfo
from lockstep.collectives.rendezvous import rendezvous
from lockstep.collectives.transports.nccl import describe_error
from lockstep.config import Job, LauncherInfo, RankArgs
from lockstep.launch.frontend_process import FrontendProcess
from lockstep.model.errors import ModelError
from lockstep.monitor.client import MonitorClient
from lockstep.monitor.protocol import ChannelOpened, FrontendStarted, Mismatch, Planned, Stop
from lockstep.ranks.engine import Engine
from lockstep.ranks.leader.channel import FrontendChannel
from lockstep.ranks.leader.loop import Leader
from lockstep.ranks.leader.protocol import EngineReady
from lockstep.ranks.model_record import ModelRecord
from lockstep.ranks.preflight.min_ranks import fits_without_a_rank
from lockstep.ranks.startup import affinity
from lockstep.ranks.startup.consensus import StartupError
from lockstep.ranks.startup.startup import Startup
from lockstep.ranks.weights.manager import WeightManager

log = structlog.get_logger()

# torch's CPU allocator, and C++ code under torch, report a lack of memory only by these words.
OUT_OF_MEMORY_TEXTS = ("can't allocate memory", "bad_alloc")
TOKENIZER_FILES = ("tokenizer.json", "tiktoken.model", "tokenizer.model")


def run_rank(
    args: RankArgs, started_by: Job | LauncherInfo, rank_info: RankInfo, monitor: MonitorClient
) -> NoReturn:
    """Run this rank until the server stops. Any exception becomes a `Stop` for the monitor."""
    stop: Stop | None
    try:
        group = rendezvous(
            rank_info,
            args.monitor.join_timeout,
            monitor.connection_token,
            monitor.connect_to_leader,
            monitor.recorder.collective,
        )
        startup = Startup(
            args.options,
            rank_info,
            group,
            monitor.recorder,
            lambda step: monitor.send(Mismatch(step)),
        )
        stop = _serve(startup, started_by, monitor)
    except StartupError:  # Start-up has already logged the reason.
        stop = Stop(1)
    except Disagreement as error:
        stop = Stop(1, str(error), error.faulty_rank)
    except torch.distributed.DistBackendError as error:
        stop = Stop(1, describe_error(error), secondary=True)
    except (CollectiveError, torch.distributed.DistError) as error:
        stop = Stop(1, str(error).partition("\n")[0], secondary=True)
    except Exception as error:
        if _is_out_of_memory(error):
            stop = monitor.fault("ran out of memory")
        else:
            stop = monitor.fault("failed", f"{type(error).__name__}, which its log has in full")
        # The monitor is told before the log, because formatting a traceback needs memory too.
        monitor.send(stop)
        log.exception("the rank cannot go on")
    monitor.exit(stop)


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return any(text in str(error) for text in OUT_OF_MEMORY_TEXTS)


def _serve(startup: Startup, started_by: Job | LauncherInfo, monitor: MonitorClient) -> Stop | None:
    """Load the model and run steps. Rank 0 returns how to stop, and the other ranks None."""
    is_leader, on_all_ranks = startup.rank_info.rank == 0, startup.consensus.run
    step_timeout, launcher = startup.options.step_timeout, monitor.launcher
    job = started_by if is_leader and isinstance(started_by, Job) else None
    frontend = on_all_ranks(lambda: FrontendProcess(job, step_timeout) if job else None)

    # After a restart the front end is there already, with the record of what it has been serving.
    known = launcher.model_folder if is_leader and launcher else None
    channel = on_all_ranks(lambda: _open_channel(known, None, monitor) if known else None)
    introduced = on_all_ranks(lambda: channel.wait_for_frontend() if channel else None)
    sent = startup.group.broadcast(msgspec.msgpack.encode(introduced and introduced.record))
    record = msgspec.msgpack.decode(sent, type=ModelRecord | None)

    folder = startup.read_config(_memory_of_frontend(launcher), record)
    on_all_ranks(lambda: _check_tokenizer(folder) if is_leader and not channel else None)
    channel = on_all_ranks(
        lambda: channel or (_open_channel(str(folder), frontend, monitor) if is_leader else None)
    )
    # Only now, so that a front end of rank 0's own does not inherit its cores.
    device, threads = startup.builder.device, startup.builder.threads
    affinity.bind(startup.options.numa_bind, device, startup.rank_info, threads)
    executor = startup.resume(record) if record else startup.load()
    commands = WeightManager(startup, executor, monitor.staging_folder)
    ready = on_all_ranks(lambda: introduced or (channel.wait_for_frontend() if channel else None))
    engine = on_all_ranks(
        lambda: Engine.from_startup(startup, executor, ready.tokenizer) if ready else None
    )
    startup.finish()
    if channel is None or ready is None or engine is None:
        executor.run_worker(commands)
        return None
    if ready.stats:
        engine.scheduler.count_on_from(ready.stats)
    if launcher and launcher.may_shrink:
        fits = fits_without_a_rank(startup.plan, startup.rank_info.one_host)
        log.info("planned for a faulty device", fits_without_it=fits)
        monitor.send(Planned(startup.scheduler_config.max_seq_len, fits))
    leader = Leader(engine, channel, commands, step_timeout)
    channel.send(
        EngineReady.of(
            startup.scheduler_config,
            max_queue_size=startup.options.max_queue_size,
            max_queue_tokens=startup.plan.sizes.max_queue_tokens,
            world_size=startup.group.world_size,
            staging_folder=monitor.staging_folder,
            record=None if record else startup.make_record(ready.digests),
            routed_experts=engine.routed_experts.row_format if engine.routed_experts else None,
        )
    )
    return Stop(leader.run())


def _memory_of_frontend(launcher: LauncherInfo | None) -> int:
    with contextlib.suppress(psutil.Error):
        if launcher and launcher.frontend_pid:
            info = psutil.Process(launcher.frontend_pid).memory_info()
            return int(info.rss - info.shared)
    return 0


def _check_tokenizer(folder: Path) -> None:
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        raise ModelError(f"{folder} has no {' or '.join(TOKENIZER_FILES)}.")


def _open_channel(
    folder: str, frontend: FrontendProcess | None, monitor: MonitorClient
) -> FrontendChannel:
    """Start any front end of rank 0's own. It loads the tokenizer while the ranks load weights."""
    if frontend:
        pids = [os.getpid(), monitor.process.pid]
        pid = frontend.start("rank 0's monitor", monitor.frontend_socket, pids)
        monitor.send(FrontendStarted(pid))
    channel = FrontendChannel()
    monitor.send(ChannelOpened(channel.address, channel.folder, folder))
    return channel
