import pytest

from lockstep.scheduler.cache.block_table import (
    BlockTable,
    InvalidWrite,
    chunk_length,
    extend,
    write_plan,
)
from lockstep.scheduler.step_plan import BlockWrite


@pytest.mark.parametrize(
    ("remaining", "length"), [(1000, 256), (257, 256), (256, 256), (255, 128), (127, 64), (1, 1)]
)
def test_chunks_are_full_and_then_powers_of_two(remaining, length):
    assert chunk_length(remaining, 256) == length


def test_the_write_plan_has_one_entry_for_each_block():
    plan = write_plan(
        BlockTable(2, [7, 8], length=4), 1, [5, 6, 7], vocab_size=10, chunk_capacity=4
    )
    assert plan == [BlockWrite(block=7, offset=1, count=1), BlockWrite(block=8, offset=0, count=2)]


@pytest.mark.parametrize(
    ("length", "offset", "tokens", "cause"),
    [
        (1, 1, [], "at least one token"),
        (2, 1, [10], "outside the vocabulary"),
        (2, 1, [-1], "outside the vocabulary"),
        (4, 1, [1, 2], "length is 4"),
        (5, 2, [1, 2, 3], "capacity 4"),
        (4, 0, [1, 2, 3, 4], "chunk capacity of 3"),
    ],
)
def test_a_bad_write_is_refused(length, offset, tokens, cause):
    with pytest.raises(InvalidWrite, match=cause):
        write_plan(BlockTable(2, [7, 8], length), offset, tokens, vocab_size=10, chunk_capacity=3)


def test_tail_chunks_share_a_step():
    table = BlockTable(100, [3], length=5)
    writes = extend(table, [1] * 15, vocab_size=10, chunk_capacity=8)
    assert [(w.offset, w.count) for w in writes] == [(5, 8), (13, 4), (17, 2), (19, 1)]
    assert table.length == 20
