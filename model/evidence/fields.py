"""The columns of the tables of evidence. csrc/evidence.h mirrors them.

Every value is an int64 that wraps round, and that means something when it is summed over rows.
Only ALARM is not summed: a sequence has the largest of its rows'.

With several attention groups a rank has two sets of tables. One is for its own group's rows, with
their fingerprints and what was RECEIVED. The other is for the rows of all groups: its fingerprints
are of what was dispatched, and it has what was SENT and what the experts and the LM head found.
"""

import enum

TOKEN_FACTOR = 0x5BD1E995
MAX_LAYERS = 1 << 16


class RowField(enum.IntEnum):  # A Triton kernel needs their number to be a power of two.
    """What a step finds out about one row. The cross-check gets the sums over each sequence."""

    # Sound ranks have the same values in these.
    FINGERPRINT = 0  # A running hash of the row, at each MoE layer and after the final norm.
    NOT_FINITE = 1  # How many of the hashed tensors had NaN or infinity. More means sooner.
    RECEIVED = 2  # A linear checksum of the sums over experts, as they came back.
    # These differ between ranks.
    SENT = 3  # The same checksum, of this rank's part of the sums. The ranks' add up to RECEIVED.
    INEXACT = 4  # That part was too large, or not finite, so the checksums need not add up.
    # These are above 0 only on a faulty rank.
    WRONG_EXPERT = 5  # One of the row's experts missed its known answer.
    ALARM = 6  # A `RowAlarm`, or an `alarm_code`.
    # Only a sequence has this: its next token times TOKEN_FACTOR. The host compares the two, and
    # bits that flip on their way to it cannot change both alike.
    NEXT_TOKEN = 7


class RowAlarm(enum.IntEnum):
    """What went wrong for a row outside the layers."""

    LOOKUP = 1  # Its embedding, or its position's cosines and sines, have changed.
    DISPUTE = 2  # This rank sampled it, and its other sampler got other results.
    SAMPLER = 3  # Its token or its scores came out in two ways, or something arrived damaged.
    LOGITS = 4  # What this rank sent is not what its shard of the LM head, or its sampler, gave.


class LayerField(enum.IntEnum):
    """The same evidence by layer, over all rows. It says where a fault began.

    The table has one more row than the model has layers, for the final norm and the LM head.
    """

    RESIDUAL = 0  # A hash of the residual, after the layer's attention.
    NORMED = 1  # A hash of the experts' input.
    ROUTING = 2  # A hash of the router's logits, the expert ids and the routing weights.
    RECEIVED = 3
    WRONG_ANSWER = 4  # An expert, or in the last row the LM head, missed its known answer.
    SENT = 5
    INEXACT = 6
    SENT_WORDS = 7  # What its parts should add to `TensorTransport.sent_words`.
    # These parts missed a known answer. With several groups, they are in the group's own table.
    WRONG_MIXER = 8  # Attention or the recurrent layer, or the norm before it.
    WRONG_NORM = 9  # The one before the MLP or the experts, or in the last row the final one.
    WRONG_ROUTER = 10
    WRONG_MLP = 11  # A dense layer, the shared experts, or the projections round the routed ones.


def alarm_code(layer: int, part: LayerField) -> int:
    """Return the ALARM of a row for which that part gave a wrong result, or read a wrong cache.

    RESIDUAL stands for any buffer between the layer's kernels, and for its cheap operations. Of
    outputs between ranks, SENT stands for the rank's own, RECEIVED for another's heads or columns,
    and ROUTING for a slot of a routed return. An earlier layer has a larger code.
    """
    return (MAX_LAYERS - layer) * len(LayerField) + part
