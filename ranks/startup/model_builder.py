"""The stages from a checkpoint to a model that runs steps, at start-up and for new weights."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
import torch

from lockstep.collectives.group import Group
from lockstep.collectives.rank_info import RankInfo
from lockstep.model.config import ModelConfig
from lockstep.model.decoder import Decoder
from lockstep.model.errors import ModelError
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.selector import choose_kernels, resolve_back_end
from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.checkpoint import Checkpoint
from lockstep.model.loading.contents import BlockHashes
from lockstep.model.loading.dry_run import ModelSizer, StoredTensors, is_drafters
from lockstep.model.loading.loader import Loader
from lockstep.model.loading.meta import MetaCheckpoint, SizeCounter
from lockstep.ranks.crosscheck.drills import Drills
from lockstep.ranks.model_record import digest
from lockstep.ranks.options import Options
from lockstep.ranks.preflight.breakdown import breakdown_of
from lockstep.ranks.preflight.pool_sizes import PoolSizes
from lockstep.ranks.preflight.runtime_overhead import gpu_step_bytes
from lockstep.ranks.runner.cuda_graphs import CudaGraphRunner, captured_sizes
from lockstep.ranks.runner.model_runner import ModelRunner
from lockstep.ranks.startup.consensus import Consensus
from lockstep.ranks.step import Executor
from lockstep.ranks.tracing.flight_recorder import FlightRecorder
from lockstep.ranks.tracing.progress import RankState
from lockstep.scheduler.commands import WeightSource
from lockstep.scheduler.plan_builder import PlanBuilder
from lockstep.scheduler.request import SamplingParams
from lockstep.scheduler.step_plan import SAMPLES, SlotStart, StepPlan, StepResults


@dataclass
class ModelBuilder:
    """Holds what the options have been resolved to, and no weights."""

    options: Options
    rank_info: RankInfo
    group: Group
    recorder: FlightRecorder
    folder: Path
    config: ModelConfig
    build_options: BuildOptions
    device: torch.device
    dtype: torch.dtype
    threads: int
    expert_loads: list[list[int]] = field(default_factory=list)  # From an expert profile.

    def sizer(self, stored: StoredTensors | None = None) -> ModelSizer:
        """Without what a checkpoint has `stored`, it goes by the config alone."""
        kernels, _ = resolve_back_end(self.options.kernels, self.device)
        return ModelSizer(self.folder, self.config, kernels, self.dtype, self.build_options, stored)

    def new_kernels(self) -> Kernels:
        """The weights and pools that they allocate are freed with them."""
        return choose_kernels(self.options.kernels, self.device, self.dtype, self.threads)

    def check_values(self, checkpoint: Checkpoint) -> None:
        """Read and check this rank's weights as `load` does, but keep none of them."""
        loader = self._loader(checkpoint, SizeCounter(self.dtype, 1, read_every_expert=True))
        self.build_options.build(loader, lambda folder: MetaCheckpoint(None, lambda name: False))

    def load(self, checkpoint: Checkpoint, ops: Kernels, progress: bool = False) -> Decoder:
        open_draft = partial(Checkpoint, on_progress=self.recorder.worked)
        return self.build_options.build(self._loader(checkpoint, ops, progress), open_draft)

    def identify(
        self, checkpoint: Checkpoint, source: WeightSource, consensus: Consensus
    ) -> WeightSource:
        """Return `source` with the contents that all ranks have read. All call this together."""
        consensus.run(checkpoint.check_unchanged)
        by_rank = self.group.all_gather_bytes(checkpoint.hashes.encode())
        contents = consensus.run(lambda: BlockHashes.combine(by_rank))
        own = {name: each for name, each in contents.items() if not is_drafters(name, self.config)}
        return msgspec.structs.replace(source, contents=contents, digest=digest(own))

    def allocate_pools(self, decoder: Decoder, sizes: PoolSizes) -> None:
        own = decoder.footprint()
        decoder.stack.ops.reserve(sizes.arena(self.group.rank, own) | sizes.recurrent_scratch(own))
        decoder.allocate(sizes.pools())
        decoder.start_checks(sizes.token_budget)
        if self.options.enable_return_routed_experts:
            rows = sizes.inputs.num_groups * sizes.token_budget
            decoder.keep_routing(rows, sizes.inputs.model.footprint.top_k)

    def uses_graphs(self, ops: Kernels) -> bool:
        return ops.capturable and not self.options.enforce_eager

    def graph_sizes(self, ops: Kernels, sizes: PoolSizes) -> tuple[int, ...]:
        """Return the numbers of rows that `make_runner` captures."""
        captured = captured_sizes(sizes.scheduler_config(), sizes.inputs.max_drafts)
        return tuple(captured) if self.uses_graphs(ops) else ()

    def make_runner(
        self, decoder: Decoder, sizes: PoolSizes, eager: bool = False
    ) -> tuple[ModelRunner, Drills]:
        """Capture any CUDA graphs. All ranks call this together."""
        options, group, config = self.options, self.group, sizes.scheduler_config()
        own_drills = [drill for drill in options.drill if drill.rank == group.rank]
        drills = Drills(own_drills, decoder, config.block_size)
        if eager or not self.uses_graphs(decoder.stack.ops):
            return ModelRunner(group, decoder, config), drills
        self.recorder.set_state(RankState.CAPTURING)
        return CudaGraphRunner(group, decoder, config, sizes.inputs.max_drafts), drills

    def warm_up(
        self, executor: Executor, sizes: PoolSizes, step: int, consensus: Consensus
    ) -> None:
        """Run a step of one token in each attention group, to show that the ranks agree.

        It uses the whole sampler, and records any known answers that are still missing. If there
        will be routed returns, one more step has the device load their kernels.
        """
        self.recorder.set_state(RankState.WARMING_UP)
        config = executor.runner.scheduler_config
        for routed in (True, False) if config.min_routed_rows else (False,):
            plan = _warm_up_plan(sizes, step, routed)
            results = executor.step(plan if self.group.rank == 0 else None)
            consensus.run(partial(_check_warm_up, plan, results))
        if self.device.type == "cuda":
            consensus.run(partial(self._reserve_step_memory, sizes))

    def _reserve_step_memory(self, sizes: PoolSizes) -> None:
        """Leave torch's allocator one free block, from which it cuts all of a step's tensors.

        Otherwise steps of many sizes leave it blocks that fit no later one, beyond the plan.
        """
        torch.cuda.empty_cache()
        planned = breakdown_of(sizes, self.group.rank)
        size = planned.arena + planned.gdn_scratch + gpu_step_bytes(sizes)
        torch.empty(size, dtype=torch.uint8, device=self.device)

    def _loader(
        self, checkpoint: Checkpoint, ops: Kernels, progress: bool = False
    ) -> Loader[ModelConfig]:
        return Loader(checkpoint, self.config, ops, self.group, progress, iter(self.expert_loads))


def _warm_up_plan(sizes: PoolSizes, step: int, routed_return: bool) -> StepPlan:
    config = sizes.scheduler_config()
    builder = PlanBuilder(config.max_batch_size, config.num_groups, config.block_size)
    params = SamplingParams(1.0, presence_penalty=1.0, logprobs=0)
    start = SlotStart("warm-up", sizes.state_layout.zero_state, params)
    for slot in range(0, config.total_slots, config.max_batch_size):
        builder.start_slot(slot, start, admission=0, position=0)
        builder.send_blocks(slot, [0])
        builder.add_chunk(slot, [0], SAMPLES, config.max_proposed, flags=0)
    return builder.build(step, routed_return=routed_return)


def _check_warm_up(plan: StepPlan, results: StepResults) -> None:
    for failure in results.failures.values():
        if not plan.may_have_overflowed(failure):
            raise ModelError(f"The warm-up step failed with {failure.code}: {failure.message}")
