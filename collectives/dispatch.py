"""Expert dispatch and combine: how rows reach their experts' ranks, and how the outputs return."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.collectives.expert_placement import rows_by_rank, shard_range
from lockstep.collectives.group import Group

# Each expert's output is rounded to the model's dtype, weighted, and rounded to a multiple of this.
# Sums of such multiples are exact in float64 up to 2**25, so neither the placement of the experts
# nor a transport's order can change a bit of them. A NaN still spreads, unlike in an integer sum.
GRID = 2.0**-28
# The checksum of a sum is exact for values below this.
MAX_CHECKED_SUM = 2.0**51 * GRID


class RoutedRows(NamedTuple):
    """Rows of hidden states, with the experts that the router chose for each."""

    hidden: Tensor  # [rows, hidden_size]
    expert_ids: Tensor  # [rows, top_k], as indexes into the placement; -1 for a masked row
    routing_weights: Tensor  # [rows, top_k]
    positions: Tensor  # [rows]; -1 for a masked row


# Returns the rows that this rank's experts are to run on. Call it once their collective has ended.
Arrival = Callable[[], RoutedRows]
# Given a name, a number of rows, a width and a type, returns memory that does not move.
GetBuffer = Callable[[str, int, int, torch.dtype], Tensor]
# A buffer's name, width and type.
BufferShape = tuple[str, int, torch.dtype]


class RowCopier:
    """Moves the fields of `RoutedRows`, each as [rows, bytes], into and out of packed rows."""

    def __init__(self, call: Callable[..., None]) -> None:
        self._call = call

    def pack(self, packed: Tensor, first_packed: int, fields: list[Tensor], rows: range) -> None:
        """Write those rows of the fields side by side, from row `first_packed` on."""
        places = packed.narrow(0, first_packed, len(rows)).split(_widths(fields), 1)
        for field, place in zip(fields, places, strict=True):
            self._call(place.copy_, field[rows.start : rows.stop])

    def unpack(self, fields: list[Tensor], packed: Tensor, own: list[Tensor], group: int) -> None:
        """Fill the fields from `packed`, of [groups, rows, bytes], but one group's from `own`."""
        parts = packed[:, : len(own[0])].split(_widths(fields), 2)
        for field, part, mine in zip(fields, parts, own, strict=True):
            self._call(field.view_as(part).copy_, part)
            self._call(field.view_as(part)[group].copy_, mine)


def _widths(fields: list[Tensor]) -> list[int]:
    return [field.shape[1] for field in fields]


class ExpertDispatcher(ABC):
    """Moves one MoE layer's rows to the ranks that hold their experts, and the outputs back.

    `placement` lists the expert ids, and each rank holds one contiguous shard of that list. An
    expert that has copies is in it more than once.

    Collectives are issued as `call(collective, *arguments)`, on tensors that stay at the same
    address, so that a back end that replays a step's calls can record them. Which collectives run,
    and their sizes, must follow from the number of rows and never from the routing.
    """

    def __init__(self, group: Group, placement: list[int], call: Callable[..., None]) -> None:
        self.group = group
        self.placement = placement
        self.call = call

    @property
    def local_shard(self) -> range:
        """The indexes into `placement` of this rank's experts."""
        return shard_range(len(self.placement), self.group.rank, self.group.world_size)

    def rows_by_rank(self, load: list[int]) -> list[int]:
        """Sum `load`, the rows routed to each expert, over each rank's experts."""
        return rows_by_rank(load, self.placement, self.group.world_size)

    @abstractmethod
    def dispatch(self, rows: RoutedRows) -> Arrival:
        """Send the rows on their way."""

    @abstractmethod
    def combine(self, partial_sums: Tensor) -> Tensor:
        """Return the sum over all experts for each row that was given to `dispatch`.

        `partial_sums` holds the sum over this rank's experts for each row that `dispatch`
        returned, in float64 multiples of GRID. It may be overwritten.
        """


class AllReduceDispatcher(ExpertDispatcher):
    """For ranks that all hold every row and compute the same routing."""

    def dispatch(self, rows: RoutedRows) -> Arrival:
        """Nothing has to move: the kernels skip the experts that are not in this rank's shard."""
        return lambda: rows

    def combine(self, partial_sums: Tensor) -> Tensor:
        self.call(self.group.all_reduce, partial_sums)
        return partial_sums


class AllGatherDispatcher(ExpertDispatcher):
    """For attention groups, of which each holds only its own rows, and all have as many.

    Dispatch is one all-gather, in which each rank sends a share of its group's rows with their
    routing. As in `Group.gather_rows`, it keeps its own group's as they were. Combine is a
    reduce-scatter.
    """

    def __init__(
        self,
        group: Group,
        placement: list[int],
        call: Callable[..., None],
        buffer: GetBuffer,
        copier: RowCopier,
    ) -> None:
        super().__init__(group, placement, call)
        self._copier = copier
        self._buffer = buffer

    @staticmethod
    def buffers(hidden_size: int, top_k: int, dtype: torch.dtype) -> list[BufferShape]:
        """List its buffers: one for each field of `RoutedRows`, and one for all their bytes."""
        fields: list[BufferShape] = [
            ("dispatched rows", hidden_size, dtype),
            ("dispatched routing", top_k, torch.int32),
            ("dispatched routing", top_k, torch.float32),
            ("dispatched positions", 1, torch.int32),
        ]
        row_bytes = sum(width * each.itemsize for _, width, each in fields)
        return [*fields, ("dispatch", row_bytes, torch.uint8)]

    def dispatch(self, rows: RoutedRows) -> Arrival:
        group, groups, (count, hidden_size) = self.group, self.group.attention_groups, rows[0].shape
        *shapes, (name, row_bytes, _) = self.buffers(
            hidden_size, rows.expert_ids.shape[1], rows.hidden.dtype
        )
        share = groups.share(count)
        packed = self._buffer(name, group.world_size * share, row_bytes, torch.uint8)
        own = [field.view(count, -1).view(torch.uint8) for field in rows]
        mine = range(count)[group.rank % groups.size * share :][:share]
        self._copier.pack(packed, group.rank * share, own, mine)
        self.call(group.gather_shares, packed.view(group.world_size, share, row_bytes))
        return partial(self._unpack, packed.view(groups.num_groups, -1, row_bytes), own, shapes)

    def _unpack(self, by_group: Tensor, own: list[Tensor], shapes: list[BufferShape]) -> RoutedRows:
        all_rows = len(by_group) * len(own[0])
        fields = [self._buffer(name, all_rows, width, dtype) for name, width, dtype in shapes]
        as_bytes = [field.view(torch.uint8) for field in fields]
        self._copier.unpack(as_bytes, by_group, own, self.group.own_group)
        hidden, expert_ids, routing_weights, positions = fields
        return RoutedRows(hidden, expert_ids, routing_weights, positions.view(-1))

    def combine(self, partial_sums: Tensor) -> Tensor:
        self.call(self.group.reduce_scatter, partial_sums)
        return self.group.own_rows(partial_sums)
