"""The numbers of rows for which CUDA graphs are captured."""

import pytest

from lockstep.ranks.runner.cuda_graphs import graph_sizes


@pytest.mark.parametrize(
    ("token_budget", "decode_rows", "sizes"),
    [
        (1, 1, [1]),
        (40, 6, [1, 2, 4, 6, 8, 15, 31, 40]),
        (9000, 64, [1, 2, 4, 8, 15, 31, 63, 64, 127, 255, 512]),
        (32, 4, [1, 2, 4, 8, 15, 32]),
        (9000, 700, [1, 2, 4, 8, 15, 31, 63, 127, 255, 512]),
    ],
)
def test_sizes_leave_room_for_a_probe(token_budget, decode_rows, sizes):
    assert graph_sizes(token_budget, decode_rows) == sizes
