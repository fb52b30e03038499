import pytest

from tests.support.checkpoints import oracle, oracle_logits
from tests.support.processes import Server
from tests.support.rig import prompt

pytest.importorskip("triton", minversion="3.7")


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 2])
def test_interpreted_triton_kernels_on_two_gloo_ranks_give_transformers_tokens(glm, groups):
    options = f"--kernels triton --no-shared-memory --speculative mtp --num-drafts 1 -dp {groups}"
    with Server(glm, f"{options} --max-seq-len 16") as server:
        tokens = server.tokens(prompt(3), 4)
        assert server.metric("spec_decode_num_draft_tokens_total") > 0
        for ready in server.events("rank ready"):
            assert (ready["kernels"].split("-")[::2], ready["transport"]) == (
                ["triton", "interpreter"],
                "gloo",
            )
    assert tokens == oracle_logits(oracle(glm), prompt(3), tokens).argmax(1).tolist()
