"""Fault injection (`--drill`), which lets an operator see the cross-check and its alerts work.

A drill damages only this rank's own data, never the evidence, and tells no other rank: the
cross-check has to find it.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile

import structlog
import torch
from torch import Tensor

from lockstep.collectives.dispatch import ExpertDispatcher, RoutedRows
from lockstep.model.decoder import Decoder
from lockstep.model.layers.moe import MoE
from lockstep.model.layers.stack import Layer
from lockstep.ranks.crosscheck.verdict import accept_drafts
from lockstep.ranks.options import Drill, Options
from lockstep.ranks.sampling.sampler import SampledRow
from lockstep.scheduler.step_plan import ScheduledSequence, SequenceResult, StepPlan

log = structlog.get_logger()

# These need no second rank, because they are found by known answers.
ON_ONE_RANK = ("expert", "head")
# These damage what an attention group computes for its own sequences.
IN_GROUP = ("state", "router", "norm", "sum", "nan")
# Of those, these are found only by comparing the ranks of the group.
BY_FINGERPRINT = ("state", "norm", "nan")
SUM_ERROR = 2.0**-10


def validate_drills(options: Options, world_size: int) -> str | None:
    """Return an error message if one of the drills could never be noticed."""
    for drill in options.drill:
        if world_size == 1 and drill.kind not in ON_ONE_RANK:
            return (
                f"--drill {drill.kind} needs at least two ranks: one rank has nobody to disagree "
                "with. Only expert and head work on one."
            )
        if options.data_parallel_size == world_size and drill.kind in BY_FINGERPRINT:
            return (
                f"--drill {drill.kind} needs at least two ranks in each attention group: nothing "
                "sees that fault in a group of one. Lower --data-parallel-size."
            )
        if drill.rank >= world_size:
            return f"--drill names rank {drill.rank}, but the ranks are 0 to {world_size - 1}."
        if drill.kind == "accept" and options.speculative == "off":
            return "--drill accept needs drafts, but --speculative is off."
        if drill.kind == "state" and options.block_size == 1:
            return "--drill state needs a block that is partly filled: raise --block-size."
    return None


class FaultyDispatcher(ExpertDispatcher):
    """Adds `errors`, which are 0 outside a drill, to the sums that it receives.

    They are data and not a branch, so that graphs and replayed calls apply them too.
    """

    def __init__(self, real: ExpertDispatcher, errors: Tensor) -> None:
        super().__init__(real.group, real.placement, real.call)
        self._real = real
        self._errors = errors  # [rows]

    def dispatch(self, rows: RoutedRows) -> RoutedRows:
        return self._real.dispatch(rows)

    def combine(self, partial_sums: Tensor) -> Tensor:
        total = self._real.combine(partial_sums)
        self.call(total[:, 0].add_, self._errors[: len(total)])
        return total


class Drills:
    """This rank's drills. Each acts in its request's decoding steps, until that request fails.

    The first such step is usually the last. But the request may need none of this rank's experts
    in it, or may have only one token to choose from.
    """

    def __init__(self, drills: list[Drill], decoder: Decoder, block_size: int) -> None:
        """Make this before any graph is captured."""
        self._pending = drills
        self._announced: set[Drill] = set()
        self._decoder = decoder
        self._block_size = block_size
        self._wrongly_sampled: list[int] = []  # Entries of this step's plan.
        if any(drill.kind == "sum" for drill in drills):
            self._sum_errors = torch.zeros_like(decoder.evidence.rows[:, 0], dtype=torch.float64)
            self._moe.dispatcher = FaultyDispatcher(self._moe.dispatcher, self._sum_errors)

    @contextmanager
    def damaging(self, plan: StepPlan) -> Iterator[None]:
        """Damage weights, sums or state for the forward pass. All but state is then repaired."""
        self._wrongly_sampled = []
        with ExitStack() as repairs:
            for drill, index, entry in self._candidates(plan):
                if drill.kind == "state":
                    # Only a partly filled block is damaged. Nothing else can share it.
                    if entry.starts_slot or not entry.start % self._block_size:
                        continue
                    self._decoder.corrupt(entry.writes[0].block, entry.slot)
                elif drill.kind == "sum":
                    earlier = plan.entries[plan.entries_of(entry.group).start : index]
                    row = sum(before.num_rows for before in earlier)
                    self._sum_errors[row] = SUM_ERROR
                    repairs.callback(self._sum_errors.zero_)
                elif drill.kind == "sampler" and not entry.armed:
                    self._wrongly_sampled.append(index)
                elif (weights := self._weights(drill.kind)) is not None:
                    repairs.callback(weights.copy_, weights.clone())
                    _damage(weights, drill.kind)
                else:
                    continue
                self._fired(drill, entry)
            yield

    def corrupt_logits(self, logits: Tensor, rows: list[SampledRow]) -> Tensor:
        """For `sampler`, make the least likely tokens the likeliest."""
        for index, row in enumerate(rows if self._wrongly_sampled else ()):
            if row.entry in self._wrongly_sampled:
                logits = logits.clone()
                logits[index] = logits[index].where(logits[index].isinf(), -logits[index])
        return logits

    def corrupt_sampled_tokens(self, plan: StepPlan, sampled_tokens: Tensor) -> None:
        """Change the next token for `token` or an armed `sampler`, or a verdict for `accept`."""
        for drill, index, entry in self._candidates(plan):
            offset = sum(before.num_logits for before in plan.entries[:index])
            tokens = sampled_tokens[offset : offset + entry.num_logits]
            if drill.kind == "token" or (drill.kind == "sampler" and entry.armed):
                accepted, next_token = accept_drafts(entry.drafts, tokens.tolist())
                # It must not become the rejected draft, either.
                tokens[accepted] = _other_than(next_token, *entry.drafts[accepted:][:1])
            elif drill.kind == "accept" and entry.drafts:
                draft = entry.drafts[0]
                tokens[0] = _other_than(draft) if tokens[0] == draft else draft
            else:
                continue
            self._fired(drill, entry)

    def end_step(self, plan: StepPlan, results: list[SequenceResult]) -> None:
        for drill, index, _ in self._candidates(plan):
            if results[index].failure:
                self._pending.remove(drill)

    @property
    def _layer(self) -> Layer:
        """The middle one of the layers that have experts."""
        layers = [layer for layer in self._decoder.stack.layers if isinstance(layer.mlp, MoE)]
        return layers[len(layers) // 2]

    @property
    def _moe(self) -> MoE:
        assert isinstance(self._layer.mlp, MoE)
        return self._layer.mlp

    def _weights(self, kind: str) -> Tensor | None:
        """Return a view of the values that a drill of this kind damages, if it damages weights."""
        match kind:
            case "router":
                return self._moe.router.data[0, :1]
            case "norm":
                return self._layer.mlp_norm.weight[:1]
            case "nan":
                before = takewhile(lambda each: each is not self._layer, self._decoder.layers)
                # A layer may have experts alone. Attention is then in an earlier one.
                attending = [layer for layer in (*before, self._layer) if layer.mixer]
                return (attending[-1] if attending else self._layer).mixer_norm.weight[:1]
            case "expert":  # One value in each, as it is not known which the request will use.
                return self._moe.experts.down.data[:, 0, 0]
            case "head":
                return self._decoder.lm_head.weight.data[0, :1]
        return None

    def _candidates(self, plan: StepPlan) -> Iterator[tuple[Drill, int, ScheduledSequence]]:
        """Yield each drill whose request is decoding, with the entry and its index.

        The Nth request may go to another attention group. A drill that can act only in its rank's
        own group therefore takes any later request too.
        """
        group = self._decoder.lm_head.group
        for drill in list(self._pending):
            entries: Iterable[tuple[int, ScheduledSequence]] = enumerate(plan.entries)
            last = drill.admission
            if drill.kind in IN_GROUP and group.attention_groups.num_groups > 1:
                entries = ((n, plan.entries[n]) for n in plan.entries_of(group.own_group))
                last = sys.maxsize
            for index, entry in entries:
                if drill.admission <= entry.admission <= last and entry.decoding:
                    yield drill, index, entry
                    break

    def _fired(self, drill: Drill, entry: ScheduledSequence) -> None:
        if drill not in self._announced:
            self._announced.add(drill)
            log.warning("drill fired", kind=drill.kind, request=entry.request_id)


def _damage(weights: Tensor, kind: str) -> None:
    if kind == "nan":
        weights.fill_(torch.nan)
    elif weights.is_floating_point():
        weights.add_(1)  # Unlike a flipped sign, this also changes a weight of 0.
    else:
        weights.bitwise_xor_(4)


def _other_than(*tokens: int) -> int:
    return min(set(range(len(tokens) + 1)) - set(tokens))
