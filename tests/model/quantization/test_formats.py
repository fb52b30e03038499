"""What must hold for every entry in the table of weight formats."""

import pytest
import torch

from model.quantization.formats import ALIGNMENT, FORMATS, HostWeight

OUT_FEATURES, IN_FEATURES = 6, 288  # The last group of 128 inputs is not full.


@pytest.fixture(params=[each for each in FORMATS if each.quantized], ids=lambda each: each.name)
def weight(request):
    weight_format, generator = request.param, torch.Generator().manual_seed(0)

    def random_bytes(columns, low, high):
        return torch.randint(low, high, (OUT_FEATURES, columns), generator=generator).byte()

    values = random_bytes(weight_format.value_bytes(IN_FEATURES), 1, 127)
    scales = random_bytes(-(-IN_FEATURES // weight_format.group_size), 120, 130)
    return HostWeight.quantized(values, scales, weight_format)


def test_the_kernels_can_tell_all_formats_apart():
    assert len({each.code for each in FORMATS}) == len(FORMATS)


def test_a_dry_runs_placeholder_has_the_size_of_the_real_weight(weight):
    placeholder = HostWeight.placeholder(OUT_FEATURES, IN_FEATURES, weight.format)
    assert placeholder.data.shape == weight.data.shape
    assert weight.data.shape[1] % ALIGNMENT == 0


def test_a_shard_can_be_cut_at_any_row(weight):
    whole = weight.dequantize()
    assert whole.shape == (OUT_FEATURES, IN_FEATURES)
    assert torch.cat([shard.dequantize() for shard in weight.split([1, 2, 3])]).equal(whole)


def test_rows_that_are_not_whole_blocks_are_dequantised_to_be_transposed(weight):
    transposed = weight.transposed(whole_blocks=False)
    assert not transposed.format.quantized
    assert transposed.data.equal(weight.dequantize().T)
