"""How a GEMM is cut up: into segments of its inputs, and steps in a pipeline."""

import pytest
import torch

from lockstep.model.kernels.gpu.card import Card
from lockstep.model.kernels.gpu.gemm_shapes import (
    LARGE,
    MEDIUM,
    SMALL,
    pipeline,
    segment_length,
    shape_for,
)
from lockstep.model.quantization.formats import FP4, PLAIN

H100, A10 = Card(90, 132, 227 << 10), Card(86, 72, 99 << 10)


@pytest.mark.parametrize(
    ("shape", "weight_format", "programs", "card", "expected"),
    [
        (SMALL, PLAIN, 132, H100, (128, 8)),
        (SMALL, PLAIN, 133, H100, (128, 5)),
        (SMALL, PLAIN, 72, A10, (128, 4)),
        (SMALL, PLAIN, 73, A10, (128, 2)),
        (SMALL, FP4, 133, H100, (256, 5)),
        (LARGE, PLAIN, 133, H100, (64, 3)),
    ],
)
def test_a_pipeline_is_as_deep_as_its_share_of_shared_memory_allows(
    shape, weight_format, programs, card, expected
):
    assert pipeline(shape, weight_format, torch.bfloat16, programs, card) == expected


@pytest.mark.parametrize(
    ("outputs", "inputs", "length"),
    [
        (256, 7168, 1024),
        (7168, 16384, 4096),
        (24576, 1536, 1536),
        (128, 2048, 1024),
        (64, 100, 256),
    ],
)
def test_a_matrix_with_few_outputs_has_more_segments(outputs, inputs, length):
    assert segment_length(outputs, inputs) == length


def test_a_tile_holds_all_rows_up_to_128():
    assert [*map(shape_for, (16, 17, 64, 65, 999))] == [SMALL, MEDIUM, MEDIUM, LARGE, LARGE]
