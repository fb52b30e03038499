"""Stands in for the ranks in the scheduler's tests.

In place of keys and values, its cache holds the text that each was computed from, and so does each
recurrent state. So it can assert that every step reads what belongs to its sequence.
"""

import random
from collections import Counter, defaultdict
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.request import ErrorCode, Failure
from lockstep.scheduler.step_plan import StepResults, int32s

VOCAB = 5
MISMATCH = Failure(ErrorCode.VERDICT_MISMATCH, "")


def true_next(text):
    return hash(tuple(text)) % VOCAB


def scheduler_config(**changes):
    usual = {
        "vocab_size": VOCAB, "max_seq_len": 40, "max_batch_size": 4,
        "token_budget": 16, "block_size": 4, "num_blocks": 40,
    }  # fmt: skip
    values = usual | changes
    rows = max(values["token_budget"], values["max_batch_size"])
    return SchedulerConfig(
        **values | {"token_budget": rows, "prefill_budget": values["token_budget"]}
    )


def entries_of(step):
    """Return a step's entries, each with its request's id and the rest of its part of the plan."""
    plan, found = step.plan, []
    prompts, blocks = (
        iter(int32s(plan.prompt_tokens).tolist()),
        int32s(plan.new_blocks).reshape(-1, 3),
    )
    lookups = iter(int32s(plan.lookup_drafts).tolist())
    for index, sequence in enumerate(step.sequences):
        entry = plan.entry(index)
        derived = ("num_rows", "num_logits", "decoding", "armed")
        found.append(
            SimpleNamespace(
                **entry._asdict(),
                **{name: getattr(entry, name) for name in derived},
                request_id=sequence.request.id,
                sequence=sequence,
                group=plan.groups[index],
                starts_slot=plan.starts.get(entry.slot),
                tokens=[*islice(prompts, 0 if entry.decoding else entry.num_tokens)],
                lookups=[*islice(lookups, entry.num_drafts)],
                new_blocks=blocks[blocks[:, 0] == entry.slot, 1:].tolist(),
                snapshot_writes=plan.snapshot_writes.get(entry.slot, []),
            )
        )
    return found


def results_of(step, tokens, drafts=None, starts=None, failing=()):
    """Return the results that give each entry these tokens, and propose these drafts."""
    entries, count = step.plan.entries, len(tokens)
    accepted = np.array([max(len(each) - 1, 0) for each in tokens], int)
    sampled = [(each + [0] * n)[:n] for each, n in zip(tokens, entries.num_logits, strict=True)]
    depth = entries.num_to_propose.max(initial=0)
    proposed = [(each + [0] * depth)[:depth] for each in drafts or [[]] * count]
    return StepResults(
        accepted,
        np.array([each[-1] if each else 0 for each in tokens], int),
        (entries.start if starts is None else np.array(starts, int))
        + entries.num_tokens
        + accepted,
        np.array(proposed, int).reshape(count, depth),
        np.array([token for each in sampled for token in each], int),
        dict.fromkeys(failing, MISMATCH),
    )


class FakeRanks:
    """They run each step at once. If the scheduler runs ahead, it hears of that a step later."""

    def __init__(self, scheduler, rng=None, acceptance=0.6, model=true_next):
        self.scheduler, self.rng, self.acceptance = scheduler, rng or random.Random(0), acceptance
        self.model, self.states, self.slots = model, {}, {}
        self.unfinished, self.in_flight = set(), None
        self.memory, self.texts, self.outputs = {}, {}, defaultdict(list)

    def add(self, request):
        self.texts[request.id] = list(request.prompt)
        self.scheduler.add_request(request)

    def step(self, failing=()):
        """Returns what it has launched, with the `entries`."""
        step, config = self.scheduler.schedule(), self.scheduler.config
        entries = entries_of(step)
        assert entries or self.in_flight or self.scheduler.queue.costly
        assert sum(entry.num_rows for entry in entries) <= config.token_budget
        self.check_blocks()
        self.check_prompts(entries)
        fails = [n for n, entry in enumerate(entries) if entry.request_id in failing]
        ran = [self.run(entry, n in fails) for n, entry in enumerate(entries)]
        self.finish()
        if entries:
            self.in_flight = step, results_of(step, *zip(*ran, strict=True), fails)
        if not config.runs_ahead:
            self.finish()
        return SimpleNamespace(entries=entries, plan=step.plan, step=step)

    def finish(self):
        landing, self.in_flight = self.in_flight, None
        for output in self.scheduler.update(*landing).outputs if landing else ():
            self.texts[output.request_id] += output.tokens
            self.outputs[output.request_id].append(output)
            if output.rewound_to:
                prompt = self.scheduler.sequence(output.request_id).request.prompt
                del self.texts[output.request_id][len(prompt) + output.rewound_to :]

    def drain(self):
        for _ in range(5000):
            if self.scheduler.idle:
                return self.finish()
            self.step()
        pytest.fail("a request never ended")

    def run(self, entry, fails):
        """Return the entry's tokens, its next drafts, and where it truly starts."""
        size, ahead = self.scheduler.config.block_size, self.scheduler.config.hash_lookahead
        if entry.starts_slot:
            known = list(self.texts[entry.request_id])
            slot = SimpleNamespace(text=known, blocks=[], start=entry.start, is_sound=True)
            self.slots[entry.slot] = slot
        slot = self.slots[entry.slot]
        known, start = slot.text, slot.start
        for place, block in entry.new_blocks:
            assert place == len(slot.blocks)
            slot.blocks.append(block)
        assert slot.blocks == entry.sequence.blocks and entry.capacity == size * len(slot.blocks)
        assert start == entry.start or (start < entry.start and self.in_flight)
        assert entry.decoding or entry.tokens == known[start : start + entry.num_tokens]
        places = [(block, offset) for block in slot.blocks for offset in range(size)]
        for position in range(start if slot.is_sound else 0):
            assert self.memory[places[position]] == known[: position + 1 + ahead]
        written, pool = places[start : start + entry.num_rows], self.scheduler.groups[0].block_pool
        assert len(written) == entry.num_rows
        assert not any(pool.is_shared(block) or block in pool._hashes for block, _ in written)

        text, tokens = known[: start + entry.num_tokens], []
        drafts = entry.lookups or (slot.drafts[: entry.num_drafts] if entry.num_drafts else [])
        assert len(drafts) == entry.num_drafts
        for draft in [*drafts, None] if entry.num_logits else []:
            tokens.append(self.next_token(entry, text + tokens))
            if draft != tokens[-1]:
                break
        slot.text, slot.start = known + tokens, len(text) + max(len(tokens) - 1, 0)
        was_sound, slot.is_sound = slot.is_sound, slot.is_sound and not fails
        for position, place in enumerate(written, start):
            is_kept = position < slot.start and slot.is_sound
            self.memory[place] = slot.text[: position + 1 + ahead] if is_kept else None
        if self.scheduler.config.state_layout and was_sound:
            self.update_state(entry, start, [] if fails else text + drafts, slot)
        slot.drafts = []
        for _ in range(entry.num_to_propose):
            is_wrong = self.rng.random() > self.acceptance
            slot.drafts.append((self.model(slot.text + slot.drafts) + is_wrong) % VOCAB)
        return tokens, slot.drafts, start

    def next_token(self, entry, text):
        token, detector = self.model(text), entry.sequence.loop_detector
        while detector and not entry.armed and token in detector.banned.get(len(text), ()):
            token = (token + 1) % VOCAB
        return token

    def update_state(self, entry, start, text, slot):
        self.states[self.scheduler.config.state_layout.zero_state] = []
        source = self.states[entry.starts_slot.initial_state if entry.starts_slot else entry.slot]
        assert source == slot.text[:start]
        for save in entry.snapshot_writes:
            assert entry.start <= save.length <= entry.start + entry.num_rows
            self.states[save.state] = text[: save.length - entry.start + start]
        self.states[entry.slot] = text[: slot.start]

    def check_prompts(self, entries):
        """Prompts keep to their limits, and no two entries clash over a state."""
        config = self.scheduler.config
        rows = sum(len(entry.tokens) for entry in entries)
        assert rows <= config.prefill_budget
        assert all(0 < e.num_tokens <= (config.max_chunk or rows or 1) for e in entries)
        if config.state_layout and config.state_layout.fp16_state and entries:
            going_on = {e.request_id for e in entries if not (e.decoding or e.starts_slot)}
            assert going_on <= self.unfinished  # Only the last step's state is still in float32.
            self.unfinished = {e.request_id for e in entries if not e.num_logits}
            assert len(self.unfinished) <= 1
        saved = [save.state for entry in entries for save in entry.snapshot_writes]
        assert len(set(saved)) == len(saved)
        assert not {e.starts_slot.initial_state for e in entries if e.starts_slot} & set(saved)

    def check_blocks(self):
        pool = self.scheduler.groups[0].block_pool
        held = Counter(b for sequence in self.scheduler.groups[0].running for b in sequence.blocks)
        assert sorted([*held, *pool._evictable, *pool._empty]) == list(range(pool.size))
        assert all(pool._ref_counts[block] == held[block] for block in range(pool.size))
