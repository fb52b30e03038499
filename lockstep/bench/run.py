"""`lockstep bench`: runs the suites that were asked for, and prints their tables."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from lockstep import __version__
from lockstep.bench import (
    bandwidth,
    check_cost,
    drafts,
    faults,
    front_end,
    groups,
    isolation,
    latency,
    memory,
    overheads,
    peers,
    quantized,
    receipts,
    restarts,
    resume,
    scale,
    scrape,
    speed,
    tolerances,
    trainer,
    width,
)
from lockstep.bench.client import BenchError
from lockstep.bench.context import BenchContext
from lockstep.bench.llama_cpp import IkLlamaCpp, LlamaCpp
from lockstep.bench.report import Report, Table
from lockstep.bench.shapes import SHAPES
from lockstep.bench.synthetic import write_random
from lockstep.bench.vllm import check_venv
from lockstep.config import environment_api_key
from lockstep.model.errors import ModelError
from lockstep.ranks.startup.devices import usable_cores

# The version of the JSON file's format.
FORMAT = 1
SUITES: dict[str, Callable[[BenchContext], list[Table]]] = {
    "speed": speed.speed_suite,
    "sampling": speed.sampling_suite,
    "latency": latency.latency_suite,
    "long": width.long_suite,
    "int8": speed.int8_suite,
    "drafts": drafts.drafts_suite,
    "drafters": drafts.drafters_suite,
    "placement": overheads.placement_suite,
    "overheads": overheads.overheads_suite,
    "limit": bandwidth.limit_suite,
    "prefill": bandwidth.prefill_suite,
    "memory": memory.memory_suite,
    "crosscheck": check_cost.crosscheck_suite,
    "faults": faults.faults_suite,
    "scrape": scrape.scrape_suite,
    "front-end": front_end.front_end_suite,
    "isolation": isolation.isolation_suite,
    "quantized": quantized.quantized_suite,
    "kv-cache": quantized.kv_cache_suite,
    "peers": peers.peers_suite,
    "groups": groups.groups_suite,
    "group-faults": faults.group_faults_suite,
    "model-faults": faults.model_faults_suite,
    "tolerances": tolerances.tolerances_suite,
    "scale": scale.scale_suite,
    "resume": resume.resume_suite,
    "restarts": restarts.restarts_suite,
    "weight-updates": trainer.weight_updates_suite,
    "python": trainer.python_suite,
    "receipts": receipts.receipts_suite,
    "width": width.width_suite,
}


def bench(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            _run_suites(arguments, Path(folder))
    except (BenchError, ModelError, OSError, ValueError) as error:
        print(f"lockstep bench: {error}", file=sys.stderr)
        return 1
    return 0


def _run_suites(arguments: argparse.Namespace, folder: Path) -> None:
    """Run the suites in turn. `folder` is an empty one, for the weights of `--random`."""
    threads, model = arguments.threads or usable_cores(), arguments.model
    llama_cpp, llama_cpp_q8 = (
        LlamaCpp(arguments.llama_bin, gguf, threads) if gguf and arguments.llama_bin else None
        for gguf in (arguments.gguf, arguments.gguf_q8)
    )
    ggufs = {None: arguments.gguf, "int8": arguments.gguf_q8, "int4": arguments.gguf_q4}
    ik_llama_cpp = {
        quantization: IkLlamaCpp(arguments.ik_bin, gguf, threads)
        for quantization, gguf in ggufs.items()
        if gguf and arguments.ik_bin
    }
    # Check the arguments now, before minutes are spent on measuring.
    for each in filter(None, (llama_cpp, llama_cpp_q8, *ik_llama_cpp.values())):
        each.check()
    if arguments.vllm:
        check_venv(arguments.vllm)
    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.parent.is_dir():
            raise BenchError(f"the folder of {path} does not exist")
    draw = latency.make_plotter(arguments.plot) if arguments.plot else None
    if arguments.random:
        model = str(folder)
        config = SHAPES[arguments.random] | {"model_type": arguments.random}
        write_random(folder, config, arguments.fp8)

    api_key = (arguments.api_key or environment_api_key()) if arguments.url else None
    context = BenchContext(
        model,
        threads,
        arguments.runs,
        arguments.url,
        llama_cpp,
        llama_cpp_q8,
        api_key,
        ik_llama_cpp,
        arguments.vllm,
        arguments.formats,
        arguments.packed_dir,
        arguments.contexts,
    )
    name = arguments.url or arguments.random or model
    report = Report(FORMAT, __version__, name, threads, {})
    print("A figure with a range is the median of the runs, with the least and the most.\n")
    for suite in arguments.suite:
        with context.stack:
            report.suites[suite] = SUITES[suite](context)
        print(*(table.markdown() for table in report.suites[suite]), sep="\n", flush=True)
        if arguments.json:
            arguments.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    if draw:
        draw(report.suites["latency"][0])
