"""The routes of `--enable-weight-updates`, with vLLM's names, parameters and replies."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta

from lockstep.frontend.control.controller import Controller, PauseMode
from lockstep.frontend.engine_client import EngineClient
from lockstep.frontend.errors import ApiError
from lockstep.frontend.protocol.options import Json, NonNegative, Parameters
from lockstep.frontend.state import WakeTag
from lockstep.scheduler.commands import JoinTrainer, TensorSpec

Name = Annotated[str, Meta(pattern=r"^[^\x00-\x1f]{1,4096}\Z")]
Version = Annotated[str, Meta(min_length=1, max_length=256)] | NonNegative
Shape = Annotated[list[Annotated[int, Meta(ge=1, lt=2**40)]], Meta(max_length=8)]


class NoParameters(Parameters):
    # These are vLLM's. Lockstep always does what either value allows.
    without_effect = frozenset(
        {"include_dp", "is_checkpoint_format", "reset_running_requests", "reset_external"}
    )


class Pause(Parameters):
    mode: PauseMode = "abort"
    clear_cache: bool = True
    wait_for_inflight_requests: bool = False  # vLLM's earlier way to say "wait".


class Sleep(Parameters):
    level: Annotated[int, Meta(ge=0, le=2)] = 1
    mode: PauseMode = "abort"


class WakeUp(Parameters):
    tags: list[WakeTag] | WakeTag = []


class TransferOptions(Parameters):
    without_effect = frozenset({"packed_buffer_size_bytes", "packed_num_buffers"})
    unsupported: ClassVar[Json] = {
        "packed": False,
        "nccl_unique_id_b64": None,
        "ipc_handles": None,
        "ipc_handles_pickled": None,
        "is_checkpoint_format": True,
    }


class InitInfo(TransferOptions):
    master_address: Name
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    world_size: Annotated[int, Meta(ge=2, le=2**16)]
    rank_offset: Annotated[int, Meta(ge=1, le=2**16)] = 1
    group_name: Name | None = None
    backend: Literal["gloo", "nccl"] | None = None


class InitTransfer(Parameters):
    init_info: InitInfo


class UpdateInfo(TransferOptions):
    names: Annotated[list[Name], Meta(min_length=1)]
    dtype_names: list[Name]
    shapes: list[Shape]


class Versioned(Parameters):
    weight_version: Version | None = None

    @property
    def version(self) -> str | None:
        return None if self.weight_version is None else str(self.weight_version)


class Update(Versioned):
    weight_dir: Name | None = None
    update_info: UpdateInfo | None = None


class Staged(Versioned, kw_only=True):
    file: Name


class NewVersion(Parameters):
    new_version: Version


class ControlRoute(NamedTuple):
    method: str
    body_type: type[Parameters]
    handle: Callable[[Any], Awaitable[Json]]


class ControlRoutes:
    """`table` has them by path. Parameters may stand in the query or in a JSON body."""

    def __init__(self, controller: Controller, engine: EngineClient) -> None:
        self._controller = controller
        self._engine = engine

        def state(key: str, read: Callable[[], object]) -> ControlRoute:
            async def handle(_: NoParameters) -> Json:
                return {key: read()}

            return ControlRoute("GET", NoParameters, handle)

        self.table = {
            "/pause": ControlRoute("POST", Pause, self._pause),
            "/resume": ControlRoute("POST", NoParameters, self._resume),
            "/sleep": ControlRoute("POST", Sleep, self._sleep),
            "/wake_up": ControlRoute("POST", WakeUp, self._wake_up),
            "/reset_prefix_cache": ControlRoute("POST", NoParameters, self._reset_prefix_cache),
            "/init_weight_transfer_engine": ControlRoute("POST", InitTransfer, self._init_transfer),
            "/start_weight_update": ControlRoute("POST", NoParameters, self._start_update),
            "/update_weights": ControlRoute("POST", Update, self._update),
            "/finish_weight_update": ControlRoute("POST", Versioned, self._finish_update),
            "/update_weight_version": ControlRoute("POST", NewVersion, self._set_version),
            "/is_paused": state("is_paused", lambda: engine.state.is_paused),
            "/is_sleeping": state("is_sleeping", lambda: bool(engine.state.asleep)),
            "/weight_info": state("weight_version", lambda: engine.served_by.weight_version),
            "/get_world_size": state("world_size", lambda: engine.limits.world_size),
        }
        # This is for `lockstep.LLM` alone, and has no path.
        self.load_staged = ControlRoute("POST", Staged, self._load_staged)

    async def _pause(self, body: Pause) -> Json:
        mode: PauseMode = "wait" if body.wait_for_inflight_requests else body.mode
        await self._controller.pause(mode, body.clear_cache)
        return {"status": "paused"}

    async def _resume(self, _: NoParameters) -> Json:
        await self._controller.resume()
        return {"status": "resumed"}

    async def _sleep(self, body: Sleep) -> Json:
        await self._controller.sleep(body.level, body.mode)
        return {"is_sleeping": True}

    async def _wake_up(self, body: WakeUp) -> Json:
        await self._controller.wake_up([body.tags] if isinstance(body.tags, str) else body.tags)
        return {"is_sleeping": bool(self._engine.state.asleep)}

    async def _reset_prefix_cache(self, _: NoParameters) -> Json:
        await self._controller.reset_prefix_cache()
        return {"success": True}

    async def _init_transfer(self, body: InitTransfer) -> Json:
        info, ranks = body.init_info, self._engine.limits.world_size
        if info.rank_offset + ranks > info.world_size:
            raise ApiError(
                f"The server's {ranks} rank(s) from rank {info.rank_offset} on do not fit in a "
                f"group of {info.world_size}.",
                param="init_info.world_size",
            )
        fields = {name: getattr(info, name) for name in JoinTrainer.__struct_fields__}
        await self._controller.join_trainer(JoinTrainer(**fields))
        return {"message": "Weight transfer initialized"}

    async def _start_update(self, _: NoParameters) -> Json:
        await self._controller.start_update()
        return {"message": "Weight update started"}

    async def _update(self, body: Update) -> Json:
        if body.weight_dir and not body.update_info:
            await self._controller.update_from_folder(body.weight_dir, body.version)
        elif body.update_info and not body.weight_dir:
            await self._controller.receive_tensors(_tensors(body.update_info), body.version)
        else:
            raise ApiError("Give either `weight_dir` or `update_info`.")
        return self._updated("Weights updated")

    async def _load_staged(self, body: Staged) -> Json:
        await self._controller.update_from_staged(body.file, body.version)
        return self._updated("Weights updated")

    async def _finish_update(self, body: Versioned) -> Json:
        await self._controller.finish_update(body.version)
        return self._updated("Weight update finished")

    async def _set_version(self, body: NewVersion) -> Json:
        await self._controller.set_version(version := str(body.new_version))
        return {"success": True, "new_version": version}

    def _updated(self, message: str) -> Json:
        return {
            "status": "ok",
            "message": message,
            "weight_version": self._engine.served_by.weight_version,
        }


def _tensors(info: UpdateInfo) -> list[TensorSpec]:
    if not len(set(info.names)) == len(info.names) == len(info.dtype_names) == len(info.shapes):
        message = "`names`, `dtype_names` and `shapes` must list the same tensors, each once."
        raise ApiError(message, param="update_info")
    return list(map(TensorSpec, info.names, info.dtype_names, info.shapes))
