"""The `scale` suite: checks the cost model on this machine, and predicts DeepSeek-V3 on GPUs."""

import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from lockstep.bench.bandwidth import BandwidthProbe
from lockstep.bench.client import STREAMS, joined_prompts
from lockstep.bench.context import BenchContext
from lockstep.bench.cost_model import CostModel, Device, Load
from lockstep.bench.host_time import HostTime, host_time
from lockstep.bench.report import Row, Table
from lockstep.bench.server import ON_CPU
from lockstep.bench.trials import Trials, interleaved
from lockstep.model.kernels.selector import choose_kernels
from lockstep.model.kernels.types import Buffer
from lockstep.model.loading import hub
from lockstep.model.quantization.formats import HostWeight

# transformers' defaults are DeepSeek-V3's sizes.
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
# docs/scale.md gives the grounds for these.
IN_ONE_HOST = Device(memory_bytes=2.5e12, flops=180e12, bus_bytes=320e9, latency=20e-6)
BETWEEN_HOSTS = IN_ONE_HOST._replace(latency=50e-6)
GPUS_PER_HOST, USABLE_GPU_BYTES = 8, 120e9
TCP_LATENCY, TCP_BYTES = 1e-3, 3e9
GPU_CONTEXT, MAX_STREAMS_PER_GROUP = 4096, 128
# The runs on this machine: ranks and groups, and then streams and their context.
LAYOUTS = ((1, 1), (2, 1), (2, 2))
WORKLOADS = ((1, 128), (STREAMS, 128), (STREAMS // 2, 1024))
SHARED_MEMORY_LATENCY = 20e-6
BUSY_SEQUENCES, BUSY_STEP_SECONDS = 256, 0.01
GEMM_ROWS, GEMM_SIZE = 256, 2048


def scale_suite(bench: BenchContext) -> list[Table]:
    folder = Path(bench.stack.enter_context(tempfile.TemporaryDirectory()))
    (folder / "config.json").write_text(json.dumps(DEEPSEEK_V3))
    deepseek = CostModel(folder)
    layers = deepseek.stored.num_layers
    tables = [_host_table(layers, bench.runs), _busy_table(layers, bench.runs)]
    return [*tables, _prediction_table(deepseek), _check_table(bench)]


def _host_table(num_layers: int, runs: int) -> Table:
    rows: list[Row] = []
    for groups in (8, 32):
        streams = groups * MAX_STREAMS_PER_GROUP
        times = [host_time(groups, groups, streams, num_layers) for _ in range(runs)]
        row: Row = {"Groups": groups, "Sequences": streams}
        for name in ("schedule", "announce", "propose", "verdict", "seconds"):
            title = "In all" if name == "seconds" else name.capitalize()
            row[f"{title}, ms"] = [1000 * getattr(each, name) for each in times]
        sizes = {"Plan, kB": times[0].plan_bytes, "Exchange, kB": times[0].exchanged_bytes}
        rows.append(row | {title: size / 1000 for title, size in sizes.items()})
    return Table("Rank 0's host time in a decoding step, simulated.", rows)


def _busy_table(num_layers: int, runs: int) -> Table:
    row: Row = {"Sequences": BUSY_SEQUENCES}
    for title, runs_ahead in (("A step ahead, %", True), ("Without, %", False)):
        arguments = 8, 8, BUSY_SEQUENCES, num_layers, BUSY_STEP_SECONDS, runs_ahead
        row[title] = [100 * BUSY_STEP_SECONDS / host_time(*arguments).seconds for _ in range(runs)]
    step = f"{1000 * BUSY_STEP_SECONDS:g} ms"
    return Table(f"The share of the time that a stand-in device is busy, at {step} a step.", [row])


def _prediction_table(model: CostModel) -> Table:
    rows: list[Row] = []
    for gpus in (8, 16, 32, 64):
        room = USABLE_GPU_BYTES - model.stored.weights(0, gpus)
        fitting = int(room // model.stored.footprint.block_bytes(GPU_CONTEXT))
        for groups in (1, gpus // 2, gpus):
            load = Load(gpus, groups, groups * min(fitting, MAX_STREAMS_PER_GROUP), GPU_CONTEXT)
            on_device = model.device_time(
                load, BETWEEN_HOSTS if gpus > GPUS_PER_HOST else IN_ONE_HOST
            )
            host = _host_seconds(
                host_time(gpus, groups, load.streams, model.stored.num_layers), gpus
            )
            row: Row = {"GPUs": gpus, "Groups": groups, "Streams": load.streams}
            for name, seconds in (on_device._asdict() | {"host": host}).items():
                row[f"{name.capitalize()}, ms"] = 1000 * seconds
            row["Tokens/s for each GPU"] = load.streams / gpus / max(sum(on_device), host)
            rows.append(row)
    return Table(f"Predictions for DeepSeek-V3 in FP8, at a context of {GPU_CONTEXT}.", rows)


def _host_seconds(measured: HostTime, gpus: int) -> float:
    """Between hosts, the plan and the cross-check also travel over TCP."""
    if gpus <= GPUS_PER_HOST:
        return measured.seconds
    sent = measured.plan_bytes + measured.exchanged_bytes
    return measured.seconds + 2 * TCP_LATENCY + sent / TCP_BYTES


def _check_table(bench: BenchContext) -> Table:
    model = CostModel(hub.fetch_config_files(bench.model))
    options = f"{ON_CPU} --speculative off --max-seq-len 2048 --max-batch-size {STREAMS}"
    clients = {
        (ranks, groups): bench.client(f"{options} --data-parallel-size {groups}", ranks)
        for ranks, groups in LAYOUTS
    }
    texts = bench.prompts(clients[LAYOUTS[0]])
    # Each workload starts one token further into the texts, so that no two share a prefix.
    prompts = {
        Load(*layout, streams, context): [
            prompt[shift:] for prompt in joined_prompts(texts, context + shift)[:streams]
        ]
        for shift, (streams, context) in enumerate(WORKLOADS)
        for layout in LAYOUTS
    }
    loads = list(prompts)
    trials: Trials = {
        ("decode", str(load)): partial(clients[load.ranks, load.groups].decode_all, prompts[load])
        for load in loads
    }
    for load in loads:  # This leaves the prompts in the prefix cache.
        clients[load.ranks, load.groups].prefill_all(prompts[load])
    trials["probe", "memory"] = BandwidthProbe(bench.threads).measure
    trials["probe", "flops"] = partial(_flops, bench.threads)
    rates = interleaved(trials, bench.runs)
    memory, flops = (statistics.median(rates["probe", name]) for name in ("memory", "flops"))

    rows: list[Row] = []
    for load in loads:
        share = memory / load.ranks
        device = Device(share, flops / load.ranks, share, SHARED_MEMORY_LATENCY)
        host = host_time(*load[:3], model.stored.num_layers, runs_ahead=False)
        predicted = load.streams / (sum(model.device_time(load, device)) + host.seconds)
        measured = rates["decode", str(load)]
        row: Row = {name.capitalize(): value for name, value in load._asdict().items()}
        row |= {"Predicted": predicted, "Measured": measured}
        rows.append(row | {"Measured over predicted": statistics.median(measured) / predicted})
    title = f"Tokens a second here, with {memory / 1e9:.1f} GB/s and {flops / 1e9:.0f} GFLOP/s."
    return Table(title, rows)


def _flops(threads: int) -> float:
    """Return the operations a second of a large bf16 product, in the quickest of a few tries."""
    ops = choose_kernels("auto", torch.device("cpu"), torch.bfloat16, threads)
    ops.reserve({Buffer("linear", GEMM_SIZE, torch.float32): GEMM_ROWS})
    weight = ops.pack(HostWeight.plain(torch.rand(GEMM_SIZE, GEMM_SIZE).bfloat16()))
    rows, seconds = torch.rand(GEMM_ROWS, GEMM_SIZE).bfloat16(), []
    for _ in range(9):
        began = time.perf_counter()
        ops.linear(rows, weight)
        seconds.append(time.perf_counter() - began)
    return 2 * GEMM_ROWS * GEMM_SIZE**2 / min(seconds)
