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
from collectives.rank_info import RankInfo
from collectives.rendezvous import upgrade_transports
from model.decoder import Decoder
from model.errors import ModelError
from model.families import FAMILIES
from model.kernels.selector import choose_kernels, resolve_back_end
from model.loading import hub
from model.loading.checkpoint import Aliases, Checkpoint, has_weights
from model.loading.config import choose_dtype
from model.loading.dry_run import dry_run
from model.loading.loader import Loader
from ranks.crosscheck import drills
from ranks.options import Options
from ranks.preflight import report
from ranks.preflight.available import (
    FRONT_END_BYTES,
    AvailableMemory,
    allocated_bytes,
    measure_memory,
)
from ranks.preflight.inputs import PlanInputs
from ranks.preflight.planner import MemoryPlan, make_plan
from ranks.preflight.post_load import check_after_load
from ranks.preflight.runtime_overhead import runtime_parts
from ranks.runner.cuda_graphs import CudaGraphRunner
from ranks.runner.model_runner import ModelRunner
from ranks.startup import devices
from ranks.startup.expert_profile import read_profile
from ranks.step import Executor
from ranks.tracing.flight_recorder import FlightRecorder
from ranks.tracing.progress import RankState
from scheduler.scheduler import Scheduler
from scheduler.speculation.ngram import NgramProposer
from scheduler.step_plan import BlockWrite, ScheduledSequence, StepPlan

log = structlog.get_logger()

# Raise it with any change to the step's collectives or to what they carry.
PROTOCOL = 4
# The sentries can tell which rank is at fault, so a transport gives up only this long after them.
BACKSTOP_SECONDS = 5

T = TypeVar("T")


class StartupError(Exception):
    """Raised on all ranks at once, after the reason has been logged."""


class Startup:
    """Call `describe`, then `load`; then, on rank 0, `scheduler`."""

    def __init__(
        self,
        options: Options,
        rank_info: RankInfo,
        group: Group,
        recorder: FlightRecorder | None = None,
    ) -> None:
        self._recorder = recorder or FlightRecorder()
        self._recorder.set_state(RankState.LOADING)
        self.options = options
        self.rank_info = rank_info
        self.group = group

    def on_all_ranks(self, action: Callable[[], T]) -> T:
        """Run an action that has no collectives. If it fails on any rank, it fails on all."""
        problem = ""
        try:
            result = action()
        except (ModelError, OSError, MemoryError, torch.OutOfMemoryError) as error:
            problem = str(error) or type(error).__name__
        problems = [message.decode() for message in self.group.all_gather_bytes(problem.encode())]
        if not any(problems):
            return result
        rank, problem = next((rank, text) for rank, text in enumerate(problems) if text)
        if self.rank_info.local_rank == 0:
            log.error(f"cannot start: {problem}", found_on_rank=rank)
        self.group.all_gather_bytes(b"")  # torchrun kills the rest as soon as one rank exits.
        raise StartupError(problem)

    def read_config(self) -> Path:
        """Make the checks that need no weights, and return the model's folder."""
        self._compare({"protocol version": PROTOCOL})
        self._compare(self.options.shared())
        self._folder = self.on_all_ranks(self._describe)
        # Now, when every rank has its imports and the front end has not started.
        room = self.on_all_ranks(partial(self._measure, FRONT_END_BYTES))
        everyone = self.group.all_gather_bytes(msgspec.msgpack.encode(room))
        self._rooms = tuple(msgspec.msgpack.decode(each, type=AvailableMemory) for each in everyone)
        self.on_all_ranks(lambda: has_weights(self._folder) or self._preflight(None))
        return self._folder

    def load(self, open_checkpoint: Callable[[Path, Aliases], Checkpoint] = Checkpoint) -> Executor:
        options, group, device = self.options, self.group, self._device
        self.on_all_ranks(self._fetch_weights)
        family = FAMILIES[self._config.model_type]
        loader = self.on_all_ranks(
            lambda: self._loader(open_checkpoint(self._folder, family.aliases))
        )
        self._compare({"checkpoint": loader.checkpoint.identity(), "kernels": loader.ops.variant})
        self.plan = self.on_all_ranks(partial(self._preflight, loader.checkpoint))
        if draft := self._build_options.draft:
            self._compare(
                {"draft model": self.on_all_ranks(lambda: Checkpoint(draft.folder).identity())}
            )
        if options.expert_profile:
            loads = self.on_all_ranks(partial(self._read_profile, options.expert_profile))
            self._compare({"expert profile": zlib.crc32(msgspec.msgpack.encode(loads))})
            loader.expert_loads = iter(loads)
        self._log_plan()
        case, self.scheduler_config = self.plan.sizes.inputs, self.plan.sizes.scheduler_config()

        before = allocated_bytes(device)
        decoder = self.on_all_ranks(partial(self._build_options.build, loader, Checkpoint))
        self.on_all_ranks(
            lambda: check_after_load(
                self.plan, group.rank, allocated_bytes(device) - before, self._measure()
            )
        )
        self.on_all_ranks(partial(self._allocate, decoder))

        upgrade_transports(group, device, options.shared_memory and self.rank_info.one_host)
        graphs = loader.ops.capturable and not options.enforce_eager
        on_device = (
            CudaGraphRunner(group, decoder, self.scheduler_config, case.drafts)
            if graphs
            else ModelRunner(group, decoder, self.scheduler_config)
        )
        mine = [drill for drill in options.drill if drill.rank == group.rank]
        faults = drills.Drills(mine, decoder, self.scheduler_config.block_size)
        executor = Executor(on_device, faults, self._recorder)
        self._warm_up(executor)
        decoder.expert_load.zero_()
        log.info(
            "rank ready",
            device=str(device),
            kernels=loader.ops.variant,
            dtype=str(loader.ops.dtype).removeprefix("torch."),
            threads=self._threads,
            transport=group.tensors.name if group.tensors else None,
            graphs=graphs,
            speculative=case.method,
            max_batch_size=self.scheduler_config.max_batch_size,
            max_seq_len=self.scheduler_config.max_seq_len,
            kv_blocks=self.scheduler_config.num_blocks,
        )
        return executor

    def scheduler(self, sentence_end_tokens: frozenset[int] | None = None) -> Scheduler:
        case = self.plan.sizes.inputs
        lookup = partial(NgramProposer, case.drafts) if case.method == "lookup" else None
        return Scheduler(self.scheduler_config, lookup, sentence_end_tokens)

    def finish(self) -> None:
        """From here on, the step timeout applies."""
        self.group.set_timeout(self.options.step_timeout + BACKSTOP_SECONDS)
        self._recorder.set_state(RankState.SERVING)

    def _compare(self, facts: dict[str, object]) -> None:
        everyone = [
            msgspec.json.decode(m) for m in self.group.all_gather_bytes(msgspec.json.encode(facts))
        ]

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

        self.on_all_ranks(check)

    def _describe(self) -> Path:
        options = self.options
        if objection := drills.validate_drills(options, self.group.world_size):
            raise ModelError(objection)
        self._device = devices.choose_device(options.device, self.rank_info)
        folder = hub.fetch_config_files(options.model, options.revision, options.download_dir)
        self._config = devices.checked_config(folder, options, self.group.world_size)
        self._build_options = devices.build_options(options, self._config)
        self._dtype = choose_dtype(options.dtype, self._config)
        self._threads = devices.threads(options, self.rank_info.local_world_size)
        return folder

    def _measure(self, front_end: int = 0) -> AvailableMemory:
        rank_info = self.rank_info
        kept = front_end if rank_info.rank == rank_info.local_rank else 0  # On rank 0's host.
        return measure_memory(self._device, rank_info.local_world_size, self._threads, kept)

    def _preflight(self, headers: Checkpoint | None) -> MemoryPlan:
        options = self.options
        kernels, _ = resolve_back_end(options.kernels, self._device)
        model = dry_run(
            self._folder, self._config, headers, kernels, self._dtype, self._build_options
        )
        plan = make_plan(PlanInputs(model, options, self._rooms))
        if not plan.fits:
            raise ModelError(report.refusal(plan))
        return plan

    def _log_plan(self) -> None:
        plan, rank = self.plan, self.group.rank
        terms = plan.breakdown(rank)
        log.info(
            "memory plan",
            **terms._asdict(),
            total=terms.total,
            budget=plan.sizes.inputs.budget(rank),
            runtime_parts=runtime_parts(plan.sizes, rank),
        )
        if rank == 0:
            for note in report.notes(plan):
                log.info(note)
            for warning in report.warnings(plan):
                log.warning(warning)

    def _fetch_weights(self) -> None:
        options, draft = self.options, self._build_options.draft
        if self.rank_info.local_rank == 0:
            hub.fetch_weights(options.model, self._folder, options.download_dir)
            if draft and options.draft_model:
                hub.fetch_weights(options.draft_model, draft.folder, options.download_dir)

    def _read_profile(self, name: str) -> list[list[int]]:
        model = self.plan.sizes.inputs.model
        try:
            return read_profile(name, model.moe_layers, model.num_experts)
        except ValueError as error:
            raise ModelError(str(error)) from None

    def _loader(self, checkpoint: Checkpoint) -> Loader:
        ops = choose_kernels(self.options.kernels, self._device, self._dtype, self._threads)
        return Loader(checkpoint, self._config, ops, self.group, self.rank_info.local_rank == 0)

    def _allocate(self, decoder: Decoder) -> None:
        sizes = self.plan.sizes
        decoder.stack.ops.reserve(sizes.arena(self.group.rank) | sizes.scan_scratch())
        decoder.allocate(sizes.pools())

    def _warm_up(self, executor: Executor) -> None:
        """Step 0: one token, which shows that the ranks agree."""
        entry = ScheduledSequence(
            request_id="warm-up",
            admission=0,
            slot=0,
            starts_slot=True,
            decoding=False,
            start=0,
            tokens=[0],
            drafts=[],
            next_prompt_token=None,
            new_blocks=[0],
            writes=[BlockWrite(0, 0, 1)],
            armed=True,
            num_to_propose=self.scheduler_config.max_proposed,
            initial_state=self.plan.sizes.states.zero_state,
        )
        _, (outcome,) = executor.step(StepPlan(0, [entry]) if self.group.rank == 0 else None)

        def check() -> None:
            if outcome.failure:
                raise ModelError(f"The warm-up step failed with {outcome.failure.code}.")

        self.on_all_ranks(check)
