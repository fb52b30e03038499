"""Who goes next: slots and prompt rows between keys, requests and priorities."""

from collections import Counter
from itertools import count

import pytest

from lockstep.scheduler.config import StateLayout
from lockstep.scheduler.fair_queue import AGING_STEPS, OWN_STEP_SECONDS, SHARED_STEP_SECONDS
from lockstep.scheduler.request import Request, Tenancy
from lockstep.scheduler.scheduler import Scheduler
from tests.support.fake_ranks import FakeRanks, scheduler_config

_numbers = count()


def server(**changes):
    sizes = {"max_seq_len": 300, "max_batch_size": 8, "token_budget": 32, "num_blocks": 200}
    return FakeRanks(Scheduler(scheduler_config(**sizes | changes)))


def send(ranks, name, n=1, length=1, tokens=30, key="", weight=1, flow="", priority=0):
    """Add one client's request. Its choices' ids begin with `name`, and no prompt is cached."""
    parent, tenancy = f"{name}:{next(_numbers)}", Tenancy(key, weight, flow)
    for index in range(n):
        fields = {"cache_salt": parent, "priority": priority, "parent": parent, "tenancy": tenancy}
        ranks.add(Request(f"{parent}:{index}", [1] * length, tokens, **fields))


def rows(ranks, steps=1):
    """Run steps, and count each name's rows in them."""
    counts = Counter()
    for _ in range(steps):
        for entry in ranks.step().entries:
            counts[entry.request_id.partition(":")[0]] += entry.num_rows
    return counts


LOADS = {
    "many choices": [{"n": 128}],
    "several of those": [{"n": 128}] * 6,
    "a long prompt": [{"length": 250}],
    "long prompts that fill the cache": [{"length": 260, "n": 64, "tokens": 39}],
}
LOADS_OF_A_KEY = {
    "many requests": [{}] * 200,
    "many long prompts": [{"length": 260}] * 40,
    "many short prompts": [{"length": 30, "tokens": 1}] * 400,
    "many fairness ids": [{"flow": str(number)} for number in range(200)],
}


@pytest.mark.parametrize("after", [1, 5, 40])
@pytest.mark.parametrize(
    ("load", "key"),
    [(name, "") for name in LOADS] + [(name, "other") for name in LOADS | LOADS_OF_A_KEY],
)
def test_a_short_request_runs_within_three_steps_beside_any_load(load, key, after):
    ranks = server()
    for fields in (LOADS | LOADS_OF_A_KEY)[load]:
        send(ranks, "load", **{"tokens": 40} | fields)
    rows(ranks, after)
    send(ranks, "short", length=4, key=key)
    assert rows(ranks, 3)["short"] >= 4


@pytest.mark.parametrize(("weight", "share"), [(1, 1 / 2), (3, 3 / 4)])
@pytest.mark.parametrize("length", [1, 60])
def test_keys_are_served_by_their_weights_however_much_each_sends(weight, share, length):
    ranks = server()
    for number in range(900):
        send(ranks, "flood", length=length, tokens=9, key="flood")
        if number % 3 == 0:
            send(ranks, "calm", length=length, tokens=9, key="calm", weight=weight)
    served = rows(ranks, 200)
    assert served["calm"] / served.total() == pytest.approx(share, abs=0.05)


def test_fairness_ids_share_their_keys_part():
    ranks = server()
    for name, key in (("x", "gateway"), ("y", "gateway"), ("z", "other")):
        for _ in range(200):
            send(ranks, name, tokens=9, key=key, flow=name)
    served = rows(ranks, 200)
    assert [served[name] / 1600 for name in "xyz"] == pytest.approx([0.25, 0.25, 0.5], abs=0.05)


@pytest.mark.parametrize("was_there", [False, True])
def test_a_key_that_asked_for_little_has_no_credit_and_the_other_no_debt(was_there):
    ranks = server()
    if was_there:
        send(ranks, "quiet", tokens=290, key="late")
    for _ in range(500):
        send(ranks, "early", tokens=9, key="early")
    rows(ranks, 200)
    for _ in range(200):
        send(ranks, "late", tokens=9, key="late")
    served = rows(ranks, 60)
    assert served["early"] / served.total() == pytest.approx(0.5, abs=0.08)


def test_requests_of_a_few_choices_run_whole_and_in_order():
    ranks = server(max_batch_size=16)
    for name in "abcdefgh":
        send(ranks, name, n=4, tokens=3)
    assert [set(rows(ranks, 3)) for _ in range(2)] == [set("abcd"), set("efgh")]
    assert not ranks.scheduler.stats().preemptions


def test_many_choices_get_on_beside_an_endless_line_of_single_requests():
    ranks = server(max_batch_size=4)
    send(ranks, "many", n=12, tokens=4)
    for _ in range(300):
        while ranks.scheduler.stats().waiting < 20:
            send(ranks, "single", tokens=4)
        rows(ranks)
    assert sum(len(outputs) for name, outputs in ranks.outputs.items() if "many" in name) == 48


def test_a_short_prompt_shares_the_step_and_the_oldest_keeps_a_quarter():
    ranks = server()
    send(ranks, "old", length=250)
    rows(ranks)
    send(ranks, "new", length=60)
    assert rows(ranks) == {"new": 24, "old": 8}


def test_a_prompt_that_passes_does_not_wait_for_a_whole_chunk_of_the_other():
    ranks = server(min_paced_rows=4)
    send(ranks, "old", length=250)
    assert rows(ranks) == {"old": 32}
    send(ranks, "new", length=3)
    assert rows(ranks) == {"new": 3, "old": 4}


def test_equal_prompts_of_one_key_run_one_after_another():
    ranks = server()
    for name in "ab":
        send(ranks, name, length=96, tokens=1)
    assert [rows(ranks, 3) for _ in "ab"] == [{"a": 96}, {"b": 96}]


def test_beside_a_prompt_whose_state_is_carried_only_whole_prompts_start():
    ranks = server(state_layout=StateLayout(8, fp16_state=True))
    send(ranks, "old", length=250)
    rows(ranks)
    send(ranks, "long", length=60)
    send(ranks, "short", length=20)
    assert rows(ranks) == {"short": 20, "old": 12}


@pytest.mark.parametrize("policy", ["fair", "priority"])
def test_the_threshold_limits_each_prompts_chunk(policy):
    ranks = server(max_chunk=12, scheduling_policy=policy)
    for name in "abcd":
        send(ranks, name, length=100)
    assert rows(ranks) == {"a": 12, "b": 12, "c": 8}


@pytest.mark.parametrize(("policy", "expected"), [("fair", 1), ("priority", 0)])
def test_an_urgent_request_takes_the_newest_ones_slot(policy, expected):
    ranks = server(max_batch_size=2, scheduling_policy=policy)
    for name in ("old", "new"):
        send(ranks, name)
    rows(ranks, 2)
    send(ranks, "urgent", priority=-1)
    served = rows(ranks)
    assert (served["old"], served["urgent"], served["new"]) == (1, expected, 1 - expected)


def test_under_vllms_policy_tenants_do_not_count():
    ranks = server(scheduling_policy="priority")
    send(ranks, "first", n=16, tokens=2, key="a")
    send(ranks, "second", key="b")
    assert [set(rows(ranks, 2)) for _ in range(3)] == [{"first"}, {"first"}, {"second"}]


def test_a_low_priority_does_not_starve():
    ranks = server(max_batch_size=1)
    send(ranks, "low", tokens=5, priority=9)
    served = Counter()
    for _ in range(2 * AGING_STEPS + 20):
        while ranks.scheduler.stats().waiting < 3:
            send(ranks, "high", tokens=3)
        served += rows(ranks)
    assert served["low"] == 5


def test_tenants_that_contend_for_long_do_not_keep_preempting_each_other():
    ranks = server()
    for key in "abc":
        send(ranks, key, n=100, tokens=20, key=key)
        rows(ranks, 3)
    rows(ranks, 300)
    assert 0 < ranks.scheduler.stats().preemptions <= 8


def costly_rows(ranks, steps, seconds=0.02):
    """Run steps in which each token of "costly" takes the host that long, and count all rows."""
    queue, counts = ranks.scheduler.queue, Counter()
    for _ in range(steps):
        for sequence in list(ranks.scheduler._sequences.values()):
            queue.set_cost(sequence, seconds if sequence.request.id.startswith("costly") else None)
        for entry in ranks.step().entries:
            counts[entry.request_id.partition(":")[0]] += 1
            if entry.sequence in queue.costly:
                queue.charge_time(entry.sequence, seconds)
    return counts


@pytest.mark.parametrize("key", ["", "other"])
def test_costly_requests_are_one_flow_and_add_a_bounded_time_to_the_steps_of_others(key):
    ranks = server()
    for _ in range(100):
        send(ranks, "costly", tokens=200)
    assert costly_rows(ranks, 40)["costly"] > 30 * OWN_STEP_SECONDS / 0.02
    send(ranks, "plain", n=2, tokens=200, key=key)
    counts = costly_rows(ranks, 100)
    assert counts["plain"] == 200
    assert counts["costly"] == pytest.approx(100 * SHARED_STEP_SECONDS / 0.02, abs=2)


def test_the_hosts_time_counts_against_a_keys_share_of_the_slots():
    ranks = server()
    for _ in range(300):
        send(ranks, "costly", tokens=8, key="a")
        send(ranks, "plain", tokens=8, key="b")
    counts = costly_rows(ranks, 300, seconds=0.003)
    assert counts["costly"] > 100 and counts["plain"] > 1.7 * counts["costly"]
