"""Predicts the time of a decoding step from a model's counted bytes, operations and launches.

The streams are greedy, have no drafts, and choose their experts at random. Nothing overlaps, except
that in two halves one's rows travel while the other computes.
"""

import math
from collections import Counter, defaultdict
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch

from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.collectives.order import Kind
from lockstep.collectives.routed_return import ReturnShape
from lockstep.model.halves import halves_of
from lockstep.model.loading.dry_run import ModelSizes
from lockstep.ranks.cost.devices import Device
from lockstep.ranks.preflight.units import FLOAT64_BYTES

KEY_BYTES = 2 * torch.int64.itemsize  # A rank sends each row's best logit twice.
# How often a rank reads or writes a collective's whole buffer in its own memory. It writes its part
# of the sums, and reads it for the checksum. It unpacks what was dispatched, and hashes that.
PASSES = {Kind.SUM: 2, Kind.COMBINE: 2, Kind.DISPATCH: 3, Kind.SHARDS: 2, Kind.GATHER: 0}
ROUTED_PASSES = 3
EXPERTS_KINDS = (Kind.DISPATCH, Kind.COMBINE)
# The launches that `Footprint.launches` leaves out: in a step, and in each MoE layer with groups.
STEP_LAUNCHES, HALVING_LAUNCHES, DISPATCH_LAUNCHES = 25, 30, 3
ROUTED_LAUNCHES = {"triton": 7, "native": 76, "torch": 76}


class Load(NamedTuple):
    groups: AttentionGroups
    streams: int  # In all groups together.
    context: int
    routed_return: bool = False
    in_halves: bool = False

    @property
    def ranks(self) -> int:
        return self.groups.num_groups * self.groups.size

    @property
    def own_streams(self) -> int:
        return -(-self.streams // self.groups.num_groups)

    @property
    def parts(self) -> list[int]:
        """The rows of one group in each pass through the layers."""
        own = self.own_streams
        return [rows.stop - rows.start for rows in halves_of(own)] if self.in_halves else [own]


class DeviceTime(NamedTuple):
    """The seconds of a step on the device."""

    dense: float  # The weights other than the routed experts and the LM head.
    attention: float  # With any recurrent state.
    experts: float  # With the LM head.
    launches: float
    collectives: float  # With the passes over their buffers, but without what is hidden.


def device_time(model: ModelSizes, load: Load, device: Device) -> DeviceTime:
    """`model` has the sizes for the load's `tp_size`."""
    footprint, own, parts = model.footprint, load.own_streams, len(load.parts)
    embedding = model.vocab_size * model.hidden_size * model.itemsize  # Hardly any is read.
    dense = device.seconds(
        parts * (model.dense_bytes - embedding), own * 2 * footprint.multiply_adds
    )
    state = footprint.h_values * torch.float32.itemsize + footprint.window_bytes
    attention = device.seconds(
        own * (footprint.block_bytes(load.context) + state),
        own * load.context * footprint.attention_flops,
        in_attention=True,
    )
    experts = parts * _experts_seconds(model, load.streams // parts, load.ranks, device)
    head_rows = model.lm_head_rows(0, load.ranks)
    head_flops = load.streams * 2 * head_rows * model.hidden_size
    head = device.seconds(head_rows * model.lm_head_row_bytes, head_flops)

    moving, passes = defaultdict[Kind, float](float), 0.0
    for (kind, size), count in Counter(collectives(model, load) if load.ranks > 1 else ()).items():
        moving[kind] += count * _moving_seconds(kind, size, load, device)
        is_routed = kind is Kind.COMBINE and load.routed_return
        passes += count * size * (ROUTED_PASSES if is_routed else PASSES[kind])
    waiting = sum(moving.values()) + passes / device.memory_bytes
    if load.in_halves:
        # Of each kind, one half's travels beside the other's experts, and one beside its attention.
        # But split attention has a gather of its own, which waits for it.
        beside = experts, 0 if footprint.gathered_bytes else dense + attention
        waiting -= sum(min(moving[kind], work) / 2 for kind in EXPERTS_KINDS for work in beside)
    launching = launches(model, load) * device.launch
    return DeviceTime(dense, attention, experts + head, launching, waiting)


def launches(model: ModelSizes, load: Load) -> int:
    """Count the kernels of a step, without those of its collectives."""
    by_layer = DISPATCH_LAUNCHES * (load.groups.num_groups > 1)
    by_layer += ROUTED_LAUNCHES[model.back_end] * load.routed_return
    in_layers = model.footprint.launches + model.moe_layers * by_layer
    return STEP_LAUNCHES + HALVING_LAUNCHES * load.in_halves + len(load.parts) * in_layers


def collectives(model: ModelSizes, load: Load) -> list[tuple[Kind, int]]:
    """List the kind and the size in bytes of each collective of tensors in a step."""
    found = [each for rows in load.parts for each in _in_layers(model, load, rows)]
    found.append((Kind.GATHER, load.streams * KEY_BYTES))
    if load.groups.num_groups > 1:
        sent = load.ranks * load.groups.share(load.own_streams)
        found.append((Kind.DISPATCH, sent * model.hidden_size * model.itemsize))
    return found


def _in_layers(model: ModelSizes, load: Load, rows: int) -> list[tuple[Kind, int]]:
    footprint, groups = model.footprint, load.groups
    sums = groups.num_groups * rows * footprint.expert_width * FLOAT64_BYTES
    found = [(Kind.SHARDS, rows * size) for size in footprint.gathered_bytes]
    if groups.num_groups == 1:
        return found + [(Kind.SUM, sums)] * model.moe_layers
    # Self-speculation has a narrower one too.
    packed = max(each.row_bytes for each in footprint.dispatch_buffers if each.dtype is torch.uint8)
    sent = load.ranks * groups.share(rows) * packed
    returned = routed_bytes(model, groups, rows) if load.routed_return else sums
    return found + [(Kind.DISPATCH, sent), (Kind.COMBINE, returned)] * model.moe_layers


def routed_bytes(model: ModelSizes, groups: AttentionGroups, rows: int) -> int:
    """Return the size of what a rank sends in one layer's routed return, its own part included."""
    world_size, footprint = groups.num_groups * groups.size, model.footprint
    row_bytes = footprint.expert_width * model.itemsize
    shape = ReturnShape.of(rows, footprint.top_k, model.num_placed_experts, world_size, row_bytes)
    return world_size * shape.slots * row_bytes


def combined_bytes(model: ModelSizes, load: Load) -> float:
    """Return what all ranks together send for each token, in one layer's combine between groups."""
    size = sum(dict(_in_layers(model, load, rows))[Kind.COMBINE] for rows in load.parts)
    return _rounds(Kind.COMBINE, load) * size * (load.ranks - 1) / load.streams


def _rounds(kind: Kind, load: Load) -> int:
    """An all-reduce goes round the ring twice. So do the sums that several ranks want."""
    is_shared = kind is Kind.COMBINE and load.groups.size > 1 and not load.routed_return
    return 2 if kind is Kind.SUM or is_shared else 1


def _moving_seconds(kind: Kind, size: int, load: Load, device: Device) -> float:
    if kind is Kind.COMBINE and load.routed_return:
        return device.all_to_all_seconds(size, load.ranks)
    ranks = load.groups.tp_size if kind is Kind.SHARDS else load.ranks
    whole = size * ranks if kind is Kind.GATHER else size
    return device.ring_seconds(whole, ranks, _rounds(kind, load))


def _experts_seconds(model: ModelSizes, streams: int, ranks: int, device: Device) -> float:
    """Each layer waits for its busiest rank. An expert's rows have a binomial distribution."""
    chance = min(model.footprint.top_k / model.num_experts, 1 - 1e-9)
    mean, reach = streams * chance, 6 * math.sqrt(streams * chance) + 1
    rows = np.arange(max(int(mean - reach), 0), min(int(mean + reach), streams) + 1)
    logs = np.log((streams + 1 - rows[1:]) / rows[1:] * chance / (1 - chance)).cumsum()
    odds = np.exp(np.append(0, logs) - logs.max(initial=0))
    flops = 2 * model.footprint.expert_multiply_adds
    each = [device.seconds(model.expert_bytes, n * flops) if n else 0 for n in rows.tolist()]
    seconds = np.array(each)
    usual = np.average(seconds, weights=odds)
    variance = np.average((seconds - usual) ** 2, weights=odds)
    # Blom's estimate of the largest of that many normal values.
    deviations = NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))
    local = -(-model.num_experts // ranks)
    return float(local * usual + deviations * math.sqrt(local * variance))
