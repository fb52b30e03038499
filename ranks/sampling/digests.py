"""Digests of whole rows of logits, for receipts."""

from typing import NamedTuple

from torch import Tensor

from lockstep.scheduler.step_plan import StepResults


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
