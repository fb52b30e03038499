import random
from functools import partial

import pytest

from lockstep.scheduler.config import StateLayout
from lockstep.scheduler.request import Request, SamplingParams, Tenancy
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.speculation.ngram import NgramProposer
from tests.support.fake_ranks import VOCAB, FakeRanks, entries_of, scheduler_config, true_next
from tests.support.selection import quick_if


def expected(request, max_seq_len):
    text = list(request.prompt)
    while len(text) < (
        len(request.prompt) + request.max_tokens if request.max_tokens else max_seq_len
    ):
        text.append(true_next(text))
        if text[-1] in request.stop_tokens:
            break
    return text


def preempt_and_charge_some(scheduler, rng):
    """Now and then preempt a sequence, and change which are costly, whether they run or wait."""
    running, queue = scheduler.groups[0].running, scheduler.queue
    if running and rng.random() < 0.2:
        scheduler.hold(victim := rng.choice(running))
        queue.set_cost(victim, rng.choice([None, 0.004]))
        queue.release(victim)
    for sequence in list(scheduler._sequences.values()):
        if rng.random() < 0.2:
            queue.set_cost(sequence, cost := rng.choice([None, 0.004, 0.03]))
            queue.charge_time(sequence, cost or 0)


@pytest.mark.parametrize("seed", [quick_if(seed < 50, seed) for seed in range(300)])
def test_no_block_is_lost_or_shared_wrongly_and_every_request_ends(seed):
    rng = random.Random(seed)
    size, batch = rng.choice([1, 2, 4, 7]), rng.choice([1, 3, 8])
    caching = rng.random() < 0.8
    states = StateLayout(
        batch, snapshots=rng.choice([0, 1, 2, 16]) * caching, fp16_state=seed % 4 == 1
    )
    scheduler = Scheduler(
        scheduler_config(
            block_size=size,
            num_blocks=-(-40 // size) + rng.choice([0, 3, 40]),
            token_budget=rng.choice([1, 3, 16, 64]),
            max_batch_size=batch,
            prefix_caching=caching,
            state_layout=states if seed % 2 else None,
            max_proposed=(proposed := rng.choice([0, 1, 3])),
            adaptive_drafts=rng.random() < 0.3,
            attention_budget=rng.choice([None, None, 1, 25, 90]),
            max_chunk=rng.choice([None, None, 2]),
            scheduling_policy=rng.choice(["fair", "fair", "priority"]),
            runs_ahead=rng.random() < 0.6,
            graph_sizes=rng.choice([(), (1, 2, 4, 8)]),
        ),
        rng.choice([None, partial(NgramProposer, 3)]) if not proposed else None,
    )
    ranks, stem = FakeRanks(scheduler, rng), rng.choices(range(VOCAB), k=20)
    requests, aborted = [], set()
    for number in range(25):
        prompt = stem[: rng.randrange(20)] + rng.choices(range(VOCAB), k=rng.randint(1, 8))
        stops = frozenset(rng.choice([[], [], [0]]))
        max_tokens, priority = rng.choice([None, 1, 5, 12]), rng.randint(-1, 1) * (seed % 3 > 0)
        key, fairness_id = rng.choice("aabc"), rng.choice(["", "x", "y"])
        tenancy = Tenancy(key, 3 if key == "b" else 1, fairness_id)
        requests.append(
            Request(str(number), prompt, max_tokens, stops, priority=priority, tenancy=tenancy)
        )
        ranks.add(requests[-1])
        if rng.random() < 0.15:
            aborted.add(victim := rng.choice(requests).id)
            scheduler.abort_request(victim)
        for _ in range(rng.randrange(6)):
            if not scheduler.idle:
                if seed % 5 == 0:
                    preempt_and_charge_some(scheduler, rng)
                ranks.step({rng.choice(requests).id} if rng.random() < 0.1 else ())
    ranks.drain()

    for pool in (scheduler.groups[0].block_pool, scheduler.groups[0].prefix_cache.snapshots):
        assert pool.num_free == pool.size
    queue = scheduler.queue
    assert not (queue.preempted_tokens or queue.num_waiting or queue.has_ready)
    assert not (queue._priorities or queue._flows or queue._contending or queue._held)
    assert not queue.costly
    for request in requests:
        text, outputs = ranks.texts[request.id], ranks.outputs[request.id]
        assert text == expected(request, 40)[: len(text)]
        assert not any(output.finish_reason or output.failure for output in outputs[:-1])
        if request.id not in aborted and not outputs[-1].failure:
            assert outputs[-1].finish_reason
            assert text == expected(request, 40)


def test_a_second_request_reads_the_first_ones_blocks():
    ranks = FakeRanks(Scheduler(scheduler_config()))
    for name in "ab":
        ranks.add(Request(name, [1, 2, 3, 4] * 3, 2))
        ranks.drain()
    assert [ranks.outputs[name][0].cached_tokens for name in "ab"] == [0, 8]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_prompt_that_follows_its_twin_does_not_compute_what_that_has_in_flight(runs_ahead):
    ranks = FakeRanks(Scheduler(scheduler_config(runs_ahead=runs_ahead)))
    for name in "ab":
        ranks.add(Request(name, [1] * 33, 2))
    ranks.drain()
    assert ranks.outputs["b"][0].cached_tokens == 32


def cached(ranks, prompt, count=1):
    ranks.add(Request(name := str(len(ranks.texts)), prompt, count))
    ranks.drain()
    return ranks.outputs[name][0].cached_tokens


@pytest.mark.parametrize("propose", [0, 3])
def test_a_hybrids_next_turn_starts_from_a_snapshot(propose):
    ranks = FakeRanks(
        Scheduler(scheduler_config(state_layout=StateLayout(4, snapshots=4), max_proposed=propose))
    )
    first = [1, 2, 3] * 6
    assert cached(ranks, first, 12) == 0
    assert cached(ranks, [*ranks.texts["0"], 4, 4]) == 28  # With the answer.
    assert cached(ranks, [*first, (ranks.texts["0"][18] + 1) % VOCAB]) == 16  # Without it.
    assert cached(ranks, first[:-3] + [4] * 4) == 12  # Without the template's last tokens too.


def test_a_hybrid_takes_a_snapshot_where_two_prompts_part():
    ranks = FakeRanks(Scheduler(scheduler_config(state_layout=StateLayout(4, snapshots=8))))
    assert [cached(ranks, [1] * 9 + [other] * 20) for other in (2, 3, 4)] == [0, 0, 8]


def test_a_failed_sequences_snapshots_are_forgotten_even_if_its_blocks_come_back():
    ranks = FakeRanks(Scheduler(scheduler_config(state_layout=StateLayout(4, snapshots=4))))
    ranks.add(Request("bad", [1, 2, 3] * 4, 9))
    ranks.step()
    assert ranks.scheduler.groups[0].prefix_cache.snapshots._hashes
    ranks.step(failing={"bad"})
    assert not ranks.scheduler.groups[0].prefix_cache.snapshots._hashes


def test_choices_share_one_prompt_while_they_wait():
    ranks = FakeRanks(Scheduler(scheduler_config()))
    prompt = [1] * 30
    for name in "abcdefgh":
        ranks.add(Request(name, prompt, 3))
        assert ranks.scheduler.sequence(name).tokens is prompt
    ranks.drain()
    assert prompt == [1] * 30


def test_others_pass_a_held_sequence():
    ranks = FakeRanks(Scheduler(scheduler_config(max_batch_size=1)))
    scheduler = ranks.scheduler
    for name in "ab":
        ranks.add(Request(name, [1], 1))
    scheduler.hold(scheduler.sequence("a"))
    assert ranks.step().entries[0].request_id == "b"
    assert not scheduler.has_work
    scheduler.queue.release(scheduler.sequence("a"))
    assert ranks.step().entries[0].request_id == "a"


def test_a_failed_sequences_blocks_leave_the_prefix_cache():
    ranks = FakeRanks(Scheduler(scheduler_config()))
    ranks.add(Request("bad", [1, 2, 3] * 4, 9))
    ranks.step()
    ranks.step(failing={"bad"})
    ranks.add(Request("next", [1, 2, 3] * 4, 1))
    ranks.drain()
    assert ranks.outputs["next"][0].cached_tokens == 0
    assert ranks.scheduler.stats().mismatches == 1


@pytest.mark.parametrize("fate", ["preempted", "aborted"])
def test_so_do_those_of_one_that_lost_its_slot_while_the_failing_step_was_in_flight(fate):
    ranks = FakeRanks(scheduler := Scheduler(scheduler_config(runs_ahead=True)))
    ranks.add(Request("bad", [1, 2, 3] * 4, 9))
    ranks.step()
    ranks.step(failing={"bad"})
    if fate == "aborted":
        scheduler.abort_request("bad")
    else:
        scheduler.hold(scheduler.sequence("bad"))
    ranks.finish()
    ranks.add(Request("next", [1, 2, 3] * 4, 1))
    ranks.drain()
    assert ranks.outputs["next"][0].cached_tokens == 0


def run_until_preempted(ranks):
    while not ranks.scheduler.stats().preemptions:
        plan = ranks.step()
    return plan


def test_the_newest_sequence_is_preempted():
    ranks = FakeRanks(Scheduler(scheduler_config(num_blocks=10, prefix_caching=False)))
    for name in "ab":
        ranks.add(Request(name, [1] * 8, 30))
    assert [entry.request_id for entry in run_until_preempted(ranks).entries] == ["a"]
    assert ranks.scheduler.stats().preempted_tokens == len(ranks.texts["b"])
    ranks.drain()
    assert ranks.texts["a"] == ranks.texts["b"]


def test_the_least_important_sequence_is_preempted_even_if_it_is_the_oldest():
    ranks = FakeRanks(Scheduler(scheduler_config(num_blocks=11, prefix_caching=False)))
    ranks.add(Request("old", [1] * 8, 30, priority=1))
    ranks.step()
    ranks.add(Request("urgent", [1] * 8, 30))
    assert [entry.request_id for entry in run_until_preempted(ranks).entries] == ["urgent"]
    ranks.drain()
    assert ranks.texts["old"] == ranks.texts["urgent"]


def test_the_queue_is_served_by_priority_and_then_by_arrival():
    ranks = FakeRanks(Scheduler(scheduler_config(max_batch_size=1)))
    for name, priority in zip("abcde", [0, 5, -3, 0, -3], strict=True):
        ranks.add(Request(name, [1], 1, priority=priority))
    assert [ranks.step().entries[0].request_id for _ in range(5)] == list("ceadb")


def test_a_long_prompt_shares_its_steps_with_decoding():
    ranks = FakeRanks(Scheduler(scheduler_config(token_budget=9)))
    ranks.add(Request("short", [1], 9))
    ranks.step()
    ranks.add(Request("long", [2] * 30, 1))
    assert [(e.num_rows, e.num_logits) for e in ranks.step().entries] == [(1, 1), (8, 0)]


@pytest.mark.parametrize("seed", range(20))
def test_the_shortcut_for_plain_tokens_changes_no_plan_and_no_output(seed):
    def run(shortcut):
        rng = random.Random(seed)
        sizes = scheduler_config(num_blocks=rng.choice([11, 40]), runs_ahead=seed % 2 == 0)
        ranks, plans = FakeRanks(Scheduler(sizes), rng), []
        for name in "abcdef":
            sampling = SamplingParams(rng.choice([0, 0, 1]), min_tokens=rng.randrange(9))
            stops = frozenset(rng.choice([[], [0]]))
            ranks.add(Request(name, rng.choices(range(5), k=6), 25, stops, sampling))
        while not ranks.scheduler.idle:
            ranks.scheduler.slots.is_plain &= shortcut
            plans.append(ranks.step().plan)
        return plans, ranks.outputs, ranks.scheduler.stats()

    assert run(shortcut=True) == run(shortcut=False)


def test_a_plan_holds_no_decoded_token():
    ranks = FakeRanks(Scheduler(scheduler_config(max_proposed=2)))
    ranks.add(Request("r", [1, 2, 3], 20))
    first, *later = (ranks.step().plan for _ in range(4))
    assert first.prompt_tokens == bytes([1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0])
    assert not any(plan.prompt_tokens or plan.lookup_drafts or plan.starts for plan in later)


def test_no_row_is_planned_past_an_answer_that_must_have_ended():
    ranks = FakeRanks(Scheduler(scheduler_config(runs_ahead=True)))
    ranks.add(Request("r", [1], 3))
    assert [len(ranks.step().entries) for _ in range(4)] == [1, 1, 1, 0]
    assert ranks.scheduler.idle


def test_lookup_a_step_ahead_finds_its_way_back_after_a_rejection():
    cycle = [1, 2, 3, 4, 2, 4, 1, 3, 0]

    def copy_with_a_slip(text):
        return cycle[(len(text) + (len(text) > 30)) % len(cycle)]

    config = scheduler_config(runs_ahead=True, max_seq_len=150)
    ranks = FakeRanks(Scheduler(config, partial(NgramProposer, 3)), model=copy_with_a_slip)
    ranks.add(Request("r", cycle * 2, 120))
    ranks.drain()
    assert [len(output.tokens) for output in ranks.outputs["r"][-12:-3]] == [4] * 9


def test_a_plan_carries_each_block_to_the_ranks_once():
    ranks = FakeRanks(Scheduler(scheduler_config()))
    ranks.add(Request("r", [1] * 10, 9))
    sent = [len(ranks.step().entries[0].new_blocks) for _ in range(9)]
    assert sent == [3, 0, 0, 1, 0, 0, 0, 1, 0]


def test_a_preempted_sequence_goes_before_those_that_never_ran():
    ranks = FakeRanks(Scheduler(scheduler_config(num_blocks=10, max_batch_size=2)))
    for token, name in enumerate("abc"):
        ranks.add(Request(name, [token] * 8, 30))
    run_until_preempted(ranks)
    while not (others := {entry.request_id for entry in ranks.step().entries} - {"a"}):
        pass
    assert "b" in others


def test_nothing_is_admitted_in_a_step_that_preempts():
    """Here the preempted sequence would fit again at once, through the other's cached blocks."""
    ranks = FakeRanks(Scheduler(scheduler_config(num_blocks=10)))
    for name in "ab":
        ranks.add(Request(name, [1] * 8, 30))
    assert [entry.request_id for entry in run_until_preempted(ranks).entries] == ["a"]


def test_an_older_sequences_drafts_leave_a_row_for_each_newer_one():
    ranks = FakeRanks(Scheduler(scheduler_config(token_budget=5, max_proposed=3)))
    for name in "abcd":
        ranks.add(Request(name, [1], 20))
    ranks.step()
    assert [entry.num_rows for entry in ranks.step().entries] == [2, 1, 1, 1]


@pytest.mark.parametrize(("extra", "num_blocks"), [(-1, 2), (0, 3)])
def test_the_drafter_gets_blocks_for_the_positions_that_it_writes(extra, num_blocks):
    config = scheduler_config(max_proposed=3, extra_lookahead_slots=extra)
    scheduler = Scheduler(config)
    scheduler.add_request(Request("r", [1] * 6))
    assert len(entries_of(scheduler.schedule())[0].new_blocks) == num_blocks


@pytest.mark.parametrize(
    ("second", "cached_tokens"),
    [
        ({"cache_salt": "mine"}, 8),
        ({"cache_salt": "theirs"}, 0),
        ({}, 0),
        ({"cache_salt": "mine", "sampling": SamplingParams(prompt_logprobs=0)}, 0),
    ],
)
def test_a_hit_needs_the_same_salt_and_no_prompt_logprobs(second, cached_tokens):
    ranks = FakeRanks(Scheduler(scheduler_config()))
    for name, fields in (("a", {"cache_salt": "mine"}), ("b", second)):
        ranks.add(Request(name, [1, 2, 3, 4] * 3, 1, **fields))
        ranks.drain()
    assert ranks.outputs["b"][0].cached_tokens == cached_tokens


@pytest.mark.parametrize(("acceptance", "accepted"), [(1, 6), (0, 0)])
def test_drafts_are_counted(acceptance, accepted):
    ranks = FakeRanks(Scheduler(scheduler_config(max_proposed=2)), acceptance=acceptance)
    ranks.add(Request("r", [1], 30))
    for _ in range(4):
        ranks.step()
    stats = ranks.scheduler.stats()
    assert (stats.draft_runs, stats.draft_tokens, stats.accepted_tokens) == (3, 6, accepted)
