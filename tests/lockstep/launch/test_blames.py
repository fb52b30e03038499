"""When a device is left out, and where the ranks then run."""

import os

import pytest

from lockstep.launch.blames import Blames
from lockstep.layout import Layout
from lockstep.monitor.protocol import Planned
from lockstep.ranks.options import Options

FITS = Planned(999, fits_without_a_rank=True)


def after(faults, layout, min_ranks=1, planned=FITS):
    blames = Blames(min_ranks)
    for rank in faults:
        layout = blames.after_fault(layout, rank, planned)
    return layout


@pytest.mark.parametrize(
    ("groups", "faults", "places", "groups_left"),
    [
        (1, [0, 1, 2, None, None], [0, 1, 2, 3], 1),
        (1, [1, 2, 1], [0, 2, 3], 1),
        (1, [2, 1, 1, 1], [0, 3], 1),  # Rank 1 is then on the device that rank 2 had.
        (4, [0, 0], [1, 2, 3], 3),
        (2, [3, 3], [0, 1], 1),
    ],
)
def test_a_device_goes_at_its_second_fault_with_its_group(groups, faults, places, groups_left):
    layout = after(faults, Layout.whole(1, 4, groups))
    assert [place for _, place in layout.devices] == places
    options = layout.applied_to(Options(data_parallel_size=groups))
    assert options.data_parallel_size == groups_left
    assert options.max_seq_len == (999 if len(places) < 4 else None)


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        (Layout.whole(1, 4, 1), {"min_ranks": None}),
        (Layout.whole(1, 4, 2), {"min_ranks": 3}),
        (Layout.whole(1, 4, 1), {"planned": Planned(999, False)}),
        (Layout.whole(1, 4, 1), {"planned": None}),
        (Layout.whole(2, 4, 2), {}),
    ],
)
def test_it_stays_if_the_rest_would_not_do(layout, changes):
    assert after([1, 1, 1], layout, **changes) == layout


@pytest.mark.parametrize(("given", "left"), [(None, "0,2"), ("GPU-a,5,1,6", "GPU-a,1"), ("", "")])
def test_the_ranks_do_not_see_its_gpu(monkeypatch, given, left):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", given or "")
    if given is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    after([4, 4], Layout.whole(2, 6, 1)).hide_unused_gpus(host=1)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == left
