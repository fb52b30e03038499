"""What the sampling kernels take and give. csrc/sampling.h mirrors these."""

import enum
from dataclasses import dataclass

from torch import Tensor

# A token's weight is exp((logit - largest logit) / temperature), and its mass is that in units of
# 1 / MASS_SCALE, rounded down. Masses are integers, so the order of their sum changes no bit.
MASS_SCALE = 2.0**40
# For the hash that gives each token its random number. These are MurmurHash3's.
HASH_FACTORS = (0x85EBCA6B, 0xC2B2AE35)
# Below this, -log(1 - u) is computed as a series, because 1 - u would lose the digits of u.
SERIES_LIMIT = 1 / 32


class Setting(enum.IntEnum):
    """The settings of one row of logits. Each takes 32 bits."""

    # Integers.
    SLOT = 0  # Its row of the counts and biases, or -1 if it has no penalty and no bias.
    FIRST_DRAFT = 1  # Where its sequence's drafts start in the batch's tokens,
    NUM_DRAFTS = 2  # and how many of them come before the token that is sampled here.
    MASK = 3  # Its row of the masks, or -1.
    TOP_K = 4  # 0 for no limit.
    NOISE_KEY_0 = 5  # These two are a hash of the seed and the position.
    NOISE_KEY_1 = 6
    # Floats.
    INVERSE_TEMPERATURE = 7  # 0 takes the argmax.
    TOP_P = 8
    MIN_P = 9
    REPETITION_PENALTY = 10
    PRESENCE_PENALTY = 11
    FREQUENCY_PENALTY = 12


class Score(enum.IntEnum):
    """The int64 values from which a token's log-probabilities follow.

    A key holds a logit in its high half and a token in its low half: see `Kernels.local_argmax`.
    """

    TOTAL_MASS = 0  # Of the whole row, at a temperature of 1.
    RANK = 1  # One more than the number of larger logits.
    TOKEN_KEY = 2
    TOP_KEYS = 3  # From here on, the largest keys in descending order.


@dataclass(frozen=True, slots=True)
class SamplingTables:
    """What a row's `Setting` values point into."""

    # [slots, vocabulary] of int32: twice a token's count in the answer, plus 1 if in the prompt.
    counts: Tensor
    biases: Tensor  # [slots, vocabulary] of float32
    tokens: Tensor  # The batch's.
    masks: Tensor  # [masks, words] of int32, with one bit for each allowed token, lowest first
