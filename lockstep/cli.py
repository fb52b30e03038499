"""The `lockstep` command. Torch is imported only once the arguments are known to be good."""

import argparse
import os
import signal
import sys
from typing import NoReturn

from lockstep import logs
from lockstep.arguments import build_parser, options_from
from lockstep.jobs import Answer, Job, Serve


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
        from lockstep.bench.run import bench

        return bench(arguments)

    options = options_from(arguments)
    if options.num_drafts and options.speculative == "off":
        parser.error("--num-drafts cannot go with --speculative off")
    if "LOCAL_WORLD_SIZE" in os.environ:
        world = int(os.environ["WORLD_SIZE"])
        if arguments.ranks not in (None, world):
            parser.error(f"--ranks is {arguments.ranks}, but torchrun has started {world}")
    elif (arguments.ranks or 1) > 1:
        from lockstep.launch import launch

        return launch(arguments.ranks, sys.argv[1:])

    settings = logs.LogSettings(arguments.log_level, arguments.log_format)
    logs.configure(settings, rank=int(os.environ.get("RANK", 0)))
    from lockstep.rank import run_rank

    return run_rank(options, _job(arguments), settings)


def _job(arguments: argparse.Namespace) -> Job:
    if arguments.command == "serve":
        return Serve(arguments.host, arguments.port)
    prompt = os.fsencode(arguments.prompt).decode(errors="replace")
    return Answer(
        prompt, arguments.raw, arguments.max_tokens, arguments.temperature, arguments.seed
    )
