import pytest
from msgspec.structs import replace

from lockstep.ranks.crosscheck.blame import blame
from lockstep.ranks.crosscheck.verdict import Fault, K2Verdict, LayerHashes, RankVerdict

HASHES = LayerHashes(1, 2, 3, 4)
GOOD = RankVerdict(K2Verdict(1, 9, 1, 20), "aa", layers=[HASHES] * 3)


def but(fault=Fault.NONE, layer=None, **changes):
    return replace(GOOD, verdict=replace(GOOD.verdict, **changes), fault=fault, layer=layer)


def drifted(layer, name, fingerprint="ab", not_finite=0):
    """A rank whose hashes differ from that one on."""
    layers = [HASHES] * layer + [replace(HASHES, **{name: 0})] + [LayerHashes(0, 0, 0, 0)] * 2
    return replace(GOOD, fingerprint=fingerprint, layers=layers[:3], not_finite=not_finite)


TIE = "It is a tie, so no rank can be blamed: "
ROUTER = drifted(1, "routing")


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ([GOOD, GOOD, GOOD], "None"),
        ([GOOD, but(Fault.DRAFT, num_drafts=0)], "None"),
        ([GOOD, but(Fault.COMMIT)], "None"),
        ([but(Fault.NOT_FINITE)] * 2, "None"),
        # The minority.
        ([GOOD, GOOD, but(next_token=8)], "Rank 2 went wrong in the sampler"),
        ([ROUTER, GOOD, GOOD], "Rank 0 went wrong in the router of layer 1"),
        (
            [GOOD, drifted(0, "residual"), GOOD],
            "Rank 1 went wrong in attention, at or before layer 0",
        ),
        ([GOOD, drifted(2, "normed"), GOOD], "Rank 1 went wrong in the final norm"),
        (
            [ROUTER, GOOD, GOOD, but(accepted=0)],
            "Ranks 0 and 3 went wrong in the router of layer 1",
        ),
        ([GOOD, replace(GOOD, fingerprint="ab"), GOOD], "Rank 1 went wrong in the sampler"),
        # Another sequence's drift says nothing of where this one's token went wrong.
        (
            [GOOD, GOOD, replace(but(next_token=8), layers=ROUTER.layers)],
            "Rank 2 went wrong in the sampler",
        ),
        # Ties.
        ([GOOD, ROUTER], TIE + "ranks 0 and 1 disagreed in the router of layer 1"),
        ([GOOD, but(position=19)], TIE + "ranks 0 and 1 disagreed in the sampler"),
        ([GOOD, but(num_drafts=0)], TIE + "ranks 0 and 1 disagreed in the sampler"),
        ([GOOD, but(Fault.DRAFT, next_token=8)], TIE + "ranks 0 and 1 disagreed in the sampler"),
        ([GOOD, ROUTER] * 2, TIE + "ranks 0, 1, 2 and 3 disagreed in the router of layer 1"),
        # NaN breaks a tie, but does not outvote a majority.
        (
            [drifted(0, "residual", not_finite=5), drifted(1, "residual", "ac", not_finite=2)],
            "Rank 0 went wrong in attention, at or before layer 0",
        ),
        (
            [GOOD] + [drifted(0, "normed", not_finite=5)] * 2,
            "Rank 0 went wrong in the norm before the experts of layer 0",
        ),
        # A rank's own faults.
        ([but(Fault.HEAD)], "Rank 0 went wrong in the LM head"),
        ([but(Fault.HOST_READING)], "Rank 0 went wrong in the acceptance of drafts"),
        ([but(Fault.EXPERT, 4), GOOD, ROUTER], "Rank 0 went wrong in an expert of layer 4"),
        ([GOOD, but(Fault.SUM, 2)], "Rank 1 went wrong in the sum over experts of layer 2"),
        (
            [but(Fault.SUM)] * 2,
            "No rank can be blamed, but data was damaged between the ranks in the sum over experts",
        ),
    ],
)
def test_who_is_blamed(verdicts, expected):
    assert str(blame(dict(enumerate(verdicts)))) == expected
