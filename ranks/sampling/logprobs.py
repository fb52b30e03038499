"""Turns the scores that the device computed into log-probabilities, on rank 0."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.model.kernels.reference.keys import key_tokens, key_values
from lockstep.model.kernels.sampling_types import MASS_SCALE, Score
from lockstep.scheduler.request import TokenLogprobs
from lockstep.scheduler.step_plan import StepResults

# Stands for the log-probability of a token that cannot be drawn, since JSON has no infinity.
IMPOSSIBLE = -9999.0


class Scores(NamedTuple):
    """Scores under the distribution that `--logprobs-mode` selects."""

    field: str  # The field of `Extras` that they go to.
    values: Tensor  # [rows, Score]
    # For each row, its entry in the plan and how many top tokens it wants, or None for no score.
    wanted: list[tuple[int, int | None]]

    def add_to(self, results: StepResults) -> None:
        """The values must have come to the host. Those of rejected drafts are left out."""
        values = self.values
        logits = key_values(values[:, Score.TOKEN_KEY :]).double()
        log_total = torch.log(values[:, Score.TOTAL_MASS, None].double() / MASS_SCALE)
        logprobs = (logits - logits[:, 1, None] - log_total).float().numpy()
        ids, ranks = key_tokens(values[:, Score.TOP_KEYS :]).numpy(), values[:, Score.RANK].tolist()
        for (index, num_top), own, top, rank in zip(self.wanted, logprobs, ids, ranks, strict=True):
            if num_top is not None and index not in results.failures:
                possible = own[1:][:num_top] > -math.inf
                packed = (each[:num_top][possible].tobytes() for each in (top, own[1:]))
                logprob = float(own[0]) if own[0] > -math.inf else IMPOSSIBLE
                extras = results.extras[index]
                getattr(extras, self.field).append(TokenLogprobs(logprob, rank, *packed))
                del extras.logprobs[results.accepted.item(index) + 1 :]
