"""The scheduler against made-up ranks, whose memory holds the text behind each cached token."""

import random
from collections import Counter, defaultdict

import pytest

from scheduler.limits import Limits
from scheduler.plan import Outcome
from scheduler.request import Code, Failure, Request
from scheduler.scheduler import Scheduler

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
    def __init__(self, scheduler, rng=None, right=0.6):
        self.scheduler, self.rng, self.right = scheduler, rng or random.Random(0), right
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
        if self.rng.random() < 0.5:
            self.scheduler.prepare()
        outcomes = [self.run(entry, entry.request in failing) for entry in plan.entries]
        for output in self.scheduler.update(plan, outcomes):
            self.texts[output.request] += output.tokens
            self.outputs[output.request].append(output)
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
            tokens.append(true_next(text + tokens))
            if draft != tokens[-1]:
                break
        after = known + tokens
        kept = len(text) + max(len(tokens) - 1, 0)
        for position, slot in enumerate(written, entry.start):
            self.memory[slot] = (
                after[: position + 1 + ahead] if position < kept and not fails else None
            )
        if fails:
            return Outcome(failure=MISMATCH)
        drafts = []
        for _ in range(entry.propose):
            drafts.append((true_next(after + drafts) + (self.rng.random() > self.right)) % VOCAB)
        return Outcome(tokens, drafts)

    def check_blocks(self, plan):
        pool = self.scheduler.pool
        held = Counter(b for sequence in self.scheduler._running for b in sequence.table.blocks)
        assert sorted([*held, *pool._idle, *pool._empty]) == list(range(pool.size))
        assert all(pool._holders[block] == held[block] for block in range(pool.size))
        for entry in plan.entries:
            assert all(held[w.block] == 1 and w.block not in pool._keys for w in entry.writes)


def expected(request, max_seq_len):
    text = list(request.prompt)
    while len(text) < (
        len(request.prompt) + request.max_tokens if request.max_tokens else max_seq_len
    ):
        text.append(true_next(text))
        if text[-1] in request.stop_tokens:
            break
    return text


@pytest.mark.parametrize("seed", range(150))
def test_no_block_is_lost_or_shared_wrongly_and_every_request_ends(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 2, 4, 7])
    scheduler = Scheduler(
        limits(
            block_size=size,
            num_blocks=-(-40 // size) + rng.choice([0, 3, 40]),
            token_budget=rng.choice([1, 3, 16, 64]),
            max_batch_size=rng.choice([1, 3, 8]),
            prefix_caching=rng.random() < 0.8,
            propose=rng.choice([0, 1, 3]),
            drafts_must_pay=rng.random() < 0.3,
        )
    )
    ranks, stem, requests, aborted = (
        Ranks(scheduler, rng),
        rng.choices(range(VOCAB), k=20),
        [],
        set(),
    )
    for number in range(25):
        prompt = stem[: rng.randrange(20)] + rng.choices(range(VOCAB), k=rng.randint(1, 8))
        stops = frozenset(rng.choice([[], [], [0]]))
        requests.append(Request(str(number), prompt, rng.choice([None, 1, 5, 12]), stops))
        ranks.add(requests[-1])
        if rng.random() < 0.15:
            aborted.add(victim := rng.choice(requests).id)
            scheduler.abort(victim)
        for _ in range(rng.randrange(6)):
            if not scheduler.idle:
                ranks.step(failing={rng.choice(requests).id} if rng.random() < 0.1 else ())
    ranks.drain()

    assert scheduler.pool.available == scheduler.pool.size
    for request in requests:
        text, outputs = ranks.texts[request.id], ranks.outputs[request.id]
        assert text == expected(request, 40)[: len(text)]
        assert not any(output.finish or output.failure for output in outputs[:-1])
        if request.id not in aborted and not outputs[-1].failure:
            assert outputs[-1].finish
            assert text == expected(request, 40)


def test_a_second_request_reads_the_first_ones_blocks():
    ranks = Ranks(Scheduler(limits()))
    for name in "ab":
        ranks.add(Request(name, [1, 2, 3, 4] * 3, 2))
        ranks.drain()
    assert [ranks.outputs[name][0].cached_tokens for name in "ab"] == [0, 8]


def test_a_failed_sequences_blocks_leave_the_prefix_cache():
    ranks = Ranks(Scheduler(limits()))
    ranks.add(Request("bad", [1, 2, 3] * 4, 9))
    ranks.step()
    ranks.step(failing={"bad"})
    ranks.add(Request("next", [1, 2, 3] * 4, 1))
    ranks.drain()
    assert ranks.outputs["next"][0].cached_tokens == 0
    assert ranks.scheduler.counts().mismatches == 1


def test_the_newest_sequence_is_preempted():
    ranks = Ranks(Scheduler(limits(num_blocks=10, prefix_caching=False)))
    for name in "ab":
        ranks.add(Request(name, [1] * 8, 30))
    while not ranks.scheduler.counts().preemptions:
        plan = ranks.step()
    assert [entry.request for entry in plan.entries] == ["a"]
    ranks.drain()
    assert ranks.texts["a"] == ranks.texts["b"]


def test_a_long_prompt_shares_its_steps_with_decoding():
    ranks = Ranks(Scheduler(limits(token_budget=9)))
    ranks.add(Request("short", [1], 9))
    ranks.step()
    ranks.add(Request("long", [2] * 30, 1))
    assert [(e.rows, e.scored) for e in ranks.step().entries] == [(1, 1), (8, 0)]


def test_the_queue_is_bounded():
    scheduler = Scheduler(limits(max_batch_size=1, max_queue_size=2))
    assert [scheduler.add(Request(name, [1])) for name in "abc"] == [None] * 3
    assert scheduler.add(Request("d", [1])).code is Code.QUEUE_FULL
    scheduler.abort("b")
    assert scheduler.add(Request("d", [1])) is None


@pytest.mark.parametrize(
    ("must_pay", "right", "drafted"), [(True, 0, False), (True, 1, True), (False, 0, True)]
)
def test_drafts_are_verified_only_while_they_pay(must_pay, right, drafted):
    ranks = Ranks(Scheduler(limits(propose=1, drafts_must_pay=must_pay)), right=right)
    ranks.add(Request("r", [1], 20))
    ranks.drain()
    assert bool(ranks.scheduler.counts().draft_tokens) is drafted
