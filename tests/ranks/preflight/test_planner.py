"""The plan as a pure function, at real models' sizes."""

import random

import pytest

from lockstep.ranks.options import Options
from lockstep.ranks.preflight import report
from lockstep.ranks.preflight.available import AvailableMemory, empty_gpu
from lockstep.ranks.preflight.inputs import PlanInputs
from lockstep.ranks.preflight.min_ranks import fits_without_a_rank
from lockstep.ranks.preflight.planner import make_plan
from lockstep.ranks.preflight.runtime_overhead import runtime_parts
from tests.ranks.preflight.plans import (
    GIB,
    model_sizes,
    planned,
    planned_on_cpu,
    random_inputs,
)


@pytest.mark.parametrize("seed", range(60))
def test_a_plan_keeps_its_budget_and_more_memory_never_makes_it_worse(seed):
    rng = random.Random(seed)
    with_memory = random_inputs(rng)
    fitted_before, depth_before = False, 0
    for size in sorted(int(2 ** rng.uniform(30, 36)) for _ in range(40)):
        plan = make_plan(inputs := with_memory(size))
        sizes, options = plan.sizes, inputs.options
        assert plan.fits >= fitted_before and sizes.ring_depth >= depth_before
        fitted_before, depth_before = plan.fits, sizes.ring_depth
        assert sizes.ring_depth <= plan.ring.requested
        assert any("shrinks" in w for w in report.warnings(plan)) == (
            sizes.ring_depth < plan.ring.requested
        )
        assert sizes.batch_size == options.max_batch_size
        if options.max_seq_len:
            assert sizes.max_seq_len == options.max_seq_len
        assert sizes.max_seq_len <= inputs.model.max_context
        for rank, memory in enumerate(inputs.memories):
            budget = min(memory.total * options.gpu_memory_utilization, memory.free)
            assert min(*plan.breakdown(rank), *runtime_parts(sizes, rank).values()) >= 0
            assert not plan.fits or plan.breakdown(rank).total <= budget
        assert not plan.fits or sizes.num_blocks * options.block_size >= sizes.max_seq_len


def test_a_delta_nets_state_follows_the_formula():
    h, conv = 32 * 128 * 128 * 4, (2 * 16 * 128 + 32 * 128) * 4 * 4
    open_chunk = 16 * (16 * 128 + 32 * 128 + 2 * 32) * 4
    sums = (32 * 128 // 8 + (2 * 16 + 32) + 16) * 4
    state = 36 * (h + conv + open_chunk + sums)
    options = {"speculative": "lookup", "num_drafts": 2, "max_batch_size": 4}
    breakdown = planned(**options, ssm_decode_ring_slots=3).breakdown(0)
    assert (breakdown.ssm_pool, breakdown.prefix_snapshots) == ((4 * 3 + 1) * state, 16 * state)
    assert (breakdown.decode_ring, breakdown.replay_ring, breakdown.ssm_h_stage) == (
        3 * 4 * state,
        0,
        0,
    )
    breakdown = planned(**options, ssm_rollback_mode="replay", ssm_h_dtype="f16-pool").breakdown(0)
    assert (breakdown.ssm_pool, breakdown.ssm_h_stage) == (5 * (state - 36 * h // 2), 2 * 36 * h)
    assert 0 < breakdown.replay_ring < state


@pytest.mark.parametrize(
    ("name", "options", "depth", "warned"),
    [
        ("granite", {"content_loop_watchdog": True, "ssm_decode_ring_slots": 4}, 0, False),
        ("small", {}, 0, False),
        ("small", {"ssm_decode_ring_slots": 3}, 3, False),
        ("small", {"content_loop_watchdog": True}, 8, False),
        ("small", {"content_loop_watchdog": True, "speculative": "auto"}, 0, True),
        ("small", {"speculative": "mtp"}, 0, False),
    ],
)
def test_the_requested_ring_depth(name, options, depth, warned):
    plan = planned(name, **options)
    assert (plan.sizes.ring_depth, bool(report.warnings(plan))) == (depth, warned)


def test_the_ring_shrinks_unless_its_depth_is_pinned():
    plan = planned(content_loop_watchdog=True, max_batch_size=40)
    assert (plan.fits, plan.sizes.ring_depth, plan.sizes.batch_size) == (True, 4, 40)
    pinned = planned(ssm_decode_ring_slots=8, max_batch_size=40)
    assert not pinned.fits
    assert "8 slots x 40 sequences x 90.22 MiB" in report.refusal(pinned)


def test_the_ring_leaves_every_sequence_4096_tokens_of_kv_cache():
    # 12 attention layers, keys and values, 2 heads of 256, in bfloat16.
    floor = 32 * 4096 * (12 * 2 * 2 * 256 * 2)
    plans = [planned(gib=gib, content_loop_watchdog=True) for gib in range(58, 90)]
    assert {plan.sizes.ring_depth for plan in plans} == {0, 1, 2, 4, 8}
    for plan in plans:
        if plan.sizes.ring_depth:
            assert plan.breakdown(0).kv >= floor


def test_the_ring_leaves_room_for_the_one_long_sequence_that_was_asked_for():
    options = {"content_loop_watchdog": True, "max_batch_size": 1, "max_seq_len": 262144}
    plans = [planned(gib=tenths / 10, **options) for tenths in range(550, 650)]
    outcomes = [(plan.fits, plan.sizes.ring_depth) for plan in plans]
    assert outcomes == sorted(outcomes)
    assert {(False, 0), (True, 4), (True, 8)} <= set(outcomes)


def test_prompt_lookup_costs_four_bytes_a_token_in_rank_0s_host_memory():
    options = {"speculative": "lookup", "max_batch_size": 3, "max_seq_len": 1000}
    plan = planned_on_cpu(**options)
    assert [plan.breakdown(rank).per_sequence for rank in range(2)] == [3 * 1000 * 4, 0]
    assert planned("small", **options).breakdown(0).per_sequence == 0
    assert planned_on_cpu(speculative="off").breakdown(0).per_sequence == 0


def test_the_tightest_rank_decides():
    memories = [empty_gpu(80 * GIB)] * 4
    memories[2] = AvailableMemory("cuda", 80 * GIB, 55 * GIB, memories[0].process)
    plan = make_plan(PlanInputs(model_sizes("80B"), Options(speculative="off"), tuple(memories)))
    assert (plan.fits, plan.tightest_rank) == (True, 2)
    assert 0 <= 55 * GIB - plan.breakdown(2).total < plan.sizes.inputs.block_bytes


@pytest.mark.parametrize("length", [512, 16384, 100_000])
def test_auto_runs_the_most_max_concurrency_in_the_smallest_batch(length):
    def concurrency(batch_size):
        plan = planned(max_seq_len=length, max_batch_size=batch_size)
        return min(batch_size, plan.sizes.num_blocks * 16 // length) if plan.fits else 0

    fixed = [concurrency(batch_size) for batch_size in range(1, 129)]
    plan = planned(max_seq_len=length, max_batch_size="auto")
    assert plan.sizes.batch_size == fixed.index(max(fixed)) + 1
    assert plan.max_concurrency == max(fixed)
    assert (plan.sizes.batch_size == 128) == (length == 512)


def test_auto_refuses_if_not_even_one_fits():
    assert not planned(gib=52, max_seq_len=262144, max_batch_size="auto").fits


def test_the_context_is_lowered_with_a_warning():
    plan = planned(gib=58)
    assert plan.fits and 4096 < plan.sizes.max_seq_len < 262144
    assert f"the context is {plan.sizes.max_seq_len} tokens" in report.warnings(plan)[0]
    assert not planned(gib=58, max_seq_len=plan.sizes.max_seq_len + 1).fits


@pytest.mark.parametrize(
    ("ranks", "options", "fits"),
    [
        (4, {}, True),
        (3, {}, False),
        (6, {"data_parallel_size": 2}, True),
        (4, {"data_parallel_size": 2}, False),
    ],
)
def test_a_rank_can_be_spared_if_the_rest_hold_the_same_context(ranks, options, fits):
    plan = planned(ranks=ranks, max_seq_len=4096, **options)
    assert plan.fits and fits_without_a_rank(plan, one_host=True) == fits


def test_it_cannot_if_the_context_would_be_shorter():
    smallest = next(gib for gib in range(40, 99) if planned(gib=gib, ranks=3).fits)
    fewer, plan = (planned(gib=smallest, ranks=ranks) for ranks in (3, 4))
    assert fewer.sizes.max_seq_len < plan.sizes.max_seq_len
    assert not fits_without_a_rank(plan, one_host=True)
