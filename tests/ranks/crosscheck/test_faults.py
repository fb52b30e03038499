"""Real models on several ranks, with one rank's real data damaged."""

from dataclasses import replace as replace_field
from typing import get_args

import pytest
import torch
from msgspec.structs import replace

from lockstep.cli.explain import explain
from lockstep.config import MonitorConfig
from lockstep.monitor import flight_records
from lockstep.ranks.crosscheck.argmax_audit import STEPS_PER_AUDIT
from lockstep.ranks.options import Drill, DrillKind
from lockstep.scheduler.request import ErrorCode, Request, SamplingParams
from tests.support.cluster import Cluster
from tests.support.rig import Rig, plain_tokens, prompt
from tests.support.selection import quick_if

GREEDY = Request("r", prompt(9), 6)
SAMPLED = replace(GREEDY, sampling=SamplingParams(1.0, 0.95, seed=3))
# Each drill, and where the fault must be found, if the drill damages layer {}.
DRILLS = {
    "router": "the router of layer {}",
    "norm": "the norm before the experts of layer {}",
    "nan": "attention, at or before layer {}",
    "expert": "an expert of layer {}",
    "sum": "the sum over experts of layer {}",
    "head": "the LM head",
    "sampler": "the sampler",
    "result": "an expert of layer {}",
}


def blame_of(answer):
    assert answer.failure.code is ErrorCode.VERDICT_MISMATCH
    return answer.failure.message.partition(". ")[0]


def explained(cluster, folder, capsys, steps=2):
    for rank, rig in enumerate(cluster.rigs):
        header = flight_records.FlightRecord(1, "run", rank, len(cluster.rigs), "", None, "")
        last = rig.executor._recorder.steps()[-steps:]
        flight_records.write(header, last, "key", MonitorConfig(flight_dir=str(folder)))
    assert explain([folder]) == 0
    return capsys.readouterr().out


def run_drills(folder, tmp_path, capsys, prepare=lambda cluster: None, **options):
    # Each case admits two requests: the victim, and its retry.
    kinds = [kind for kind in DRILLS if kind != "result" or options.get("kernels") != "torch"]
    asked = [(kind, request) for request in (GREEDY, SAMPLED) for kind in kinds]
    cases = [(kind, n % 3, request) for n, (kind, request) in enumerate(asked)]
    drills = tuple(Drill(kind, rank, 2 * n + 1) for n, (kind, rank, _) in enumerate(cases))
    cluster, sound = Cluster(folder, drill=drills, **options), Rig(folder, **options)
    prepare(cluster)
    drills = cluster.rigs[0].executor.loaded.drills
    layer = [each is drills._layer for each in cluster.decoder(0).stack.layers].index(True)
    layers = cluster.decoder(0).stack.layers
    attending = max(index for index in range(layer + 1) if layers[index].mixer)
    for kind, rank, short in cases:
        request = replace(short, max_tokens=11)  # A step ahead, a drill fires in every other step.
        expected, answer = sound.run([request])["r"].tokens, cluster.run([request])["r"]
        where = DRILLS[kind].format(attending if kind == "nan" else layer)
        assert blame_of(answer) == f"Rank {rank} went wrong in {where}"
        assert answer.tokens == expected[: len(answer.tokens)]
        assert blame_of(answer) in explained(cluster, tmp_path, capsys)
        assert cluster.run([request])["r"].tokens == expected
    assert cluster.engine.scheduler.stats().faults["0", "router"] == 1


@pytest.mark.parametrize(
    "name",
    [quick_if(name == "glm", name) for name in ("granite", "glm", "qwen", "mamba", "v3", "v4")],
)
def test_each_drill_is_blamed_on_its_rank_part_and_layer(name, request, tmp_path, capsys):
    tiny = request.getfixturevalue(name)
    run_drills(tiny, tmp_path, capsys, speculative="auto", num_drafts=2, dtype="bfloat16")


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "glm_moe_dsa", "nemotron_h"])
@pytest.mark.slow
def test_drills_on_other_kinds_of_layer(tiny_of, family, tmp_path, capsys):
    run_drills(tiny_of(family), tmp_path, capsys, dtype="bfloat16", kv_cache_dtype="fp8")


@pytest.mark.parametrize("options", [{"kernels": "torch"}, {"quantization": "int8"}], ids=str)
@pytest.mark.slow
def test_drills_on_other_kernels_and_weights(granite, tmp_path, capsys, options):
    run_drills(granite, tmp_path, capsys, **options)


@pytest.mark.slow
def test_drills_inside_graphs(glm, tmp_path, capsys):
    run_drills(glm, tmp_path, capsys, Cluster.use_graphs, max_prefill_tokens=16)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("asked", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_one_rank_or_two_name_the_rank_in_every_drill(glm, ranks, asked):
    places = DRILLS | {"state": "attention", "token": "the sampler", "accept": "the sampler"}
    assert set(places) == set(get_args(DrillKind))
    drills = tuple(Drill(kind, n % ranks, n + 1) for n, kind in enumerate(places))
    cluster = Cluster(glm, ranks, drill=drills, speculative="mtp", num_drafts=2)
    for drill in drills:
        answer = cluster.run([replace(asked, max_tokens=11)])["r"]
        where = places[drill.kind].format(2)
        assert blame_of(answer).startswith(f"Rank {drill.rank} went wrong in {where}")


def test_two_ranks_that_cannot_check_their_own_caches_tie(granite):
    cluster = Cluster(granite, 2, drill=(Drill("state", 0, 1),), kernels="torch")
    tie = "It is a tie, so no rank can be blamed: ranks 0 and 1 disagreed in attention"
    assert blame_of(cluster.run([GREEDY])["r"]).startswith(tie)
    assert cluster.engine.scheduler.stats().faults == {("none", "attention"): 1}


@pytest.fixture
def cluster(granite):
    return Cluster(granite, block_size=4)


@torch.inference_mode()
def test_one_flipped_bit_of_the_final_norm_is_seen_even_if_rows_would_cancel(cluster):
    cluster.decoder(1).stack.norm.weight[0].neg_()
    for seed in range(8):
        answer = cluster.run([Request("r", prompt(2, seed), 1)])["r"]
        assert (answer.tokens, blame_of(answer)) == ([], "Rank 1 went wrong in the final norm")


def test_a_bad_expert_fails_only_the_requests_that_use_it(cluster):
    requests = [Request(str(token), [token], 1) for token in range(2, 8)]
    load, users = cluster.decoder(2).expert_load, set()
    for request in requests:
        before = int(load[0, -1])
        cluster.run([request])
        users |= {request.id} if load[0, -1] > before else set()
    cluster.decoder(2).moes[0].experts.gate_up.data[-1].view(torch.uint8)[0, 0] ^= 1
    assert {name for name, answer in cluster.run(requests).items() if answer.failure} == users
    assert 0 < len(users) < len(requests)


def test_a_bad_block_that_five_requests_share_is_one_strike_and_is_dropped(granite, cluster):
    shared = prompt(12)
    cluster.run([Request("first", [*shared, 5], 1)])
    block = next(iter(cluster.engine.scheduler.groups[0].block_pool._hashes))
    with torch.inference_mode():
        cluster.decoder(1).corrupt(block, 0)
    requests = [Request(str(n), [*shared, n], 3) for n in range(5)]
    for answer in cluster.run(requests).values():
        assert blame_of(answer) == "Rank 1 went wrong in attention, at or before layer 0"
    cluster.engine.check_health()
    assert cluster.run(requests)["3"].tokens == plain_tokens(granite, [*shared, 3], 3)


@pytest.mark.parametrize("error", [2.0**-28, 2.0**-40, 1e30, torch.nan])
def test_a_part_damaged_on_its_way_into_the_sum_is_seen_though_all_ranks_agree(cluster, error):
    transport = cluster.rigs[1].executor.group.tensors
    all_reduce = transport.all_reduce

    def damaging(tag, tensor):
        tensor[0, 0] += error
        all_reduce(tag, tensor)

    transport.all_reduce = damaging
    assert blame_of(cluster.run([GREEDY])["r"]).startswith("No rank can be blamed")


def test_sums_too_large_to_be_exact_raise_no_alarm(cluster):
    for rank in range(3):
        moe = cluster.decoder(rank).moes[1]
        moe.routing = replace_field(moe.routing, scale=1e12)
        cluster.decoder(rank).stack.ops._replay.recordings.clear()
    assert len(cluster.run([GREEDY])["r"].tokens) == 6


def test_an_argmax_kernel_that_is_always_wrong_is_seen_by_the_host(granite):
    rig = Rig(granite)
    ops = rig.executor.runner.ops
    local_argmax = ops.local_argmax
    ops.local_argmax = lambda logits, first_id: local_argmax(-logits, first_id)
    answer = rig.run([Request("r", prompt(9), 100)])["r"]
    assert blame_of(answer) == "Rank 0 went wrong in the gathering of the logits"
    assert len(answer.tokens) < STEPS_PER_AUDIT


def test_log_probabilities_are_compared_too(cluster):
    sampling = cluster.decoder(0).stack.ops.sampling
    score_tokens = sampling.score_tokens
    sampling.score_tokens = lambda logits, *rest: score_tokens(logits * 1.01, *rest)
    answer = cluster.run([replace(GREEDY, sampling=SamplingParams(logprobs=1))])["r"]
    tie = "It is a tie, so no rank can be blamed: ranks 0 and 1 disagreed in the sampler"
    assert (answer.tokens, blame_of(answer)) == ([], tie)


@torch.inference_mode()
def test_a_drafters_fault_costs_no_token(glm):
    cluster = Cluster(glm, speculative="mtp", num_drafts=2)
    cluster.decoder(1).drafter.layers[0].mlp.experts.down.data.mul_(-30)
    cluster.decoder(2).drafter.hidden_norm.weight.neg_()
    assert cluster.run([GREEDY])["r"].tokens == plain_tokens(glm, GREEDY.prompt, 6)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_that_accepts_other_drafts_is_blamed_and_not_the_sum(glm, rank):
    drill = (Drill("accept", rank, 1),)
    answer = Cluster(glm, speculative="mtp", num_drafts=2, drill=drill).run([GREEDY])["r"]
    assert blame_of(answer) == f"Rank {rank} went wrong in the sampler"
