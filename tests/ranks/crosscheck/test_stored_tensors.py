"""One rank alone sees a change to any tensor that it has loaded."""

import pytest
import torch

from lockstep.bench.bit_flips import weights_in
from lockstep.bench.shapes import TINY_SHAPES
from lockstep.model.kernels.types import PackedWeight
from lockstep.model.records import find_all
from lockstep.scheduler.request import Request
from tests.ranks.crosscheck.test_faults import blame_of
from tests.support.rig import Rig
from tests.support.selection import quick_if

REQUEST = Request("r", [5, 6, 7], 1)
QUICK = ("deepseek_v3", "deepseek_v4", "qwen3_next", "gpt_oss")
# How a message may begin to name each place. A norm goes with the part that follows it.
NAMES = {
    "Routers": ("the router", "a matrix"),
    "Norms": ("the norm", "the final norm", "attention"),
    "Attention and recurrent layers": ("attention",),
    "Dense layers and shared experts": ("a matrix",),
}


def answers_with_a_flip(rig, tensor, byte, requests=(REQUEST,)):
    data = tensor.view(-1).view(torch.uint8)
    data[byte] ^= 1
    answers = rig.run(requests)
    data[byte] ^= 1
    return answers


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("glm4_moe", {"quantization": "int4"}),
        quick_if(False, "deepseek_v3", {"kernels": "torch"}),
        *(quick_if(family in QUICK, family, {}) for family in TINY_SHAPES),
    ],
)
@torch.inference_mode()
def test_the_lowest_bit_of_each_tensor_outside_the_experts(tiny_of, family, options):
    rig = Rig(tiny_of(family), dtype="bfloat16", enable_prefix_caching=False, **options)
    decoder, expected = rig.executor.runner.decoder, rig.run([REQUEST])["r"].tokens
    matrices = {each.data.data_ptr() for each in find_all(PackedWeight, decoder.stack)}
    tensors = [(place, tensor) for place in NAMES for tensor in weights_in(decoder, place)]
    assert len(tensors) > 12
    for place, tensor in tensors:
        # A matrix may end in padding.
        for byte in (0,) if tensor.data_ptr() in matrices else (0, -tensor.itemsize):
            answer = answers_with_a_flip(rig, tensor, byte)["r"]
            assert answer.tokens == [], (place, tensor.shape)
            where = blame_of(answer).removeprefix("Rank 0 went wrong in ")
            assert where.startswith(NAMES[place])
    assert rig.run([REQUEST])["r"].tokens == expected


@pytest.mark.parametrize("kernels", ["native", "torch", quick_if(False, "triton")])
@torch.inference_mode()
def test_a_row_of_a_table_fails_only_the_requests_that_read_it(granite, kernels):
    pytest.importorskip(kernels if kernels == "triton" else "torch")
    rig = Rig(granite, kernels=kernels, max_seq_len=16, enable_prefix_caching=False)
    decoder = rig.executor.runner.decoder
    requests = [REQUEST, Request("other", [5, 6], 1)]
    for row in (decoder.embedding.table[7], decoder.mixers[1].cache.rotary[2]):
        answers = answers_with_a_flip(rig, row, -1, requests)
        assert blame_of(answers["r"]).startswith("Rank 0 went wrong in the embedding")
        assert (answers["r"].tokens, len(answers["other"].tokens)) == ([], 1)
