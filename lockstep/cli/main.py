"""The `lockstep` command. Torch is imported only once the arguments are known to be good."""

import argparse
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import msgspec
import structlog

from collectives.rank_info import RankInfo
from lockstep import logs
from lockstep.cli.arguments import SUITES, build_parser, options_from
from lockstep.config import Answer, BatchJob, Habits, Job, Oversight, Serve
from lockstep.launch.hosts import Hosts, gather_hosts
from lockstep.launch.signals import Interrupted, raise_on_signals, status_after
from lockstep.monitor.client import Guard
from model.errors import ModelError
from ranks.options import Options

log = structlog.get_logger()

# More than a large step's plan makes, so that no step pays for walking every sequence's tokens.
YOUNG_OBJECTS = 25_000


def main() -> NoReturn:
    parser = build_parser()
    arguments = parser.parse_args()
    raise_on_signals()
    gc.set_threshold(YOUNG_OBJECTS)
    try:
        status = _run(parser, arguments)
    except Interrupted as signalled:
        status = status_after(signalled.number, arguments.command == "serve")
    sys.stdout.flush()
    sys.stderr.flush()
    # A communicator's destructor can wait for ever on a rank that has gone.
    os._exit(status)


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if arguments.command == "bench":
        _check_bench(parser, arguments)
        from lockstep.bench.run import bench

        return bench(arguments)

    if arguments.command == "explain":
        from lockstep.cli.explain import explain

        return explain(arguments.records)

    options = options_from(arguments)
    hosts = _hosts(parser, arguments)
    _check_drafting(parser, options)
    if arguments.command == "plan":
        return _plan(parser, arguments, options, hosts)
    job = Job(
        _serving(arguments) if arguments.command == "serve" else _generating(parser, arguments),
        msgspec.convert({"served_model_name": [options.model]} | vars(arguments), Habits),
        msgspec.convert(vars(arguments), Oversight),
        logs.LogSettings(arguments.log_level, arguments.log_format),
    )
    rank_info, ranks = RankInfo.from_environment(), arguments.ranks or hosts.nnodes
    launched = "LOCAL_WORLD_SIZE" in os.environ
    if launched and arguments.ranks not in (None, rank_info.world_size):
        parser.error(
            f"--ranks is {arguments.ranks}, but torchrun has started {rank_info.world_size}"
        )
    try:
        if ranks > 1 and not launched:
            return _launch(job, hosts, ranks)
        _be_rank(options, job, rank_info)
    except ModelError as error:
        log.error(f"cannot start: {error}")
        return 1


def _launch(job: Job, hosts: Hosts, ranks: int) -> int:
    logs.configure(job.logs, process="launcher")
    listener = gather_hosts(hosts, ranks, job.oversight.join_timeout)
    with _permanent():
        from lockstep.launch.torchrun import launch

    return launch(hosts, ranks, listener, sys.argv[1:])


def _be_rank(options: Options, job: Job, rank_info: RankInfo) -> NoReturn:
    logs.configure(job.logs, rank=rank_info.rank)
    guard = Guard(rank_info, job, options.step_timeout)
    with _permanent():
        from lockstep.launch.rank_main import run_rank

    logs.adopt_library_logs()
    run_rank(options, job, rank_info, guard)


def _check_bench(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if bool(arguments.llama_bin) != bool(arguments.gguf or arguments.gguf_q8):
        parser.error("--llama-bin and --gguf go together")
    if arguments.url and (arguments.random or set(arguments.suite) - set(SUITES[:4])):
        parser.error(
            f"--url goes only with the suites {', '.join(SUITES[:4])}, and not with --random"
        )
    if arguments.fp8 and not arguments.random:
        parser.error("--fp8 goes with --random")
    if arguments.plot and "latency" not in arguments.suite:
        parser.error("--plot draws the latency suite, so name it in --suite")


def _check_drafting(parser: argparse.ArgumentParser, options: Options) -> None:
    method = options.speculative
    if options.num_drafts and method == "off":
        parser.error("--num-drafts cannot go with --speculative off")
    if options.draft_model and method not in ("auto", "dflash"):
        parser.error(f"--draft-model is for DFlash, so it cannot go with --speculative {method}")
    if (method == "dflash" or options.dflash_gamma) and not options.draft_model:
        parser.error("DFlash needs --draft-model")
    if options.dflash_gamma and options.num_drafts not in (None, options.dflash_gamma):
        parser.error("for DFlash, --num-drafts and --dflash-gamma are the same thing: give one")


def _hosts(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Hosts:
    hosts = msgspec.convert(vars(arguments), Hosts)
    if hosts.node_rank >= hosts.nnodes:
        parser.error(f"--node-rank is {hosts.node_rank}, but must be below --nnodes {hosts.nnodes}")
    if (arguments.ranks or 0) % hosts.nnodes:
        parser.error(f"--ranks counts all hosts' ranks, so it must be a multiple of {hosts.nnodes}")
    if hosts.nnodes > 1 and "master_addr" not in arguments and arguments.command != "plan":
        parser.error("--nnodes needs --master-addr, the name or address of host 0")
    return hosts


def _plan(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, options: Options, hosts: Hosts
) -> int:
    if arguments.device_memory and (options.device == "cpu" or options.kernels == "native"):
        parser.error("--device-memory plans for cards, so not for --device cpu or --kernels native")
    logs.configure(logs.LogSettings(arguments.log_level, arguments.log_format))
    with _permanent():
        from lockstep.cli.plan import show_plan

    return show_plan(
        options,
        arguments.ranks or hosts.nnodes,
        hosts.nnodes,
        arguments.device_memory,
        arguments.json,
    )


@contextmanager
def _permanent() -> Iterator[None]:
    """Keeps the collector off torch's modules. Walking them slows start-up, and stalls steps."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _serving(arguments: argparse.Namespace) -> Serve:
    given = [os.environ.get(name, "").strip() for name in ("LOCKSTEP_API_KEY", "VLLM_API_KEY")]
    return Serve(
        arguments.host, arguments.port, arguments.api_key or [key for key in given if key][:1]
    )


def _generating(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace
) -> Answer | BatchJob:
    files = (arguments.input, arguments.output)
    if arguments.prompt is not None and not any(files):
        prompt = os.fsencode(arguments.prompt).decode(errors="replace")
        temperature = arguments.temperature or 0.0
        return Answer(prompt, arguments.raw, arguments.max_tokens, temperature, arguments.seed)
    if arguments.prompt is not None or not all(files):
        parser.error("generate takes either a PROMPT, or both --input and --output")
    if arguments.raw or {arguments.max_tokens, arguments.temperature, arguments.seed} != {None}:
        parser.error("with --input, sampling parameters go in each request's body")
    leads = os.environ.get("RANK", str(getattr(arguments, "node_rank", 0))) == "0"
    if leads and not os.path.isfile(arguments.input):
        parser.error(f"--input {arguments.input} is not a file")
    return BatchJob(*files)
