"""Works out from how many rows in a group a routed return pays, and a step in two halves."""

from collections.abc import Callable
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.collectives.routed_return import fits_hashes
from lockstep.model.loading.dry_run import ModelSizes
from lockstep.ranks.cost.devices import Device
from lockstep.ranks.cost.model import Load, device_time
from lockstep.ranks.options import Options

CONTEXT = 4096
TRIED_ROWS = [1 << power for power in range(13, 0, -1)]
MIN_GAIN = 1.05  # A smaller one is within the prediction's error.


class Thresholds(NamedTuple):
    """Each is None if no step is to run that way."""

    routed: int | None = None
    halved: int | None = None

    def up_to(self, most_rows: int) -> "Thresholds":
        return Thresholds(*(rows if rows and rows <= most_rows else None for rows in self))

    def applied_to(self, load: Load) -> Load:
        routed, halved = (rows is not None for rows in self.up_to(load.own_streams))
        return load._replace(routed_return=routed, in_halves=halved)


def thresholds(
    model: ModelSizes, groups: AttentionGroups, options: Options, device: Device
) -> Thresholds:
    if groups.num_groups == 1:
        return Thresholds()
    drills = {drill.kind for drill in options.drill}  # Some strike a row of the whole step's sums.
    ways = {"routed": [True], "all-reduce": [False]}.get(options.expert_return, [False, True])
    if "sum" in drills or not fits_hashes(model.footprint.expert_width * model.itemsize):
        ways = [False]
    halvings = [options.enable_dbo] if options.enable_dbo is not None else [False, device.overlaps]
    # The native kernels reuse their buffers, and a recurrent layer takes a sequence's rows at once.
    is_whole = model.back_end == "native" or model.footprint.recurrent_layers
    if is_whole or drills & {"sum", "result"}:
        halvings = [False]

    @cache
    def seconds(rows: int, routed: bool, halved: bool) -> float:
        load = Load(groups, groups.num_groups * rows, CONTEXT, routed, halved)
        return sum(device_time(model, load, device))

    routed = _first(ways, lambda rows, way: min(seconds(rows, way, each) for each in halvings), 1)

    def as_returned(rows: int, halved: bool) -> float:
        return seconds(rows, routed is not None and rows >= routed, halved)

    return Thresholds(routed, _first(halvings, as_returned, 2))


def _first(allowed: list[bool], seconds: Callable[[int, bool], float], least: int) -> int | None:
    """Return the rows from which True is the better choice in all larger steps too."""
    if len(set(allowed)) == 1:
        return least if allowed[0] else None
    paying = takewhile(lambda n: MIN_GAIN * seconds(n, True) < seconds(n, False), TRIED_ROWS)
    return min(paying, default=None)
