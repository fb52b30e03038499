"""Expert dispatch and combine: how rows reach their experts' ranks, and how the outputs return."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.collectives.expert_placement import rows_by_rank, shard_range
from lockstep.collectives.group import Group

# Each expert's weighted output is rounded to a multiple of this before any sum. Sums of such
# multiples are exact in float64 up to 2**25, so neither the placement of the experts nor a
# transport's order can change a bit of them. A NaN still spreads, which an integer sum would hide.
GRID = 2.0**-28
# The checksum of a sum is exact for values below this.
MAX_CHECKED_SUM = 2.0**51 * GRID


class RoutedRows(NamedTuple):
    """Rows of hidden states, with the experts that the router chose for each."""

    hidden: Tensor  # [rows, hidden_size]
    expert_ids: Tensor  # [rows, top_k], as indexes into the placement; -1 for a masked row
    routing_weights: Tensor  # [rows, top_k]
    positions: Tensor  # [rows]; -1 for a masked row


# Given a name, a number of rows, a width and a type, returns memory that does not move.
GetBuffer = Callable[[str, int, int, torch.dtype], Tensor]
# A buffer's name, width and type.
BufferShape = tuple[str, int, torch.dtype]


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
    def dispatch(self, rows: RoutedRows) -> RoutedRows:
        """Return the rows that this rank's experts are to run on."""

    @abstractmethod
    def combine(self, partial_sums: Tensor) -> Tensor:
        """Return the sum over all experts for each row that was given to `dispatch`.

        `partial_sums` holds the sum over this rank's experts for each row that `dispatch`
        returned, in float64 multiples of GRID. It may be overwritten.
        """


class AllReduceDispatcher(ExpertDispatcher):
    """For ranks that all hold every row and compute the same routing."""

    def dispatch(self, rows: RoutedRows) -> RoutedRows:
        """Nothing has to move: the kernels skip the experts that are not in this rank's shard."""
        return rows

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
        self, group: Group, placement: list[int], call: Callable[..., None], buffer: GetBuffer
    ) -> None:
        super().__init__(group, placement, call)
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

    def dispatch(self, rows: RoutedRows) -> RoutedRows:
        group, groups, (count, hidden_size) = self.group, self.group.attention_groups, rows[0].shape
        *shapes, (name, row_bytes, _) = self.buffers(
            hidden_size, rows.expert_ids.shape[1], rows.hidden.dtype
        )
        share = groups.share(count)
        packed = self._buffer(name, group.world_size * share, row_bytes, torch.uint8)
        shares = packed.view(group.world_size, share, row_bytes)
        widths = [width * dtype.itemsize for _, width, dtype in shapes]

        for field, place in zip(rows, shares[group.rank].split(widths, 1), strict=True):
            mine = field.view(count, -1).view(torch.uint8)[group.rank % groups.size * share :]
            self.call(place[: len(mine)].copy_, mine[:share])
        self.call(group.gather_shares, shares)

        parts = packed.view(groups.num_groups, -1, row_bytes)[:, :count].split(widths, 2)
        fields = []
        for (name, width, dtype), part, own in zip(shapes, parts, rows, strict=True):
            fields.append(field := self._buffer(name, groups.num_groups * count, width, dtype))
            self.call(field.view(torch.uint8).view_as(part).copy_, part)
            self.call(group.own_rows(field).copy_, own.view(count, -1))
        hidden, expert_ids, routing_weights, positions = fields
        return RoutedRows(hidden, expert_ids, routing_weights, positions.view(-1))

    def combine(self, partial_sums: Tensor) -> Tensor:
        self.call(self.group.reduce_scatter, partial_sums)
        return self.group.own_rows(partial_sums)
