"""The collectives that bring logits to rank 0's sampler, and its tokens back.

Every rank takes part, since each holds a shard of the LM head. Only rank 0 has a sampler.
"""

from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from ranks.runner.model_runner import ModelRunner, VerifyOutput
from ranks.sampling.sampler import Sampler
from scheduler.step_plan import ScheduledSequence, StepPlan

# Logits over the whole vocabulary exist for at most this many rows at a time. One entry's rows,
# which are a token and its drafts, always fit.
LOGIT_ROWS = 32


class Chunk(NamedTuple):
    """Entries whose logits are gathered together, and the indices of their rows in the logits."""

    entries: list[ScheduledSequence]
    rows: list[int]


def sample_on_host(
    plan: StepPlan, verified: VerifyOutput, runner: ModelRunner, sampler: Sampler | None
) -> None:
    """For the sequences that are not armed, replace the argmax by what rank 0 samples."""
    chunks = _unarmed_chunks(plan)
    if not chunks:
        return
    device = verified.sampled_tokens.device
    tokens: list[int] = []
    indices: list[Tensor] = []
    for entries, rows in chunks:
        indices.append(torch.tensor(rows).to(device, non_blocking=True))
        adjacent = rows[-1] - rows[0] < len(rows)  # Then a view will do, which saves a copy.
        wanted = slice(rows[0], rows[-1] + 1) if adjacent else indices[-1]
        logits = runner.decoder.lm_head.logits(verified.local_logits[wanted])
        if sampler:
            on_host = runner.read(logits).numpy()
            for entry in entries:
                tokens += sampler.sample(entry, on_host[: entry.num_logits])
                on_host = on_host[entry.num_logits :]
    tokens = msgspec.msgpack.decode(runner.group.broadcast(msgspec.msgpack.encode(tokens)))
    on_device = torch.tensor(tokens, dtype=torch.int32).to(device, non_blocking=True)
    verified.sampled_tokens.index_copy_(0, torch.cat(indices), on_device)


def _unarmed_chunks(plan: StepPlan) -> list[Chunk]:
    chunks: list[Chunk] = []
    for entry, offset in plan.with_logits_offsets():
        if entry.num_logits and not entry.armed:
            if not chunks or len(chunks[-1].rows) + entry.num_logits > LOGIT_ROWS:
                chunks.append(Chunk([], []))
            chunks[-1].entries.append(entry)
            chunks[-1].rows.extend(range(offset, offset + entry.num_logits))
    return chunks


def compute_prompt_logprobs(
    plan: StepPlan, verified: VerifyOutput, runner: ModelRunner, sampler: Sampler | None
) -> None:
    """Give the sampler the logits of the prompt rows that need log-probabilities.

    Call this after `sample_on_host`: the LM head may overwrite `verified.local_logits`.
    """
    lm_head, first_row = runner.decoder.lm_head, 0
    for entry in plan.entries:
        for done in range(0, entry.num_prompt_logits, LOGIT_ROWS):
            end = min(done + LOGIT_ROWS, entry.num_prompt_logits)
            hidden = verified.forward.hidden[first_row + done : first_row + end]
            logits = lm_head.logits(lm_head(hidden))
            if sampler:
                sampler.add_prompt_logits(entry, entry.start + done, runner.read(logits).numpy())
        first_row += entry.num_rows
