"""Makes the entries of a plan: their rows, their drafts and the blocks that those need.

A sequence may have an entry in flight, whose tokens are not known yet. It is then planned as if all
its drafts will pass.
"""

from collections.abc import Callable, Collection
from itertools import groupby
from operator import attrgetter

import msgspec
import numpy as np

from lockstep.scheduler.cache.prefix_cache import PrefixCache
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.rules import armed_drafts, is_armed, may_start_reasoning
from lockstep.scheduler.sequence import Sequence
from lockstep.scheduler.slots import Slots
from lockstep.scheduler.speculation.policy import DraftPolicy
from lockstep.scheduler.step_plan import ARMED, REPLAYS, SAMPLES, SCORES_PROMPT, SlotStart, where

# A larger batch takes turns at prompt lookup. Its drafts would seldom pay, and cost host time.
MAX_LOOKUPS = 256


class EntryPlanner:
    """For each step, call `plan_decoding`, and then `plan_chunk` for each prompt."""

    def __init__(self, config: SchedulerConfig, slots: Slots, caches: list[PrefixCache]) -> None:
        self.policy = DraftPolicy(config) if config.adaptive_drafts else None
        self.num_to_propose = 0  # In the step that is being planned.
        self._config, self._slots, self._caches = config, slots, caches
        self._builder, self._next = slots.builder, slots.builder.next
        self._lookups = 0

    def plan_decoding(
        self,
        resting: Collection[Sequence],
        undrafted: Collection[Sequence],
        has_drafter: bool,
        make_room: Callable[[int], None],
    ) -> None:
        """Give a row to all that decode, but for those that rest or must have ended by now.

        `make_room` is given a group that has no free block, and must preempt one of its sequences.
        """
        config, slots, entry = self._config, self._slots, self._next
        is_due = slots.decoding & (entry.start - slots.slack < slots.end)
        for sequence in resting:
            is_due[sequence.slot] = False
        due = is_due.nonzero()[0]
        for slot in where(is_due & slots.arming_may_change):
            self._arm(slots.sequences[slot])
        counts = self._choose_drafts(due, undrafted) if has_drafter else {}
        self._builder.add_decoding(due, slots.armed[due], self.num_to_propose)
        self._add_drafts(counts)

        reach = entry.start[due] + entry.num_drafts[due] + self._lookahead(self.num_to_propose)
        capacity = entry.capacity[due]
        if len(short := due[(reach >= capacity) & (capacity < config.max_seq_len)]):
            self._add_one_block_each(short)
        for slot in due[reach >= entry.capacity[due]].tolist() if len(short) else ():
            while slots.decoding[slot] and not self._reserve(slots.sequences[slot]):
                make_room(slot // config.max_batch_size)
        if config.state_layout:
            for older, sequence in enumerate(self._by_age(due)):
                self._add_snapshots(sequence, older)

    def plan_chunk(self, sequence: Sequence, num_tokens: int) -> None:
        """Plan the next of a sequence's known tokens. It has had blocks for them all along."""
        slot, builder = sequence.slot, self._builder
        if sequence.starts_slot:
            builder.start_slot(slot, _slot_start(sequence), sequence.admission, sequence.planned)
            sequence.starts_slot, sequence.drafts = False, []
        start, end = sequence.planned, sequence.planned + num_tokens
        sequence.planned, is_last = end, end == len(sequence.tokens)
        flags = ARMED * self._arm(sequence, False) + SCORES_PROMPT * sequence.needs_prompt_logprobs
        if answer_start := sequence.request.sampling.answer_start:  # Its own token is not wanted.
            flags = ARMED + REPLAYS * (end >= answer_start)
        following = (SAMPLES, self.num_to_propose) if is_last else (sequence.tokens[end], 0)
        builder.add_chunk(slot, sequence.tokens[start:end], *following, flags)
        self._reserve(sequence)
        if self._config.state_layout:
            self._add_snapshots(sequence, None)
        self._slots.decoding[slot] = is_last

    def _arm(self, sequence: Sequence, is_decoding: bool = True) -> bool:
        """A token that is still in flight counts for the worst that it could be."""
        slots, slot, detector = self._slots, sequence.slot, sequence.loop_detector
        sampling, stage = sequence.request.sampling, sequence.reasoning_state.stage
        has_bans = detector is not None and detector.bans_from(len(sequence.tokens))
        armed = is_armed(sampling, sequence.num_generated, stage, has_bans)
        is_open = may_start_reasoning(sampling, stage)
        slots.armed[slot] = armed and not (is_open and is_decoding and slots.in_flight[slot])
        slots.arming_may_change[slot] = is_open or armed != is_armed(sampling)
        return bool(slots.armed[slot])

    def _choose_drafts(
        self, due: np.ndarray, undrafted: Collection[Sequence]
    ) -> dict[Sequence, int]:
        """Set `num_to_propose`, and return how many drafts each sequence is to verify."""
        slots, drafted = self._slots, due
        if not self._config.max_proposed and len(due) > MAX_LOOKUPS:
            self._lookups += MAX_LOOKUPS
            drafted = np.roll(due, -self._lookups)[:MAX_LOOKUPS]
        offers = {}
        for sequence in slots.sequences[drafted].tolist():
            if sequence not in undrafted and (count := self._offer(sequence)):
                offers[sequence] = count
        if self.policy is None:
            self.num_to_propose = self._config.max_proposed
            return offers
        counts, self.num_to_propose = self.policy.choose(offers, len(due))
        return counts

    def _offer(self, sequence: Sequence) -> int:
        slot, slots = sequence.slot, self._slots
        in_flight = slots.in_flight.item(slot)
        if sequence.proposer:
            pending = sequence.drafts[: slots.slack.item(slot)] if in_flight else None
            sequence.drafts = sequence.proposer(sequence.tokens, pending)
            if sequence.drafts:
                self._builder.lookup_drafts[slot] = sequence.drafts
        elif in_flight:
            return int(self._next.num_to_propose.item(slot))
        return len(sequence.drafts)

    def _add_drafts(self, counts: dict[Sequence, int]) -> None:
        """Drafts leave a row for every slot, and stop short of what would need a known token."""
        config, slots, entry = self._config, self._slots, self._next
        spare_rows: dict[int, int] = {}
        for sequence, count in counts.items():
            slot, group = sequence.slot, sequence.group
            if group not in spare_rows:
                in_group = slots.sequences[config.slots_of(group)]
                spare_rows[group] = config.token_budget - int(np.count_nonzero(in_group))
            count = min(count, spare_rows[group], slots.end.item(slot) - 1 - entry.start.item(slot))
            if not slots.in_flight.item(slot):
                drafts, stage = sequence.drafts, sequence.reasoning_state.stage
                if slots.armed.item(slot):
                    drafts = armed_drafts(drafts, sequence.request.sampling, stage)
                if sequence.loop_detector:
                    drafts = sequence.loop_detector.allowed_drafts(drafts)
                count = min(count, len(drafts))
            if count > 0:
                entry.num_drafts[slot] = count
                spare_rows[group] -= count

    def _lookahead(self, num_to_propose: int) -> int:
        """Return how many positions of KV cache the drafter needs past the verified rows."""
        return num_to_propose + self._config.extra_lookahead_slots if num_to_propose else 0

    def _add_one_block_each(self, slots: np.ndarray) -> None:
        """That is nearly always enough, and takes far fewer Python calls than `_reserve`."""
        grown, blocks = [], []
        for group, members in groupby(self._slots.sequences[slots].tolist(), attrgetter("group")):
            if found := self._caches[group].grow_each(sequences := list(members)):
                grown += [each.slot for each in sequences]
                blocks += found
        self._builder.send_one_each(grown, blocks)

    def _reserve(self, sequence: Sequence) -> bool:
        """Find blocks for its entry. Going without drafts beats preempting."""
        slot, entry = sequence.slot, self._next
        end = entry.start.item(slot) + entry.num_tokens.item(slot)
        ahead = entry.num_drafts.item(slot) + self._lookahead(entry.num_to_propose.item(slot))
        cache = self._caches[sequence.group]
        if not cache.grow(sequence, end + ahead):
            entry.num_drafts[slot] = 0
            entry.num_to_propose[slot] = min(entry.num_to_propose[slot], 1)
            if not cache.grow(sequence, end):
                return False
        self._builder.send_blocks(slot, sequence.blocks)
        return True

    def _by_age(self, due: np.ndarray) -> list[Sequence]:
        return sorted(filter(None, self._slots.sequences[due]), key=lambda each: each.admission)

    def _add_snapshots(self, sequence: Sequence, num_older: int | None) -> None:
        """Plan the recurrent states to save: for the prefix cache, and to rewind a loop to."""
        config, slot, entry = self._config, sequence.slot, self._next
        start, layout = entry.start.item(slot), config.state_layout
        end = start + entry.num_tokens.item(slot)
        in_group = None if num_older is None else num_older // config.num_groups
        last = end + entry.num_drafts.item(slot)
        writes = self._caches[sequence.group].snapshot_writes(sequence, start, last, in_group)
        if sequence.loop_detector and layout:
            first_in_ring = layout.first_in_ring(slot % config.max_batch_size)
            writes += sequence.loop_detector.snapshot_writes(start, end, first_in_ring)
        if writes:
            self._builder.snapshot_writes[slot] = writes


def _slot_start(sequence: Sequence) -> SlotStart:
    prompt, params = sequence.request.prompt, sequence.request.sampling
    question = prompt[: params.answer_start] if params.answer_start else prompt
    return SlotStart(
        sequence.request.id,
        sequence.initial_state,
        # Rank 0 follows these by itself, and sends masks.
        msgspec.structs.replace(
            params, grammar=None, reasoning=None, bad_words=[], allowed_token_ids=None
        ),
        prompt_tokens=list(set(question)) if params.repetition_penalty != 1 else [],
        answer_tokens=sequence.tokens[len(prompt) :] if params.has_penalties else [],
    )
