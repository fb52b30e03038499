"""Stands in for the ranks in the scheduler's tests.

In place of keys and values, its cache holds the text that each was computed from, and so does each
recurrent state. So it can assert that every step reads what belongs to its sequence.
"""

import random
from collections import Counter, defaultdict

import pytest

from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.request import ErrorCode, Failure
from lockstep.scheduler.step_plan import SequenceResult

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


class FakeRanks:
    def __init__(self, scheduler, rng=None, acceptance=0.6, model=true_next):
        self.scheduler, self.rng, self.acceptance = scheduler, rng or random.Random(0), acceptance
        self.model, self.states, self.block_tables = model, {}, {}
        self.unfinished = set()
        self.memory, self.texts, self.outputs = {}, {}, defaultdict(list)

    def add(self, request):
        self.texts[request.id] = list(request.prompt)
        self.scheduler.add_request(request)

    def step(self, failing=()):
        plan = self.scheduler.schedule()
        assert plan.entries
        assert sum(entry.num_rows for entry in plan.entries) <= self.scheduler.config.token_budget
        assert len({entry.slot for entry in plan.entries}) == len(plan.entries)
        self.check_blocks(plan)
        self.check_prompts(plan)
        if self.rng.random() < 0.5:
            self.scheduler.precompute_hashes()
        results = [self.run(entry, entry.request_id in failing) for entry in plan.entries]
        for output in self.scheduler.update(plan, results):
            self.texts[output.request_id] += output.tokens
            self.outputs[output.request_id].append(output)
            if output.rewound_to:
                prompt = self.scheduler.sequence(output.request_id).request.prompt
                del self.texts[output.request_id][len(prompt) + output.rewound_to :]
        return plan

    def drain(self):
        for _ in range(5000):
            if self.scheduler.idle:
                return
            self.step()
        pytest.fail("a request never ended")

    def run(self, entry, fails):
        size, ahead = self.scheduler.config.block_size, self.scheduler.config.hash_lookahead
        known = self.texts[entry.request_id]
        assert entry.tokens == known[entry.start : entry.start + len(entry.tokens)]
        held = [] if entry.starts_slot else self.block_tables[entry.slot]
        blocks = self.block_tables[entry.slot] = held + entry.new_blocks
        assert blocks == self.scheduler.sequence(entry.request_id).block_table.blocks
        slots = [(block, offset) for block in blocks for offset in range(size)]
        for position in range(entry.start):
            assert self.memory[slots[position]] == known[: position + 1 + ahead]
        written = [(w.block, w.offset + i) for w in entry.writes for i in range(w.count)]
        assert written == slots[entry.start : entry.start + entry.num_rows]

        text, tokens = known[: entry.start + len(entry.tokens)], []
        for draft in [*entry.drafts, None] if entry.num_logits else []:
            tokens.append(self.next_token(entry, text + tokens))
            if draft != tokens[-1]:
                break
        after = known + tokens
        kept = len(text) + max(len(tokens) - 1, 0)
        for position, slot in enumerate(written, entry.start):
            self.memory[slot] = (
                after[: position + 1 + ahead] if position < kept and not fails else None
            )
        if self.scheduler.config.state_layout:
            self.update_state(entry, [] if fails else text + entry.drafts, kept)
        if fails:
            return SequenceResult(failure=MISMATCH)
        drafts = []
        for _ in range(entry.num_to_propose):
            drafts.append(
                (self.model(after + drafts) + (self.rng.random() > self.acceptance)) % VOCAB
            )
        return SequenceResult(tokens, drafts)

    def next_token(self, entry, text):
        token, detector = self.model(text), self.scheduler.sequence(entry.request_id).loop_detector
        while detector and not entry.armed and token in detector.banned.get(len(text), ()):
            token = (token + 1) % VOCAB
        return token

    def update_state(self, entry, text, kept):
        self.states[self.scheduler.config.state_layout.zero_state] = []
        source = self.states[entry.initial_state if entry.starts_slot else entry.slot]
        assert source == self.texts[entry.request_id][: entry.start]
        for save in entry.snapshot_writes:
            assert entry.start <= save.length <= entry.start + entry.num_rows
            self.states[save.state] = text[: save.length]
        self.states[entry.slot] = text[:kept]

    def check_prompts(self, plan):
        """Prompts keep to their limits, and no two entries clash over a state."""
        config = self.scheduler.config
        rows = sum(len(entry.tokens) for entry in plan.entries if not entry.decoding)
        assert rows <= self.scheduler.config.prefill_budget
        assert all(0 < len(e.tokens) <= (config.max_chunk or rows or 1) for e in plan.entries)
        if config.state_layout and config.state_layout.fp16_state:
            going_on = {e.request_id for e in plan.entries if not (e.decoding or e.starts_slot)}
            assert going_on <= self.unfinished  # Only the last step's state is still in float32.
            self.unfinished = {e.request_id for e in plan.entries if not e.num_logits}
            assert len(self.unfinished) <= 1
        saved = [save.state for entry in plan.entries for save in entry.snapshot_writes]
        if self.scheduler.config.state_layout:
            assert len(set(saved)) == len(saved)
            assert not {entry.initial_state for entry in plan.entries if entry.starts_slot} & set(
                saved
            )

    def check_blocks(self, plan):
        pool = self.scheduler.groups[0].block_pool
        held = Counter(
            b for sequence in self.scheduler.groups[0].running for b in sequence.block_table.blocks
        )
        assert sorted([*held, *pool._evictable, *pool._empty]) == list(range(pool.size))
        assert all(pool._ref_counts[block] == held[block] for block in range(pool.size))
        for entry in plan.entries:
            assert all(held[w.block] == 1 and w.block not in pool._hashes for w in entry.writes)
