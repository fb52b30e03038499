"""Decides when a device that keeps failing is left out: `--min-ranks`."""

from collections import Counter

import structlog

from lockstep.collectives.attention_groups import ranks_left_out_with
from lockstep.collectives.rank_info import name_numbers
from lockstep.layout import Device, Layout
from lockstep.monitor.protocol import Planned

log = structlog.get_logger()

MAX_BLAMES = 2


class Blames:
    """On host 0: counts each device's faults, over the server's life."""

    def __init__(self, min_ranks: int | None) -> None:
        self._min_ranks = min_ranks
        self._counts = Counter[Device]()

    def after_fault(self, layout: Layout, rank: int | None, planned: Planned | None) -> Layout:
        """Return the layout for the next start. `planned` is what ranks in this layout found."""
        if self._min_ranks is None or rank is None:
            return layout
        host, place = device = layout.devices[rank]
        self._counts[device] += 1
        if self._counts[device] < MAX_BLAMES:
            return layout
        gone = ranks_left_out_with(rank, layout.num_groups, len(layout.devices))
        rest = layout.devices[: gone.start] + layout.devices[gone.stop :]
        if len(rest) < self._min_ranks:
            obstacle = f"--min-ranks is {self._min_ranks}"
        elif {on for on, _ in rest} != {on for on, _ in layout.devices}:
            obstacle = "a host would have no rank"
        elif not (planned and planned.fits_without_a_rank):
            obstacle = "the plan does not show that the others can hold the model and its context"
        else:
            words = f"going on without {name_numbers('rank', list(gone))}"
            log.error(words, culprit=rank, node_rank=host, device=place, ranks=len(rest))
            return Layout(rest, max(layout.num_groups - 1, 1), planned.max_seq_len)
        log.warning(f"rank {rank} was at fault again, but stays: {obstacle}")
        return layout
