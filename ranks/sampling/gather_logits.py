"""The collectives that bring logits to rank 0, and its picks back. Every rank takes part."""

import msgspec
import torch

from ranks.runner.model_runner import ModelRunner, VerifyOutput
from ranks.sampling.sampler import Sampler
from scheduler.step_plan import ScheduledSequence, StepPlan

# Whole rows of logits exist only this many at a time. One entry's scored rows are fewer.
LOGIT_ROWS = 32


def sample_on_host(
    plan: StepPlan, verified: VerifyOutput, device: ModelRunner, sampler: Sampler | None
) -> None:
    """Replace the argmaxes of unarmed rows by rank 0's picks."""
    pieces = _unarmed(plan)
    if not pieces:
        return
    picks: list[int] = []
    indexes = []
    for entries, places in pieces:
        indexes.append(torch.tensor(places).to(verified.sampled_tokens.device, non_blocking=True))
        adjacent = places[-1] - places[0] < len(places)
        scores = verified.local_logits[
            slice(places[0], places[-1] + 1) if adjacent else indexes[-1]
        ]
        logits = device.decoder.lm_head.logits(scores)
        if sampler:
            rows = device.read(logits).numpy()
            for entry in entries:
                picks += sampler.picks(entry, rows[: entry.num_logits])
                rows = rows[entry.num_logits :]
    picks = msgspec.msgpack.decode(device.group.broadcast(msgspec.msgpack.encode(picks)))
    on_device = torch.tensor(picks, dtype=torch.int32).to(
        verified.sampled_tokens.device, non_blocking=True
    )
    verified.sampled_tokens.index_copy_(0, torch.cat(indexes), on_device)


def _unarmed(plan: StepPlan) -> list[tuple[list[ScheduledSequence], list[int]]]:
    """The entries that need picks, with their places among the scored rows, in pieces."""
    pieces: list[tuple[list[ScheduledSequence], list[int]]] = []
    for entry, first in plan.with_logits_offsets():
        if entry.num_logits and not entry.armed:
            if not pieces or len(pieces[-1][1]) + entry.num_logits > LOGIT_ROWS:
                pieces.append(([], []))
            pieces[-1][0].append(entry)
            pieces[-1][1].extend(range(first, first + entry.num_logits))
    return pieces


def compute_prompt_logprobs(
    plan: StepPlan, verified: VerifyOutput, device: ModelRunner, sampler: Sampler | None
) -> None:
    """After the picks, since the head may reuse the buffer that holds `verified.scores`."""
    head, row = device.decoder.lm_head, 0
    for entry in plan.entries:
        for done in range(0, entry.num_prompt_logits, LOGIT_ROWS):
            rows = slice(row + done, row + min(done + LOGIT_ROWS, entry.num_prompt_logits))
            logits = head.logits(head(verified.forward.hidden[rows]))
            if sampler:
                sampler.score_prompt(entry, entry.start + done, device.read(logits).numpy())
        row += entry.num_rows
