"""From options to a rank that can step. Start-up ends the same way on every rank."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
import structlog
import torch

from collectives.group import Group
from collectives.rank_info import Placement
from collectives.rendezvous import upgrade
from model.decoder import Decoder
from model.errors import ModelError
from model.families import FAMILIES
from model.kernels.selector import back_end, choose_kernels
from model.loading import hub
from model.loading.checkpoint import Aliases, Checkpoint, has_weights
from model.loading.config import choose_dtype
from model.loading.dry_run import survey
from model.loading.loader import Loader
from ranks.crosscheck import drills
from ranks.options import Options
from ranks.preflight import report
from ranks.preflight.available import FRONT_END_BYTES, Room, held, measure_room
from ranks.preflight.inputs import Case
from ranks.preflight.planner import Plan, make_plan
from ranks.preflight.post_load import audit
from ranks.preflight.runtime_overhead import runtime_parts
from ranks.runner.cuda_graphs import GraphedStep
from ranks.runner.model_runner import DeviceStep
from ranks.startup import devices
from ranks.startup.expert_profile import read_profile
from ranks.step import Executor
from ranks.tracing.flight_recorder import Recorder
from ranks.tracing.progress import Stage
from scheduler.scheduler import Scheduler
from scheduler.speculation.ngram import Lookup
from scheduler.step_plan import Entry, StepPlan, Write

log = structlog.get_logger()

# Raise it with any change to the step's collectives or to what they carry.
PROTOCOL = 3
# The sentries can tell which rank is at fault, so a transport gives up only this long after them.
BACKSTOP_SECONDS = 5

T = TypeVar("T")


class StartupError(Exception):
    """Raised on all ranks at once, after the reason has been logged."""


class Startup:
    """Call `describe`, then `load`; then, on rank 0, `scheduler`."""

    def __init__(
        self, options: Options, placement: Placement, group: Group, recorder: Recorder | None = None
    ) -> None:
        self._recorder = recorder or Recorder()
        self._recorder.reach(Stage.LOADING)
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
        # Now, when every rank has its imports and the front end has not started.
        room = self.together(partial(self._measure, FRONT_END_BYTES))
        everyone = self.group.exchange(msgspec.msgpack.encode(room))
        self._rooms = tuple(msgspec.msgpack.decode(each, type=Room) for each in everyone)
        self.together(lambda: has_weights(self._folder) or self._preflight(None))
        return self._folder

    def load(self, open_checkpoint: Callable[[Path, Aliases], Checkpoint] = Checkpoint) -> Executor:
        options, group, device = self.options, self.group, self._device
        self.together(self._fetch_weights)
        family = FAMILIES[self._config.model_type]
        loader = self.together(lambda: self._loader(open_checkpoint(self._folder, family.aliases)))
        self._compare({"checkpoint": loader.checkpoint.identity(), "kernels": loader.ops.variant})
        self.plan = self.together(partial(self._preflight, loader.checkpoint))
        if draft := self._recipe.draft:
            self._compare(
                {"draft model": self.together(lambda: Checkpoint(draft.folder).identity())}
            )
        if options.expert_profile:
            loads = self.together(partial(self._read_profile, options.expert_profile))
            self._compare({"expert profile": zlib.crc32(msgspec.msgpack.encode(loads))})
            loader.loads = iter(loads)
        self._log_plan()
        case, self.limits = self.plan.sizes.case, self.plan.sizes.limits()

        before = held(device)
        decoder = self.together(partial(self._recipe.build, loader, Checkpoint))
        self.together(lambda: audit(self.plan, group.rank, held(device) - before, self._measure()))
        self.together(partial(self._allocate, decoder))

        upgrade(group, device, options.shared_memory and self.placement.one_host)
        graphs = loader.ops.capturable and not options.enforce_eager
        on_device = (
            GraphedStep(group, decoder, self.limits, case.drafts)
            if graphs
            else DeviceStep(group, decoder, self.limits)
        )
        mine = [drill for drill in options.drill if drill.rank == group.rank]
        faults = drills.Drills(mine, decoder, self.limits.block_size)
        executor = Executor(on_device, faults, self._recorder)
        self._warm_up(executor)
        decoder.load.zero_()
        log.info(
            "rank ready",
            device=str(device),
            kernels=loader.ops.variant,
            dtype=str(loader.ops.dtype).removeprefix("torch."),
            threads=self._threads,
            transport=group.tensors.name if group.tensors else None,
            graphs=graphs,
            speculative=case.method,
            max_batch_size=self.limits.max_batch_size,
            max_seq_len=self.limits.max_seq_len,
            kv_blocks=self.limits.num_blocks,
        )
        return executor

    def scheduler(self, enders: frozenset[int] | None = None) -> Scheduler:
        case = self.plan.sizes.case
        lookup = partial(Lookup, case.drafts) if case.method == "lookup" else None
        return Scheduler(self.limits, lookup, enders)

    def finish(self) -> None:
        """From here on, the step timeout applies."""
        self.group.set_timeout(self.options.step_timeout + BACKSTOP_SECONDS)
        self._recorder.reach(Stage.SERVING)

    def _compare(self, facts: dict[str, object]) -> None:
        everyone = [msgspec.json.decode(m) for m in self.group.exchange(msgspec.json.encode(facts))]

        def check() -> None:
            for rank, theirs in enumerate(everyone):
                for name, value in everyone[0].items():
                    if theirs.get(name) != value:
                        first, other = (
                            "the default" if each is None else each
                            for each in (value, theirs.get(name))
                        )
                        raise ModelError(
                            f"The ranks differ in {name}: rank 0 has {first}, but rank {rank} has "
                            f"{other}. Start all ranks alike."
                        )

        self.together(check)

    def _describe(self) -> Path:
        options = self.options
        if objection := drills.objection(options, self.group.world):
            raise ModelError(objection)
        self._device = devices.choose_device(options.device, self.placement)
        folder = hub.fetch_description(options.model, options.revision, options.download_dir)
        self._config = devices.checked_config(folder, options, self.group.world)
        self._recipe = devices.recipe(options, self._config)
        self._dtype = choose_dtype(options.dtype, self._config)
        self._threads = devices.threads(options, self.placement.local_world)
        return folder

    def _measure(self, front_end: int = 0) -> Room:
        placement = self.placement
        kept = front_end if placement.rank == placement.local_rank else 0  # On rank 0's host.
        return measure_room(self._device, placement.local_world, self._threads, kept)

    def _preflight(self, headers: Checkpoint | None) -> Plan:
        options = self.options
        kernels, _ = back_end(options.kernels, self._device)
        model = survey(self._folder, self._config, headers, kernels, self._dtype, self._recipe)
        plan = make_plan(Case(model, options, self._rooms))
        if not plan.fits:
            raise ModelError(report.refusal(plan))
        return plan

    def _log_plan(self) -> None:
        plan, rank = self.plan, self.group.rank
        terms = plan.terms(rank)
        log.info(
            "memory plan",
            **terms._asdict(),
            total=terms.total,
            budget=plan.sizes.case.budget(rank),
            runtime_parts=runtime_parts(plan.sizes, rank),
        )
        if rank == 0:
            for note in report.notes(plan):
                log.info(note)
            for warning in report.warnings(plan):
                log.warning(warning)

    def _fetch_weights(self) -> None:
        options, draft = self.options, self._recipe.draft
        if self.placement.local_rank == 0:
            hub.fetch_weights(options.model, self._folder, options.download_dir)
            if draft and options.draft_model:
                hub.fetch_weights(options.draft_model, draft.folder, options.download_dir)

    def _read_profile(self, name: str) -> list[list[int]]:
        model = self.plan.sizes.case.model
        try:
            return read_profile(name, model.moe_layers, model.experts)
        except ValueError as error:
            raise ModelError(str(error)) from None

    def _loader(self, checkpoint: Checkpoint) -> Loader:
        ops = choose_kernels(self.options.kernels, self._device, self._dtype, self._threads)
        return Loader(checkpoint, self._config, ops, self.group, self.placement.local_rank == 0)

    def _allocate(self, decoder: Decoder) -> None:
        sizes = self.plan.sizes
        decoder.stack.ops.reserve(sizes.arena(self.group.rank) | sizes.scan_scratch())
        decoder.allocate(sizes.pools())

    def _warm_up(self, executor: Executor) -> None:
        """Step 0: one token, which shows that the ranks agree."""
        entry = Entry(
            request="warm-up", admission=0, slot=0, fresh=True, decoding=False, start=0,
            tokens=[0], drafts=[], following=None, blocks=[0], writes=[Write(0, 0, 1)],
            armed=True, propose=self.limits.propose, source=self.plan.sizes.states.blank,
        )  # fmt: skip
        _, (outcome,) = executor.step(StepPlan(0, [entry]) if self.group.rank == 0 else None)

        def check() -> None:
            if outcome.failure:
                raise ModelError(f"The warm-up step failed with {outcome.failure.code}.")

        self.together(check)
