"""Runs each operation of a back end on seeded random inputs, at sizes that fit no tile exactly.

A function that takes `rows` runs on that slice of a fixed batch of 250 rows.
"""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from lockstep.model.evidence.tables import with_known_answers
from lockstep.model.kernels.kv_cache import to_cache
from lockstep.model.kernels.types import (
    SWIGLU,
    Alarm,
    AlarmWord,
    AttentionConfig,
    Norm,
    Rotary,
    Routing,
    RowScale,
)
from lockstep.model.layers.attention import Attention
from lockstep.model.layers.base import Pools
from lockstep.model.quantization.formats import FP4, FP8, INT8, HostWeight, WeightFormat
from lockstep.model.quantization.rounding import quantize
from lockstep.ranks.runner.block_tables import BlockTables
from lockstep.ranks.runner.inputs import GroupShape, Layout
from lockstep.ranks.runner.slot_table import Rows
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.request import SamplingParams
from lockstep.scheduler.step_plan import ARMED, DECODING, SAMPLES, Entries, SlotStart, StepPlan
from tests.support.weight_formats import random_weight


def normal(*shape, seed=0, scale=1.0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale


def host_weight(values, format_code=0, group=32):
    """Return `values` as a weight whose values have the type with that code, or in that format.

    Any but a plain or int8 weight only has random values and scales of about the same magnitude.
    """
    if isinstance(format_code, WeightFormat):
        return random_weight(*values.shape, format_code, float(values.std()))
    if not format_code:
        return HostWeight.plain(values)
    if format_code == INT8.values.code:
        return quantize(HostWeight.plain(values), INT8)
    base = {each.values.code: each for each in (FP8, FP4)}[format_code]
    return random_weight(*values.shape, base.with_group_size(group), float(values.std()))


def entry(start, tokens, blocks, block_size, drafts=(), **changes):
    """Return one sequence of a hand-made step, with its whole block table."""
    fields = {
        "slot": 0, "starts_slot": True, "decoding": False, "start": start, "tokens": list(tokens),
        "drafts": list(drafts), "next_prompt_token": None, "blocks": list(blocks), "armed": True,
        "num_to_propose": 0, "initial_state": 0, "snapshot_writes": [], "params": SamplingParams(),
        "capacity": len(blocks) * block_size,
    }  # fmt: skip
    return SimpleNamespace(**fields | changes)


def rows_of(entries, slots_per_group, step=1):
    """Return a step with these entries, as a slot table that knows all their tokens would."""

    def packed(values):
        return np.array(values, np.int32).tobytes()

    columns = [
        Entries(
            e.slot, 1, e.start, e.capacity, len(e.tokens), len(e.drafts), e.num_to_propose,
            SAMPLES if e.next_prompt_token is None else e.next_prompt_token,
            DECODING * e.decoding + ARMED * e.armed,
        )
        for e in entries
    ]  # fmt: skip
    plan = StepPlan(
        step,
        packed(np.transpose(columns)),
        slots_per_group,
        new_blocks=packed([(e.slot, *each) for e in entries for each in enumerate(e.blocks)]),
        starts={
            e.slot: SlotStart("r", e.initial_state, e.params) for e in entries if e.starts_slot
        },
        snapshot_writes={e.slot: e.snapshot_writes for e in entries},
    )
    tokens = np.array([token for e in entries for token in e.tokens + e.drafts], np.int32)
    no, zeros = np.zeros(len(entries), bool), np.zeros(len(entries), np.int32)
    return Rows(
        plan, np.full(len(entries), "r"), no, zeros - 1, zeros, plan.entries.start, tokens, no
    )


def batch_of(ops, entries, block_size=16, states=None, step=1):
    """Return the batch for some entries. Those that share a slot must share its blocks."""
    slots, length = max(e.slot for e in entries) + 1, max(e.capacity for e in entries)
    config = SchedulerConfig(10**6, length, slots, 256, 256, block_size, 0, state_layout=states)
    rows, tables = rows_of(entries, slots, step), BlockTables(config, 0, ops.device)
    inputs = Layout(rows, GroupShape.of(rows.plan, 1), config, 0, tables).host_batch()
    depths = max(len(e.drafts) for e in entries), max(e.num_to_propose for e in entries)
    return inputs.view(inputs.flat.to(ops.device), *depths)


def metadata_of(ops, count, masked=()):
    """Return the metadata of one sequence of `count` rows, with the `masked` ones masked."""
    metadata = batch_of(ops, [entry(0, [0] * count, range(64), 16)]).metadata
    metadata.positions[list(masked)] = -1
    return metadata


def linear(ops, rows, out_features=150, in_features=74, formats=(0,)):
    """Run a weight that has one part in each of `formats`."""
    parts = [
        host_weight(
            normal(out_features, in_features, seed=seed, scale=in_features**-0.5), format_code
        )
        for seed, format_code in enumerate(formats, 1)
    ]
    weight = ops.pack(*parts, bias=normal(out_features * len(parts), seed=2))
    return ops.linear(normal(250, in_features)[rows].to(ops.device, ops.dtype), weight)


def gate_up(ops, rows, out_features=45, in_features=74, format_code=0, activation=SWIGLU):
    values = normal(1 + activation.gated, out_features, in_features, seed=1)
    values *= in_features**-0.5
    weights = [host_weight(each, format_code, 64) for each in values]
    x = normal(250, in_features)[rows].to(ops.device, ops.dtype)
    return ops.gate_up(x, ops.pack_gate_up(weights, activation))


def batched_gemm(ops, rows, format_code=0):
    weight = ops.pack_batched(
        [host_weight(w, format_code) for w in normal(3, 70, 38, seed=1, scale=0.2)]
    )
    x = normal(250, 3, 38)[rows].to(ops.device, ops.dtype)
    out = x.new_zeros(len(x), 3, 75)
    ops.batched_gemm(out[..., :70], x, weight)
    return out


def add_norm(ops, rows, delta_dtype=torch.float32, hidden_size=74):
    residual = normal(250, hidden_size)[rows].to(ops.device)
    delta = normal(250, hidden_size, seed=1)[rows].to(ops.device, delta_dtype)
    out = ops.add_norm(residual, delta, 0.3, Norm(normal(hidden_size, seed=2).to(ops.device), 1e-5))
    return torch.cat([out.float(), residual], 1)


def experts(
    ops,
    rows,
    shard=range(7),
    hidden_size=70,
    intermediate_size=38,
    formats=(0, 0, 0),
    activation=SWIGLU,
    biases=False,
):
    def read(expert):
        gate, up = normal(2, intermediate_size, hidden_size, seed=expert, scale=hidden_size**-0.5)
        down = normal(
            hidden_size, intermediate_size, seed=100 + expert, scale=intermediate_size**-0.5
        )
        return list(map(host_weight, (gate, up, down), formats))[not activation.gated :]

    def read_biases(expert):
        return [*normal(2, intermediate_size, seed=expert), normal(hidden_size, seed=expert)]

    ids = normal(250, 7, seed=1).topk(3).indices.int()
    ids[5] = -1
    routing_weights = normal(250, 3, seed=2).abs()
    x = normal(250, hidden_size)[rows].to(ops.device, ops.dtype)
    packed = ops.pack_experts(shard, read, activation, read_biases if biases else None)
    return ops.experts(x, ids[rows].to(ops.device), routing_weights[rows].to(ops.device), packed)


def route(ops, count, experts=12, sigmoid=False, hashed=False, **settings):
    bias = normal(experts, seed=1, scale=0.2).to(ops.device) if sigmoid else None
    logits = normal(count, experts)
    logits[1] = 0.5
    metadata = metadata_of(ops, count, masked=[2])
    if hashed:
        metadata.tokens.copy_(torch.arange(count) % 5)
        table = normal(5, experts).topk(3).indices
        settings["hash_table"] = ops.pack_routing_table("table", table, experts)
    return ops.route(logits.to(ops.device), metadata, Routing(3, bias, **settings))


def rotary(dim, theta):
    return Rotary(tuple((theta ** -(torch.arange(0, dim, 2) / dim)).tolist()))


ATTENTION_CONFIGS = [
    AttentionConfig(num_heads=6, num_kv_heads=2, head_dim=24, rotary=rotary(12, 1e4), scale=0.3),
    AttentionConfig(num_heads=2, num_kv_heads=2, head_dim=80, rotary=rotary(80, 1e6), scale=0.1),
    AttentionConfig(num_heads=12, num_kv_heads=1, head_dim=128, rotary=rotary(64, 1e6), scale=0.1),
    AttentionConfig(num_heads=2, num_kv_heads=1, head_dim=16, rotary=Rotary(), scale=0.2),
]
WINDOWED = replace(ATTENTION_CONFIGS[0], window=21)


def attention(
    ops,
    heads,
    block_size,
    chunk,
    lengths=(35, 1, 19),
    infinite_value_in_row=None,
    sinks=False,
    cache_scales=(1.0, 1.0),
):
    """Prefill some sequences, `chunk` rows a step, and return their outputs end to end.

    The blocks are shuffled and the cache starts as NaN, so that a read of a wrong slot shows.
    """
    blocks = random.Random(0).sample(range(300), 300)
    norms = None
    if heads.rotary_dim < heads.head_dim:
        norms = tuple(Norm(normal(heads.head_dim, seed=n).to(ops.device), 1e-5) for n in (1, 2))
    layer = Attention(ops, heads, None, None, norms, cache_scales=cache_scales)
    sinks = ops.pack_floats(normal(heads.num_heads, scale=2)) if sinks else None
    layer.allocate(Pools(len(blocks), block_size, positions=max(lengths)))
    for pages in (layer.cache.keys, layer.cache.values):
        pages.fill_(to_cache(torch.tensor(torch.nan), pages.dtype))
    width = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
    inputs = [normal(length, width, seed=length) for length in lengths]
    if infinite_value_in_row:
        inputs[0][infinite_value_in_row, -1] = torch.inf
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
        metadata = batch_of(ops, entries, block_size).metadata
        qkv = torch.cat(list(parts.values())).to(ops.device)
        q = ops.store_kv(qkv, metadata, heads, norms, layer.cache)
        out = ops.attend(q, metadata, heads, layer.cache, sinks).clone()
        for i, part in zip(parts, out.split([len(x) for x in parts.values()]), strict=True):
            outputs[i].append(part)
    return torch.cat([part for parts in outputs for part in parts])


def attend_to_one_key(ops, values):
    """Return the outputs for a first token, whose values are [heads, head_dim]."""
    heads = AttentionConfig(len(values), len(values), values.shape[1], Rotary(), scale=1.0)
    layer, metadata = Attention(ops, heads, None, None, None), metadata_of(ops, 1)
    layer.allocate(Pools(64, 16, positions=16))
    qkv = torch.cat([0 * values, 0 * values, values]).view(1, -1).to(ops.device)
    q = ops.store_kv(qkv, metadata, heads, None, layer.cache)
    return ops.attend(q, metadata, heads, layer.cache).view_as(values)


def sigmoid_gate(ops, rows, num_gates=74):
    x = normal(250, 74)[rows].to(ops.device, ops.dtype)
    return ops.sigmoid_gate(x, normal(250, num_gates, seed=1, scale=3)[rows].to(ops.device))


def scale_columns(ops, rows):
    x, positions = normal(250, 75)[rows].to(ops.device), (torch.arange(250) * 97 - 1)[rows]
    ops.scale_columns(x, range(7, 70), positions.int().to(ops.device), RowScale(0.7, 0.1, 150))
    return x


def gated_norm(ops, rows, gate_first=False, silu=True):
    x, row = (normal(250, width, seed=width)[rows].to(ops.device) for width in (75, 101))
    norm = Norm(normal(75, seed=2).to(ops.device), 1e-5)
    return ops.gated_norm(x, row, norm, 25, gate_first, silu)


def new_alarm(ops, rows=128):
    return Alarm.at(torch.zeros(rows, 1, dtype=torch.int64, device=ops.device), 5)


def with_checks(ops, weight, wrong=None):
    """Return the weight with known answers, and by default with a flag for each matrix."""
    if wrong is None:
        wrong = torch.zeros(weight.data.shape[:-2].numel(), dtype=torch.int64, device=ops.device)
    return with_known_answers(weight, ops, wrong, new_alarm(ops, 1024))


def alarmed(alarm):
    """Return the rows for which it has been raised, and reset it."""
    rows = alarm.rows[:, 0].nonzero()[:, 0].tolist()
    alarm.rows.zero_()
    return rows


def recomputed(alarm):
    return int(alarm.words[AlarmWord.RECOMPUTED])
