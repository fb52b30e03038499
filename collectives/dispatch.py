"""Expert dispatch and combine: how rows reach their experts' ranks, and how the outputs return."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from collectives.expert_placement import rows_by_rank, shard_range
from collectives.group import Group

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


class ExpertDispatcher(ABC):
    """Moves one MoE layer's rows to the ranks that hold their experts, and the outputs back.

    `placement` lists the expert ids, and each rank holds one contiguous shard of that list.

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
