"""Pauses the server, puts it to sleep, and gives the ranks the weights that they should have."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Literal

import structlog
from msgspec.structs import replace

from lockstep.frontend.engine_client import EngineClient, RanksLost
from lockstep.frontend.errors import ApiError
from lockstep.frontend.state import Gate, WakeTag
from lockstep.ranks.leader.protocol import Control
from lockstep.ranks.model_record import ModelRecord
from lockstep.scheduler.commands import (
    Command,
    CommandResult,
    DropWeights,
    JoinTrainer,
    LoadWeights,
    ReceiveTensors,
    RemoveStaged,
    TensorSpec,
    WeightSource,
)
from lockstep.scheduler.request import ErrorCode, Failure

log = structlog.get_logger()

PauseMode = Literal["abort", "wait", "keep"]
POLL_SECONDS = 0.02


class Controller:
    """Its public methods run one at a time, and requests are held while they do."""

    def __init__(self, engine: EngineClient, updates_enabled: bool) -> None:
        self.num_updates = 0
        self._engine = engine
        self._state = engine.state
        self._updates_enabled = updates_enabled
        self._lock = asyncio.Lock()
        self._staged: list[str] | None = None  # Set between the start and the finish of an update.

    @property
    def _record(self) -> ModelRecord:
        assert self._engine.record
        return self._engine.record

    async def follow_ranks(self) -> None:
        """Whenever ranks have started, give them the right weights, and then let requests in."""
        engine = self._engine
        while True:
            first = (await engine.loaded.get()).record
            with suppress(RanksLost):
                if first and not engine.record:
                    engine.serve(first, "0" if self._updates_enabled else None)
                elif not self._state.has_dropped:
                    command = LoadWeights(self._record.weights)
                    self._note_restored(await engine.control(Control(command)))
                engine.note_ready()

    async def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        async with self._exclusive():
            await self._stop_requests(mode, Control(reset_prefix_cache=clear_cache))
            self._state.set_paused(True)

    async def resume(self) -> None:
        async with self._exclusive():
            self._state.set_paused(False)

    async def reset_prefix_cache(self) -> None:
        async with self._exclusive():
            await self._send(Control(reset_prefix_cache=True))

    async def sleep(self, level: int, mode: PauseMode) -> None:
        """Level 0 only stops scheduling. Any other also frees the weights and the caches."""
        async with self._exclusive():
            await self._stop_requests(mode, Control(DropWeights() if level else None))
            self._state.sleep(level)

    async def wake_up(self, tags: Iterable[WakeTag]) -> None:
        """Nothing stays loaded until the last tag wakes."""
        async with self._exclusive():
            must_load = self._state.has_dropped and not self._state.still_asleep(tags)
            if must_load and (error := (await self._run(LoadWeights(self._record.weights))).error):
                raise ApiError(f"Cannot wake up: {error} Send weights, and try again.", 409)
            self._state.wake(tags)

    async def update_from_folder(self, folder: str, version: str | None) -> None:
        async with self._exclusive(), self._removing_staged():
            await self._switch_to(WeightSource(folder), [], version)

    async def join_trainer(self, command: JoinTrainer) -> None:
        async with self._exclusive():
            _check(await self._run(command))

    async def start_update(self) -> None:
        """Stage the tensors that follow until `finish_update`. Any earlier ones are given up."""
        async with self._exclusive():
            self._staged = []

    async def receive_tensors(self, tensors: list[TensorSpec], version: str | None) -> None:
        """Outside a started update, the tensors are a whole update."""
        async with self._exclusive(), self._removing_staged():
            file = _new_file_name()
            if self._staged is not None:
                self._staged.append(file)  # If it does not arrive, the update cannot finish.
            _check(await self._run(ReceiveTensors(file, tensors)))
            if self._staged is None:
                await self._apply([file], version)

    async def new_staging_file(self) -> Path:
        """Name a file that a program on this host may write, once earlier updates have ended."""
        async with self._lock:
            return Path(self._engine.limits.staging_folder, _new_file_name())

    async def update_from_staged(self, file: str, version: str | None) -> None:
        async with self._exclusive(), self._removing_staged():
            await self._apply([file], version)

    async def finish_update(self, version: str | None) -> None:
        async with self._exclusive(), self._removing_staged():
            staged, self._staged = self._staged, None
            if not staged:
                raise ApiError("No update has been started, or it has no tensors.", 409)
            await self._apply(staged, version)

    async def set_version(self, version: str) -> None:
        async with self._exclusive():
            self._engine.name_weights(version)

    @asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[None]:
        async with self._lock:
            self._state.set_control_gate(Gate.CLOSED)
            try:
                yield
            finally:
                self._state.set_control_gate(None)
                self._engine.send_due()

    @asynccontextmanager
    async def _removing_staged(self) -> AsyncIterator[None]:
        """However the block ends, delete the staged files that are no longer of use."""
        try:
            yield
        finally:
            if self._state.is_ready:
                keep = [*self._record.weights.updates, *(self._staged or ())]
                with suppress(RanksLost):
                    await self._run(RemoveStaged(keep))

    async def _stop_requests(self, mode: PauseMode, control: Control) -> None:
        engine = self._engine
        if mode == "wait" and not self._state.is_stopped:
            self._state.set_control_gate(Gate.FINISHING)
            engine.send_due()
            while engine.has_unfinished_requests:
                await asyncio.sleep(POLL_SECONDS)
            self._state.set_control_gate(Gate.CLOSED)
        await self._send(control)
        if mode == "abort":
            engine.end_all(None)

    async def _apply(self, files: list[str], version: str | None) -> None:
        base = self._record.weights
        await self._switch_to(replace(base, updates=base.updates + files), files, version)

    async def _switch_to(self, source: WeightSource, added: list[str], version: str | None) -> None:
        result = await self._run(LoadWeights(source, added, trial=self._state.has_dropped))
        if result.source:
            self.num_updates += 1
            record = replace(self._record, weights=result.source)
            self._engine.serve(record, str(self.num_updates) if version is None else version)
            log.info("weights updated", updates=self.num_updates)
            return
        log.error("a weight update failed", weights_dropped=not result.has_weights)
        if not (result.has_weights or self._state.has_dropped or self._state.no_weights):
            self._note_restored(await self._run(LoadWeights(self._record.weights)))
            if self._state.no_weights:
                message = f"The update failed, and the old weights are lost too: {result.error}"
                raise ApiError(message, 503, ErrorCode.UNAVAILABLE.value)
        raise ApiError(f"The weights were not changed: {result.error}", code="invalid_weights")

    def _note_restored(self, result: CommandResult) -> None:
        """If the right weights could not be loaded again, serve with no others."""
        engine = self._engine
        if not result.error:
            self._state.set_no_weights(None)
            return
        message = f"The server has lost its weights: {result.error}"
        log.critical(message)
        self._state.set_no_weights(failure := Failure(ErrorCode.UNAVAILABLE, message))
        engine.end_all(failure)
        if not self._updates_enabled:  # Nothing could bring any.
            engine.shut_down(1)

    async def _run(self, command: Command) -> CommandResult:
        await self._wait_for_ranks()
        return await self._engine.control(Control(command))

    async def _send(self, control: Control) -> None:
        """Carry out a message that cannot fail. If the ranks go meanwhile, the next ones get it."""
        while True:
            await self._wait_for_ranks()
            with suppress(RanksLost):
                await self._engine.control(control)
                return

    async def _wait_for_ranks(self) -> None:
        if not await self._state.until_ready():
            self._state.check_available()


def _new_file_name() -> str:
    return f"{uuid.uuid4().hex}.safetensors"


def _check(result: CommandResult) -> None:
    if result.error:
        raise ApiError(result.error, code="weight_transfer_failed")
