"""Random inputs for every kernel, at sizes that fit no tile."""

import math
import random

import torch

from model.kernels.types import (
    AttentionConfig,
    Norm,
    PackedWeight,
    RecurrentWeights,
    Rotary,
    Routing,
)
from model.layers.attention import Attention
from model.layers.base import Pools
from model.layers.recurrent import Recurrent
from model.quantization.formats import INT8, HostWeight, WeightFormat
from ranks.runner.block_tables import BlockTables
from ranks.runner.inputs import prepare_inputs
from scheduler.cache.block_table import BlockTable, extend
from scheduler.config import StateLayout
from scheduler.step_plan import ScheduledSequence, StepPlan


def normal(*shape, seed=0, scale=1.0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale


def stored(values, bits=0, group=32):
    """With `bits`, random codes and scales that give values of about that size."""
    if not bits:
        return HostWeight.plain(values)
    if bits == INT8.code:
        return HostWeight.plain(values).to_int8()
    (outputs, inputs), size = values.shape, float(values.std())
    spread = normal(outputs, -(-inputs // group), seed=inputs).sigmoid() * 4
    if bits == 8:
        codes = (values / size * 3).pow(3).clamp(-448, 448).to(torch.float8_e4m3fn)
        return HostWeight.quantized(codes, spread * size / 200, WeightFormat(8, group))
    codes = values.contiguous().view(torch.uint8)[:, 1::8]
    return HostWeight.quantized(
        codes, (spread + 124 + math.log2(size)).byte(), WeightFormat(4, group)
    )


def entry(start, tokens, blocks, block_size, drafts=(), **changes):
    table = BlockTable(block_size, list(blocks), start)
    fields = {
        "request_id": "r", "admission": 1, "slot": 0, "starts_slot": True, "decoding": False,
        "start": start, "tokens": list(tokens), "drafts": list(drafts), "next_prompt_token": None,
        "new_blocks": list(blocks), "writes": extend(table, [*tokens, *drafts], 10**6, 256),
        "armed": True, "num_to_propose": 0,
    }  # fmt: skip
    return ScheduledSequence(**fields | changes)


def batch_of(ops, entries, block_size=16, states=None, step=1):
    """Each entry has its whole block table in `new_blocks`, and a slot of its own."""
    num_slots = max(entry.slot for entry in entries) + 1
    tables = BlockTables(num_slots, max(len(entry.new_blocks) for entry in entries), ops.device)
    return prepare_inputs(StepPlan(step, entries), tables, block_size, states).to_device()


def rows_of(ops, count, masked=()):
    rows = batch_of(ops, [entry(0, [0] * count, range(64), 16)]).metadata
    rows.positions[list(masked)] = -1
    return rows


def linear(ops, rows, outputs=150, inputs=74, formats=(0,)):
    """A part in each of the formats."""
    parts = [
        stored(normal(outputs, inputs, seed=seed, scale=inputs**-0.5), bits)
        for seed, bits in enumerate(formats, 1)
    ]
    matrix = ops.pack(*parts, bias=normal(outputs * len(parts), seed=2))
    return ops.linear(normal(250, inputs)[rows].to(ops.device, ops.dtype), matrix)


def gated(ops, rows, outputs=45, inputs=74, bits=0, limit=math.inf):
    gate, up = (stored(w, bits, 64) for w in normal(2, outputs, inputs, seed=1, scale=inputs**-0.5))
    x = normal(250, inputs)[rows].to(ops.device, ops.dtype)
    return ops.swiglu(x, ops.pack_swiglu(gate, up, limit))


def diagonal(ops, rows, bits=0):
    matrix = ops.pack_batched([stored(w, bits) for w in normal(3, 70, 38, seed=1, scale=0.2)])
    x = normal(250, 3, 38)[rows].to(ops.device, ops.dtype)
    out = x.new_zeros(len(x), 3, 75)
    ops.batched_gemm(out[..., :70], x, matrix)
    return out


def add_norm(ops, rows, wide=False, width=74):
    stream = normal(250, width)[rows].to(ops.device)
    delta = normal(250, width, seed=1)[rows].to(
        ops.device, torch.float64 if wide else torch.float32
    )
    out = ops.add_norm(stream, delta, 0.3, Norm(normal(width, seed=2).to(ops.device), 1e-5))
    return torch.cat([out.float(), stream], 1)


def experts(ops, rows, held=range(7), width=70, inner=38, formats=(0, 0, 0), limit=math.inf):
    def read(expert):
        gate, up = normal(2, inner, width, seed=expert, scale=width**-0.5)
        down = normal(width, inner, seed=100 + expert, scale=inner**-0.5)
        return list(map(stored, (gate, up, down), formats))

    ids = normal(250, 7, seed=1).topk(3).indices.int()
    ids[5] = -1
    shares = normal(250, 3, seed=2).abs()
    x = normal(250, width)[rows].to(ops.device, ops.dtype)
    packed = ops.pack_experts(held, read, limit)
    return ops.experts(x, ids[rows].to(ops.device), shares[rows].to(ops.device), packed)


def route(ops, count, experts=12, sigmoid=False, hashed=False, **settings):
    bias = normal(experts, seed=1, scale=0.2).to(ops.device) if sigmoid else None
    logits = normal(count, experts)
    logits[1] = 0.5
    rows = rows_of(ops, count, masked=[2])
    if hashed:
        rows.tokens.copy_(torch.arange(count) % 5)
        settings["hash_table"] = ops.pack_routing_table(
            "table", normal(5, experts).topk(3).indices, experts
        )
    return ops.route(logits.to(ops.device), rows, Routing(3, bias, **settings))


def rotary(dim, theta):
    return Rotary(tuple((theta ** -(torch.arange(0, dim, 2) / dim)).tolist()))


HEADS = [
    AttentionConfig(num_heads=6, num_kv_heads=2, head_dim=24, rotary=rotary(12, 1e4), scale=0.3),
    AttentionConfig(num_heads=2, num_kv_heads=2, head_dim=80, rotary=rotary(80, 1e6), scale=0.1),
    AttentionConfig(num_heads=12, num_kv_heads=1, head_dim=128, rotary=rotary(64, 1e6), scale=0.1),
    AttentionConfig(num_heads=2, num_kv_heads=1, head_dim=16, rotary=Rotary(), scale=0.2),
]


def attention(ops, heads, block_size, chunk, lengths=(35, 1, 19)):
    """Each sequence's output rows, prefilled `chunk` rows a step into shuffled, poisoned blocks."""
    blocks = random.Random(0).sample(range(300), 300)
    norms = None
    if heads.rotary_dim < heads.head_dim:
        norms = tuple(Norm(normal(heads.head_dim, seed=n).to(ops.device), 1e-5) for n in (1, 2))
    layer = Attention(ops, heads, None, None, norms)
    layer.allocate(Pools(len(blocks), block_size, positions=max(lengths)))
    layer.cache.keys.fill_(torch.nan)
    layer.cache.values.fill_(torch.nan)
    width = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
    inputs = [normal(length, width, seed=length) for length in lengths]
    outputs = [[] for _ in lengths]
    for start in range(0, max(lengths), chunk):
        parts = {i: x[start : start + chunk] for i, x in enumerate(inputs) if len(x) > start}
        entries = [
            entry(
                start,
                [0] * len(x),
                blocks[i::3][: -(-lengths[i] // block_size)],
                block_size,
                slot=i,
            )
            for i, x in parts.items()
        ]
        rows = batch_of(ops, entries, block_size).metadata
        qkv = torch.cat(list(parts.values())).to(ops.device)
        q = ops.store_kv(qkv, rows, heads, norms, layer.cache)
        out = ops.attend(q, rows, heads, layer.cache).clone()
        for i, part in zip(parts, out.split([len(x) for x in parts.values()]), strict=True):
            outputs[i].append(part)
    return torch.cat([part for parts in outputs for part in parts])


def gate(ops, rows, count=74):
    x = normal(250, 74)[rows].to(ops.device, ops.dtype)
    return ops.sigmoid_gate(x, normal(250, count, seed=1, scale=3)[rows].to(ops.device))


def gated_norm(ops, rows, gate_first=False):
    x, row = (normal(250, width, seed=width)[rows].to(ops.device) for width in (75, 101))
    return ops.gated_norm(x, row, Norm(normal(75, seed=2).to(ops.device), 1e-5), 25, gate_first)


def recur(ops, mamba, chunk, halved, sizes, length=19):
    """A prompt in chunks, beside a sequence that decodes: its outputs, and one more."""
    key_heads, key_dim, heads, value_dim = sizes
    channels = 2 * key_heads * key_dim + heads * value_dim
    width = channels + 2 * heads + 3

    def weight(*shape, seed):
        return ops.pack_floats(normal(*shape, seed=seed, scale=0.5))

    bias, skip = (weight(channels, seed=2), weight(heads, seed=3)) if mamba else (None, None)
    taps, decay = weight(4, channels, seed=1), -weight(heads, seed=4).abs()
    layer = RecurrentWeights(*sizes, taps, bias, decay, weight(heads, seed=5), skip)
    layout = StateLayout(slots=2, fp16_state=halved)
    mixer = Recurrent(ops, PackedWeight(None, width, 0), layer, None, 0, None)
    dtype = torch.float16 if halved else torch.float32
    mixer.allocate(Pools(0, 0, 0, states=layout.count, h_dtype=dtype))
    mixer.states.h[:2] = mixer.states.conv_state[:2] = torch.nan
    inputs, outputs = normal(length, width, seed=6), []
    for step, start in enumerate(range(0, length, chunk)):
        x, common = (
            inputs[start : start + chunk],
            {"starts_slot": not start, "initial_state": layout.zero_state},
        )
        following = None if start + chunk >= length else 0
        entries = [
            entry(step, [0], range(9), 16, decoding=True, **common),
            entry(start, [0] * len(x), range(9), 16, slot=1, next_prompt_token=following, **common),
        ]
        scan = batch_of(ops, entries, states=layout, step=step).metadata.recurrent
        x = torch.cat([normal(1, width, seed=step), x]).to(ops.device)
        outputs.append(ops.recurrent_scan(x, scan, layer, mixer.states)[1:].clone())
    # The order within a state is the back end's, so one more row reads it.
    scan = batch_of(
        ops, [entry(0, [0], [0], 16, slot=1, starts_slot=False, decoding=True)], states=layout
    )
    outputs.append(
        ops.recurrent_scan(inputs[:1].to(ops.device), scan.metadata.recurrent, layer, mixer.states)
    )
    return torch.cat(outputs)
