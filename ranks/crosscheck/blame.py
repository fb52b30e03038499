"""Decides which rank is at fault, and in which part. The step and `lockstep explain` share it."""

import enum
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from lockstep.collectives.rank_info import name_numbers
from lockstep.ranks.crosscheck.verdict import Fault, K2Verdict, RankVerdict


class Part(enum.StrEnum):
    """Where in the step a fault is. A metric's label shows these values."""

    ATTENTION = "attention"  # With all else that adds to the residual on every rank.
    NORM = "norm"
    ROUTER = "router"
    EXPERT = "expert"
    SUM = "sum"
    HEAD = "head"
    LOGITS = "logits"
    SAMPLER = "sampler"
    VERDICT = "verdict"
    WEIGHTS = "weights"
    EMBEDDING = "embedding"
    BUFFER = "buffer"  # Between two kernels, or as a norm, RoPE, a gate or the routing wrote it.
    DISPATCH = "dispatch"  # Between attention groups.
    GATHER = "gather"  # Of a split layer's heads and columns, or in a routed return.


# The faults that a rank can pin on itself, with no comparison.
OWN_FAULTS = {
    Fault.SHARD_SENT: Part.GATHER,
    Fault.SHARD_RECEIVED: Part.GATHER,
    Fault.BUFFER: Part.BUFFER,
    Fault.EMBEDDING: Part.EMBEDDING,
    Fault.ATTENTION: Part.ATTENTION,
    Fault.NORM: Part.NORM,
    Fault.ROUTER: Part.ROUTER,
    Fault.WEIGHTS: Part.WEIGHTS,
    Fault.EXPERT: Part.EXPERT,
    Fault.HEAD: Part.HEAD,
    Fault.SUM: Part.SUM,
    Fault.RETURN: Part.GATHER,
    Fault.LOGITS: Part.LOGITS,
    Fault.SAMPLER: Part.SAMPLER,
    Fault.HOST_READING: Part.VERDICT,
}
# The fields of `LayerHashes`, in the order in which a layer computes them.
HASHED_PARTS = {
    "residual": Part.ATTENTION,
    "normed": Part.NORM,
    "routing": Part.ROUTER,
    "sum": Part.SUM,
}
# How a message names each part, without a layer and with one.
PART_NAMES = {
    Part.ATTENTION: ("attention", "attention, at or before layer {}"),
    Part.NORM: ("the final norm", "the norm before the experts of layer {}"),
    Part.ROUTER: ("a router", "the router of layer {}"),
    Part.EXPERT: ("an expert", "an expert of layer {}"),
    Part.SUM: ("the sum over experts", "the sum over experts of layer {}"),
    Part.HEAD: ("the LM head", ""),
    Part.LOGITS: ("the gathering of the logits", ""),
    Part.SAMPLER: ("the sampler", ""),
    Part.VERDICT: ("the acceptance of drafts", ""),
    Part.WEIGHTS: ("a matrix outside the experts", "a matrix of layer {}, outside its experts"),
    Part.EMBEDDING: ("the embedding of a token or of a position", ""),
    Part.BUFFER: ("a buffer", "a buffer of layer {}, or the kernel that wrote it"),
    Part.DISPATCH: ("the gathering of rows for the LM head", "the dispatch of layer {}"),
    Part.GATHER: ("the exchange of outputs", "the exchange of outputs in layer {}"),
}
NO_VERDICT = K2Verdict(0, 0, 0, 0)


class Blame(NamedTuple):
    ranks: tuple[int, ...]  # Those at fault. It is empty if none can be named.
    part: Part
    layer: int | None = None  # Counted from 0, as in a checkpoint's names.
    tied: tuple[int, ...] = ()  # In a tie, the ranks that disagree.

    def __str__(self) -> str:
        """Return a sentence without its full stop, which starts with the ranks at fault."""
        where = PART_NAMES[self.part][self.layer is not None].format(self.layer)
        if self.ranks:
            return f"{name_numbers('Rank', list(self.ranks))} went wrong in {where}"
        if self.tied:
            ranks = name_numbers("rank", list(self.tied))
            return f"It is a tie, so no rank can be blamed: {ranks} disagreed in {where}"
        return f"No rank can be blamed, but data was damaged between the ranks in {where}"


def blame(verdicts: Mapping[int, RankVerdict]) -> Blame | None:
    """Blame one sequence's fault, given its verdicts by rank. Return None if there is no fault.

    A rank that failed a check of its own is at fault. Otherwise the minority is, even if rank 0 is
    in it. Among sides of one size, the side that was first to compute NaN or infinity is. With
    several attention groups, the sequence's own group is first compared within itself.
    """
    worst = max(verdict.fault for verdict in verdicts.values())
    ranks = tuple(rank for rank, verdict in verdicts.items() if verdict.fault is worst)
    if worst is Fault.DISPUTE:
        return Blame((), Part.SAMPLER, tied=ranks)
    if worst in OWN_FAULTS:
        layer = verdicts[ranks[0]].layer
        if worst is Fault.SUM and len(ranks) == len(verdicts) > 1:
            ranks = ()  # All received the same wrong sum, and its sender is not known.
        if worst is Fault.RETURN and (found := _blame_routing(verdicts, layer or 0)):
            return found
        if worst in (Fault.SHARD_RECEIVED, Fault.RETURN) and len(ranks) > 1:
            ranks = ()  # It was damaged after its sender had checked it.
        return Blame(ranks, OWN_FAULTS[worst], layer)

    members = {
        rank: RankVerdict(NO_VERDICT, own.fingerprint, not_finite=own.not_finite, layers=own.layers)
        for rank, verdict in verdicts.items()
        if (own := verdict.group)
    }
    if members and (found := _blame_minority(members)):
        return found
    found = _blame_minority(verdicts)
    # All that the ranks of different groups can hash alike is what was dispatched to them.
    if found and members and found.part is not Part.SAMPLER:
        return found._replace(part=Part.DISPATCH)
    return found


def _blame_routing(verdicts: Mapping[int, RankVerdict], layer: int) -> Blame | None:
    """A rank whose dispatch was damaged fills a routed return's slots in another order."""
    seen = {r: RankVerdict(NO_VERDICT, each.layers[layer].routing) for r, each in verdicts.items()}
    found = _blame_minority(seen)
    return found and found._replace(part=Part.DISPATCH, layer=layer)


def _blame_minority(verdicts: Mapping[int, RankVerdict]) -> Blame | None:
    sides = _sides(verdicts)
    if len(sides) == 1:
        return None

    def standing(side: list[int]) -> tuple[int, int]:
        return len(side), -verdicts[side[0]].not_finite

    first, second, *_ = sorted(sides, key=standing, reverse=True)
    part, layer = _first_difference(verdicts[first[0]], verdicts[second[0]])
    if standing(first) == standing(second):
        return Blame((), part, layer, tied=tuple(verdicts))
    return Blame(tuple(rank for rank in verdicts if rank not in first), part, layer)


def _sides(verdicts: Mapping[int, RankVerdict]) -> list[list[int]]:
    """Group the ranks that agree with each other."""
    drafts_dropped = any(theirs.fault is Fault.DRAFT for theirs in verdicts.values())
    sides = defaultdict(list)
    for rank, theirs in verdicts.items():
        k2 = theirs.verdict
        num_drafts = None if drafts_dropped else k2.num_drafts
        evidence = theirs.fingerprint, theirs.not_finite
        sides[k2.accepted, k2.next_token, num_drafts, k2.position, evidence].append(rank)
    return list(sides.values())


def _first_difference(one: RankVerdict, other: RankVerdict) -> tuple[Part, int | None]:
    if one.fingerprint == other.fingerprint and one.not_finite == other.not_finite:
        return Part.SAMPLER, None
    final = len(one.layers) - 1
    for layer, (mine, theirs) in enumerate(zip(one.layers, other.layers, strict=False)):
        for name, part in HASHED_PARTS.items():
            if getattr(mine, name) != getattr(theirs, name):
                return part, layer if layer < final else None
    # A fingerprint also takes in log-probabilities. Older flight records have no layers.
    return Part.SAMPLER if one.layers else Part.ATTENTION, None
