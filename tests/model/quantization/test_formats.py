"""What must hold for a weight in any format."""

import pytest
import torch
import torch.nn.functional as F

from lockstep.model.quantization.formats import ALIGNMENT, PLAIN, HostWeight
from tests.support.weight_formats import FORMATS, random_weight

OUT_FEATURES, IN_FEATURES = 6, 288  # The last group of 128 inputs is not full.


@pytest.fixture(params=FORMATS.values(), ids=FORMATS)
def weight(request):
    return random_weight(OUT_FEATURES, IN_FEATURES, request.param)


def test_the_kernels_can_tell_all_formats_apart():
    formats = [PLAIN, *FORMATS.values()]
    assert len({(each.code, each.group_size) for each in formats}) == len(formats)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight,
        lambda weight: weight.input_slice(256, 128),
        lambda weight: weight.output_slice(4, 5),
        lambda weight: weight.transposed(whole_blocks=False),
    ],
)
def test_a_dry_runs_placeholder_has_the_size_of_the_real_weight_and_takes_no_memory(weight, change):
    placeholder = change(HostWeight.placeholder(OUT_FEATURES, IN_FEATURES, weight.format))
    assert placeholder.data.shape == change(weight).data.shape
    assert placeholder.data.untyped_storage().nbytes() <= 4
    assert weight.data.shape[1] % ALIGNMENT == 0


def test_a_shard_can_be_cut_at_any_row(weight):
    whole = weight.dequantize()
    assert whole.shape == (OUT_FEATURES, IN_FEATURES)
    assert torch.cat([shard.dequantize() for shard in weight.split([1, 2, 3])]).equal(whole)
    assert (
        torch.stack([each.dequantize() for each in weight.deinterleave()], 1)
        .flatten(0, 1)
        .equal(whole)
    )


@pytest.mark.parametrize(("first", "size"), [(0, 128), (128, 256), (256, 256), (384, 128)])
def test_a_slice_of_inputs_has_zeros_past_the_end(weight, first, size):
    padded = F.pad(weight.dequantize(), (0, 512))
    part = weight.input_slice(first, size)
    assert part.format == weight.format
    assert part.dequantize().equal(padded[:, first : first + size])


def test_a_slice_of_outputs_has_zeros_past_the_end(weight):
    assert (
        weight.output_slice(4, 5).dequantize().equal(F.pad(weight.dequantize()[4:], (0, 0, 0, 3)))
    )


def test_rows_that_are_not_whole_blocks_are_dequantised_to_be_transposed(weight):
    transposed = weight.transposed(whole_blocks=False)
    assert not transposed.format.quantized
    assert transposed.data.equal(weight.dequantize().T)
