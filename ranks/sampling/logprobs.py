"""Turns the scores that the device computed into log-probabilities, on rank 0."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from lockstep.model.kernels.reference.keys import key_tokens, key_values
from lockstep.model.kernels.sampling_types import MASS_SCALE, Score
from lockstep.scheduler.request import TokenLogprobs
from lockstep.scheduler.step_plan import SequenceResult

# Stands for the log-probability of a token that cannot be drawn, since JSON has no infinity.
IMPOSSIBLE = -9999.0


class Scores(NamedTuple):
    """Scores under the distribution that `--logprobs-mode` selects."""

    field: str  # The field of `SequenceResult` that they go to.
    values: Tensor  # [rows, Score]
    # For each row, its entry in the plan and how many top tokens it wants, or None for no score.
    wanted: list[tuple[int, int | None]]


def add_logprobs(
    results: list[SequenceResult], all_scores: list[Scores], read: Callable[[Tensor], Tensor]
) -> None:
    """Replace each result by one with its log-probabilities. `read` copies a tensor to the host."""
    fields: dict[int, dict[str, list[TokenLogprobs]]] = defaultdict(lambda: defaultdict(list))
    for field, on_device, wanted in all_scores:
        values = read(on_device)
        logits = key_values(values[:, Score.TOKEN_KEY :]).double()
        log_total = torch.log(values[:, Score.TOTAL_MASS, None].double() / MASS_SCALE)
        logprobs = (logits - logits[:, 1, None] - log_total).float().numpy()
        ids, ranks = key_tokens(values[:, Score.TOP_KEYS :]).numpy(), values[:, Score.RANK].tolist()
        for (index, num_top), own, top, rank in zip(wanted, logprobs, ids, ranks, strict=True):
            if num_top is not None:
                possible = own[1:][:num_top] > -math.inf
                packed = (each[:num_top][possible].tobytes() for each in (top, own[1:]))
                logprob = float(own[0]) if own[0] > -math.inf else IMPOSSIBLE
                fields[index][field].append(TokenLogprobs(logprob, rank, *packed))
    for index, own_fields in fields.items():
        del own_fields["logprobs"][len(results[index].tokens) :]  # Those of rejected drafts.
        results[index] = msgspec.structs.replace(results[index], **own_fields)
