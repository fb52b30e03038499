"""Real faults, made on request, so that the alarm can be seen to work.

A drill changes only this rank's own data, and tells nobody: the cross-check has to find it.
"""

from collections.abc import Iterator

import structlog
from torch import Tensor

from model.decoder import Decoder
from ranks.crosscheck.verdict import accept_drafts
from ranks.options import Drill, Options
from scheduler.step_plan import ScheduledSequence, StepPlan

log = structlog.get_logger()


def validate_drills(options: Options, world_size: int) -> str | None:
    """Why the drills could never be noticed, if so."""
    for drill in options.drill:
        if world_size == 1:
            return "--drill needs at least two ranks: one rank has nobody to disagree with."
        if drill.rank >= world_size:
            return f"--drill names rank {drill.rank}, but the ranks are 0 to {world_size - 1}."
        if drill.kind == "accept" and options.speculative == "off":
            return "--drill accept needs drafts, but --speculative is off."
        if drill.kind == "state" and options.block_size == 1:
            return "--drill state needs a block that is partly filled: raise --block-size."
    return None


class Drills:
    def __init__(self, drills: list[Drill], decoder: Decoder, block_size: int) -> None:
        self._pending = drills
        self._decoder = decoder
        self._block_size = block_size

    def corrupt_state(self, plan: StepPlan) -> None:
        for drill, entry, _ in self._candidates(plan):
            # A block that is partly filled is in no other table, and not in the prefix cache.
            if drill.kind == "state" and entry.start % self._block_size and not entry.starts_slot:
                self._decoder.corrupt(entry.writes[0].block, entry.slot)
                self._fired(drill, entry)

    def corrupt_sampled_tokens(self, plan: StepPlan, picks: Tensor) -> None:
        for drill, entry, first in self._candidates(plan):
            if drill.kind == "state" or (drill.kind == "accept" and not entry.drafts):
                continue
            accepted, next_token = accept_drafts(
                entry.drafts, picks[first : first + entry.num_logits].tolist()
            )
            if drill.kind == "token":
                picks[first + accepted] = _other_than(next_token, *entry.drafts[accepted:][:1])
            else:
                picks[first] = _other_than(entry.drafts[0]) if accepted else entry.drafts[0]
            self._fired(drill, entry)

    def _candidates(self, plan: StepPlan) -> Iterator[tuple[Drill, ScheduledSequence, int]]:
        """Each drill whose request is decoding, with the place of that entry's first pick."""
        for drill in list(self._pending):
            for entry, first in plan.with_logits_offsets():
                if entry.admission == drill.admission and entry.decoding:
                    yield drill, entry, first

    def _fired(self, drill: Drill, entry: ScheduledSequence) -> None:
        self._pending.remove(drill)
        log.warning("drill fired", kind=drill.kind, request=entry.request_id)


def _other_than(*tokens: int) -> int:
    return min(set(range(len(tokens) + 1)) - set(tokens))
