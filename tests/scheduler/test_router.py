"""Which attention group a request goes to."""

from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.request import Request
from lockstep.scheduler.scheduler import Scheduler
from tests.support.fake_ranks import entries_of, results_of


def scheduler_of(num_groups=3, **changes):
    fields = {
        "vocab_size": 1000, "max_seq_len": 400, "max_batch_size": 4,
        "token_budget": 200, "prefill_budget": 200, "block_size": 16, "num_blocks": 60,
    }  # fmt: skip
    return Scheduler(SchedulerConfig(**fields | changes, num_groups=num_groups))


def step(scheduler, **prompts):
    """Add requests, run a step, and return its entries by request."""
    for name, prompt in prompts.items():
        scheduler.add_request(Request(name, prompt, 100))
    entries = entries_of(planned := scheduler.schedule())
    assert [entry.group for entry in entries] == sorted(entry.group for entry in entries)
    scheduler.update(planned, results_of(planned, [[7] * entry.num_logits for entry in entries]))
    return {entry.request_id: entry for entry in entries}


def groups(entries):
    return {name: entry.group for name, entry in entries.items()}


def test_requests_go_to_the_least_loaded_group():
    scheduler = scheduler_of()
    assert groups(step(scheduler, a=[1], b=[2], c=[3], d=[4])) == {"a": 0, "d": 0, "b": 1, "c": 2}
    scheduler.abort_request("c")
    assert step(scheduler, e=[5])["e"].group == 2
    assert [group.running for group in scheduler.stats().groups] == [2, 1, 1]


def test_a_long_cached_prefix_outweighs_the_load():
    scheduler = scheduler_of()
    step(scheduler, short=[1], first=[2] * 100)
    entry = step(scheduler, again=[2] * 100 + [3])["again"]
    assert (entry.group, entry.start) == (1, 96)


def test_a_short_shared_prefix_does_not_draw_all_requests_to_one_group():
    scheduler = scheduler_of(2, max_batch_size=20)
    for number in range(12):
        step(scheduler, **{str(number): [1] * 48 + [number] * 9})
    assert [group.running for group in scheduler.stats().groups] == [6, 6]


def test_a_request_leaves_its_prefix_when_that_group_is_full():
    scheduler = scheduler_of(2, max_batch_size=1)
    step(scheduler, first=[2] * 100)
    entry = step(scheduler, again=[2] * 100)["again"]
    assert (entry.group, entry.start) == (1, 0)


def test_long_prompts_run_side_by_side_and_one_waits_only_for_its_prefix():
    scheduler = scheduler_of(2, prefill_budget=128, scheduling_policy="priority")
    step(scheduler, old=[9] * 100)
    scheduler.abort_request("old")
    assert groups(step(scheduler, x=[1] * 300, y=[2] * 150)) == {"x": 0, "y": 1}
    assert "again" not in step(scheduler, again=[9] * 100)  # Group 1 has room, but no hit.
    entry = step(scheduler)["again"]
    assert (entry.group, entry.start) == (0, 96)


def test_a_preempted_sequence_goes_on_in_a_group_with_room():
    scheduler = scheduler_of(2, num_blocks=4, max_seq_len=64, prefix_caching=False)
    for name in "abc":
        scheduler.add_request(Request(name, [1] * 30, 30))
    assert groups(step(scheduler)) == {"a": 0, "c": 0, "b": 1}
    scheduler.abort_request("b")
    for _ in range(3):
        entries = step(scheduler)
    assert groups(entries) == {"a": 0, "c": 1}
    assert scheduler.stats().preemptions == 1


def test_one_groups_prompt_is_paced_for_the_streams_of_another():
    scheduler = scheduler_of(2, min_paced_rows=8)
    step(scheduler, stream=[1])
    entry = step(scheduler, long=[2] * 300)["long"]
    assert (entry.group, entry.num_rows) == (1, 8)
