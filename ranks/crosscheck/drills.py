"""Fault injection (`--drill`), which lets an operator see the cross-check and its alerts work.

A drill corrupts only this rank's own data and tells no other rank: the cross-check has to find it.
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
    """Return an error message if one of the drills could never be noticed."""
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
    """This rank's drills. Each fires once, in the first decoding step that suits it."""

    def __init__(self, drills: list[Drill], decoder: Decoder, block_size: int) -> None:
        self._pending = drills
        self._decoder = decoder
        self._block_size = block_size

    def corrupt_state(self, plan: StepPlan) -> None:
        """Fire `state` drills, which damage a sequence's KV cache or recurrent state."""
        for drill, entry, _ in self._candidates(plan):
            # Only a partly filled block is damaged. No other sequence and no cache can hold it.
            if drill.kind == "state" and entry.start % self._block_size and not entry.starts_slot:
                self._decoder.corrupt(entry.writes[0].block, entry.slot)
                self._fired(drill, entry)

    def corrupt_sampled_tokens(self, plan: StepPlan, sampled_tokens: Tensor) -> None:
        """Fire `token` drills, which change the next token, and `accept`, which flip a verdict."""
        for drill, entry, offset in self._candidates(plan):
            if drill.kind == "state" or (drill.kind == "accept" and not entry.drafts):
                continue
            tokens = sampled_tokens[offset : offset + entry.num_logits]
            accepted, next_token = accept_drafts(entry.drafts, tokens.tolist())
            if drill.kind == "token":  # It must not become the rejected draft, either.
                tokens[accepted] = _other_than(next_token, *entry.drafts[accepted:][:1])
            else:
                tokens[0] = _other_than(entry.drafts[0]) if accepted else entry.drafts[0]
            self._fired(drill, entry)

    def _candidates(self, plan: StepPlan) -> Iterator[tuple[Drill, ScheduledSequence, int]]:
        """Yield each drill whose request is decoding, with the entry and its logits offset."""
        for drill in list(self._pending):
            for entry, offset in plan.with_logits_offsets():
                if entry.admission == drill.admission and entry.decoding:
                    yield drill, entry, offset

    def _fired(self, drill: Drill, entry: ScheduledSequence) -> None:
        self._pending.remove(drill)
        log.warning("drill fired", kind=drill.kind, request=entry.request_id)


def _other_than(*tokens: int) -> int:
    return min(set(range(len(tokens) + 1)) - set(tokens))
