"""Made-up ranks, whose memory holds the text behind each cached token and each recurrent state."""

import random
from collections import Counter, defaultdict

import pytest

from scheduler.config import Limits
from scheduler.request import Code, Failure
from scheduler.step_plan import Outcome

VOCAB = 5
MISMATCH = Failure(Code.VERDICT_MISMATCH, "")


def true_next(text):
    return hash(tuple(text)) % VOCAB


def limits(**changes):
    usual = {
        "vocab_size": VOCAB, "max_seq_len": 40, "max_batch_size": 4, "max_queue_size": 100,
        "token_budget": 16, "block_size": 4, "num_blocks": 40,
    }  # fmt: skip
    values = usual | changes
    rows = max(values["token_budget"], values["max_batch_size"])
    return Limits(**values | {"token_budget": rows, "prefill_budget": values["token_budget"]})


class Ranks:
    def __init__(self, scheduler, rng=None, right=0.6, model=true_next):
        self.scheduler, self.rng, self.right = scheduler, rng or random.Random(0), right
        self.model, self.states = model, {}
        self.memory, self.texts, self.outputs = {}, {}, defaultdict(list)

    def add(self, request):
        self.texts[request.id] = list(request.prompt)
        assert self.scheduler.add(request) is None

    def step(self, failing=()):
        plan = self.scheduler.schedule()
        assert plan.entries
        assert sum(entry.rows for entry in plan.entries) <= self.scheduler.limits.token_budget
        assert len({entry.slot for entry in plan.entries}) == len(plan.entries)
        self.check_blocks(plan)
        self.check_prompts(plan)
        if self.rng.random() < 0.5:
            self.scheduler.prepare()
        outcomes = [self.run(entry, entry.request in failing) for entry in plan.entries]
        for output in self.scheduler.update(plan, outcomes):
            self.texts[output.request] += output.tokens
            self.outputs[output.request].append(output)
            if output.rewound_to:
                prompt = self.scheduler.sequence(output.request).request.prompt
                del self.texts[output.request][len(prompt) + output.rewound_to :]
        return plan

    def drain(self):
        for _ in range(5000):
            if self.scheduler.idle:
                return
            self.step()
        pytest.fail("a request never ended")

    def run(self, entry, fails):
        size, ahead = self.scheduler.limits.block_size, self.scheduler.limits.lookahead
        known = self.texts[entry.request]
        assert entry.tokens == known[entry.start : entry.start + len(entry.tokens)]
        slots = [(block, offset) for block in entry.blocks for offset in range(size)]
        for position in range(entry.start):
            assert self.memory[slots[position]] == known[: position + 1 + ahead]
        written = [(w.block, w.offset + i) for w in entry.writes for i in range(w.count)]
        assert written == slots[entry.start : entry.start + entry.rows]

        text, tokens = known[: entry.start + len(entry.tokens)], []
        for draft in [*entry.drafts, None] if entry.scored else []:
            tokens.append(self.pick(entry, text + tokens))
            if draft != tokens[-1]:
                break
        after = known + tokens
        kept = len(text) + max(len(tokens) - 1, 0)
        for position, slot in enumerate(written, entry.start):
            self.memory[slot] = (
                after[: position + 1 + ahead] if position < kept and not fails else None
            )
        if self.scheduler.limits.states:
            self.recur(entry, [] if fails else text + entry.drafts, kept)
        if fails:
            return Outcome(failure=MISMATCH)
        drafts = []
        for _ in range(entry.propose):
            drafts.append((self.model(after + drafts) + (self.rng.random() > self.right)) % VOCAB)
        return Outcome(tokens, drafts)

    def pick(self, entry, text):
        token, watchdog = self.model(text), self.scheduler.sequence(entry.request).watchdog
        while watchdog and not entry.armed and token in watchdog.barred.get(len(text), ()):
            token = (token + 1) % VOCAB
        return token

    def recur(self, entry, text, kept):
        self.states[self.scheduler.limits.states.blank] = []
        source = self.states[entry.source if entry.fresh else entry.slot]
        assert source == self.texts[entry.request][: entry.start]
        for save in entry.saves:
            assert entry.start <= save.length <= entry.start + entry.rows
            self.states[save.state] = text[: save.length]
        self.states[entry.slot] = text[:kept]

    def check_prompts(self, plan):
        """What the float32 stages rely on, and that no walk writes a state that another uses."""
        rows = sum(len(entry.tokens) for entry in plan.entries if not entry.decoding)
        assert rows <= self.scheduler.limits.prefill_budget
        assert all(entry.scored for entry in plan.entries[:-1])
        saved = [save.state for entry in plan.entries for save in entry.saves]
        if self.scheduler.limits.states:
            assert len(set(saved)) == len(saved)
            assert not {entry.source for entry in plan.entries if entry.fresh} & set(saved)

    def check_blocks(self, plan):
        pool = self.scheduler.pool
        held = Counter(b for sequence in self.scheduler._running for b in sequence.table.blocks)
        assert sorted([*held, *pool._idle, *pool._empty]) == list(range(pool.size))
        assert all(pool._holders[block] == held[block] for block in range(pool.size))
        for entry in plan.entries:
            assert all(held[w.block] == 1 and w.block not in pool._keys for w in entry.writes)
