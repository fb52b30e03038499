"""The numbers of rows for which CUDA graphs are captured."""

import pytest

from lockstep.ranks.runner.cuda_graphs import graph_sizes


@pytest.mark.parametrize(
    ("token_budget", "decode_rows", "has_probes", "sizes"),
    [
        (1, 1, False, [1]),
        (40, 6, False, [1, 2, 4, 8, 16, 32, 40]),
        (9000, 64, False, [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]),
        (9000, 64, True, [1, 2, 4, 8, 15, 31, 63, 64, 127, 255, 512]),
        (32, 4, True, [1, 2, 4, 8, 15, 32]),
        (9000, 700, True, [1, 2, 4, 8, 15, 31, 63, 127, 255, 512]),
    ],
)
def test_sizes_leave_room_for_a_probe_where_every_matrix_has_one(
    token_budget, decode_rows, has_probes, sizes
):
    assert graph_sizes(token_budget, decode_rows, has_probes) == sizes
