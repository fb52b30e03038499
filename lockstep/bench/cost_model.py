"""Predicts the time of a decoding step from a model's counted bytes and operations.

Each part takes as long as the slower of its reads and its arithmetic, and no parts overlap. The
streams are greedy, have no drafts, and choose their experts at random.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.collectives.expert_placement import shard_range
from lockstep.collectives.order import Kind
from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.config import choose_dtype, read_config
from lockstep.model.loading.dry_run import ModelSizer, ModelSizes

ROUTING_TRIALS = 32
SUM_BYTES = torch.float64.itemsize
KEY_BYTES = 2 * torch.int64.itemsize  # A rank sends each row's best logit twice.
# A rank writes its part of the sums and reads it for the checksum. It reads and writes what was
# dispatched, and reads that again for the fingerprint.
PASSES = {Kind.SUM: 2, Kind.COMBINE: 2, Kind.DISPATCH: 3, Kind.GATHER: 0}


class Device(NamedTuple):
    """What one rank can do in a second, and what a collective of tensors costs it."""

    memory_bytes: float
    flops: float
    bus_bytes: float  # What it sends in a ring. NCCL's tests call this the bus bandwidth.
    latency: float  # In seconds.

    def seconds(self, bytes_read: float, flops: float) -> float:
        return max(bytes_read / self.memory_bytes, flops / self.flops)


class Load(NamedTuple):
    ranks: int
    groups: int
    streams: int  # In all groups together.
    context: int

    @property
    def own_streams(self) -> int:
        return -(-self.streams // self.groups)


class DeviceTime(NamedTuple):
    """The seconds of a step on the device."""

    replicated: float  # The weights that every rank holds.
    attention: float
    experts: float  # With the LM head.
    collectives: float  # With the passes over their buffers.


class CostModel:
    def __init__(self, folder: Path) -> None:
        """It needs only the folder's config.json."""
        self.stored = _sizes(folder, {})
        # Unquantised, every value has the same size, so bytes give the number of parameters.
        self._plain = _sizes(folder, {"quantization_config": None})

    def collectives(self, load: Load) -> list[tuple[Kind, int]]:
        """List the kind and the size in bytes of each collective of tensors in a step."""
        model, rows = self.stored, load.groups * load.own_streams
        sums, keys = rows * model.hidden_size * SUM_BYTES, (Kind.GATHER, load.streams * KEY_BYTES)
        if load.groups == 1:
            return [(Kind.SUM, sums)] * model.moe_layers + [keys]
        sent = load.ranks * AttentionGroups(load.groups, load.ranks // load.groups).share(
            load.own_streams
        )
        (packed,) = (each for each in model.footprint.dispatch_buffers if each.dtype is torch.uint8)
        layer = [(Kind.DISPATCH, sent * packed.row_bytes), (Kind.COMBINE, sums)]
        for_head = Kind.DISPATCH, sent * model.hidden_size * model.itemsize
        return [*layer * model.moe_layers, for_head, keys]

    def device_time(self, load: Load, device: Device) -> DeviceTime:
        model, plain, own = self.stored, self._plain, load.own_streams
        embedding = model.vocab_size * model.hidden_size * model.itemsize  # Hardly any is read.
        replicated = device.seconds(
            model.dense_bytes - embedding,
            own * self._flops(plain.dense_bytes - embedding),
        )
        attention = device.seconds(
            own * model.footprint.block_bytes(load.context),
            own * load.context * model.footprint.attention_flops,
        )
        head_rows = model.lm_head_rows(0, load.ranks)
        head = device.seconds(
            head_rows * model.lm_head_row_bytes,
            load.streams * self._flops(head_rows * plain.lm_head_row_bytes),
        )
        experts = self._experts_seconds(load, device) + head
        return DeviceTime(replicated, attention, experts, self._collectives_seconds(load, device))

    def _flops(self, plain_bytes: int) -> float:
        """Return the operations for one row in weights of that size."""
        return 2 * plain_bytes / self._plain.itemsize

    def _experts_seconds(self, load: Load, device: Device) -> float:
        """Each layer waits for its busiest rank, so this draws routings and takes their mean."""
        model, rng = self.stored, np.random.default_rng(0)
        starts = [shard_range(model.num_experts, r, load.ranks).start for r in range(load.ranks)]
        flops, busiest = self._flops(self._plain.expert_bytes), []
        for _ in range(ROUTING_TRIALS):
            order = rng.random((load.streams, model.num_experts)).argsort(1)
            rows = np.bincount(order[:, : model.footprint.top_k].ravel(), None, model.num_experts)
            seconds = [device.seconds(model.expert_bytes, n * flops) if n else 0 for n in rows]
            busiest.append(np.add.reduceat(seconds, starts).max())
        return float(np.mean(busiest))

    def _collectives_seconds(self, load: Load, device: Device) -> float:
        if load.ranks == 1:
            return 0
        seconds = 0.0
        for kind, size in self.collectives(load):
            # An all-reduce goes round the ring twice. So does a combine that several ranks want.
            twice = kind is Kind.SUM or (kind is Kind.COMBINE and load.groups < load.ranks)
            whole = size * load.ranks if kind is Kind.GATHER else size
            sent = (2 if twice else 1) * whole * (load.ranks - 1) / load.ranks
            seconds += device.latency + sent / device.bus_bytes
            seconds += PASSES[kind] * size / device.memory_bytes
        return seconds


def _sizes(folder: Path, overrides: dict[str, object]) -> ModelSizes:
    config = read_config(folder, 1, overrides)
    return ModelSizer(folder, config, "torch", choose_dtype("auto", config), BuildOptions())()
