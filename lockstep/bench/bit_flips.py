"""Flips bits in a live rank: in what it stores, computes, sends or receives."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from lockstep.collectives import messages
from lockstep.collectives.group import Group
from lockstep.collectives.messages import DamagedMessage
from lockstep.collectives.order import Kind, Tag
from lockstep.collectives.transports.base import TensorTransport
from lockstep.model.batch import Batch
from lockstep.model.decoder import Decoder
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import CHEAP_RESULT, Alarm, AlarmWord, Experts, PackedWeight
from lockstep.model.layers.moe import MoE
from lockstep.model.layers.recurrent import Recurrent
from lockstep.model.records import find_all
from lockstep.ranks.crosscheck.drills import Drills, glitching
from lockstep.ranks.crosscheck.results import VERDICT_FIELDS
from lockstep.ranks.runner.block_tables import BlockTables
from lockstep.ranks.runner.model_runner import ModelRunner, VerifyOutput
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
    "Logits, as sent": ((Kind.GATHER, Kind.SCATTER), True),
    "Logits, as received": ((Kind.GATHER, Kind.SCATTER), False),
}
# Shards are gathered only where ranks share a replica.
SHARDS = {
    "Heads and columns, as sent": ((Kind.SHARDS,), True),
    "Heads and columns, as received": ((Kind.SHARDS,), False),
}
# Rows are dispatched only between attention groups.
DISPATCHES = {
    "Dispatched rows, as sent": ((Kind.DISPATCH,), True),
    "Dispatched rows, as received": ((Kind.DISPATCH,), False),
}
MESSAGES = {
    "Plan, as sent": (Kind.BROADCAST, True),
    "Plan, as received": (Kind.BROADCAST, False),
    "Verdicts, as sent": (Kind.EXCHANGE, True),
    "Verdicts, as received": (Kind.EXCHANGE, False),
}
RESULTS = OF_EXPERT, OF_MATRIX, OF_ATTENTION, OF_CHEAP = (
    "An expert's result", "Another matrix's result", "A result of attention",
    "A result of a norm, an activation, a scan or the like",
)  # fmt: skip
BETWEEN_KERNELS = "A buffer between kernels"
VERDICTS = "Verdicts, on their way to the host"
MOST_BITS = 8
MOST_CHEAP_PIECES = 40  # An alarm sees about as many in a tiny model's short answer, or more.
OPERATIONS = (
    "add_norm", "settle_and_norm", "linear", "gate_up", "batched_gemm", "sigmoid_gate",
    "gated_norm", "recurrent_scan", "store_kv", "attend", "route", "experts",
)  # fmt: skip
MLA_OPERATIONS = ("norm_and_rope", "select_entries", "attend", "hyper_connect")
NOT_WEIGHTS = ("known", "evidence", "group_evidence", "routed_return", "alarm", "expert_load")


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

    def all_to_all(self, tag: Tag, rows: Tensor, counts: list[int], rank: int) -> Tensor:
        self._tap(tag, rows, True)
        if (received := self._real.all_to_all(tag, rows, counts, rank)).numel():
            self._tap(tag, received, False)
        return received


class Flip(NamedTuple):
    place: str
    step: int  # Of the next request, after its first.
    several: bool  # Whether several bits flip at once.
    seed: float


class BitFlips(Drills):
    """Takes the place of the drills of a rank that has the native kernels."""

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__([], runner.decoder, runner.scheduler_config.block_size)
        self._runner, self._steps_left = runner, 0
        self.has_flipped = False  # In the last trial, which may have ended before its turn came.

    @contextmanager
    def flipping(self, flip: Flip) -> Iterator[None]:
        """Damage the next request, of which each attention group must run a copy.

        A weight stays damaged until the block ends.
        """
        self._flip, self._steps_left, self._rng = flip, flip.step + 1, random.Random(flip.seed)
        self.has_flipped = False
        with ExitStack() as self._repairs:
            yield

    @contextmanager
    def damaging(self, rows: Rows, tables: BlockTables, num_rows: int) -> Iterator[None]:
        self._steps_left -= 1
        with ExitStack() as self._after_step:
            if self._steps_left == 0:
                self._strike(rows)
            yield

    def _strike(self, rows: Rows) -> None:
        runner, rng, plan, place = self._runner, self._rng, rows.plan, self._flip.place
        decoder, index = runner.decoder, runner.group.own_group
        if place in WEIGHTS:
            self._repairs.callback(self._flip_in(rng.choice(weights_in(decoder, place))))
        elif place == CACHES:
            tables, slot = runner.block_tables, plan.entry(index).slot
            nth = rng.randrange(rows.start.item(index)) // runner.scheduler_config.block_size
            block = tables.on_host.item(tables.offsets(slot) + nth)
            stored = rng.choice(decoder.mixers).stored(block, slot % plan.slots_per_group)
            self._flip_in(rng.choice(stored))
        elif place == OF_EXPERT:
            self._strike_expert()
        elif place == OF_MATRIX:
            parts = decoder.stack, decoder.lm_head
            weight = rng.choice(list(find_all(PackedWeight, parts, ("experts",))))
            self._strike_product(weight, rng.randrange(weight.data.shape[:-2].numel()), 0)
        elif place == OF_ATTENTION:
            mixers = (each for each in decoder.mixers if not isinstance(each, Recurrent))
            alarm = rng.choice([each.alarm for each in mixers if each.alarm])
            self._glitch(alarm, rng.randrange(4), 0, rng.randrange(8))
        elif place == BETWEEN_KERNELS:
            self._strike_buffer()
        elif place == OF_CHEAP:
            self._strike_cheap()
        elif place == VERDICTS:
            self._strike_verdicts()
        else:
            kinds, before = (BUFFERS | SHARDS | DISPATCHES)[place]
            layers = len(decoder.moes)
            # After the layers' dispatches comes the LM head's. After the argmax's keys come logits,
            # and then the samplers' results.
            shards = len(decoder.stack.footprint().gathered_bytes)
            calls = {Kind.SUM: layers, Kind.DISPATCH: layers + 1, Kind.SHARDS: shards}
            choices = calls.get(kinds[0], 1 if plan.entry(0).armed else 3)
            self._strike_collective(kinds, rng.randrange(choices), before)

    def _strike_collective(self, kinds: tuple[Kind, ...], calls_to_skip: int, before: bool) -> None:
        group, calls = self._runner.group, count(calls_to_skip, -1)

        def tap(tag: Tag, tensor: Tensor, is_sent: bool) -> None:
            if tag.kind in kinds and is_sent == before and next(calls) == 0:
                self._flip_in(tensor)

        assert group.tensors
        self._repairs.enter_context(patch.object(group, "tensors", _Tapped(group.tensors, tap)))

    def _strike_expert(self) -> None:
        """Wait for a layer that sends a row to one of this rank's experts."""
        real, calls = (
            self._runner.ops.experts,
            count(self._rng.randrange(len(self._decoder.moes)), -1),
        )
        is_due = True

        def experts(x: Tensor, ids: Tensor, weights: Tensor, own: Experts) -> Tensor:
            nonlocal is_due
            chosen = (ids >= own.shard.start) & (ids < own.shard.stop)
            if next(calls) <= 0 and is_due and (places := chosen.nonzero().tolist()):
                (row, k), is_due = self._rng.choice(places), False
                weight = self._rng.choice([own.gate_up, own.down])
                self._strike_product(weight, int(ids[row, k]) - own.shard.start, row)
            return real(x, ids, weights, own)

        self._replace("experts", experts)

    def _strike_product(self, weight: PackedWeight, matrix: int, row: int) -> None:
        assert weight.known
        self._glitch(weight.known.alarm, matrix, row, self._rng.randrange(weight.num_rows))

    def _glitch(self, alarm: Alarm, matrix: int, row: int, column: int) -> None:
        self._after_step.enter_context(glitching(alarm, self._mask(), matrix, row, column))
        self.has_flipped = True

    def _strike_cheap(self) -> None:
        """The glitch waits for its turn, in this step or a later one."""
        rng = self._rng
        alarms: list[Alarm | None] = []
        for layer in self._decoder.stack.layers:
            known = [w.known for w in find_all(PackedWeight, layer.mlp, ("router",)) if w.known]
            alarms += [layer.alarm] * 2 + [layer.mixer.alarm if layer.mixer else None]
            alarms += [rng.choice(known).alarm if known else None]
        alarm = rng.choice(list(filter(None, alarms)))
        turn, word = rng.randrange(MOST_CHEAP_PIECES), rng.randrange(1 << 16)
        self._repairs.enter_context(glitching(alarm, self._mask(), CHEAP_RESULT, turn, word))

        @self._repairs.callback
        def note() -> None:
            self.has_flipped = alarm.words[AlarmWord.GLITCH_ROW].item() < 0

    def _mask(self) -> int:
        return sum(1 << bit for bit in self._rng.sample(range(32), self._num_bits()))

    def _strike_buffer(self) -> None:
        """Flip bits in the output of an operation, as soon as that has returned it."""
        ops = self._runner.ops
        calls = count(self._rng.randrange(4 * len(self._decoder.stack.layers)), -1)

        def tapped(real: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            result = real(*arguments, **options)
            if next(calls) == 0:
                out = arguments[0] if result is None else result
                out = self._rng.choice(out) if isinstance(out, tuple) else out
                row = out[self._rng.randrange(len(out))]
                self._flip_in(row[self._rng.randrange(len(row))] if row.dim() > 1 else row)
            return result

        for owner, names in ((ops, OPERATIONS), (ops.mla, MLA_OPERATIONS)):
            for name in names:
                self._replace(name, partial(tapped, getattr(owner, name)), owner)

    def _strike_verdicts(self) -> None:
        runner, real = self._runner, self._runner.propose
        patched = self._repairs.enter_context(ExitStack())

        def propose(batch: Batch, verified: VerifyOutput) -> Tensor:
            patched.close()
            results, shape = real(batch, verified), runner.result_shape(batch)
            size = shape.logits + shape.sequences * (VERDICT_FIELDS + shape.drafts)
            self._flip_in(results[-size:])
            return results

        patched.enter_context(patch.object(runner, "propose", propose))

    def _replace(self, name: str, operation: Callable[..., Any], owner: object = None) -> None:
        """Replace one of the kernels' operations for this step, in which nothing is replayed."""
        ops = self._runner.ops
        eager = partial(Kernels.run_recorded, ops)
        self._after_step.enter_context(patch.object(ops, "run_recorded", eager))
        self._after_step.enter_context(patch.object(owner or ops, name, operation))

    def _num_bits(self) -> int:
        return self._rng.randint(2, MOST_BITS) if self._flip.several else 1

    def _flip_in(self, tensor: Tensor) -> Callable[[], object]:
        """Flip random bits of the tensor, and return a function that flips them back."""
        data = tensor.view(-1).view(torch.uint8)
        places = bits_to_flip(len(data), self._num_bits(), self._rng)

        def flip() -> None:
            for byte, mask in places:
                data[byte] ^= mask

        flip()
        self.has_flipped = True
        return flip


def bits_to_flip(size: int, count: int, rng: random.Random) -> list[tuple[int, int]]:
    """Return bytes and masks, for up to `count` bits among that many bytes.

    Several are either in one 64-bit word, or the same bit of consecutive words, as a failing pin of
    a memory chip would give.
    """
    first = rng.randrange(8 * size)
    if rng.random() < 0.5:
        bits = {first, *(first // 64 * 64 + bit for bit in rng.sample(range(64), count - 1))}
    else:
        bits = {first + 64 * word for word in range(count)}
    return [(bit // 8, 1 << bit % 8) for bit in sorted(bits) if bit < 8 * size]


@contextmanager
def flipping_message(group: Group, flip: Flip, rank: int) -> Iterator[list[int | None]]:
    """Damage one of that rank's messages. All ranks call this, and get those that were blamed.

    That would stop a server. Here the ranks send the message again, and go on.
    """
    host = group.host
    assert host
    (kind, before), rng = MESSAGES[flip.place], random.Random(flip.seed)
    real, gather, calls = host.all_gather_bytes, group.gather_messages, count(flip.step, -1)
    blamed: list[int | None] = []

    def damage(message: bytes) -> bytes:
        data = bytearray(message)
        for byte, mask in bits_to_flip(len(data), MOST_BITS if flip.several else 1, rng):
            data[byte] ^= mask
        return bytes(data)

    def damaging(tag: Tag, message: bytes) -> list[bytes]:
        gathered = real(tag, damage(message) if before else message)
        if not before:
            sender = rng.randrange(len(gathered)) if kind is Kind.EXCHANGE else 0
            gathered[sender] = damage(gathered[sender])
        return gathered

    def gather_twice(tag: Tag, message: bytes) -> list[bytes]:
        if tag.kind == kind and next(calls) == 0:
            found = b""
            try:
                with patch.object(
                    host, "all_gather_bytes", damaging if group.rank == rank else real
                ):
                    gather(tag, message)
            except DamagedMessage as error:
                found = bytes([not error.by_sender, error.faulty_rank or 0])  # A sender's is first.
            reports = sorted(filter(None, real(tag, found)))
            blamed.extend(report[1] for report in reports[:1])
        return gather(tag, message)

    without_waiting = patch.object(messages, "SENDERS_LEAD_SECONDS", 0)
    with without_waiting, patch.object(group, "gather_messages", gather_twice):
        yield blamed
