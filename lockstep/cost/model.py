"""Predicts the time of a decoding step from a model's counted bytes, operations and launches.

No two parts of a step overlap. The streams are greedy, have no drafts, and choose their experts at
random.
"""

from typing import NamedTuple

import numpy as np
import torch

from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.collectives.expert_placement import shard_range
from lockstep.collectives.order import Kind
from lockstep.cost.devices import Device
from lockstep.model.loading.dry_run import ModelSizes
from lockstep.ranks.preflight.returns import routed_bytes
from lockstep.ranks.preflight.units import FLOAT64_BYTES

ROUTING_TRIALS = 32
KEY_BYTES = 2 * torch.int64.itemsize  # A rank sends each row's best logit twice.
# How often a rank reads or writes a collective's whole buffer in its own memory. It writes its part
# of the sums, and reads it for the checksum. It unpacks what was dispatched, and hashes that.
PASSES = {Kind.SUM: 2, Kind.COMBINE: 2, Kind.DISPATCH: 3, Kind.SHARDS: 2, Kind.GATHER: 0}
ROUTED_PASSES = 5
# The launches that `Footprint.launches` leaves out: in a step, and in each MoE layer with groups.
STEP_LAUNCHES, DISPATCH_LAUNCHES, ROUTED_LAUNCHES = 25, 3, 76


class Load(NamedTuple):
    groups: AttentionGroups
    streams: int  # In all groups together.
    context: int
    routed_return: bool = False

    @property
    def ranks(self) -> int:
        return self.groups.num_groups * self.groups.size

    @property
    def own_streams(self) -> int:
        return -(-self.streams // self.groups.num_groups)


class DeviceTime(NamedTuple):
    """The seconds of a step on the device."""

    dense: float  # The weights other than the routed experts and the LM head.
    attention: float  # With any recurrent state.
    experts: float  # With the LM head.
    launches: float
    collectives: float  # With the passes over their buffers.


def device_time(model: ModelSizes, load: Load, device: Device) -> DeviceTime:
    """`model` has the sizes for the load's `tp_size`."""
    footprint, own = model.footprint, load.own_streams
    embedding = model.vocab_size * model.hidden_size * model.itemsize  # Hardly any is read.
    state = footprint.h_values * torch.float32.itemsize + footprint.window_bytes
    head_rows = model.lm_head_rows(0, load.ranks)
    head_flops = load.streams * 2 * head_rows * model.hidden_size
    return DeviceTime(
        device.seconds(model.dense_bytes - embedding, own * 2 * footprint.multiply_adds),
        device.seconds(
            own * (footprint.block_bytes(load.context) + state),
            own * load.context * footprint.attention_flops,
            in_attention=True,
        ),
        _experts_seconds(model, load, device)
        + device.seconds(head_rows * model.lm_head_row_bytes, head_flops),
        launches(model, load) * device.launch,
        sum(_collective_seconds(*each, load, device) for each in collectives(model, load)),
    )


def launches(model: ModelSizes, load: Load) -> int:
    """Count the kernels of a step, without those of its collectives."""
    by_layer = DISPATCH_LAUNCHES * (load.groups.num_groups > 1)
    by_layer += ROUTED_LAUNCHES * load.routed_return
    return STEP_LAUNCHES + model.footprint.launches + model.moe_layers * by_layer


def collectives(model: ModelSizes, load: Load) -> list[tuple[Kind, int]]:
    """List the kind and the size in bytes of each collective of tensors in a step."""
    footprint, own, groups = model.footprint, load.own_streams, load.groups
    sums = groups.num_groups * own * footprint.expert_width * FLOAT64_BYTES
    found = [(Kind.SHARDS, own * size) for size in footprint.gathered_bytes]
    found.append((Kind.GATHER, load.streams * KEY_BYTES))
    if groups.num_groups == 1:
        return found + [(Kind.SUM, sums)] * model.moe_layers
    sent = load.ranks * groups.share(own)
    (packed,) = (each for each in footprint.dispatch_buffers if each.dtype is torch.uint8)
    returned = routed_bytes(model, groups, own) if load.routed_return else sums
    found += [(Kind.DISPATCH, sent * packed.row_bytes), (Kind.COMBINE, returned)] * model.moe_layers
    return [*found, (Kind.DISPATCH, sent * model.hidden_size * model.itemsize)]


def combined_bytes(model: ModelSizes, load: Load) -> float:
    """Return what all ranks together send for each token, in one layer's combine between groups."""
    size = dict(collectives(model, load))[Kind.COMBINE]
    return _rounds(Kind.COMBINE, load) * size * (load.ranks - 1) / load.streams


def _rounds(kind: Kind, load: Load) -> int:
    """An all-reduce goes round the ring twice. So do the sums that several ranks want."""
    is_shared = kind is Kind.COMBINE and load.groups.size > 1 and not load.routed_return
    return 2 if kind is Kind.SUM or is_shared else 1


def _collective_seconds(kind: Kind, size: int, load: Load, device: Device) -> float:
    if load.ranks == 1:
        return 0
    if kind is Kind.COMBINE and load.routed_return:
        moving, passes = device.all_to_all_seconds(size, load.ranks), ROUTED_PASSES
    else:
        ranks = load.groups.tp_size if kind is Kind.SHARDS else load.ranks
        whole = size * ranks if kind is Kind.GATHER else size
        moving, passes = device.ring_seconds(whole, ranks, _rounds(kind, load)), PASSES[kind]
    return moving + passes * size / device.memory_bytes


def _experts_seconds(model: ModelSizes, load: Load, device: Device) -> float:
    """Each layer waits for its busiest rank, so this draws routings and takes their mean."""
    rng, count, busiest = np.random.default_rng(0), model.num_experts, []
    starts = [shard_range(count, rank, load.ranks).start for rank in range(load.ranks)]
    flops = 2 * model.footprint.expert_multiply_adds
    for _ in range(ROUTING_TRIALS):
        order = rng.random((load.streams, count), np.float32).argpartition(
            model.footprint.top_k - 1, 1
        )
        rows = np.bincount(order[:, : model.footprint.top_k].ravel(), None, count)
        seconds = [device.seconds(model.expert_bytes, n * flops) if n else 0 for n in rows]
        busiest.append(np.add.reduceat(seconds, starts).max())
    return float(np.mean(busiest))
