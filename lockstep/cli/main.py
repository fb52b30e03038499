"""The `lockstep` command. It imports torch only after the arguments have been validated."""

import argparse
import asyncio
import gc
import os
import sys
from typing import NoReturn

import msgspec
import structlog

from lockstep import logs
from lockstep.cli.arguments import SUITES, build_parser, options_from
from lockstep.cli.vllm_settings import Note, apply_vllm_settings
from lockstep.collectives.rank_info import RankInfo
from lockstep.config import (
    CLIENT_VARIABLE,
    BatchTask,
    ClientTask,
    FrontendConfig,
    Job,
    LauncherInfo,
    MonitorConfig,
    PromptTask,
    ServeTask,
    environment_api_key,
)
from lockstep.launch.hosts import HostsConfig
from lockstep.launch.imports import freeze_imports
from lockstep.launch.launcher import Launcher
from lockstep.launch.signals import Interrupted, exit_status_for, raise_on_signals
from lockstep.model.errors import ModelError
from lockstep.monitor.client import MonitorClient
from lockstep.ranks.options import Options

log = structlog.get_logger()

# The garbage collector runs after this many new objects. A large step's plan allocates fewer, so
# no step has to wait while the collector walks every sequence's tokens.
GC_THRESHOLD = 25_000


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its status."""
    parser = build_parser()
    arguments = parser.parse_args()
    raise_on_signals()
    gc.set_threshold(GC_THRESHOLD)
    try:
        status = _run(parser, arguments)
    except Interrupted as interrupt:
        status = exit_status_for(interrupt.signum, is_server=arguments.command == "serve")
    sys.stdout.flush()
    sys.stderr.flush()
    # In a normal exit, a communicator's destructor can wait for ever on a rank that has gone.
    os._exit(status)


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if arguments.command == "bench":
        _check_bench(parser, arguments)
        logs.configure(logs.LogSettings("error"))  # Some suites run an engine in this process.
        from lockstep.bench.run import bench

        return bench(arguments)

    if arguments.command == "explain":
        from lockstep.cli.explain import explain

        return explain(arguments.records)

    try:
        notes = apply_vllm_settings(arguments)
    except argparse.ArgumentTypeError as error:
        parser.error(str(error))
    options = options_from(arguments)
    hosts = _hosts_config(parser, arguments)
    _check_speculation(parser, options)
    if options.num_redundant_experts and not options.expert_profile and arguments.command != "plan":
        parser.error("--num-redundant-experts needs --expert-profile, to know the busiest experts")
    if arguments.command == "plan":
        logs.configure(logs.LogSettings(arguments.log_level, arguments.log_format))
        _log_notes(notes)
        return _plan(parser, arguments, options, hosts)
    is_server = arguments.command == "serve"
    flags = {"served_model_name": [options.model]} | vars(arguments)
    job = Job(
        task=_serve_task(arguments) if is_server else _generate_task(parser, arguments, options),
        frontend=msgspec.convert(flags, FrontendConfig),
        monitor=msgspec.convert(flags, MonitorConfig),
        logs=logs.LogSettings(arguments.log_level, arguments.log_format),
    )
    rank_info, ranks = RankInfo.from_environment(), arguments.ranks or hosts.nnodes
    under_torchrun = "LOCAL_WORLD_SIZE" in os.environ
    if under_torchrun and arguments.ranks not in (None, rank_info.world_size):
        parser.error(
            f"--ranks is {arguments.ranks}, but torchrun has started {rank_info.world_size}"
        )
    launcher = LauncherInfo.from_environment()
    if hosts.max_restarts and under_torchrun and not launcher:
        parser.error("--max-restarts needs Lockstep's own launcher: use --ranks, not torchrun")
    if launcher and launcher.restarts:  # A drill stands for a faulty rank, which has been replaced.
        options = msgspec.structs.replace(options, drill=())
    try:
        if (ranks > 1 or hosts.max_restarts) and not under_torchrun:
            return _launch(job, hosts, ranks, options.step_timeout)
        logs.configure(job.logs, rank=rank_info.rank)
        if rank_info.rank == 0:
            _log_notes(notes)
        _run_rank(options, job, rank_info)
    except ModelError as error:
        log.error(f"cannot start: {error}")
        return 1


def _log_notes(notes: list[Note]) -> None:
    for note in notes:
        log.warning(note.text, flags=note.flags)


def _launch(job: Job, hosts: HostsConfig, ranks: int, step_timeout: float) -> int:
    logs.configure(job.logs, process="launcher")
    # `asyncio.run` would end by waiting for tasks and threads that are of no more use.
    return asyncio.new_event_loop().run_until_complete(
        Launcher(job, hosts, ranks, step_timeout).run()
    )


def _run_rank(options: Options, job: Job, rank_info: RankInfo) -> NoReturn:
    """Run as one rank. The monitor starts first, so that it covers the slow import of torch."""
    monitor = MonitorClient(rank_info, job, options.step_timeout)
    with freeze_imports():
        from lockstep.launch.rank_main import run_rank

    logs.adopt_library_logs()
    run_rank(options, job, rank_info, monitor)


def _check_bench(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    has_gguf = arguments.gguf or arguments.gguf_q8
    if arguments.llama_bin and not has_gguf:
        parser.error("--llama-bin and --gguf go together")
    if has_gguf and not (arguments.llama_bin or arguments.ik_bin):
        parser.error("--llama-bin and --gguf go together, as do --ik-bin and --gguf")
    if arguments.ik_bin and not (has_gguf or arguments.gguf_q4):
        parser.error("--ik-bin needs --gguf, --gguf-q8 or --gguf-q4")
    if arguments.gguf_q4 and not arguments.ik_bin:
        parser.error("--gguf-q4 goes with --ik-bin")
    if (arguments.ik_bin or arguments.vllm) and "peers" not in arguments.suite:
        parser.error("--ik-bin and --vllm are for the peers suite, so name it in --suite")
    if arguments.formats and "limit" not in arguments.suite:
        parser.error("--formats is for the limit suite, so name it in --suite")
    if arguments.packed_dir and not arguments.formats:
        parser.error("--packed-dir goes with --formats")
    if arguments.url and (arguments.random or set(arguments.suite) - set(SUITES[:4])):
        parser.error(
            f"--url goes only with the suites {', '.join(SUITES[:4])}, and not with --random"
        )
    if arguments.api_key and not arguments.url:
        parser.error("--api-key goes with --url")
    if arguments.fp8 and not arguments.random:
        parser.error("--fp8 goes with --random")
    if arguments.plot and "latency" not in arguments.suite:
        parser.error("--plot draws the latency suite, so name it in --suite")


def _check_speculation(parser: argparse.ArgumentParser, options: Options) -> None:
    method = options.speculative
    if options.num_drafts and method == "off":
        parser.error("--num-drafts cannot go with --speculative off")
    if options.draft_model and method not in ("auto", "dflash"):
        parser.error(f"--draft-model is for DFlash, so it cannot go with --speculative {method}")
    if (method == "dflash" or options.dflash_gamma) and not options.draft_model:
        parser.error("DFlash needs --draft-model")
    if options.dflash_gamma and options.num_drafts not in (None, options.dflash_gamma):
        parser.error("for DFlash, --num-drafts and --dflash-gamma are the same thing: give one")


def _hosts_config(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> HostsConfig:
    hosts = msgspec.convert(vars(arguments), HostsConfig)
    if hosts.node_rank >= hosts.nnodes:
        parser.error(f"--node-rank is {hosts.node_rank}, but must be below --nnodes {hosts.nnodes}")
    if (arguments.ranks or 0) % hosts.nnodes:
        parser.error(f"--ranks counts all hosts' ranks, so it must be a multiple of {hosts.nnodes}")
    if hosts.nnodes > 1 and "master_addr" not in arguments and arguments.command != "plan":
        parser.error("--nnodes needs --master-addr, the name or address of host 0")
    return hosts


def _plan(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    options: Options,
    hosts: HostsConfig,
) -> int:
    if arguments.device_memory and (options.device == "cpu" or options.kernels == "native"):
        parser.error("--device-memory plans for GPUs, so not for --device cpu or --kernels native")
    with freeze_imports():
        from lockstep.cli.plan import show_plan

    return show_plan(
        options,
        arguments.ranks or hosts.nnodes,
        hosts.nnodes,
        arguments.device_memory,
        arguments.json,
    )


def _serve_task(arguments: argparse.Namespace) -> ServeTask | ClientTask:
    if client_fd := os.environ.get(CLIENT_VARIABLE):
        return ClientTask(int(client_fd))
    from_environment = environment_api_key()
    api_keys = arguments.api_key or ([from_environment] if from_environment else [])
    return ServeTask(arguments.host, arguments.port, api_keys)


def _generate_task(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, options: Options
) -> PromptTask | BatchTask:
    files = (arguments.input, arguments.output)
    if arguments.retry_errors and not any(files):
        parser.error("--retry-errors goes with --input and --output")
    if arguments.prompt is not None and not any(files):
        return PromptTask(
            prompt=os.fsencode(arguments.prompt).decode(errors="replace"),
            raw=arguments.raw,
            max_tokens=arguments.max_tokens,
            temperature=arguments.temperature or 0.0,
            seed=arguments.seed,
        )
    if arguments.prompt is not None or not all(files):
        parser.error("generate takes either a PROMPT, or both --input and --output")
    if arguments.raw or {arguments.max_tokens, arguments.temperature, arguments.seed} != {None}:
        parser.error("with --input, sampling parameters go in each request's body")
    is_leader = os.environ.get("RANK", str(getattr(arguments, "node_rank", 0))) == "0"
    if is_leader and not os.path.isfile(arguments.input):
        parser.error(f"--input {arguments.input} is not a file")
    return BatchTask(*files, arguments.retry_errors, _checkpoint_name(options))


def _checkpoint_name(options: Options) -> str:
    """Name the model so that two runs agree, from whichever folder they are started."""
    if os.path.isdir(folder := os.path.expanduser(options.model)):
        return os.path.realpath(folder)
    return f"{options.model}@{options.revision}" if options.revision else options.model
