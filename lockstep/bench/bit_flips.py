"""Flips one bit in a live rank: in a weight, a cache or a buffer of the transport."""

import random
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from lockstep.collectives.dispatch import GRID
from lockstep.collectives.order import Kind, Tag
from lockstep.model.decoder import Decoder
from lockstep.model.layers.moe import MoE
from lockstep.model.records import find_all
from lockstep.ranks.runner.model_runner import ModelRunner
from lockstep.scheduler.step_plan import StepPlan

WEIGHTS = (
    "Experts", "LM head", "Routers", "Norms", "Attention and recurrent layers",
    "Dense layers and shared experts", "Embedding", "Drafter",
)  # fmt: skip
CACHES = "KV cache and recurrent state"
# For each: the kinds of collective, and whether the bit flips before one or after it.
BUFFERS = {
    "Sum, as sent": ((Kind.SUM, Kind.COMBINE), True),
    "Sum, as received": ((Kind.SUM, Kind.COMBINE), False),
    "Logits, as sent": ((Kind.GATHER,), True),
    "Logits, as received": ((Kind.GATHER,), False),
}
PLACES = (*WEIGHTS, CACHES, *BUFFERS)
# Rows are dispatched only between attention groups.
DISPATCHES = {
    "Dispatched rows, as sent": ((Kind.DISPATCH,), True),
    "Dispatched rows, as received": ((Kind.DISPATCH,), False),
}
# Only one rank computes this, and it is gone before any evidence is taken. Nothing sees it.
EXPERT_OUTPUT = "An expert's output"
NOT_WEIGHTS = ("known", "evidence", "expert_load")


def weights_in(decoder: Decoder, place: str) -> list[Tensor]:
    """Return the model's tensors in one of WEIGHTS. A model may have none there."""
    stack = decoder.stack
    mlps = [layer.mlp for layer in stack.layers]
    moes = [mlp for mlp in mlps if isinstance(mlp, MoE)]
    norms = [(layer.mixer_norm, layer.mlp_norm) for layer in stack.layers]
    parts = (
        [moe.experts for moe in moes],
        decoder.lm_head,
        [(moe.router, moe.routing, moe.latent) for moe in moes],
        [stack.norm, norms, getattr(stack, "connections", None)],
        [layer.mixer for layer in stack.layers],
        [mlp.shared if isinstance(mlp, MoE) else mlp for mlp in mlps],
        decoder.embedding,
        decoder.drafter.layers if decoder.drafter else None,
    )
    return list(find_all(Tensor, parts[WEIGHTS.index(place)], NOT_WEIGHTS))


class BitFlip(ExitStack):
    """While it is open, flips one random bit of `place`, in the given step of the next request.

    Each attention group must run one request. A weight stays damaged until it closes.
    """

    def __init__(self, runner: ModelRunner, place: str, step: int, rng: random.Random) -> None:
        super().__init__()
        self.flipped = False
        self._runner, self._place, self._rng = runner, place, rng
        steps, prepare_batch = count(step, -1), runner.prepare_batch

        def counting_down(plan: StepPlan) -> Any:
            batch = prepare_batch(plan)
            if next(steps) == 0:
                self._strike(plan)
            return batch

        self.enter_context(patch.object(runner, "prepare_batch", counting_down))

    def _strike(self, plan: StepPlan) -> None:
        runner, rng = self._runner, self._rng
        decoder = runner.decoder
        if self._place in WEIGHTS:
            self.callback(self._flip(rng.choice(weights_in(decoder, self._place))))
        elif self._place == CACHES:
            entry = plan.entries[runner.group.own_group]
            table = runner.block_tables.tensor[runner.block_tables.span(entry.slot)].tolist()
            block = table[rng.randrange(entry.start) // runner.scheduler_config.block_size]
            self._flip(rng.choice(rng.choice(decoder.mixers).stored(block, entry.slot)))
        elif self._place == EXPERT_OUTPUT:
            self._strike_experts()
        else:
            kinds, before = (BUFFERS | DISPATCHES)[self._place]
            layers = len(decoder.moes)
            # After the layers' dispatches comes the LM head's. After the argmax's keys come logits.
            calls = {Kind.SUM: layers, Kind.DISPATCH: layers + 1}
            choices = calls.get(kinds[0], 2 - plan.entries[0].armed)
            self._strike_collective(kinds, rng.randrange(choices), before)

    def _strike_collective(self, kinds: tuple[Kind, ...], calls_to_skip: int, before: bool) -> None:
        transport, name = (
            self._runner.group.tensors,
            "all_reduce" if Kind.SUM in kinds else "all_gather",
        )
        real, calls = getattr(transport, name), count(calls_to_skip, -1)

        def damaging(tag: Tag, tensor: Tensor) -> Tensor | None:
            is_due = tag.kind in kinds and next(calls) == 0
            if is_due and before:
                self._flip(tensor)
            gathered: Tensor | None = real(tag, tensor)
            if is_due and not before:
                self._flip(tensor if gathered is None else gathered)
            return gathered

        self.enter_context(patch.object(transport, name, damaging))

    def _strike_experts(self) -> None:
        ops = self._runner.ops
        real = ops.experts

        def damaging(*arguments: Any) -> Tensor:
            sums = real(*arguments)
            if not self.flipped:  # As if it had flipped in the kernel, before the rounding.
                values = sums.float()
                self._flip(values)
                changed = values != sums.float()
                sums[changed] = (values[changed].double() / GRID).round() * GRID
            return sums

        self.enter_context(patch.object(ops, "experts", damaging))
        # A replayed step would not call it.
        self.enter_context(patch.object(ops, "run_recorded", lambda _, run, *inputs: run(*inputs)))

    def _flip(self, tensor: Tensor) -> Callable[[], object]:
        """Flip a random bit of the tensor, and return a function that flips it back."""
        data = tensor.view(-1).view(torch.uint8)
        byte = data[self._rng.randrange(len(data))]
        flip = partial(byte.bitwise_xor_, 1 << self._rng.randrange(8))
        flip()
        self.flipped = True
        return flip
