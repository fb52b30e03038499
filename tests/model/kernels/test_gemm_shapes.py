"""The depth of the pipeline that a small batch's GEMM gets."""

import pytest

from lockstep.model.kernels.gpu.gemm_shapes import GemmShape, Multiprocessors, small_batch_shape

H100, A10 = Multiprocessors(132, 227 << 10), Multiprocessors(72, 99 << 10)


@pytest.mark.parametrize(
    ("programs", "gpu", "stages"), [(132, H100, 8), (133, H100, 5), (72, A10, 4), (73, A10, 3)]
)
def test_a_pipeline_is_as_deep_as_its_share_of_shared_memory_allows(programs, gpu, stages):
    assert small_batch_shape(programs, 256, gpu) == GemmShape(16, stages)
