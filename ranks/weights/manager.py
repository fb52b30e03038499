"""Runs the plan's commands on one rank.

There is never room for two sets of weights. So the old ones are dropped, and the new ones loaded as
at start-up. Their names, shapes and types are checked before that. Their values are checked as they
load, and the front end has the old ones loaded again if that fails. Where the old files have gone,
the values are also checked first, which reads them twice. Weights that the ranks have had before
must have the same contents again.
"""

import ctypes
import dataclasses
import gc
import os
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from lockstep.collectives.rendezvous import START_TIMEOUT
from lockstep.model.errors import ModelError
from lockstep.model.families import FAMILIES
from lockstep.model.loading.checkpoint import Checkpoint, FileStamp, OverlaysOnly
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
PLANNED_SIZES = ("footprint", "dense_bytes", "lm_head_row_bytes", "expert_bytes")


class WeightManager:
    """All ranks make one together, at the end of start-up."""

    def __init__(self, startup: Startup, executor: Executor, staging_folder: str) -> None:
        """The ranks of a host all use the `staging_folder` of its first, which need not exist."""
        self._startup = startup
        self._builder = builder = startup.builder
        self._executor = executor
        self._sizes = startup.plan.sizes
        self._consensus = Consensus(builder.group, logs_errors=False, survives_bugs=True)
        self._expert_load = executor.runner.decoder.expert_load if executor.loaded else None
        self._stamps = startup.stamps  # Of the files that the present weights came from.
        folders = builder.group.all_gather_bytes(staging_folder.encode())
        rank_info = builder.rank_info
        self._staging = Path(folders[rank_info.rank - rank_info.local_rank].decode())
        self._receiver = TensorReceiver(
            rank_info,
            builder.device,
            self._sizes.transfer_bytes,
            builder.options.step_timeout,
            builder.recorder.worked,
        )

    def run(self, command: Command, step: int) -> CommandResult:
        """A failure is every rank's. It may take any time while the monitors see progress."""
        self._executor.timer.enter("command")
        self._builder.recorder.set_state(RankState.UPDATING)
        self._builder.group.set_timeout(START_TIMEOUT)
        error, source = "", None
        try:
            source = self._dispatch(command, step)
        except StartupError as failure:
            error = str(failure)
        if not self._executor.loaded:
            _give_back_memory()
        self._startup.finish()
        return CommandResult(error, bool(self._executor.loaded), source)

    def _dispatch(self, command: Command, step: int) -> WeightSource | None:
        match command:
            case LoadWeights():
                checkpoint = self._open(command.source)
                if self._is_irreplaceable():
                    self._consensus.run(partial(self._builder.check_values, checkpoint))
                    self._identify(checkpoint, command)
                return self._replace(checkpoint, command, step)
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

    def _open(self, source: WeightSource) -> Checkpoint:
        """Check all but the values. Updates that hold every tensor need no folder."""
        builder, consensus = self._builder, self._consensus
        aliases, worked = FAMILIES[builder.config.model_type].aliases, builder.recorder.worked
        checkpoint: Checkpoint
        checkpoint = alone = OverlaysOnly(source.contents, aliases, worked)
        consensus.run(partial(self._overlay, alone, source.updates))
        if alone.missing or not source.contents:
            lacking = alone.missing if source.updates else []
            folder = consensus.run(partial(self._checked_folder, source.folder, lacking))
            checkpoint = consensus.run(partial(Checkpoint, folder, aliases, worked))
            require_same_checkpoint("the weights", checkpoint, None, builder.group, consensus)
            consensus.run(partial(self._overlay, checkpoint, source.updates))
        consensus.run(partial(self._check_sizes, checkpoint))
        return checkpoint

    def _overlay(self, checkpoint: Checkpoint, files: list[str]) -> None:
        tied = (EMBEDDING, LM_HEAD) if self._builder.config.tie_word_embeddings else ()
        for file in files:
            checkpoint.overlay(self._staging / file, tied)

    def _checked_folder(self, name: str | None, lacking: list[str]) -> Path:
        """`lacking` are the tensors for which updates count on the folder."""
        builder = self._builder
        folder = builder.folder if name is None else Path(os.path.expanduser(name))
        if not folder.is_dir():
            advice = ""
            if lacking:
                advice = f" Send every tensor: {len(lacking)} would be from there, as {lacking[0]}."
            raise ModelError(f"{folder} is not a folder on every host.{advice}")
        if name is not None and (folder / "config.json").is_file():
            new = read_config(folder, builder.group.world_size, builder.options.hf_overrides)
            for field in dataclasses.fields(builder.config):  # `model_type` is the first.
                ours, theirs = (getattr(config, field.name) for config in (builder.config, new))
                if ours != theirs and field.name not in FREE_CONFIG_FIELDS:
                    raise ModelError(
                        f"{folder} holds another model: its {field.name} is {theirs!r:.80}, and "
                        f"the served model's is {ours!r:.80}."
                    )
        return folder

    def _check_sizes(self, checkpoint: Checkpoint) -> None:
        planned = self._sizes.inputs.sizer()
        found = self._builder.sizer().checked_against(checkpoint)()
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
        is_intact = all(FileStamp.of(path) == stamp for path, stamp in self._stamps.items())
        by_rank = self._builder.group.all_gather_bytes(b"" if is_intact else b"changed")
        return bool(self._executor.loaded) and any(by_rank)

    def _identify(self, checkpoint: Checkpoint, command: LoadWeights) -> WeightSource:
        """Return the source of what has been read, if that is what the command expects."""
        expected = command.source.contents
        source = self._builder.identify(checkpoint, command.source, self._consensus)
        found = source.contents
        shards = {name: checkpoint.shard_of(name) for name in found}
        added = {str(self._staging / file) for file in command.added}

        def check() -> None:
            for name in {**found, **expected} if expected else ():
                if shards.get(name) not in added and found.get(name) != expected.get(name):
                    raise ModelError(
                        f"The weights were changed or removed while in use: {name} in "
                        f"{checkpoint.folder / shards.get(name, '')} is not what was loaded before."
                    )

        self._consensus.run(check)
        used = set(shards.values())
        return replace(
            source, updates=[f for f in source.updates if str(self._staging / f) in used]
        )

    def _replace(self, checkpoint: Checkpoint, command: LoadWeights, step: int) -> WeightSource:
        """Load the checkpoint. If that fails anywhere, no rank has a model afterwards."""
        builder, consensus, executor = self._builder, self._consensus, self._executor
        sizes = self._sizes.smallest() if command.trial else self._sizes
        self._drop()
        decoder = consensus.run(lambda: builder.load(checkpoint, builder.new_kernels()))
        source = self._identify(checkpoint, command)
        consensus.run(partial(builder.allocate_pools, decoder, sizes))
        executor.attach(*builder.make_runner(decoder, sizes, eager=command.trial))
        try:
            builder.warm_up(executor, sizes, step, consensus)
        except StartupError:
            executor.detach()
            raise
        if command.trial:
            executor.detach()
            return source
        decoder.expert_load[:] = 0 if self._expert_load is None else self._expert_load
        self._expert_load, self._stamps = decoder.expert_load, checkpoint.stamps()
        return source

    def _drop(self) -> None:
        if self._executor.loaded:
            self._executor.detach()
            _give_back_memory()

    def _remove_staged(self, keep: list[str]) -> None:
        if self._builder.rank_info.local_rank == 0:
            for path in self._staging.glob("*"):
                if path.name not in keep:
                    path.unlink()


def _give_back_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)
