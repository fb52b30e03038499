"""`lockstep bench`: runs the suites that were asked for, and gives out their tables."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from lockstep import __version__
from lockstep.bench import bandwidth, drafts, latency, memory, overheads, speed
from lockstep.bench.client import BenchError
from lockstep.bench.llama_cpp import LlamaCpp
from lockstep.bench.report import Report, Table
from lockstep.bench.setting import Setting
from lockstep.bench.shapes import SHAPES
from lockstep.bench.synthetic import write_random
from model.errors import ModelError
from ranks.startup.devices import usable_cores

FORMAT = 1
SUITES: dict[str, Callable[[Setting], list[Table]]] = {
    "speed": speed.speeds,
    "sampling": speed.picking,
    "latency": latency.latencies,
    "long": speed.long_context,
    "int8": speed.int8,
    "drafts": drafts.gains,
    "drafters": drafts.break_even,
    "placement": overheads.placement,
    "overheads": overheads.overheads,
    "limit": bandwidth.against_limit,
    "prefill": bandwidth.beside_transformers,
    "memory": memory.peaks,
}


def bench(arguments: argparse.Namespace) -> int:
    try:
        with tempfile.TemporaryDirectory() as folder:
            _measure(arguments, Path(folder))
    except (BenchError, ModelError, OSError, ValueError) as error:
        print(f"lockstep bench: {error}", file=sys.stderr)
        return 1
    return 0


def _measure(arguments: argparse.Namespace, folder: Path) -> None:
    threads, model = arguments.threads or usable_cores(), arguments.model
    peer, q8_peer = peers = [
        gguf and LlamaCpp(arguments.llama_bin, gguf, threads)
        for gguf in (arguments.gguf, arguments.gguf_q8)
    ]
    # What can be refused is, before minutes are spent.
    for each in filter(None, peers):
        each.check()
    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.parent.is_dir():
            raise BenchError(f"the folder of {path} does not exist")
    draw = arguments.plot and latency.painter(arguments.plot)
    if arguments.random:
        model = str(folder)
        write_random(
            folder, SHAPES[arguments.random] | {"model_type": arguments.random}, arguments.fp8
        )

    setting = Setting(model, threads, arguments.runs, arguments.url, peer, q8_peer)
    name = arguments.url or arguments.random or model
    report = Report(FORMAT, __version__, name, threads, {})
    print("A figure with a range is the median of the runs, with the least and the most.\n")
    for suite in arguments.suite:
        with setting.stack:
            report.suites[suite] = SUITES[suite](setting)
        print(*(table.markdown() for table in report.suites[suite]), sep="\n", flush=True)
        if arguments.json:
            arguments.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    if draw:
        draw(report.suites["latency"][0])
