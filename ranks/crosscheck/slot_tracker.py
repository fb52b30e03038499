"""What a rank checks on its own host: that plans and its device's verdicts follow each other."""

import numpy as np

from lockstep.ranks.crosscheck.results import VERDICT_FIELDS, ResultLayout
from lockstep.ranks.crosscheck.verdict import Fault, accept_drafts
from lockstep.scheduler.step_plan import ScheduledSequence, SequenceResult, StepPlan


class SlotTracker:
    """Remembers where this rank's own verdicts have left each slot's sequence.

    A plan that went on from anywhere else would read keys and values that this rank does not hold.
    In each step, call `check_plan` and then `commit`. Only `commit` keeps a GPU waiting.
    """

    def __init__(self) -> None:
        # By group and slot: the request, the position of its next row, and that row's token.
        self._expected: dict[tuple[int, int], tuple[str, int, int]] = {}
        # The last step's entries, positions and next tokens, which are not in `_expected` yet.
        self._committed: tuple[list[ScheduledSequence], list[int], list[int]] = [], [], []

    def check_plan(self, plan: StepPlan) -> dict[int, Fault]:
        """Check the plan against the last verdicts. Returns the faults found, by entry."""
        expected = self._expected
        for entry, position, token in zip(*self._committed, strict=False):
            expected[entry.group, entry.slot] = entry.request_id, position, token
        return {
            index: Fault.COMMIT
            for index, entry in enumerate(plan.entries)
            if not entry.starts_slot
            and expected.get((entry.group, entry.slot))
            != (entry.request_id, entry.start, entry.tokens[0])
        }

    def commit(
        self, layout: ResultLayout, values: np.ndarray
    ) -> tuple[list[SequenceResult], dict[int, Fault]]:
        """Work out the device's verdicts again, from its sampled tokens.

        Returns each entry's result, should the ranks agree, and the faults found, by entry.
        """
        entries, offsets = layout.plan.entries, layout.token_offsets
        all_tokens = values[layout.tokens.start : layout.verdicts.start].tolist()
        verdicts = values[layout.verdicts].reshape(layout.shape.sequences, -1)
        all_accepted, next_tokens, positions = verdicts[:, :VERDICT_FIELDS].T.tolist()
        self._committed = entries, positions, next_tokens

        results: list[SequenceResult] = []
        faults = {}
        for entry, first, accepted, next_token, position, drafts in zip(
            entries, offsets, all_accepted, next_tokens, positions,
            verdicts[:, VERDICT_FIELDS:].tolist(), strict=False,
        ):  # fmt: skip
            if entry.next_prompt_token is not None:
                tokens, on_host = [], (0, entry.next_prompt_token)
            elif entry.drafts:
                tokens = all_tokens[first : first + 1 + len(entry.drafts)]
                on_host = accept_drafts(entry.drafts, tokens)
                del tokens[accepted + 1 :]
            else:
                tokens, on_host = [all_tokens[first]], (0, all_tokens[first])
            position_on_host = entry.start + len(entry.tokens) + accepted
            if on_host != (accepted, next_token) or position != position_on_host:
                faults[len(results)] = Fault.HOST_READING
            del drafts[entry.num_to_propose :]
            results.append(SequenceResult(tokens, drafts))
        return results, faults
