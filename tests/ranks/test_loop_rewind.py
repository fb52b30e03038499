import pytest
import torch
from msgspec.structs import replace

from lockstep.scheduler.request import Request, SamplingParams
from tests.support.checkpoints import oracle, oracle_logits
from tests.support.cluster import Cluster
from tests.support.rig import Rig, looping, prompt


def test_after_a_rewind_the_model_has_forgotten_the_loop(looper):
    model = oracle(looper)
    for request, answer in looping(looper):
        wanted = oracle_logits(model, request.prompt, answer.tokens)
        torch.testing.assert_close(torch.stack(answer.logits), wanted, atol=3e-4, rtol=0)
        banned = (wanted.argmax(1) != torch.tensor(answer.tokens)).sum()
        assert 1 <= banned <= 2 * len(answer.undone)


@pytest.mark.parametrize(
    "options",
    [
        {"speculative": "lookup", "num_drafts": 4, "block_size": 3},
        {"speculative": "mtp", "num_drafts": 2, "ssm_decode_ring_slots": 8},
        {"speculative": "lookup", "num_drafts": 2, "ssm_rollback_mode": "replay"},
        {"kv_cache_memory_bytes": 170 * 512, "max_seq_len": 160, "block_size": 4},
    ],
    ids=["lookup", "mtp", "replay", "preemption"],
)
def test_a_rewound_answer_has_the_same_bits_however_it_is_run(looper, options):
    rig = Rig(looper, detect_loops=True, **options)
    wanted = {request.id: answer.bits() for request, answer in looping(looper)}
    assert rig.bits([request for request, _ in looping(looper)]) == wanted
    assert bool(rig.scheduler.stats().preemptions) == ("max_seq_len" in options)


def test_a_grammar_is_rewound_too(granite):
    """Twelve letters exactly, so a grammar that was left ahead would end the answer early."""
    sampling = SamplingParams(grammar=r"start: /\.[a-c]{12}\./")
    rig = Rig(granite, detect_loops=True)
    request = Request("", [], 30, frozenset({0}), sampling)
    answers = rig.run([replace(request, id=str(n), prompt=prompt(5, n)) for n in range(40)])
    finished = [a for a in answers.values() if a.undone and a.finish_reason == "stop"]
    assert finished
    assert {len(answer.tokens) for answer in finished} == {15}


def test_loops_are_rewound_alike_in_attention_groups(looper):
    requests, wanted = zip(*looping(looper), strict=True)
    cluster = Cluster(looper, 2, data_parallel_size=2, detect_loops=True, max_seq_len=256)
    answers = cluster.run(requests)
    for request, answer in zip(requests, wanted, strict=True):
        assert (answers[request.id].bits(), answers[request.id].undone) == (
            answer.bits(),
            answer.undone,
        )
