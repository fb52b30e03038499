"""Digests of whole rows of logits, for receipts."""

from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.scheduler.step_plan import StepResults

COLUMN_FACTOR = 0x9E3779B1


class Digests(NamedTuple):
    values: Tensor  # [rows, 2]: the token that was drawn, and the digest.
    entries: list[int | None]  # For each row, its entry in the plan, or None if it wants none.
    is_replay: bool = False

    def add_to(self, results: StepResults) -> None:
        """The values must have come to the host. Those of rejected drafts are left out."""
        for index, (token, signed) in zip(self.entries, self.values.tolist(), strict=True):
            if index is None or index in results.failures:
                continue
            extras, digest = results.extras[index], signed % 2**32
            if self.is_replay:
                extras.replayed.append((token, digest))
            elif len(extras.digests) <= results.accepted[index]:
                extras.digests.append(digest)


def column_factors(vocab_size: int, device: torch.device) -> Tensor:
    """They are odd, so that a change to any one logit changes the digest."""
    return ((2 * torch.arange(vocab_size) + 1) * COLUMN_FACTOR).int().to(device)


def digests_of(logits: Tensor, factors: Tensor) -> Tensor:
    """Return each row's sum of its logits' bits times their factors, modulo 2**32."""
    return (logits.view(torch.int32) * factors).sum(1, dtype=torch.int32)
