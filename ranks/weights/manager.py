"""Runs the plan's commands on one rank.

There is never room for two sets of weights. So the old ones are dropped, and the new ones loaded as
at start-up. Their names, shapes and types are checked before that. Their values are checked as they
load, and the front end has the old ones loaded again if that fails. Where the old files have gone,
the values are also checked first, which reads them twice.
"""

import contextlib
import ctypes
import dataclasses
import gc
import hashlib
from functools import partial
from pathlib import Path

import torch

from lockstep.collectives.rendezvous import START_TIMEOUT
from lockstep.model.errors import ModelError
from lockstep.model.families import FAMILIES
from lockstep.model.loading import hub
from lockstep.model.loading.checkpoint import Checkpoint, all_shards
from lockstep.model.loading.config import read_config
from lockstep.model.loading.loader import EMBEDDING, LM_HEAD
from lockstep.ranks.startup.consensus import Consensus, StartupError
from lockstep.ranks.startup.same_checkpoint import require_same_checkpoint
from lockstep.ranks.startup.startup import Startup
from lockstep.ranks.step import Executor
from lockstep.ranks.tracing.progress import RankState
from lockstep.ranks.weights.receiver import TensorReceiver
from lockstep.scheduler.commands import (
    Command,
    CommandResult,
    DropWeights,
    JoinTrainer,
    LoadWeights,
    ReceiveTensors,
    RemoveStaged,
    WeightSource,
)

# A trainer's copy of config.json may differ in these, which change nothing in a running server.
FREE_CONFIG_FIELDS = ("dtype", "announces_mtp", "max_position_embeddings")
# The memory plan holds for any checkpoint that has the same values of these.
PLANNED_SIZES = ("footprint", "replicated_bytes", "lm_head_row_bytes", "expert_bytes")


class WeightManager:
    """All ranks make one together, after `Startup.load`. It takes over `Executor.run_command`."""

    def __init__(self, startup: Startup, executor: Executor, staging_folder: str) -> None:
        """The ranks of a host all use the `staging_folder` of its first, which need not exist."""
        self._startup = startup
        self._builder = builder = startup.builder
        self._executor = executor
        self._sizes = startup.plan.sizes
        self._consensus = Consensus(builder.group, logs_errors=False)
        self._expert_load = executor.runner.decoder.expert_load
        folders = builder.group.all_gather_bytes(staging_folder.encode())
        rank_info = builder.rank_info
        self._staging = Path(folders[rank_info.rank - rank_info.local_rank].decode())
        self._receiver = TensorReceiver(
            rank_info, builder.device, self._sizes.transfer_bytes, builder.options.step_timeout
        )
        self.first_source = self._loaded = WeightSource(stamp=self._stamp(None))
        executor.run_command = self._run

    def _run(self, command: Command, step: int) -> CommandResult:
        """As in start-up, the step timeout does not apply, and a failure is every rank's."""
        self._executor.timer.enter("command")
        self._builder.recorder.set_state(RankState.LOADING)
        self._builder.group.set_timeout(START_TIMEOUT)
        error, source = "", None
        try:
            source = self._dispatch(command, step)
        except StartupError as failure:
            error = str(failure)
        if not self._executor.has_model:
            _give_back_memory()
        self._startup.finish()
        return CommandResult(error, self._executor.has_model, source)

    def _dispatch(self, command: Command, step: int) -> WeightSource | None:
        match command:
            case LoadWeights():
                checkpoint, source = self._open(command.source)
                if command.check_only or self._is_irreplaceable():
                    self._consensus.run(partial(self._builder.check_values, checkpoint))
                if not command.check_only:
                    self._replace(checkpoint, source, step)
                return source
            case DropWeights():
                self._drop()
            case JoinTrainer():
                with self._receiver.leaving_on_error():
                    self._consensus.run(partial(self._receiver.join, command))
            case ReceiveTensors():
                path = self._staging / command.file
                with self._receiver.leaving_on_error():
                    self._consensus.run(partial(self._receiver.receive, command.tensors, path))
            case RemoveStaged():
                self._consensus.run(partial(self._remove_staged, command.keep))
        return None

    def _open(self, source: WeightSource) -> tuple[Checkpoint, WeightSource]:
        """Check all but the values. Also returns the source as it is to be kept."""
        builder, consensus = self._builder, self._consensus
        stamp = consensus.run(partial(self._unchanged_stamp, source))
        checkpoint = consensus.run(partial(self._open_folder, source.folder))
        require_same_checkpoint("the weights", checkpoint, None, builder.group, consensus)

        def check() -> None:
            tied = (EMBEDDING, LM_HEAD) if builder.config.tie_word_embeddings else ()
            for file in source.updates:
                checkpoint.overlay(self._staging / file, tied)
            self._check_sizes(checkpoint)

        consensus.run(check)
        used = checkpoint.used_shards
        updates = [file for file in source.updates if str(self._staging / file) in used]
        return checkpoint, WeightSource(source.folder, updates, stamp)

    def _open_folder(self, name: str | None) -> Checkpoint:
        builder, folder = self._builder, self._folder(name)
        if not folder.is_dir():
            raise ModelError(f"{folder} is not a folder on every host.")
        if name is not None and (folder / "config.json").exists():
            new = read_config(folder, builder.group.world_size, builder.options.hf_overrides)
            for field in dataclasses.fields(builder.config):  # `model_type` is the first.
                ours, theirs = (getattr(config, field.name) for config in (builder.config, new))
                if ours != theirs and field.name not in FREE_CONFIG_FIELDS:
                    raise ModelError(
                        f"{folder} holds another model: its {field.name} is {theirs!r:.80}, and "
                        f"the served model's is {ours!r:.80}."
                    )
        return Checkpoint(folder, FAMILIES[builder.config.model_type].aliases)

    def _check_sizes(self, checkpoint: Checkpoint) -> None:
        planned, found = self._sizes.inputs.model, self._builder.size(checkpoint)
        if planned.has_drafter != found.has_drafter:
            raise ModelError(
                "Only one of the new weights and the served ones has an MTP module. To leave it "
                "out of both, start the server with --speculative lookup."
            )
        if any(getattr(planned, name) != getattr(found, name) for name in PLANNED_SIZES):
            raise ModelError(
                "The new weights are not quantised as the served ones are, so the memory plan "
                "does not hold for them."
            )

    def _is_irreplaceable(self) -> bool:
        """Return whether the ranks have weights that they could not load again."""
        is_intact = False
        with contextlib.suppress(ModelError, OSError):
            is_intact = self._stamp(self._loaded.folder) == self._loaded.stamp
        on_rank_0 = self._builder.group.broadcast(b"intact" if is_intact else b"")
        return self._executor.has_model and not on_rank_0

    def _replace(self, checkpoint: Checkpoint, source: WeightSource, step: int) -> None:
        """Load the checkpoint. If that fails anywhere, no rank has a model afterwards."""
        builder, consensus, executor = self._builder, self._consensus, self._executor
        self._drop()
        decoder = consensus.run(lambda: builder.load(checkpoint, builder.new_kernels()))
        consensus.run(partial(self._unchanged_stamp, source))  # Or it could be a mixture.
        consensus.run(partial(builder.allocate_pools, decoder, self._sizes))
        executor.attach(*builder.make_runner(decoder, self._sizes))
        try:
            builder.warm_up(executor, self._sizes, step, consensus)
        except StartupError:
            executor.detach()
            raise
        self._expert_load = decoder.expert_load.copy_(self._expert_load)
        self._loaded = source

    def _drop(self) -> None:
        if self._executor.has_model:
            self._executor.detach()
            _give_back_memory()

    def _remove_staged(self, keep: list[str]) -> None:
        if self._builder.rank_info.local_rank == 0:
            for path in self._staging.glob("*"):
                if path.name not in keep:
                    path.unlink()

    def _folder(self, name: str | None) -> Path:
        return self._builder.folder if name is None else Path(name).expanduser()

    def _unchanged_stamp(self, source: WeightSource) -> str:
        """Only rank 0 compares stamps. The other hosts' files are compared with its files."""
        stamp = self._stamp(source.folder)
        if self._builder.group.rank == 0 and source.stamp not in ("", stamp):
            folder = self._folder(source.folder)
            raise ModelError(f"The weights in {folder} were changed or removed while in use.")
        return stamp

    def _stamp(self, name: str | None) -> str:
        folder = self._folder(name)
        if name is None and not hub.is_folder(self._builder.options.model):
            return hub.commit_of(folder)
        paths = [folder / shard for shard in all_shards(folder)]
        files = [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]
        return hashlib.sha256(repr(files).encode()).hexdigest()[:16]


def _give_back_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)
