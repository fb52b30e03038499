"""The `lockstep` command. Torch is imported only once the arguments are known to be good."""

import argparse
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import msgspec

from lockstep import logs
from lockstep.arguments import build_parser, options_from
from lockstep.jobs import Answer, BatchJob, Habits, Job, Serve
from ranks.options import Options


def main() -> NoReturn:
    parser = build_parser()
    arguments = parser.parse_args()
    try:
        status = _run(parser, arguments)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    sys.stdout.flush()
    sys.stderr.flush()
    # A communicator's destructor can wait for ever on a rank that has gone.
    os._exit(status)


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if arguments.command == "bench":
        if bool(arguments.llama_bin) != bool(arguments.gguf):
            parser.error("--llama-bin and --gguf go together")
        if arguments.url and (
            arguments.random or arguments.suite in ("limit", "prefill", "memory")
        ):
            parser.error("--random and the suites for a CPU start their own servers")
        if arguments.fp8 and not arguments.random:
            parser.error("--fp8 goes with --random")
        from lockstep.bench.run import bench

        return bench(arguments)

    options = options_from(arguments)
    if options.num_drafts and options.speculative == "off":
        parser.error("--num-drafts cannot go with --speculative off")
    if arguments.command == "plan":
        return _plan(parser, arguments, options)
    job = Job(
        _serving(arguments) if arguments.command == "serve" else _generating(parser, arguments),
        msgspec.convert({"served_model_name": [options.model]} | vars(arguments), Habits),
        logs.LogSettings(arguments.log_level, arguments.log_format),
    )
    if "LOCAL_WORLD_SIZE" in os.environ:
        world = int(os.environ["WORLD_SIZE"])
        if arguments.ranks not in (None, world):
            parser.error(f"--ranks is {arguments.ranks}, but torchrun has started {world}")
    elif (arguments.ranks or 1) > 1:
        with _permanent():
            from lockstep.launch import launch

        status = launch(arguments.ranks, sys.argv[1:])
        # SIGTERM is how a server is meant to end, but it leaves a job unfinished.
        return 0 if arguments.command == "serve" and status == 128 + signal.SIGTERM else status

    logs.configure(job.logs, rank=int(os.environ.get("RANK", 0)))
    with _permanent():
        from lockstep.rank import run_rank

    return run_rank(options, job)


def _plan(parser: argparse.ArgumentParser, arguments: argparse.Namespace, options: Options) -> int:
    if arguments.device_memory and (options.device == "cpu" or options.kernels == "native"):
        parser.error("--device-memory plans for cards, so not for --device cpu or --kernels native")
    logs.configure(logs.LogSettings(arguments.log_level, arguments.log_format))
    with _permanent():
        from lockstep.plan import show_plan

    return show_plan(options, arguments.ranks or 1, arguments.device_memory, arguments.json)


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
    if os.environ.get("RANK", "0") == "0" and not os.path.isfile(arguments.input):
        parser.error(f"--input {arguments.input} is not a file")
    return BatchJob(*files)
