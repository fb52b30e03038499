"""From options to a rank that can step. Start-up ends the same way on every rank."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
import structlog
import torch

from collectives.group import Group
from collectives.join import Placement, upgrade
from model import hub
from model.checkpoint import Checkpoint
from model.config import choose_dtype, read_config
from model.decoder import Decoder
from model.drafters.lookup import Lookup
from model.errors import ModelError
from model.families import FAMILIES
from model.kernels.choose import choose_kernels
from model.loader import Loader
from ranks import drills, sizing
from ranks.device import DeviceStep
from ranks.graphs import GraphedStep
from ranks.options import Options
from ranks.step import Executor
from scheduler.plan import Entry, StepPlan, Write
from scheduler.scheduler import Limits, Scheduler

log = structlog.get_logger()

# Raise it with any change to the step's collectives or to what they carry.
PROTOCOL = 1

T = TypeVar("T")


class StartupError(Exception):
    """Raised on all ranks at once, after the reason has been logged."""


class Startup:
    """Call `describe`, then `load`; then, on rank 0, `scheduler`."""

    def __init__(self, options: Options, placement: Placement, group: Group) -> None:
        self.options = options
        self.placement = placement
        self.group = group

    def together(self, action: Callable[[], T]) -> T:
        """Run an action that has no collectives. If it fails on any rank, it fails on all."""
        problem = ""
        try:
            result = action()
        except (ModelError, OSError, MemoryError, torch.OutOfMemoryError) as error:
            problem = str(error) or type(error).__name__
        problems = [message.decode() for message in self.group.exchange(problem.encode())]
        if not any(problems):
            return result
        rank, problem = next((rank, text) for rank, text in enumerate(problems) if text)
        if self.placement.local_rank == 0:
            log.error(f"cannot start: {problem}", found_on_rank=rank)
        self.group.exchange(b"")  # torchrun kills the rest as soon as one rank exits.
        raise StartupError(problem)

    def describe(self) -> Path:
        """Make the checks that need no weights, and return the model's folder."""
        self._compare({"protocol version": PROTOCOL})
        self._compare(self.options.shared())
        self._folder = self.together(self._describe)
        return self._folder

    def load(self, open_checkpoint: Callable[[Path], Checkpoint] = Checkpoint) -> Executor:
        options, group = self.options, self.group
        self.together(self._fetch_weights)
        loader = self.together(lambda: self._loader(open_checkpoint(self._folder)))
        device = loader.ops.device
        self._compare({"checkpoint": loader.checkpoint.identity(), "kernels": loader.ops.variant})
        decoder = self.together(partial(self._build, loader))
        budget = min(map(int, group.exchange(b"%d" % sizing.kv_bytes(options, device))))
        self.limits = self.together(partial(self._allocate, decoder, budget))

        upgrade(group, device, options.shared_memory)
        graphs = loader.ops.capturable and not options.enforce_eager
        on_device = (
            GraphedStep(group, decoder, self.limits, self._num_drafts)
            if graphs
            else DeviceStep(group, decoder, options.block_size)
        )
        mine = [drill for drill in options.drill if drill.rank == group.rank]
        faults = drills.Drills(mine, decoder, options.block_size)
        executor = Executor(on_device, faults)
        self._warm_up(executor)
        log.info(
            "rank ready",
            device=str(device),
            kernels=loader.ops.variant,
            dtype=str(loader.ops.dtype).removeprefix("torch."),
            threads=self._threads,
            transport=group.tensors.name if group.tensors else None,
            graphs=graphs,
            speculative=self._method,
            max_seq_len=self.limits.max_seq_len,
            kv_blocks=self.limits.num_blocks,
        )
        return executor

    def scheduler(self) -> Scheduler:
        lookup = partial(Lookup, self._num_drafts) if self._method == "lookup" else None
        return Scheduler(self.limits, lookup)

    def finish(self) -> None:
        """From here on, no rank waits for another longer than the step timeout."""
        self.group.set_timeout(self.options.step_timeout)

    def _compare(self, facts: dict[str, object]) -> None:
        everyone = [msgspec.json.decode(m) for m in self.group.exchange(msgspec.json.encode(facts))]

        def check() -> None:
            for rank, theirs in enumerate(everyone):
                for name, value in everyone[0].items():
                    if theirs.get(name) != value:
                        raise ModelError(
                            f"The ranks differ in {name}: rank 0 has {value}, but rank {rank} has "
                            f"{theirs.get(name)}. Start all ranks alike."
                        )

        self.together(check)

    def _describe(self) -> Path:
        options = self.options
        if objection := drills.objection(options, self.group.world):
            raise ModelError(objection)
        self._device = sizing.choose_device(options.device, self.placement)
        folder = hub.fetch_description(options.model, options.revision, options.download_dir)
        self._config = read_config(folder, self.group.world)
        limit = self._config.max_position_embeddings
        if (options.max_seq_len or 0) > limit:
            raise ModelError(f"--max-seq-len {options.max_seq_len} is over the model's {limit}.")
        return folder

    def _fetch_weights(self) -> None:
        if self.placement.local_rank == 0:
            hub.fetch_weights(self.options.model, self._folder, self.options.download_dir)

    def _loader(self, checkpoint: Checkpoint) -> Loader:
        options, device = self.options, self._device
        self._threads = options.threads or max(
            sizing.usable_cores() // self.placement.local_world, 1
        )
        self._budget = options.max_prefill_tokens or sizing.TOKEN_BUDGETS[device.type]
        dtype = choose_dtype(options.dtype, self._config)
        ops = choose_kernels(options.kernels, device, dtype, self._threads, self._budget)
        return Loader(checkpoint, self._config, ops, self.group, self.placement.local_rank == 0)

    def _build(self, loader: Loader) -> Decoder:
        family, method = FAMILIES[self._config.model_type], self.options.speculative
        head = family.find_mtp(loader) if family.find_mtp and method in ("auto", "mtp") else None
        if method == "mtp" and not head:
            raise ModelError("--speculative mtp needs an MTP head, and this checkpoint has none.")
        self._method = "mtp" if head else "lookup" if method == "auto" else method
        self._num_drafts = self.options.num_drafts or sizing.DEFAULT_DRAFTS[self._method]
        decoder = family.build(loader)
        decoder.drafter = head(decoder) if head else None
        return decoder

    def _allocate(self, decoder: Decoder, budget: int) -> Limits:
        options, size = self.options, self.options.block_size
        token_bytes = sum(layer.token_bytes for layer in decoder.stateful)
        model_limit = self._config.max_position_embeddings
        length, blocks = sizing.fit_context(options, model_limit, budget, token_bytes)
        if length < model_limit and not options.max_seq_len and self.group.rank == 0:
            log.warning(
                "the context is shorter than the model's; --kv-cache-memory-bytes raises it",
                max_seq_len=length,
                model_limit=model_limit,
            )
        for layer in decoder.stateful:
            layer.allocate(blocks, size, positions=math.ceil(length / size) * size)
        return Limits(
            vocab_size=self._config.vocab_size,
            max_seq_len=length,
            max_batch_size=options.max_batch_size,
            max_queue_size=options.max_queue_size,
            token_budget=self._budget,
            block_size=size,
            num_blocks=blocks,
            prefix_caching=options.enable_prefix_caching,
            propose=self._num_drafts if decoder.drafter else 0,
            drafts_must_pay=options.speculative == "auto" or not options.num_drafts,
        )

    def _warm_up(self, executor: Executor) -> None:
        """Step 0: one token, which sizes the buffers and shows that the ranks agree."""
        entry = Entry(
            request="warm-up", admission=0, slot=0, fresh=True, decoding=False, start=0,
            tokens=[0], drafts=[], following=None, blocks=[0], writes=[Write(0, 0, 1)],
            armed=True, propose=self.limits.propose,
        )  # fmt: skip
        _, (outcome,) = executor.step(StepPlan(0, [entry]) if self.group.rank == 0 else None)

        def check() -> None:
            if outcome.failure:
                raise ModelError(f"The warm-up step failed with {outcome.failure.code}.")

        self.together(check)
