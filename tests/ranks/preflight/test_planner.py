"""The plan as a pure function, at real models' sizes."""

import random
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from lockstep.cli.arguments import build_parser, options_from
from model.loading.build import BuildOptions
from model.loading.dry_run import dry_run
from ranks.options import Options
from ranks.preflight import report
from ranks.preflight.available import AvailableMemory, empty_gpu
from ranks.preflight.inputs import PlanInputs
from ranks.preflight.planner import make_plan
from ranks.preflight.runtime_overhead import runtime_parts

GIB = 1 << 30
CONFIGS = {
    "80B": ("qwen3_next", {"max_position_embeddings": 262144}),
    "small": ("qwen3_next", {"num_hidden_layers": 4, "num_experts": 16, "num_mtp_layers": 1}),
    "mamba": ("granitemoehybrid", {"num_hidden_layers": 2, "intermediate_size": 256}),
    "granite": ("granitemoe", {"num_hidden_layers": 4, "intermediate_size": 256}),
}


@cache
def model_sizes(name, speculative="off"):
    config = AutoConfig.for_model(CONFIGS[name][0], **CONFIGS[name][1], quantization_config=None)
    return dry_run(
        Path("nowhere"), config, None, "triton", torch.bfloat16, BuildOptions(speculative)
    )


def planned(name="80B", gib=80, ranks=4, weights_known=True, **options):
    """Plan for empty GPUs of `gib` GiB each."""
    options = Options(**{"speculative": "off"} | options)
    model = replace(model_sizes(name, options.speculative), weights_known=weights_known)
    return make_plan(PlanInputs(model, options, (empty_gpu(int(gib * GIB)),) * ranks))


def random_inputs(rng):
    """Choose a model, options and ranks, and return a function from memory size to inputs."""
    name = rng.choice(["small", "small", "mamba", "granite"])
    options = Options(
        speculative=rng.choice(["off", "lookup", "auto"]),
        max_batch_size=rng.choice([1, 7, 32, 200]),
        max_seq_len=rng.choice([None, 100, 2048, model_sizes(name).max_context]),
        max_prefill_tokens=rng.choice([None, 16, 4096]),
        block_size=rng.choice([1, 16, 100]),
        kv_cache_memory_bytes=rng.choice([None, None, None, 10**6, GIB]),
        gpu_memory_utilization=rng.choice([0.5, 0.9]),
        enable_prefix_caching=rng.random() < 0.7,
        ssm_rollback_mode=rng.choice(["snapshot", "replay"]),
        ssm_h_dtype=rng.choice(["f32", "f16-pool"]),
        ssm_decode_ring_slots=rng.choice([None, None, None, 0, 5]),
        content_loop_watchdog=rng.random() < 0.8,
    )
    device, shares = rng.choice(["cpu", "cuda"]), [rng.uniform(0.8, 1) for _ in range(3)]
    shares = shares[: rng.randint(1, 3)]

    def with_memory(size):
        memories = tuple(
            AvailableMemory(device, size, int(size * share), GIB // 4, 2) for share in shares
        )
        return PlanInputs(model_sizes(name, options.speculative), options, memories)

    return with_memory


@pytest.mark.parametrize("seed", range(60))
def test_a_plan_keeps_its_budget_and_more_memory_never_makes_it_worse(seed):
    rng = random.Random(seed)
    with_memory, before = random_inputs(rng), (False, 0)
    for size in sorted(int(2 ** rng.uniform(30, 36)) for _ in range(40)):
        plan = make_plan(inputs := with_memory(size))
        sizes, options = plan.sizes, inputs.options
        assert plan.fits >= before[0] and sizes.ring_depth >= before[1]
        before = plan.fits, sizes.ring_depth
        assert sizes.ring_depth <= plan.ring.requested
        assert any("shrinks" in w for w in report.warnings(plan)) == (
            sizes.ring_depth < plan.ring.requested
        )
        assert sizes.batch_size == options.max_batch_size
        assert sizes.max_seq_len == (options.max_seq_len or sizes.max_seq_len)
        for rank in range(inputs.world_size):
            assert min(*plan.breakdown(rank), *runtime_parts(sizes, rank).values()) >= 0
            assert not plan.fits or plan.breakdown(rank).total <= inputs.budget(rank)
        assert not plan.fits or sizes.num_blocks * options.block_size >= sizes.max_seq_len


def test_the_flags_of_a_refusal_really_fit():
    rng, kinds = random.Random(0), set()
    for _ in range(150):
        inputs = random_inputs(rng)(int(2 ** rng.uniform(31, 34)))
        if (plan := make_plan(inputs)).fits:
            continue
        for line in re.findall(r"^  (--.*)", report.refusal(plan), re.MULTILINE):
            arguments = build_parser().parse_args(["serve", *line.split()])
            given = {k: v for k, v in vars(arguments).items() if f"--{k}".replace("_", "-") in line}
            vars(arguments).update(option_values(inputs.options) | given)
            memories = (min(inputs.memories, key=lambda memory: memory.free),) * (
                arguments.ranks or 0
            )
            assert make_plan(
                PlanInputs(inputs.model, options_from(arguments), memories or inputs.memories)
            ).fits
            kinds |= set(given)
    assert len(kinds) >= 8


def option_values(options):
    return {name: getattr(options, name) for name in options.__struct_fields__}


def test_a_delta_nets_state_follows_the_formula():
    h, conv = 32 * 128 * 128 * 4, (2 * 16 * 128 + 32 * 128) * 4 * 4
    state = 36 * (h + conv)
    options = {"speculative": "lookup", "num_drafts": 2, "max_batch_size": 4}
    breakdown = planned(**options, ssm_decode_ring_slots=3).breakdown(0)
    assert (breakdown.ssm_pool, breakdown.prefix_snapshots) == ((4 * 3 + 1) * state, 16 * state)
    assert (breakdown.decode_ring, breakdown.replay_ring, breakdown.ssm_h_stage) == (
        3 * 4 * state,
        0,
        0,
    )
    breakdown = planned(**options, ssm_rollback_mode="replay", ssm_h_dtype="f16-pool").breakdown(0)
    assert (breakdown.ssm_pool, breakdown.ssm_h_stage) == (5 * 36 * (h // 2 + conv), 2 * 36 * h)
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
    plan = planned(content_loop_watchdog=True, max_batch_size=48)
    assert (plan.fits, plan.sizes.ring_depth, plan.sizes.batch_size) == (True, 4, 48)
    pinned = planned(ssm_decode_ring_slots=8, max_batch_size=48)
    assert not pinned.fits
    assert "8 slots x 48 sequences x 76.50 MiB" in report.refusal(pinned)


def test_the_ring_leaves_room_for_the_one_long_sequence_that_was_asked_for():
    options = {"content_loop_watchdog": True, "max_batch_size": 1, "max_seq_len": 262144}
    plans = [planned(gib=tenths / 10, **options) for tenths in range(550, 650)]
    outcomes = [(plan.fits, plan.sizes.ring_depth) for plan in plans]
    assert outcomes == sorted(outcomes)
    assert {(False, 0), (True, 4), (True, 8)} <= set(outcomes)


def test_without_the_weights_size_the_plan_is_held_against_free_memory():
    plan = planned(gib=20, weights_known=False, content_loop_watchdog=True)
    assert (plan.fits, plan.sizes.ring_depth, plan.breakdown(0).weights) == (True, 4, 0)
    assert "free before loading" in plan.ring.decision
    plan = planned(gib=4, weights_known=False, content_loop_watchdog=True)
    assert (plan.fits, plan.sizes.ring_depth) == (False, 8)
    assert "before any weight" in report.refusal(plan)


def test_the_tightest_rank_decides():
    memories = [empty_gpu(80 * GIB)] * 4
    memories[2] = AvailableMemory("cuda", 80 * GIB, 55 * GIB, memories[0].process)
    plan = make_plan(PlanInputs(model_sizes("80B"), Options(speculative="off"), tuple(memories)))
    assert (plan.fits, plan.tightest_rank) == (True, 2)
    assert 0 <= 55 * GIB - plan.breakdown(2).total < plan.sizes.inputs.block_bytes


@pytest.mark.parametrize("length", [512, 16384, 100_000])
def test_auto_runs_the_most_max_concurrency_in_the_smallest_batch(length):
    fixed = [planned(max_seq_len=length, max_batch_size=n).max_concurrency for n in range(1, 129)]
    plan = planned(max_seq_len=length, max_batch_size="auto")
    assert plan.sizes.batch_size == fixed.index(max(fixed)) + 1
    assert (plan.sizes.batch_size == 128) == (length == 512)


def test_auto_refuses_if_not_even_one_fits():
    assert not planned(gib=52, max_seq_len=262144, max_batch_size="auto").fits


def test_the_context_is_lowered_with_a_warning():
    plan = planned(gib=58)
    assert plan.fits and 4096 < plan.sizes.max_seq_len < 262144
    assert f"the context is {plan.sizes.max_seq_len} tokens" in report.warnings(plan)[0]
    assert not planned(gib=58, max_seq_len=plan.sizes.max_seq_len + 1).fits
