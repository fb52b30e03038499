"""The collectives that bring logits to rank 0, and its picks back. Every rank takes part."""

import msgspec
import torch

from ranks.runner.model_runner import DeviceStep, Verified
from ranks.sampling.sampler import Sampler
from scheduler.step_plan import Entry, StepPlan

# Whole rows of logits exist only this many at a time. One entry's scored rows are fewer.
LOGIT_ROWS = 32


def pick_on_host(
    plan: StepPlan, verified: Verified, device: DeviceStep, sampler: Sampler | None
) -> None:
    """Replace the argmaxes of unarmed rows by rank 0's picks."""
    pieces = _unarmed(plan)
    if not pieces:
        return
    picks: list[int] = []
    indexes = []
    for entries, places in pieces:
        indexes.append(torch.tensor(places).to(verified.picks.device, non_blocking=True))
        adjacent = places[-1] - places[0] < len(places)
        scores = verified.scores[slice(places[0], places[-1] + 1) if adjacent else indexes[-1]]
        logits = device.decoder.head.logits(scores)
        if sampler:
            rows = device.read(logits).numpy()
            for entry in entries:
                picks += sampler.picks(entry, rows[: entry.scored])
                rows = rows[entry.scored :]
    picks = msgspec.msgpack.decode(device.group.broadcast(msgspec.msgpack.encode(picks)))
    on_device = torch.tensor(picks, dtype=torch.int32).to(verified.picks.device, non_blocking=True)
    verified.picks.index_copy_(0, torch.cat(indexes), on_device)


def _unarmed(plan: StepPlan) -> list[tuple[list[Entry], list[int]]]:
    """The entries that need picks, with their places among the scored rows, in pieces."""
    pieces: list[tuple[list[Entry], list[int]]] = []
    for entry, first in plan.with_first_picks():
        if entry.scored and not entry.armed:
            if not pieces or len(pieces[-1][1]) + entry.scored > LOGIT_ROWS:
                pieces.append(([], []))
            pieces[-1][0].append(entry)
            pieces[-1][1].extend(range(first, first + entry.scored))
    return pieces


def score_prompts(
    plan: StepPlan, verified: Verified, device: DeviceStep, sampler: Sampler | None
) -> None:
    """After the picks, since the head may reuse the buffer that holds `verified.scores`."""
    head, row = device.decoder.head, 0
    for entry in plan.entries:
        for done in range(0, entry.prompt_rows, LOGIT_ROWS):
            rows = slice(row + done, row + min(done + LOGIT_ROWS, entry.prompt_rows))
            logits = head.logits(head(verified.forward.hidden[rows]))
            if sampler:
                sampler.score_prompt(entry, entry.start + done, device.read(logits).numpy())
        row += entry.rows
