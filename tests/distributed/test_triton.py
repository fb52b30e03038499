import pytest

from tests.support.checkpoints import oracle, oracle_logits
from tests.support.interpreter import FOR_RANKS
from tests.support.processes import ROOT, Server
from tests.support.rig import prompt

pytest.importorskip("triton", minversion="3.7")


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 2])
def test_interpreted_triton_on_two_gloo_ranks_gives_transformers_tokens(glm, groups, tmp_path):
    options = f"--kernels triton --no-shared-memory --speculative mtp --num-drafts 1 -dp {groups}"
    options += " --max-seq-len 16 --expert-return routed"
    (tmp_path / "sitecustomize.py").write_text(FOR_RANKS.format(root=str(ROOT)))
    with Server(glm, options, env={"PYTHONPATH": str(tmp_path)}) as server:
        tokens = server.tokens(prompt(3), 3)
        assert server.metric("spec_decode_num_draft_tokens_total") > 0
        for ready in server.events("rank ready"):
            assert (ready["kernels"].split("-")[::2], ready["transport"]) == (
                ["triton", "interpreter"],
                "gloo",
            )
    assert tokens == oracle_logits(oracle(glm), prompt(3), tokens).argmax(1).tolist()
