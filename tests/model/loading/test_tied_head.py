"""A config that ties the head to the embedding, whichever of the two the checkpoint has."""

import pytest

from lockstep.scheduler.request import Request
from tests.support.checkpoints import assert_agrees
from tests.support.hub import rewritten, tensors_of
from tests.support.rig import Rig, prompt

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize(
    "head_of",
    [lambda tensors: tensors[EMBEDDING].flip(0), lambda tensors: tensors.pop(EMBEDDING)],
    ids=["a different head", "only the head"],
)
def test_a_tied_model_gives_the_tokens_of_transformers(granite, tmp_path, head_of):
    tensors, requests = tensors_of(granite), [Request("r", prompt(9), 4)]
    tensors[HEAD] = head_of(tensors)
    folder = rewritten(granite, tmp_path / "copy", tensors)
    assert_agrees(folder, requests, Rig(folder).run(requests), tolerance=2e-4)
