"""Attention groups give one rank's bits, whatever the other groups are doing in the same step."""

import json

import pytest
from msgspec.structs import replace

from lockstep.scheduler.request import Request, SamplingParams
from tests.support.checkpoints import FAMILIES, MORE_FAMILIES
from tests.support.cluster import Cluster
from tests.support.rig import VARIATIONS, Rig, alone, prompt, varied, workload
from tests.support.selection import quick_if

# Between them, these have every kind of cache and state, and a dense MLP.
IN_CI = ("glm4_moe", "qwen3_next", "deepseek_v4", "gpt_oss", "glm_moe_dsa", "nemotron_h", "mistral")
LAYOUTS = [(2, 2), (3, 3), (4, 2)]  # Ranks and groups.


def in_groups(folder, ranks, groups, variation="everything", **options):
    return Cluster(folder, ranks, variation, dtype="bfloat16", data_parallel_size=groups, **options)


@pytest.mark.parametrize(
    ("family", "ranks", "groups"),
    [
        quick_if(family in IN_CI and layout == (2, 2), family, *layout)
        for family in FAMILIES | MORE_FAMILIES
        for layout in LAYOUTS
    ],
)
def test_every_family_gives_one_ranks_bits(tiny_of, family, ranks, groups):
    cluster = in_groups(tiny_of(family), ranks, groups)
    assert cluster.bits(workload()) == alone(str(tiny_of(family)), "bfloat16")
    stats = cluster.engine.scheduler.stats()
    assert stats.draft_tokens and all(group.rows for group in stats.groups)


@pytest.mark.parametrize(
    "variation", [quick_if(name in ("batched", "preemption"), name) for name in VARIATIONS]
)
def test_groups_of_several_ranks_give_the_same_bits_however_they_are_run(glm, variation):
    cluster = in_groups(glm, 6, 2, variation)
    assert cluster.bits(workload()) == alone(str(glm), "bfloat16")
    assert variation != "preemption" or cluster.engine.scheduler.stats().preemptions


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v4"])
def test_replayed_drafts_change_no_bit(tiny_of, family):
    cluster = in_groups(tiny_of(family), 3, 3, "everything, replayed")
    assert cluster.bits(workload()) == alone(str(tiny_of(family)), "bfloat16")


@pytest.mark.parametrize("method", ["lookup", "mtp", "self", "dflash"])
@pytest.mark.slow
def test_each_drafter_proposes_what_it_does_on_one_rank(glm, draft, method):
    options = {"speculative": method, "num_drafts": 3}
    options |= {"draft_model": str(draft)} if method == "dflash" else {}
    cluster = in_groups(glm, 4, 2, "four drafts", **options)
    rig = varied(glm, "bfloat16", "four drafts", **options)
    assert cluster.bits(workload()) == rig.bits(workload())
    ours, wanted = cluster.engine.scheduler.stats(), rig.scheduler.stats()
    assert ours.accepted_tokens == wanted.accepted_tokens
    assert ours.draft_tokens == wanted.draft_tokens > 0


@pytest.mark.parametrize(
    "options",
    [{"quantization": "int8"}, {"quantization": "int4"}, {"kv_cache_dtype": "fp8"}],
    ids=lambda options: "-".join(options.values()),
)
def test_quantised_weights_and_caches_give_one_ranks_bits(glm, options):
    assert in_groups(glm, 2, 2, **options).bits(workload()) == alone(
        str(glm), "bfloat16", **options
    )


def test_a_lone_request_leaves_the_other_groups_idle(v3):
    requests = [Request("r", prompt(30), 6)]
    cluster = Cluster(v3, 3, data_parallel_size=3, dtype="float32")
    assert cluster.bits(requests) == Rig(v3, dtype="float32").bits(requests)
    assert [group.rows for group in cluster.engine.scheduler.stats().groups] == [35, 0, 0]


def test_a_group_at_the_contexts_edge_does_not_hold_up_the_others(glm):
    requests = [Request("edge", prompt(121)), Request("other", prompt(5), 30)]
    cluster = in_groups(glm, 2, 2, "four drafts")
    assert cluster.bits(requests) == varied(glm, "bfloat16", "batched").bits(requests)


def scored_workload():
    more = {
        "logprobs": 3,
        "prompt_logprobs": 2,
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.5,
    }
    words = SamplingParams(1.0, seed=3, grammar="start: /[a-f]{40}/")
    requests = [replace(r, sampling=replace(r.sampling, **more)) for r in workload(8)]
    return [*requests, Request("plain", prompt(7), 8), Request("words", [9], 8, sampling=words)]


@pytest.mark.parametrize(("ranks", "groups"), [(3, 3), (4, 2)])
def test_log_probabilities_penalties_and_grammars_are_one_ranks(glm, ranks, groups):
    def outcome(answers):
        return {name: (a.bits(), a.logprobs, a.prompt_logprobs) for name, a in answers.items()}

    found = outcome(in_groups(glm, ranks, groups).run(scored_workload()))
    assert found == outcome(varied(glm, "bfloat16", "batched").run(scored_workload()))
    assert len(found["long"][1]) == 8 and len(found["long"][2]) == 82


@pytest.mark.parametrize(
    ("family", "ranks", "method"),
    [
        quick_if(True, "glm4_moe", 4, "auto"),
        quick_if(True, "qwen3_next", 2, "auto"),
        quick_if(False, "glm4_moe", 2, "self"),
        quick_if(False, "glm4_moe", 2, "dflash"),
        quick_if(False, "deepseek_v4", 2, "auto"),
        quick_if(False, "granitemoe", 2, "lookup"),
    ],
)
def test_padding_to_a_graphs_size_changes_no_bit(tiny_of, draft, family, ranks, method):
    options = {"speculative": method} | ({"draft_model": str(draft)} if method == "dflash" else {})
    cluster = in_groups(tiny_of(family), ranks, 2, "everything, replayed", **options)
    cluster.use_graphs()
    wanted = varied(tiny_of(family), "bfloat16", "batched").bits(scored_workload())
    assert cluster.bits(scored_workload()) == wanted
    assert cluster.rigs[1].executor.runner.replays > 20


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.slow
def test_redundant_experts_share_the_busiest_rows_and_change_no_bit(glm, tmp_path, groups):
    def rows_taken(**options):
        """Count the rows that really reach each rank's experts."""
        cluster, taken = in_groups(glm, 4, groups, "batched", kernels="torch", **options), [0] * 4
        for rank in range(4):
            ops = cluster.decoder(rank).stack.ops

            def counted(x, ids, weights, experts, rank=rank, real=ops.experts):
                taken[rank] += int(
                    ((ids >= experts.shard.start) & (ids < experts.shard.stop)).sum()
                )
                return real(x, ids, weights, experts)

            ops.experts = counted
        return cluster.bits(workload(4)), taken

    rig = varied(glm, "bfloat16", "batched")
    rig.run(workload(4))
    profile = {"format": 1, "rows": rig.expert_load()}
    (file := tmp_path / "profile").write_text(json.dumps(profile))
    bits, plain = rows_taken()
    same_bits, shared = rows_taken(expert_profile=str(file), num_redundant_experts=8)
    assert same_bits == bits
    assert sum(shared) == sum(plain)
    assert max(shared) < 1.1 * sum(plain) / 4 < max(plain)
    cluster = in_groups(glm, 4, groups, expert_profile=str(file), num_redundant_experts=5)
    assert cluster.bits(workload()) == alone(str(glm), "bfloat16")


def test_the_expert_load_is_the_sum_over_the_groups(glm):
    rig, cluster = varied(glm, "bfloat16", "batched"), in_groups(glm, 4, 2, "batched")
    loads = []

    def read_load(rank):
        if rank:
            cluster.rigs[rank].executor.run_worker()
        else:
            loads.append(cluster.rigs[0].expert_load())
            cluster.engine.stop_workers()

    def routed(before, after):
        return [
            [b - a for a, b in zip(*rows, strict=True)] for rows in zip(before, after, strict=True)
        ]

    cluster.on_all_ranks(read_load)
    cluster.run(workload(4))
    cluster.on_all_ranks(read_load)
    before = rig.expert_load()
    rig.run(workload(4))
    assert routed(*loads) == routed(before, rig.expert_load())
