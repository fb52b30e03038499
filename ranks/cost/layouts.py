"""Ranks the ways to divide some GPUs into attention groups, by their caches and predicted rates."""

from typing import NamedTuple

import msgspec

from lockstep.collectives.attention_groups import divisors
from lockstep.ranks.cost.devices import Device
from lockstep.ranks.cost.model import DeviceTime, Load, device_time
from lockstep.ranks.preflight.inputs import PlanInputs
from lockstep.ranks.preflight.planner import USEFUL_SEQ_LEN, MemoryPlan, make_plan

# Rank 0's time in a step, as `lockstep bench --suite scale` has measured it on a Zen 3.
HOST_SECONDS, HOST_SECONDS_PER_STREAM = 1.4e-3, 0.8e-6
TCP_SECONDS = 2e-3  # Between hosts, for the plan and the verdicts together.


class Prediction(NamedTuple):
    load: Load
    on_device: DeviceTime
    on_host: float  # Seconds, which a step ahead hides behind the device's.

    @property
    def tokens_per_second(self) -> float:
        return self.load.streams / max(sum(self.on_device), self.on_host)


class Layout(NamedTuple):
    plan: MemoryPlan
    one_stream: Prediction
    full: Prediction  # With as many streams as the batch and the cache hold.


def rank_layouts(inputs: PlanInputs, device: Device) -> list[Layout]:
    """Plan each number of groups with the other options as given. The fastest comes first."""
    plans = []
    for groups in divisors(inputs.world_size // (inputs.options.attention_replicas or 1)):
        options = msgspec.structs.replace(inputs.options, data_parallel_size=groups)
        plans.append(make_plan(PlanInputs(inputs.sizer, options, inputs.memories)))
    plans = [plan for plan in plans if plan.fits]
    # A layout that holds a shorter context must not gain by that.
    context = min([USEFUL_SEQ_LEN, *(plan.sizes.max_seq_len for plan in plans)])
    layouts = []
    for plan in plans:
        sizes = plan.sizes
        fitting = min(sizes.batch_size, sizes.num_blocks // inputs.blocks_for(context))
        counts = 1, sizes.inputs.num_groups * fitting
        layouts.append(Layout(plan, *(_predict(plan, n, context, device) for n in counts)))
    return sorted(layouts, key=lambda each: -each.full.tokens_per_second)


def _predict(plan: MemoryPlan, streams: int, context: int, device: Device) -> Prediction:
    inputs = plan.sizes.inputs
    load = inputs.thresholds.applied_to(Load(inputs.groups, streams, context))
    on_host = HOST_SECONDS + streams * HOST_SECONDS_PER_STREAM
    on_host += TCP_SECONDS * (load.ranks > device.ranks_per_host)
    return Prediction(load, device_time(inputs.model, load, device), on_host)
