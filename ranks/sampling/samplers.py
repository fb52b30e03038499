"""Which ranks sample a slot, and how its logits reach them and its tokens come back.

Two ranks sample each slot, so what they do and hold does not grow with the number of ranks. Both
ways, each part of a row travels with a digest, which its sender checks as well as its receivers.
"""

from collections import Counter, defaultdict
from functools import cache
from itertools import chain, count

import torch
from torch import Tensor

from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.collectives.expert_placement import shard_range
from lockstep.collectives.order import Kind
from lockstep.model.decoder import Decoder
from lockstep.model.evidence.digests import column_factors, folded_digests
from lockstep.model.evidence.fields import RowAlarm
from lockstep.ranks.runner.block_tables import to_device

SAMPLERS = 2
Samplers = tuple[int, ...]  # The ranks that sample one slot. The first one's tokens are taken.


@cache
def samplers_by_slot(groups: AttentionGroups, slots_per_group: int) -> list[Samplers]:
    """A group's ranks take its slots in turn, each together with the next rank."""
    world_size = groups.num_groups * groups.size
    return [
        tuple(
            (first + slot % groups.size + n) % world_size for n in range(min(SAMPLERS, world_size))
        )
        for first in range(0, world_size, groups.size)
        for slot in range(slots_per_group)
    ]


@cache
def sampled_slots(groups: AttentionGroups, slots_per_group: int, rank: int) -> list[int]:
    return [n for n, ranks in enumerate(samplers_by_slot(groups, slots_per_group)) if rank in ranks]


def in_rounds(by_row: list[Samplers], limit: int) -> list[list[int]]:
    """Divide the rows so that no rank has more than `limit` at once. A slot's stay in order."""
    rounds: defaultdict[int, list[int]] = defaultdict(list)
    taken: Counter[tuple[int, int]] = Counter()  # By round and rank.
    for row, ranks in enumerate(by_row):
        number = next(n for n in count() if all(taken[n, rank] < limit for rank in ranks))
        for rank in ranks:
            taken[number, rank] += 1
        rounds[number].append(row)
    return list(rounds.values())


class Round:
    """Rows on their way to their samplers and back. All ranks call `scatter`, then `gather`."""

    def __init__(self, decoder: Decoder, by_row: list[Samplers], batch_rows: Tensor) -> None:
        """`batch_rows` says where each row is in the step's evidence."""
        self._decoder, self._group = decoder, decoder.lm_head.group
        self.own, self.own_batch_rows = list(range(len(by_row))), batch_rows
        if self._group.world_size == 1:
            return
        by_rank: list[list[int]] = [[] for _ in range(self._group.world_size)]
        for row, ranks in enumerate(by_row):
            for rank in ranks:
                by_rank[rank].append(row)
        self._counts, self.own = list(map(len, by_rank)), by_rank[self._group.rank]
        most = max(self._counts)
        places = [{row: r * most + n for n, row in enumerate(own)} for r, own in enumerate(by_rank)]
        returned = (
            places[ranks[n]][row] for n in range(SAMPLERS) for row, ranks in enumerate(by_row)
        )
        indexes = torch.tensor([*chain(*by_rank), *returned])
        # The rows in the order in which they are sent, and where each sampler's results come back.
        self._sent, self._returned = to_device(indexes, batch_rows.device).chunk(2)
        self._own = self._sent.narrow(0, sum(self._counts[: self._group.rank]), len(self.own))
        self._batch_rows, self.own_batch_rows = batch_rows, batch_rows[self._own]

    def scatter(self, local_logits: Tensor) -> Tensor:
        """Return the whole vocabulary's logits for this rank's `own` rows."""
        vocab_size, ranks = self._decoder.lm_head.vocab_size, self._group.world_size
        if ranks == 1:
            return local_logits
        sent = _sealed(local_logits, -(-vocab_size // ranks)).index_select(0, self._sent)
        received = self._group.all_to_all(sent, self._counts, Kind.SCATTER)
        self._check_seals(self._batch_rows[self._sent], sent, RowAlarm.LOGITS)
        self._check_seals(self.own_batch_rows, received.transpose(0, 1), RowAlarm.SAMPLER)
        widths = (len(shard_range(vocab_size, rank, ranks)) for rank in range(ranks))
        return torch.cat([part[:, :n] for part, n in zip(received, widths, strict=True)], 1)

    def gather(self, results: Tensor) -> Tensor:
        """Return the int64 results of all rows, given those of this rank's `own`."""
        group, width = self._group, 2 * results.shape[1]
        if group.world_size == 1:
            return results
        gathered = group.all_gather(_sealed(results.view(torch.int32), width, max(self._counts)))
        self._check_seals(
            self.own_batch_rows, gathered[group.rank, : len(results)], RowAlarm.LOGITS
        )
        both = gathered.flatten(0, 1)[self._returned].unflatten(0, (SAMPLERS, -1))
        self._check_seals(self._batch_rows, both.transpose(0, 1), RowAlarm.SAMPLER)
        first, second = both[:, self._own]
        self._compare(self.own_batch_rows, first, second, RowAlarm.DISPUTE)
        taken: Tensor = both[0, :, :width].clone(memory_format=torch.contiguous_format)
        return taken.view(torch.int64)

    def _check_seals(self, batch_rows: Tensor, sealed: Tensor, alarm: RowAlarm) -> None:
        found = _digests(sealed[..., :-1])
        self._compare(batch_rows, sealed.view(torch.int32)[..., -1], found, alarm)

    def _compare(self, batch_rows: Tensor, first: Tensor, second: Tensor, alarm: RowAlarm) -> None:
        if len(batch_rows):
            compare, table = self._decoder.stack.ops.evidence.compare, self._decoder.evidence.rows
            compare(table, batch_rows, first.contiguous(), second.contiguous(), alarm)


def _sealed(values: Tensor, width: int, rows: int = 0) -> Tensor:
    """Pad rows of 32-bit values to that size, and add a column with each one's digest."""
    padding = 0, width + 1 - values.shape[1], 0, max(rows - len(values), 0)
    sealed = torch.nn.functional.pad(values, padding)
    sealed.view(torch.int32)[:, -1] = _digests(sealed[:, :-1])
    return sealed


def _digests(values: Tensor) -> Tensor:
    width = values.shape[-1]
    return folded_digests(values, column_factors(1 << width.bit_length(), values.device)[:width])
