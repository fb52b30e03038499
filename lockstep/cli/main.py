"""The `lockstep` command. It imports torch only after the arguments have been validated."""

import argparse
import asyncio
import os
from functools import partial
from typing import NoReturn

import msgspec
import structlog

from lockstep import logs
from lockstep.cli.access import check_access, read_keys
from lockstep.cli.arguments import SUITES, build_parser, options_from
from lockstep.cli.vllm_settings import Note, apply_vllm_settings
from lockstep.collectives.rank_info import RankInfo
from lockstep.config import (
    CLIENT_VARIABLE,
    BatchTask,
    ClientTask,
    FrontendConfig,
    Job,
    MonitorConfig,
    PromptTask,
    RankArgs,
    ServeTask,
    Task,
    VerifyTask,
)
from lockstep.launch.blames import MAX_BLAMES
from lockstep.launch.entry import run_process, start_rank
from lockstep.launch.hosts import HostsConfig
from lockstep.launch.imports import freeze_imports
from lockstep.launch.launcher import Launcher
from lockstep.model.errors import ModelError
from lockstep.ranks.options import Options

log = structlog.get_logger()


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its status."""
    parser = build_parser()
    arguments = parser.parse_args()
    run_process(partial(_run, parser, arguments), is_server=arguments.command == "serve")


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if arguments.command == "bench":
        _check_bench(parser, arguments)
        logs.configure(logs.LogSettings("error"))  # Some suites run an engine in this process.
        from lockstep.bench.run import bench

        return bench(arguments)

    if arguments.command == "check":
        logs.configure(logs.LogSettings("error"))
        from lockstep.check.command import check

        return check(arguments.device, arguments.ranks, arguments.timeout)

    if arguments.command == "explain":
        from lockstep.cli.explain import explain

        return explain(arguments.records)

    if arguments.command == "verify":
        from lockstep.cli.verify import exit_status, follow_receipt

        follow_receipt(parser, arguments)
        return exit_status(_run_model(parser, arguments))
    return _run_model(parser, arguments)


def _run_model(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    try:
        notes = apply_vllm_settings(arguments)
    except argparse.ArgumentTypeError as error:
        parser.error(str(error))
    options = options_from(arguments)
    hosts = _hosts_config(parser, arguments)
    _check_speculation(parser, options)
    if options.num_redundant_experts and not options.expert_profile and arguments.command != "plan":
        parser.error("--num-redundant-experts needs --expert-profile, to know the busiest experts")
    log_settings = logs.LogSettings(arguments.log_level, arguments.log_format)
    logs.configure(log_settings)
    if arguments.command == "plan":
        _log_notes(notes)
        return _plan(parser, arguments, options, hosts)
    rank_info, ranks = RankInfo.from_environment(), arguments.ranks or hosts.nnodes
    under_torchrun = "LOCAL_WORLD_SIZE" in os.environ
    if under_torchrun and arguments.ranks not in (None, rank_info.world_size):
        parser.error(
            f"--ranks is {arguments.ranks}, but torchrun has started {rank_info.world_size}"
        )
    if hosts.max_restarts and under_torchrun:
        parser.error("--max-restarts needs Lockstep's own launcher: use --ranks, not torchrun")
    try:
        job = _job(parser, arguments, options, log_settings)
        if rank_info.rank == hosts.node_rank == 0:
            _log_notes(notes)
            if isinstance(job.task, ServeTask):
                check_access(job.task.keys, job.task.host, options.enable_weight_updates)
        rank_args = RankArgs(_with_real_paths(options), job.monitor, job.logs, job.is_server)
        # A rank's own process never returns, and `verify` has yet to choose its exit status.
        needs_launcher = ranks > 1 or hosts.max_restarts or isinstance(job.task, VerifyTask)
        if needs_launcher and not under_torchrun:
            return _launch(job, hosts, ranks, rank_args)
        start_rank(rank_args, job)
    except ModelError as error:
        log.error(f"cannot start: {error}")
        return 1


def _job(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    options: Options,
    log_settings: logs.LogSettings,
) -> Job:
    task: Task
    if arguments.command == "serve":
        task = _serve_task(arguments)
    elif arguments.command == "verify":
        task = VerifyTask(str(arguments.file))
    else:
        task = _generate_task(parser, arguments, options)
    # /metrics needs no key, and on a quiet server the experts' counts would spell out a prompt.
    has_tenants = isinstance(task, ServeTask) and len(task.keys.api) > 1
    defaults = {"served_model_name": [options.model], "expert_metrics": not has_tenants}
    flags = defaults | vars(arguments)
    frontend = msgspec.convert(flags, FrontendConfig)
    return Job(task, frontend, msgspec.convert(flags, MonitorConfig), log_settings)


def _with_real_paths(options: Options) -> Options:
    """Follow links once, since one such as `latest` may point elsewhere by a restart."""
    paths = {name: getattr(options, name) for name in ("model", "draft_model")}
    folders = {name: os.path.expanduser(path) for name, path in paths.items() if path}
    real = {name: os.path.realpath(path) for name, path in folders.items() if os.path.isdir(path)}
    return msgspec.structs.replace(options, **real)


def _log_notes(notes: list[Note]) -> None:
    for note in notes:
        log.warning(note.text, flags=note.flags)


def _launch(job: Job, hosts: HostsConfig, ranks: int, rank_args: RankArgs) -> int:
    logs.configure(job.logs, process="launcher")
    # `asyncio.run` would end by waiting for tasks and threads that are of no more use.
    return asyncio.new_event_loop().run_until_complete(Launcher(job, hosts, ranks, rank_args).run())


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
    if arguments.ik_bin and {"peers", "long", "width"}.isdisjoint(arguments.suite):
        parser.error("--ik-bin is for the peers, long and width suites, so name one in --suite")
    if arguments.vllm and {"peers", "front-end"}.isdisjoint(arguments.suite):
        parser.error("--vllm is for the peers and front-end suites, so name one in --suite")
    if arguments.formats and {"limit", "tolerances"}.isdisjoint(arguments.suite):
        parser.error("--formats is for the limit and tolerances suites, so name one in --suite")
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
    if hosts.min_ranks and hosts.max_restarts < MAX_BLAMES:
        parser.error(f"--min-ranks needs --max-restarts of at least {MAX_BLAMES}")
    if (hosts.min_ranks or 0) > (ranks := arguments.ranks or hosts.nnodes):
        parser.error(f"--min-ranks is {hosts.min_ranks}, but there are only {ranks} rank(s)")
    if hosts.nnodes > 1 and "master_addr" not in arguments and arguments.command != "plan":
        parser.error("--nnodes needs --master-addr, the name or address of host 0")
    return hosts


def _plan(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    options: Options,
    hosts: HostsConfig,
) -> int:
    flag = "--card" if arguments.card else "--device-memory" if arguments.device_memory else None
    if flag and (options.device == "cpu" or options.kernels == "native"):
        parser.error(f"{flag} plans for GPUs, so not for --device cpu or --kernels native")
    with freeze_imports():
        from lockstep.cli.plan import show_plan

    return show_plan(
        options,
        arguments.ranks or hosts.nnodes,
        hosts.nnodes,
        arguments.device_memory,
        arguments.card,
        arguments.json,
    )


def _serve_task(arguments: argparse.Namespace) -> ServeTask | ClientTask:
    if client_fd := os.environ.get(CLIENT_VARIABLE):
        return ClientTask(int(client_fd))
    return ServeTask(arguments.host, arguments.port, read_keys(arguments))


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
