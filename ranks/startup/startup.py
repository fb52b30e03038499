"""Takes a rank from its options to an executor: config, memory plan, weights and a warm-up step."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import msgspec
import structlog
import torch

from lockstep.collectives.group import Group
from lockstep.collectives.rank_info import RankInfo
from lockstep.collectives.rendezvous import upgrade_transports
from lockstep.model.decoder import Decoder
from lockstep.model.errors import ModelError
from lockstep.model.families import FAMILIES
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.selector import MAX_ISA_VARIABLE, resolve_back_end
from lockstep.model.loading.checkpoint import Aliases, Checkpoint, all_shards, has_weights
from lockstep.model.loading.config import choose_dtype
from lockstep.model.loading.dry_run import ModelSizer, StoredTensors
from lockstep.model.loading.shard_selection import shards_read
from lockstep.ranks.crosscheck.drills import validate_drills
from lockstep.ranks.model_record import ModelRecord, TextDigests, digest
from lockstep.ranks.options import Options
from lockstep.ranks.preflight import report
from lockstep.ranks.preflight.available import (
    FRONT_END_BYTES,
    AvailableMemory,
    allocated_bytes,
    measure_memory,
)
from lockstep.ranks.preflight.inputs import PlanInputs
from lockstep.ranks.preflight.planner import MemoryPlan, make_plan
from lockstep.ranks.preflight.post_load import check_after_load
from lockstep.ranks.preflight.runtime_overhead import runtime_parts
from lockstep.ranks.replicas import attention_groups
from lockstep.ranks.startup import devices, gpu_host
from lockstep.ranks.startup.consensus import Consensus
from lockstep.ranks.startup.download import Wanted, fetch_shards
from lockstep.ranks.startup.expert_profile import read_profile
from lockstep.ranks.startup.model_builder import ModelBuilder
from lockstep.ranks.startup.same_checkpoint import require_same_checkpoint
from lockstep.ranks.step import Executor
from lockstep.ranks.tracing.flight_recorder import FlightRecorder
from lockstep.ranks.tracing.progress import RankState
from lockstep.scheduler.commands import WeightSource
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.speculation.ngram import NgramProposer

log = structlog.get_logger()

# The version of what ranks send each other. Raise it with any change to the step's collectives
# or to what they carry.
PROTOCOL = 13
# The monitors can tell which rank is at fault and a transport cannot. So a transport's timeout
# is this much longer than theirs.
TRANSPORT_GRACE_SECONDS = 5

OpenCheckpoint = Callable[[Path, Aliases], Checkpoint]


class Startup:
    """Every rank calls `read_config`, then `load` or with a record `resume`, and then `finish`."""

    def __init__(
        self,
        options: Options,
        rank_info: RankInfo | None = None,
        group: Group | None = None,
        recorder: FlightRecorder | None = None,
        on_mismatch: Callable[[int], None] = lambda step: None,
    ) -> None:
        """Without `rank_info` and `group`, this is the only rank."""
        self.options = options
        self.rank_info = rank_info or RankInfo()
        self._recorder = recorder or FlightRecorder()
        self.group = group or Group(on_collective=self._recorder.collective)
        self.consensus = Consensus(self.group, logs_errors=self.rank_info.local_rank == 0)
        self._on_mismatch = on_mismatch
        self._recorder.set_state(RankState.LOADING)

    def read_config(self, front_end_holds: int = 0, record: ModelRecord | None = None) -> Path:
        """Make the checks that need no weights, and return the model's folder.

        `front_end_holds` is the memory of a front end that is running on this host already. With
        the `record` of earlier ranks, no config is read from a file.
        """
        consensus = self.consensus
        consensus.require_equal({"protocol version": PROTOCOL})
        consensus.require_equal(self.options.shared())
        device = consensus.run(self._choose_device)
        consensus.run(partial(self._divide_ranks, device, is_first_start=record is None))
        self._nccl_bytes = None
        if device.type == "cuda" and self.group.world_size > 1:
            self._recorder.set_state(RankState.CONNECTING)
            # A process's NCCL has one interface, and a trainer may be on another host.
            on_loopback = self.rank_info.one_host and not self.options.enable_weight_updates
            self._nccl_bytes = gpu_host.connect_gpus(self.group, device, on_loopback)
            self._recorder.set_state(RankState.LOADING)
        consensus.run(partial(self._resolve_options, device, record))
        configs = [found and found.files.configs for found in (self._model, self._draft)]
        consensus.require_equal({"checkpoint's config": digest(configs)})
        # Memory is measured now, when every rank has its imports.
        front_end_needs = max(FRONT_END_BYTES - front_end_holds, 0)
        mine = consensus.run(partial(self._measure_memory, front_end_needs))
        self._memories = tuple(
            msgspec.msgpack.decode(message, type=AvailableMemory)
            for message in self.group.all_gather_bytes(msgspec.msgpack.encode(mine))
        )
        # Weights that cannot fit are refused before they are downloaded.
        if record is None:
            builder = self.builder
            consensus.run(lambda: has_weights(builder.folder) or self._plan(builder.sizer()))
        return self.builder.folder

    def load(self, open_checkpoint: OpenCheckpoint = Checkpoint) -> Executor:
        """Fetch the weights, plan memory, load the model, and run one step."""
        consensus, options, builder = self.consensus, self.options, self.builder
        # The profile decides which experts a rank holds, and so which shards its host needs.
        if path := options.expert_profile:
            builder.expert_loads = loads = consensus.run(partial(self._read_expert_profile, path))
            consensus.require_equal({"expert profile": zlib.crc32(msgspec.msgpack.encode(loads))})
        wanted = consensus.run(self._wanted_shards)
        fetch_shards(wanted, options.download_dir, self.rank_info, self.group, consensus)

        aliases = FAMILIES[builder.config.model_type].aliases
        checkpoint = consensus.run(partial(open_checkpoint, builder.folder, aliases))
        ops = consensus.run(builder.new_kernels)
        consensus.run(partial(self._check_drills, ops.checks_rows))
        self._require_same("checkpoint", self._model, checkpoint)
        consensus.require_equal({f"kernels (see {MAX_ISA_VARIABLE})": ops.variant})
        self._variant = ops.variant
        if draft := self._draft:
            self._require_same(
                "draft model", draft, consensus.run(partial(Checkpoint, draft.folder))
            )
        sizer = consensus.run(partial(builder.sizer().checked_against, checkpoint))
        self._use_plan(consensus.run(partial(self._plan, sizer)))

        decoder = self._load_weights(checkpoint, ops)
        self.weights = builder.identify(checkpoint, WeightSource(), consensus)
        self.stamps = checkpoint.stamps()
        consensus.run(partial(builder.allocate_pools, decoder, self.plan.sizes))
        executor = self._make_executor(ops)
        executor.attach(*builder.make_runner(decoder, self.plan.sizes))
        builder.warm_up(executor, self.plan.sizes, 0, consensus)
        self._recorder.set_state(RankState.LOADING)  # The front end may still be loading.
        decoder.expert_load.zero_()
        self._log_ready(ops)
        return executor

    def resume(self, record: ModelRecord) -> Executor:
        """Take the place of earlier ranks, as if asleep. The front end then has weights loaded."""
        consensus, builder = self.consensus, self.builder
        ops = consensus.run(builder.new_kernels)
        consensus.run(partial(_check_same_code, record, ops.variant))
        builder.expert_loads, self.stamps = record.expert_loads, {}
        # A host that replaces another may have yet to download.
        wanted = consensus.run(partial(self._wanted_shards, record))
        fetch_shards(wanted, self.options.download_dir, self.rank_info, self.group, consensus)
        sizer = builder.sizer(msgspec.msgpack.decode(record.stored, type=StoredTensors))
        self._use_plan(consensus.run(partial(self._plan, sizer)))
        executor = self._make_executor(ops)
        self._log_ready(ops)
        return executor

    def make_record(self, text: TextDigests) -> ModelRecord:
        """Return the record of what `load` has loaded."""
        dtype = str(self.builder.dtype).removeprefix("torch.")
        return ModelRecord(
            release=version("lockstep"),
            kernels=self._variant,
            options=msgspec.structs.replace(self.options, dtype=dtype),
            model=self._model.files,
            draft_model=self._draft.files if self._draft else None,
            expert_loads=self.builder.expert_loads,
            stored=msgspec.msgpack.encode(self.plan.sizes.inputs.sizer.stored),
            text=text,
            weights=self.weights,
        )

    def make_scheduler(self, sentence_end_tokens: frozenset[int] | None = None) -> Scheduler:
        inputs = self.plan.sizes.inputs
        new_proposer = (
            partial(NgramProposer, inputs.max_drafts)
            if inputs.speculative_method == "lookup"
            else None
        )
        config = replace(self.scheduler_config, graph_sizes=self._graph_sizes)
        return Scheduler(config, new_proposer, sentence_end_tokens)

    def finish(self) -> None:
        """End start-up. From here on, the step timeout applies."""
        self.group.set_timeout(self.options.step_timeout + TRANSPORT_GRACE_SECONDS)
        self._recorder.set_state(RankState.SERVING)

    def _check_drills(self, checks_rows: bool = True) -> None:
        if error := validate_drills(self.options, self.group.world_size, checks_rows):
            raise ModelError(error)

    def _choose_device(self) -> torch.device:
        self._check_drills()
        device = devices.choose_device(self.options.device, self.rank_info)
        devices.log_location(device)
        if device.type == "cuda":
            gpu_host.try_kernels(device, self.options.kernels)
        return device

    def _divide_ranks(self, device: torch.device, is_first_start: bool) -> None:
        """Once a device has been left out, the replicas that were asked for may not divide them."""
        options, group = self.options, self.group
        if is_first_start:
            devices.check_layout(options, group.world_size)
        back_end, _ = resolve_back_end(options.kernels, device)
        groups = attention_groups(options, group.world_size, back_end)
        group.divide(groups.num_groups, groups.replicas)

    def _resolve_options(self, device: torch.device, record: ModelRecord | None) -> None:
        options, world_size = self.options, self.group.world_size
        model, draft = (record.model, record.draft_model) if record else (None, None)
        self._model = devices.find_model(
            options.model, options.revision, options.download_dir, model
        )
        folder, files = self._model
        config = devices.checked_config(folder, options, world_size, files.configs)
        self._draft = devices.find_draft_model(options, draft)
        self.builder = ModelBuilder(
            options,
            self.rank_info,
            self.group,
            self._recorder,
            folder,
            config,
            devices.build_options(options, config, self._draft),
            device,
            choose_dtype(options.dtype, config),
            devices.threads(options, self.rank_info.local_world_size),
        )

    def _measure_memory(self, front_end_bytes: int = 0) -> AvailableMemory:
        rank_info = self.rank_info
        on_rank_0s_host = rank_info.rank == rank_info.local_rank
        reserved = front_end_bytes if on_rank_0s_host else 0
        return measure_memory(
            self.builder.device,
            rank_info.local_world_size,
            self.builder.threads,
            reserved,
            communicator=self._nccl_bytes,
        )

    def _plan(self, sizer: ModelSizer) -> MemoryPlan:
        plan = make_plan(PlanInputs(sizer, self.options, self._memories))
        if not plan.fits:
            raise ModelError(report.refusal(plan))
        return plan

    def _wanted_shards(self, record: ModelRecord | None = None) -> list[Wanted]:
        """List the shards that this rank needs: of the model, and then of any draft model.

        With a `record`, list only those that are from the hub and still in use.
        """
        options, builder, wanted = self.options, self.builder, []
        folder, build = builder.folder, builder.build_options
        is_updated = record and (record.weights.folder or record.weights.updates)
        if not record or (record.model.commit and not is_updated):
            shards = all_shards(folder)
            if len(shards) > 1 and not has_weights(folder):
                rank, world_size = self.group.rank, self.group.world_size
                shards = shards_read(
                    folder, builder.config, build, rank, world_size, builder.expert_loads
                )
            wanted.append(Wanted(options.model, folder, shards))
        if (draft := self._draft) and options.draft_model and (draft.files.commit or not record):
            wanted.append(Wanted(options.draft_model, draft.folder, all_shards(draft.folder)))
        return wanted

    def _require_same(self, what: str, found: devices.FoundModel, checkpoint: Checkpoint) -> None:
        require_same_checkpoint(what, checkpoint, found.files.commit, self.group, self.consensus)

    def _read_expert_profile(self, path: str) -> list[list[int]]:
        model = self.builder.sizer()()
        try:
            return read_profile(path, model.moe_layers, model.num_experts)
        except ValueError as error:
            raise ModelError(str(error)) from None

    def _load_weights(self, checkpoint: Checkpoint, ops: Kernels) -> Decoder:
        builder, progress = self.builder, self.rank_info.local_rank == 0
        before = allocated_bytes(builder.device)
        decoder = self.consensus.run(partial(builder.load, checkpoint, ops, progress))

        def check() -> None:
            loaded = allocated_bytes(builder.device) - before
            check_after_load(self.plan, self.group.rank, loaded, self._measure_memory())

        self.consensus.run(check)
        return decoder

    def _make_executor(self, ops: Kernels) -> Executor:
        self._graph_sizes = self.builder.graph_sizes(ops, self.plan.sizes)
        shared_memory = self.options.shared_memory and self.rank_info.one_host
        self._recorder.set_state(RankState.CONNECTING)
        upgrade_transports(self.group, shared_memory)
        return Executor(self.group, self._recorder, self._on_mismatch)

    def _use_plan(self, plan: MemoryPlan) -> None:
        self.plan, self.scheduler_config = plan, plan.sizes.scheduler_config()
        rank = self.group.rank
        breakdown = plan.breakdown(rank)
        log.info(
            "memory plan",
            **breakdown._asdict(),
            total=breakdown.total,
            budget=plan.sizes.inputs.budget(rank),
            runtime_parts=runtime_parts(plan.sizes, rank),
        )
        if rank == 0:
            for note in report.notes(plan):
                log.info(note)
            for warning in report.warnings(plan):
                log.warning(warning)

    def _log_ready(self, ops: Kernels) -> None:
        config, transport = self.scheduler_config, self.group.tensors
        log.info(
            "rank ready",
            device=str(self.builder.device),
            kernels=ops.variant,
            dtype=str(ops.dtype).removeprefix("torch."),
            threads=self.builder.threads,
            transport=transport.name if transport else None,
            graphs=self.builder.uses_graphs(ops),
            runs_ahead=config.runs_ahead,
            speculative=self.plan.sizes.inputs.speculative_method,
            max_batch_size=config.max_batch_size,
            max_seq_len=config.max_seq_len,
            kv_blocks=config.num_blocks,
            attention_group=self.group.own_group,
        )


def _check_same_code(record: ModelRecord, variant: str) -> None:
    first, now = (record.release, record.kernels), (version("lockstep"), variant)
    if first != now:
        raise ModelError(
            "The server began as Lockstep {} on the kernels {}, and this rank is {} on {}, so open "
            "answers could change. Start the whole server again.".format(*first, *now)
        )
