"""The `scale` suite: checks the cost model on this machine, and predicts DeepSeek-V3 on GPUs."""

import json
import statistics
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import torch

from lockstep.bench.bandwidth import BandwidthProbe
from lockstep.bench.client import STREAMS, Client, joined_prompts
from lockstep.bench.context import BenchContext
from lockstep.bench.host_time import host_time
from lockstep.bench.report import Row, Table
from lockstep.bench.server import ON_CPU
from lockstep.bench.trials import Trials, interleaved
from lockstep.check.timing import HEADS, attention_rate, device_seconds
from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.model.evidence.tables import with_known_answers
from lockstep.model.kernels.selector import choose_kernels
from lockstep.model.kernels.types import Alarm, Buffer
from lockstep.model.loading import hub
from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.config import choose_dtype, read_config
from lockstep.model.loading.dry_run import ModelSizer
from lockstep.model.quantization.formats import HostWeight
from lockstep.ranks.cost.devices import (
    CARDS,
    CPU_KERNEL_SECONDS,
    GPUS_PER_HOST,
    SHARED_MEMORY_SECONDS,
    Device,
)
from lockstep.ranks.cost.layouts import rank_layouts
from lockstep.ranks.cost.model import Load, combined_bytes, device_time
from lockstep.ranks.options import Options
from lockstep.ranks.preflight.available import empty_gpu
from lockstep.ranks.preflight.inputs import PlanInputs
from lockstep.ranks.preflight.planner import USEFUL_SEQ_LEN
from lockstep.ranks.preflight.units import MIB

# transformers' defaults are DeepSeek-V3's sizes.
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
GPUS, CARD = (8, 16, 32, 64), "H200"
MAX_STREAMS_PER_GROUP = 128
# The runs on this machine: ranks and groups, and then streams and their context.
LAYOUTS = ((1, 1), (2, 1), (2, 2))
WORKLOADS = ((1, 128), (STREAMS, 128), (STREAMS // 2, 1024))
BUSY_SEQUENCES, BUSY_STEP_SECONDS = 256, 0.01
GEMM_ROWS, GEMM_SIZE, ATTENDING_SEQUENCES = 256, 2048, 8


def scale_suite(bench: BenchContext) -> list[Table]:
    folder = Path(bench.stack.enter_context(tempfile.TemporaryDirectory()))
    (folder / "config.json").write_text(json.dumps(DEEPSEEK_V3))
    deepseek = sizer_of(folder, "triton")
    layers = deepseek().num_layers
    tables = [_host_table(layers, bench.runs), _busy_table(layers, bench.runs)]
    return [*tables, prediction_table(deepseek), _check_table(bench)]


def sizer_of(folder: Path, back_end: str) -> ModelSizer:
    """It needs only the folder's config.json."""
    config = read_config(folder, 1)
    return ModelSizer(folder, config, back_end, choose_dtype("auto", config), BuildOptions())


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


def prediction_table(sizer: ModelSizer) -> Table:
    """Predict the fastest layout of each number of GPUs, by default and with the plainest step."""
    rows: list[Row] = []
    for gpus, (way, halves) in product(GPUS, (("auto", None), ("all-reduce", False))):
        options = Options(
            speculative="off", max_batch_size=MAX_STREAMS_PER_GROUP, max_seq_len=USEFUL_SEQ_LEN,
            expert_return=way, enable_dbo=halves,
        )  # fmt: skip
        inputs = PlanInputs(sizer, options, (empty_gpu(CARDS[CARD].mib * MIB),) * gpus)
        plan, _, full = rank_layouts(inputs, CARDS[CARD].device(GPUS_PER_HOST))[0]
        load, on_device, on_host = full
        row: Row = {"GPUs": gpus, "Groups": load.groups.num_groups, "Streams": load.streams}
        row["Return"] = "routed" if load.routed_return else "sums"
        row["Halves"] = "yes" if load.in_halves else "no"
        row["Combine, kB a token and layer"] = combined_bytes(plan.sizes.inputs.model, load) / 1000
        for name, seconds in (on_device._asdict() | {"host": on_host}).items():
            row[f"{name.capitalize()}, ms"] = 1000 * seconds
        rows.append(row | {"Tokens/s for each GPU": full.tokens_per_second / gpus})
    title = f"Predictions for DeepSeek-V3 in FP8 on {CARD}s, at a context of {USEFUL_SEQ_LEN}."
    return Table(title, rows)


def _check_table(bench: BenchContext) -> Table:
    sizer = sizer_of(hub.fetch_config_files(bench.model), "native")
    options = f"{ON_CPU} --speculative off --max-seq-len 2048 --max-batch-size {STREAMS}"
    clients = {
        (ranks, groups): bench.client(f"{options} --data-parallel-size {groups}", ranks)
        for ranks, groups in LAYOUTS
    }
    texts = bench.prompts(clients[LAYOUTS[0]])
    # Each workload starts one token further into the texts, so that no two share a prefix.
    prompts = {
        Load(AttentionGroups.of(*layout), streams, context): [
            prompt[shift:] for prompt in joined_prompts(texts, context + shift)[:streams]
        ]
        for shift, (streams, context) in enumerate(WORKLOADS)
        for layout in LAYOUTS
    }
    loads = list(prompts)

    def client_for(load: Load) -> Client:
        return clients[load.ranks, load.groups.num_groups]

    trials: Trials = {
        ("decode", str(load)): partial(client_for(load).decode_all, prompts[load]) for load in loads
    }
    for load in loads:  # This leaves the prompts in the prefix cache.
        client_for(load).prefill_all(prompts[load])
    trials["probe", "memory"] = BandwidthProbe(bench.threads).measure
    trials["probe", "flops"] = partial(_gemm_flops, bench.threads)
    trials["probe", "attention"] = partial(_attention_flops, bench.threads)
    rates = interleaved(trials, bench.runs)
    probed = [statistics.median(rates["probe", name]) for name in ("memory", "flops", "attention")]

    rows: list[Row] = []
    for load in loads:
        memory, flops, attention = (each / load.ranks for each in probed)
        device = Device(
            memory, flops, attention, False, CPU_KERNEL_SECONDS, memory, SHARED_MEMORY_SECONDS
        )
        model, groups = sizer(load.groups.tp_size), load.groups.num_groups
        host = host_time(load.ranks, groups, load.streams, model.num_layers, runs_ahead=False)
        predicted = load.streams / (sum(device_time(model, load, device)) + host.seconds)
        measured = rates["decode", str(load)]
        row: Row = {"Ranks": load.ranks, "Groups": groups, "Streams": load.streams}
        row |= {"Context": load.context, "Predicted": predicted, "Measured": measured}
        rows.append(row | {"Measured over predicted": statistics.median(measured) / predicted})
    title = "Tokens a second here, with {:.1f} GB/s, {:.0f} GFLOP/s, and {:.0f} in attention."
    return Table(title.format(*(each / 1e9 for each in probed)), rows)


def _gemm_flops(threads: int) -> float:
    """Return the operations a second of a large bf16 product with its checks."""
    ops = choose_kernels("auto", torch.device("cpu"), torch.bfloat16, threads)
    ops.reserve({Buffer("linear", GEMM_SIZE, torch.float32): GEMM_ROWS})
    weight = ops.pack(HostWeight.plain(torch.randn(GEMM_SIZE, GEMM_SIZE).bfloat16()))
    alarm, rows = _alarm(), torch.randn(GEMM_ROWS, GEMM_SIZE).bfloat16()
    weight = with_known_answers(weight, ops, alarm.rows[0], alarm)
    seconds = device_seconds(ops.device, partial(ops.linear, rows, weight))
    return 2 * GEMM_ROWS * GEMM_SIZE**2 / seconds


def _attention_flops(threads: int) -> float:
    """Return those of attention in decoding, whose reads they include."""
    ops = choose_kernels("auto", torch.device("cpu"), torch.bfloat16, threads)
    flops_per_byte = HEADS.num_heads / HEADS.num_kv_heads
    return flops_per_byte * attention_rate(ops, ATTENDING_SEQUENCES, _alarm())


def _alarm() -> Alarm:
    return Alarm.at(torch.zeros(GEMM_ROWS, 1, dtype=torch.int64), 1)
