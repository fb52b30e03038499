"""The collectives that bring logits to rank 0, and its picks back. Every rank takes part."""

import msgspec
import torch

from ranks.device import DeviceStep, Verified
from ranks.sampling import Sampler
from scheduler.plan import StepPlan

# A prompt's logits exist only this many rows at a time.
PROMPT_ROWS = 64


def pick_on_host(
    plan: StepPlan, verified: Verified, device: DeviceStep, sampler: Sampler | None
) -> None:
    """Replace the argmaxes of unarmed rows by rank 0's picks."""
    places: list[int] = []
    unarmed, first = [], 0
    for entry in plan.entries:
        if entry.scored and not entry.armed:
            unarmed.append(entry)
            places += range(first, first + entry.scored)
        first += entry.scored
    if not unarmed:
        return
    index = torch.tensor(places).to(verified.picks.device, non_blocking=True)
    scores = verified.scores[:first] if len(places) == first else verified.scores[index]
    logits = device.decoder.head.logits(scores)
    picks: list[int] = []
    if sampler:
        rows = device.read(logits).numpy()
        for entry in unarmed:
            picks += sampler.picks(entry, rows[len(picks) : len(picks) + entry.scored])
    picks = msgspec.msgpack.decode(device.group.broadcast(msgspec.msgpack.encode(picks)))
    on_host = torch.tensor(picks, dtype=torch.int32)
    verified.picks.index_copy_(0, index, on_host.to(index.device, non_blocking=True))


def score_prompts(
    plan: StepPlan, verified: Verified, device: DeviceStep, sampler: Sampler | None
) -> None:
    """After the picks, since the head may reuse the buffer that holds `verified.scores`."""
    head, row = device.decoder.head, 0
    for entry in plan.entries:
        for done in range(0, entry.prompt_rows, PROMPT_ROWS):
            hidden = verified.hidden[row + done : row + min(done + PROMPT_ROWS, entry.prompt_rows)]
            logits = head.logits(head(hidden))
            if sampler:
                sampler.score_prompt(entry, entry.start + done, device.read(logits).numpy())
        row += entry.rows
