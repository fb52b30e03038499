import json
import random
from collections import Counter
from pathlib import Path

import pytest

from lockstep.collectives.expert_placement import balanced_placement, copy_table, rows_by_rank
from lockstep.ranks.startup.expert_profile import read_profile

STORED = Path(__file__).with_name("profile-format-1.json")


@pytest.mark.parametrize(("experts", "world_size"), [(7, 3), (32, 2), (256, 16), (4, 4)])
def test_an_order_holds_every_expert_and_is_never_worse(experts, world_size):
    rng, gains = random.Random(0), []
    for _ in range(30):
        load = [int(100 * rng.lognormvariate(0, 0.7)) for _ in range(experts)]
        order = balanced_placement(load, world_size)
        assert sorted(order) == list(range(experts))
        busiest = max(rows_by_rank(load, order, world_size))
        gains.append(max(rows_by_rank(load, None, world_size)) / busiest)
        assert experts < 32 or busiest < 1.1 * sum(load) / world_size
    assert min(gains) >= 1
    assert experts == world_size or max(gains) > 1.1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_of_format_1_opens_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "saved").write_text(STORED.read_text(), encoding, newline="\r\n")
    assert read_profile(str(path), 2, 3) == read_profile(str(path), 1, 3) == [[5, 0, 9], [1, 2, 3]]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "Cannot read"),
        ("[" * 10**6, "Cannot read"),
        ('{"error": {}}', "missing required field `format`"),
        ('{"format": 2}', "reads format 1, not 2"),
        (json.dumps({"format": 1, "rows": [[1, -2, 3]]}), r"rows\[0\]\[1\]"),
        (json.dumps({"format": 1, "rows": [[1, 2]]}), "has 1 MoE layers of 3 experts"),
        (json.dumps({"format": 1, "rows": [[1, 2, 3]] * 3}), "another model's"),
    ],
    ids=range(7),
)
def test_a_bad_profile_is_refused_with_the_cause(tmp_path, text, complaint):
    (path := tmp_path / "saved").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        read_profile(str(path), 1, 3)


@pytest.mark.parametrize("seed", range(40))
def test_copies_hold_every_expert_and_take_its_rows_in_turn(seed):
    rng = random.Random(seed)
    world_size, experts = rng.randint(2, 8), rng.randint(8, 40)
    load = [int(rng.paretovariate(1)) - 1 for _ in range(experts)]
    extra = rng.choice([1, world_size, rng.randint(1, experts * (world_size - 1))])
    placement = balanced_placement(load, world_size, extra)
    assert len(placement) == experts + extra and set(placement) == set(range(experts))
    assert placement.count(load.index(max(load))) > 1
    for expert, row in enumerate(copy_table(placement)):
        turns = Counter(row)
        assert sorted(turns) == [index for index, each in enumerate(placement) if each == expert]
        assert max(turns.values()) - min(turns.values()) <= 1


def test_copies_spread_an_expert_that_is_too_busy_for_one_rank():
    load = [900] + [20] * 15
    plain, copied = (max(rows_by_rank(load, balanced_placement(load, 4, n), 4)) for n in (0, 4))
    assert (plain, copied) == (960, 305)


def test_one_tokens_busy_experts_come_from_different_ranks():
    placement = balanced_placement([100] * 4 + [1] * 4, 2, 4)
    for column in zip(*copy_table(placement)[:4], strict=True):
        assert sum(index < len(placement) // 2 for index in column) == 2
