"""Flips one bit in a live rank: in a weight, a cache or a buffer of the transport."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any, cast

import torch
from torch import Tensor

from lockstep.collectives.dispatch import GRID
from lockstep.collectives.order import Kind, Tag
from lockstep.collectives.transports.base import TensorTransport
from lockstep.model.decoder import Decoder
from lockstep.model.kernels.interface import Kernels
from lockstep.model.layers.moe import MoE
from lockstep.model.layers.stack import Stack
from lockstep.model.records import find_all
from lockstep.ranks.crosscheck.drills import Drills
from lockstep.ranks.runner.block_tables import BlockTables
from lockstep.ranks.runner.model_runner import ModelRunner
from lockstep.ranks.runner.slot_table import Rows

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
        [stack.norm, norms, stack.connections],
        [layer.mixer for layer in stack.layers],
        [mlp.shared if isinstance(mlp, MoE) else mlp for mlp in mlps],
        decoder.embedding,
        decoder.drafter.layers if decoder.drafter else None,
    )
    return list(find_all(Tensor, parts[WEIGHTS.index(place)], NOT_WEIGHTS))


class _Tapped(TensorTransport):
    """Shows `tap` each tensor before it is sent, and each as it has been received."""

    def __init__(self, real: TensorTransport, tap: Callable[[Tag, Tensor, bool], None]) -> None:
        self.name, self._real, self._tap = real.name, real, tap

    @property
    def sent_words(self) -> int | None:
        return self._real.sent_words

    def set_timeout(self, seconds: float) -> None:
        self._real.set_timeout(seconds)

    def all_reduce(self, tag: Tag, tensor: Tensor) -> None:
        self._tap(tag, tensor, True)
        self._real.all_reduce(tag, tensor)
        self._tap(tag, tensor, False)

    def all_gather(self, tag: Tag, tensor: Tensor) -> Tensor:
        self._tap(tag, tensor, True)
        self._tap(tag, gathered := self._real.all_gather(tag, tensor), False)
        return gathered


class _TappedExperts:
    """Kernels that replay nothing, and show `tap` the experts' sums before their evidence."""

    checked_experts, run_recorded = Kernels.checked_experts, Kernels.run_recorded

    def __init__(self, real: Kernels, tap: Callable[[Tensor], None]) -> None:
        self._real, self._tap = real, tap

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def experts(self, *arguments: Any) -> Tensor:
        self._tap(sums := self._real.experts(*arguments))
        return sums


class BitFlips(Drills):
    """Takes the place of a rank's drills."""

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__([], runner.decoder, runner.scheduler_config.block_size)
        self._runner, self._steps_left = runner, 0

    @contextmanager
    def flipping(self, place: str, step: int, rng: random.Random) -> Iterator[None]:
        """Flip one random bit of `place`, in the given step of the next request.

        Each attention group must run one request. A weight stays damaged until the block ends.
        """
        self._place, self._steps_left, self._rng, self._has_flipped = place, step + 1, rng, False
        with ExitStack() as self._repairs:
            yield
        assert self._has_flipped

    @contextmanager
    def damaging(self, rows: Rows, tables: BlockTables) -> Iterator[None]:
        self._steps_left -= 1
        if self._steps_left == 0:
            self._strike(rows)
        yield

    def _strike(self, rows: Rows) -> None:
        runner, rng, plan = self._runner, self._rng, rows.plan
        decoder = runner.decoder
        if self._place in WEIGHTS:
            self._repairs.callback(self._flip(rng.choice(weights_in(decoder, self._place))))
        elif self._place == CACHES:
            index, tables = runner.group.own_group, runner.block_tables
            slot, place = plan.entry(index).slot, rng.randrange(rows.start.item(index))
            block = tables.on_host[
                tables.offsets(slot) + place // runner.scheduler_config.block_size
            ]
            stored = rng.choice(decoder.mixers).stored(int(block), slot % plan.slots_per_group)
            self._flip(rng.choice(stored))
        elif self._place == EXPERT_OUTPUT:
            self._strike_experts()
        else:
            kinds, before = (BUFFERS | DISPATCHES)[self._place]
            layers = len(decoder.moes)
            # After the layers' dispatches comes the LM head's. After the argmax's keys come logits.
            calls = {Kind.SUM: layers, Kind.DISPATCH: layers + 1}
            choices = calls.get(kinds[0], 2 - plan.entry(0).armed)
            self._strike_collective(kinds, rng.randrange(choices), before)

    def _strike_collective(self, kinds: tuple[Kind, ...], calls_to_skip: int, before: bool) -> None:
        group, calls = self._runner.group, count(calls_to_skip, -1)

        def tap(tag: Tag, tensor: Tensor, is_sent: bool) -> None:
            if tag.kind in kinds and is_sent == before and next(calls) == 0:
                self._flip(tensor)

        assert group.tensors
        self._repairs.callback(setattr, group, "tensors", group.tensors)
        group.tensors = _Tapped(group.tensors, tap)

    def _strike_experts(self) -> None:
        def tap(sums: Tensor) -> None:
            if not self._has_flipped:  # As if it had flipped in the kernel, before the rounding.
                values = sums.float()
                self._flip(values)
                changed = values != sums.float()
                sums[changed] = (values[changed].double() / GRID).round() * GRID

        decoder, ops = self._runner.decoder, self._runner.ops
        users: list[Stack | MoE] = [decoder.stack, *decoder.moes]
        for user in users:
            self._repairs.callback(setattr, user, "ops", ops)
            user.ops = cast(Kernels, _TappedExperts(ops, tap))

    def _flip(self, tensor: Tensor) -> Callable[[], object]:
        """Flip a random bit of the tensor, and return a function that flips it back."""
        data = tensor.view(-1).view(torch.uint8)
        byte = data[self._rng.randrange(len(data))]
        flip = partial(byte.bitwise_xor_, 1 << self._rng.randrange(8))
        flip()
        self._has_flipped = True
        return flip
