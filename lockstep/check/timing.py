"""Times the kernels that take most of a step, beside what the device can do."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from lockstep.collectives.group import Group
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import Alarm, AttentionConfig, Buffer, PackedWeight, Rotary
from lockstep.model.layers.attention import Attention
from lockstep.model.layers.base import Pools
from lockstep.model.quantization.formats import FP8, HostWeight
from lockstep.ranks.runner.block_tables import BlockTables
from lockstep.ranks.runner.inputs import GroupShape, Layout
from lockstep.ranks.runner.slot_table import SlotTable
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.plan_builder import PlanBuilder
from lockstep.scheduler.step_plan import ARMED, SAMPLES, SlotStart

WIDTH, CONTEXT, BLOCK_SIZE = 4096, 4096, 16
HEADS = AttentionConfig(32, 4, 128, Rotary(), scale=0.1)


class Sizes(NamedTuple):
    """What is read is several times as large as the device's caches."""

    squares: int  # A weight is this many squares of WIDTH.
    prefill_rows: int
    sequences: int
    large_sum_bytes: int


SIZES = {"cpu": Sizes(8, 64, 24, 4 << 20), "cuda": Sizes(32, 2048, 128, 256 << 20)}


class Rate(NamedTuple):
    work: str
    per_second: float
    unit: str  # B or FLOP
    limit: float | None = None
    limit_name: str = ""


def device_seconds(device: torch.device, work: Callable[[], object], repeats: int = 20) -> float:
    """Time work on a device. On a GPU it runs as a graph, so that launches are not counted."""
    work()
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        return (time.perf_counter() - began) / repeats
    torch.cuda.synchronize(device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(repeats):
            work()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000 / repeats


def read_rate(device: torch.device) -> float:
    """Measure the memory's bytes a second: the better of a plain read and a copy."""
    source = torch.ones(SIZES[device.type].squares * WIDTH**2 // 2, device=device)
    target = torch.empty_like(source)
    copy_seconds = device_seconds(device, lambda: target.copy_(source), 4)
    return source.nbytes / min(device_seconds(device, source.sum, 4), copy_seconds / 2)


def kernel_rates(ops: Kernels) -> list[Rate]:
    device, sizes, read = ops.device, SIZES[ops.device.type], read_rate(ops.device)
    square = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))
    x = square[: sizes.prefill_rows].to(device, ops.dtype)

    def seconds(weight: PackedWeight, rows: int) -> float:
        ops.reserve({Buffer("linear", weight.out_features, torch.float32): rows})
        return device_seconds(device, lambda: ops.linear(x[:rows], weight), 4)

    def streaming(name: str, part: HostWeight) -> Rate:
        weight = ops.pack(*[part] * sizes.squares)
        rate = weight.data.nbytes / seconds(weight, 1)
        return Rate(f"GEMM of one row, {name}", rate, "B", read, "a plain read")

    plain, scales = HostWeight.plain(square.to(ops.dtype)), torch.ones(WIDTH, FP8.num_groups(WIDTH))
    # torch multiplies bfloat16 slowly on most CPUs, so there it gets float32.
    theirs = square.to(device, ops.dtype if device.type == "cuda" else torch.float32)
    flops, rows = 2 * len(x) * WIDTH**2, theirs[: len(x)].clone()
    best = flops / device_seconds(device, lambda: rows @ theirs.T, 4)
    return [
        streaming("bf16", plain),
        streaming("FP8", HostWeight.quantized(square.to(torch.float8_e4m3fn), scales, FP8)),
        Rate(
            f"GEMM of {len(x)} rows",
            flops / seconds(ops.pack(plain), len(x)),
            "FLOP",
            best,
            "torch's",
        ),
        Rate(
            "Attention in decoding",
            attention_rate(ops, sizes.sequences),
            "B",
            read,
            "a plain read",
        ),
    ]


def attention_rate(ops: Kernels, sequences: int, alarm: Alarm | None = None) -> float:
    """Return the bytes of cache that attention with HEADS reads in a second of decoding."""
    blocks = CONTEXT // BLOCK_SIZE
    unused: Any = None  # It only makes the cache.
    layer = Attention(ops, HEADS, unused, unused, None)
    layer.allocate(Pools(sequences * blocks, BLOCK_SIZE, CONTEXT))
    ops.reserve({Buffer("attention", HEADS.num_heads * HEADS.head_dim, ops.dtype): sequences})
    cache = layer.cache
    config = SchedulerConfig(1, CONTEXT, sequences, sequences, sequences, BLOCK_SIZE, blocks)
    builder, tables = PlanBuilder(sequences, 1, BLOCK_SIZE), BlockTables(config, 0, ops.device)
    for slot in range(sequences):
        builder.start_slot(slot, SlotStart(""), admission=0, position=CONTEXT - 1)
        builder.send_blocks(slot, list(range(slot * blocks, (slot + 1) * blocks)))
        builder.add_chunk(slot, [0], SAMPLES, 0, ARMED)
    rows = SlotTable(config).begin(builder.build(0))
    inputs = Layout(rows, GroupShape.of(rows.plan, 1), config, 0, tables).host_batch()
    metadata = inputs.view(inputs.flat.to(ops.device), 0, 0).metadata
    width = (HEADS.num_heads + 2 * HEADS.num_kv_heads) * HEADS.head_dim
    read = cache.keys.fill_(0.1).nbytes + cache.values.fill_(0.1).nbytes
    q = ops.store_kv(torch.ones(sequences, width, device=ops.device), metadata, HEADS, None, cache)
    attend = partial(ops.attend, q, metadata, HEADS, cache, alarm=alarm)
    return read / device_seconds(ops.device, attend, 4)


def collective_times(group: Group, device: torch.device) -> tuple[float, Rate]:
    """Return the seconds of a sum of one row, and the bus bandwidth of a large one."""
    size, ranks = SIZES[device.type].large_sum_bytes, group.world_size
    large = torch.zeros(size // 8, dtype=torch.float64, device=device)
    latency = device_seconds(device, lambda: group.all_reduce(large[:WIDTH]))
    rate = size * 2 * (ranks - 1) / ranks / device_seconds(device, lambda: group.all_reduce(large))
    work, limit = f"Sum of {size >> 20} MiB over the ranks", None
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        with contextlib.suppress(RuntimeError):  # A GPU in exclusive mode takes one process.
            limit = _link_rate(large)
    return latency, Rate(work, rate, "B", limit, "a copy to the next GPU")


def _link_rate(source: torch.Tensor) -> float:
    following = (source.device.index + 1) % torch.cuda.device_count()
    target, times = source.to(following), []
    for _ in range(4):
        began = time.perf_counter()
        target.copy_(source)
        torch.cuda.synchronize(following)
        times.append(time.perf_counter() - began)
    return source.nbytes / min(times)
