import pytest

from lockstep.scheduler.speculation.ngram import NgramProposer


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1], []),
        ([1, 2, 3, 1], []),
        ([1, 2, 3, 4, 1, 2], [3, 4, 1]),
        ([1, 2, 3, 1, 2, 4, 1, 2], [4, 1, 2]),
        ([9, 1, 2, 3, 5, 1, 2, 4, 9, 1, 2], [3, 5, 1, 2]),
        ([*range(20), *range(10)], [10, 11, 12, 13]),
        ([5, 6] * 4, [5, 6, 5, 6]),
        ([0xD800, 150000, 7, 0xD800, 150000], [7, 0xD800, 150000]),
    ],
)
def test_the_latest_longest_match_is_continued(tokens, drafts):
    assert NgramProposer(4)(tokens) == drafts
    growing = NgramProposer(4)
    assert [growing(tokens[:end]) for end in range(1, len(tokens) + 1)][-1] == drafts


@pytest.mark.parametrize(
    ("after_the_copy", "drafts"),
    [
        pytest.param([99, 6], [7, 8, 9, 10], id="replaced"),
        pytest.param([97, 98, 99, 5], [6, 7, 8, 9], id="inserted"),
        pytest.param([8], [9, 10, 11, 12], id="deleted"),
        pytest.param([99], [], id="still in the edit"),
        pytest.param([15], [], id="too far on"),
        pytest.param([*range(100, 130), 5], [], id="too long ago"),
    ],
)
def test_a_copy_is_taken_up_again_after_an_edit(after_the_copy, drafts):
    tokens, lookup = [*range(20), *range(5), *after_the_copy], NgramProposer(4)
    assert [lookup(tokens[:end]) for end in range(1, len(tokens) + 1)][-1] == drafts
