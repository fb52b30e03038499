"""Fault injection (`--drill`), which lets an operator see the cross-check and its alerts work.

A drill damages only this rank's own data, never the evidence, and tells no other rank: the
cross-check has to find it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile

import structlog
import torch
from torch import Tensor

from lockstep.collectives.dispatch import Arrival, ExpertDispatcher, RoutedRows
from lockstep.model.decoder import Decoder
from lockstep.model.kernels.types import Alarm, AlarmWord
from lockstep.model.layers.moe import MoE
from lockstep.model.layers.stack import Layer
from lockstep.ranks.crosscheck.verdict import accept_drafts
from lockstep.ranks.options import Drill, Options
from lockstep.ranks.replicas import attention_groups
from lockstep.ranks.runner.block_tables import BlockTables, to_device
from lockstep.ranks.runner.slot_table import Rows
from lockstep.ranks.sampling.samplers import samplers_by_slot
from lockstep.scheduler.step_plan import INVALID, Entries, StepPlan, StepResults, where

log = structlog.get_logger()

# These damage what an attention group computes for its own sequences.
IN_GROUP = ("state", "router", "norm", "sum", "nan")
SUM_ERROR = 2.0**-10
RESULT_ERROR = 1 << 30  # The highest bit of a float32's exponent.


def validate_drills(options: Options, world_size: int, checks_rows: bool = True) -> str | None:
    """Return an error message if one of the drills could never be noticed.

    `checks_rows` is that of the kernels, once they are known.
    """
    replicas = attention_groups(options, world_size, "native" if checks_rows else "torch").replicas
    for drill in options.drill:
        is_alone = drill.kind == "state" and replicas == 1
        if not checks_rows and (is_alone or drill.kind == "result"):
            return (
                f"--drill {drill.kind} needs the native or the Triton kernels. Those of torch "
                "check no result, and no cache that only one rank has."
            )
        if drill.rank >= world_size:
            return f"--drill names rank {drill.rank}, but the ranks are 0 to {world_size - 1}."
        if drill.kind == "sum" and options.expert_return == "routed":
            return "--drill sum needs sums between the ranks, but --expert-return is routed."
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

    def dispatch(self, rows: RoutedRows) -> Arrival:
        return self._real.dispatch(rows)

    def combine(self, partial_sums: Tensor) -> Tensor:
        total = self._real.combine(partial_sums)
        self.group.wait()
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
        self._in_flight: dict[Drill, int] = {}  # The step of each that has fired, until it ends.
        if any(drill.kind == "sum" for drill in drills):
            self._sum_errors = torch.zeros_like(decoder.evidence.rows[:, 0], dtype=torch.float64)
            self._moe.dispatcher = FaultyDispatcher(self._moe.dispatcher, self._sum_errors)

    @contextmanager
    def damaging(self, rows: Rows, tables: BlockTables, num_rows: int) -> Iterator[None]:
        """Damage a forward pass, in which each group has that many rows. Only state stays so."""
        self._wrongly_sampled, plan, size = [], rows.plan, self._block_size
        with ExitStack() as repairs:
            for drill, index, entry in self._candidates(rows):
                if drill in self._in_flight:
                    continue
                if drill.kind == "state":
                    # Only a block that stays partly filled is damaged. Nothing else can share it.
                    place, filled = divmod(rows.start.item(index), size)
                    if not filled or entry.start // size != place:
                        continue
                    block = tables.on_host.item(tables.offsets(entry.slot) + place)
                    self._decoder.corrupt(block, entry.slot % plan.slots_per_group)
                elif drill.kind == "sum":
                    self._sum_errors[plan.padded(plan.first_rows, 0).item(index)] = SUM_ERROR
                    repairs.callback(self._sum_errors.zero_)
                elif drill.kind == "result":
                    known = self._moe.experts.down.known
                    assert known
                    row = plan.padded(plan.first_rows, num_rows).item(index)
                    repairs.enter_context(glitching(known.alarm, RESULT_ERROR, -1, row, 0))
                elif drill.kind == "sampler" and self._samples(plan, entry):
                    self._wrongly_sampled.append(index)
                elif (weights := self._weights(drill.kind)) is not None:
                    repairs.callback(weights.copy_, weights.clone())
                    _damage(weights, drill.kind)
                else:
                    continue
                self._fired(drill, rows, index)
            yield

    def corrupt_logits(self, logits: Tensor, entries: list[int]) -> Tensor:
        """For `sampler`, make the least likely tokens the likeliest. `entries` is by row."""
        for index, entry in enumerate(entries if self._wrongly_sampled else ()):
            if entry in self._wrongly_sampled:
                logits = logits.clone()
                logits[index] = logits[index].where(logits[index].isinf(), -logits[index])
        return logits

    def corrupt_sampled_tokens(self, rows: Rows, sampled_tokens: Tensor) -> None:
        """Change a verdict for `accept`, or the next token for `token` or an idle `sampler`."""
        plan = rows.plan
        for drill, index, entry in self._candidates(rows):
            tokens = sampled_tokens[slice(*plan.first_logits[index : index + 2])]
            drafts = rows.tokens_of(index)[1:]
            if drill.kind == "token" or (
                drill.kind == "sampler" and not self._samples(plan, entry)
            ):
                verdicts = accept_drafts(rows, sampled_tokens.cpu().numpy())
                accepted, next_token = (each.item(index) for each in verdicts)
                # It must not become the rejected draft, either.
                tokens[accepted] = _other_than(next_token, *drafts[accepted:][:1])
            elif drill.kind == "accept" and drafts and drafts[0] != INVALID:
                tokens[0] = _other_than(drafts[0]) if tokens[0] == drafts[0] else drafts[0]
            else:
                continue
            self._fired(drill, rows, index)

    def end_step(self, rows: Rows, results: StepResults) -> None:
        for drill, index, _ in self._candidates(rows):
            if index in results.failures:
                self._pending.remove(drill)
        self._in_flight = {each: at for each, at in self._in_flight.items() if at > rows.plan.step}

    def _samples(self, plan: StepPlan, entry: Entries) -> bool:
        group = self._decoder.lm_head.group
        samplers = samplers_by_slot(group.attention_groups, plan.slots_per_group)
        return not entry.armed and group.rank in samplers[entry.slot]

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

    def _candidates(self, rows: Rows) -> Iterator[tuple[Drill, int, Entries]]:
        """Yield each drill whose request is decoding, with the entry's index and the entry.

        The Nth request may go to another attention group. A drill that can act only in its rank's
        own group therefore takes any later request too.
        """
        plan, group = rows.plan, self._decoder.lm_head.group
        for drill in list(self._pending):
            is_target = plan.entries.admission == drill.admission
            if drill.kind in IN_GROUP and group.attention_groups.num_groups > 1:
                is_later = plan.entries.admission >= drill.admission
                is_target = is_later & (plan.groups == group.own_group)
            for index in where(is_target & plan.entries.decoding & ~rows.has_failed)[:1]:
                yield drill, index, plan.entry(index)

    def _fired(self, drill: Drill, rows: Rows, index: int) -> None:
        self._in_flight[drill] = rows.plan.step
        if drill not in self._announced:
            self._announced.add(drill)
            log.warning("drill fired", kind=drill.kind, request=rows.request_ids[index])


@contextmanager
def glitching(alarm: Alarm, bits: int, matrix: int, row: int, column: int) -> Iterator[None]:
    """Have the kernels flip those bits of one result, as `AlarmWord` describes."""
    words = alarm.words[AlarmWord.GLITCH_BITS :]
    words.copy_(to_device(torch.tensor([bits, matrix, row, column]), words.device))
    try:
        yield
    finally:
        words.zero_()


def _damage(weights: Tensor, kind: str) -> None:
    if kind == "nan":
        weights.fill_(torch.nan)
    elif weights.is_floating_point():
        weights.add_(1)  # Unlike a flipped sign, this also changes a weight of 0.
    else:
        weights.bitwise_xor_(4)


def _other_than(*tokens: int) -> int:
    return min(set(range(len(tokens) + 1)) - set(tokens))
