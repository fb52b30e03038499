"""Receives tensors that a trainer broadcasts over torch.distributed, and stages them in a file.

The file lets a whole update be checked before any weight changes, and be loaded again after a sleep
or a crash. Only raw values arrive: names, types and shapes come in the request.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from lockstep.collectives.rank_info import RankInfo
from lockstep.collectives.trainer_group import TrainerGroup
from lockstep.model.errors import ModelError
from lockstep.model.loading.shard_file import as_bytes, encode_header, headers_for
from lockstep.scheduler.commands import JoinTrainer, TensorSpec


class TensorReceiver:
    def __init__(
        self,
        rank_info: RankInfo,
        device: torch.device,
        max_bytes: int,
        timeout: float,
        on_progress: Callable[[], None],
    ) -> None:
        """The memory plan has `max_bytes` on the device. No wait lasts longer than `timeout`."""
        self._rank_info = rank_info
        self._device = device
        self._max_bytes = max_bytes
        self._timeout = timeout
        self._on_progress = on_progress
        self._group: TrainerGroup | None = None

    @contextmanager
    def leaving_on_error(self) -> Iterator[None]:
        """After an error the group is out of step. Leaving it also ends the trainer's wait."""
        try:
            yield
        except Exception:
            self._group = None
            raise

    def join(self, command: JoinTrainer) -> None:
        on_gpu = self._device.type == "cuda"
        if command.backend == "nccl" and not on_gpu:
            raise ModelError("The ranks are on CPUs, so the backend must be gloo.")
        device = torch.device("cpu") if command.backend == "gloo" else self._device
        address = command.master_address, command.master_port
        rank = command.rank_offset + self._rank_info.rank
        self._group = None
        with self._explained(f"Joining the trainer at {address[0]} port {address[1]}"):
            self._group = TrainerGroup(
                address, rank, command.world_size, device, self._timeout, command.group_name
            )

    def receive(self, tensors: list[TensorSpec], path: Path) -> None:
        """Every rank takes part in each broadcast, and the first on each host writes the file."""
        if (group := self._group) is None:
            raise ModelError("The ranks are in no group. Call init_weight_transfer_engine first.")
        headers = headers_for((each.name, each.dtype, each.shape) for each in tensors)
        sizes = [end - start for start, end in (each.data_offsets for each in headers.values())]
        # A GPU's rank has only its device's memory in the plan. Gloo's tensors may be float32.
        room = self._max_bytes * (1 if group.device == self._device else 2)
        for name, size in zip(headers, sizes, strict=True):
            if size > room:
                raise ModelError(
                    f"{name} has {size} bytes, and the memory plan has room for {room}. "
                    "Send each tensor in the checkpoint's shape and type."
                )
        buffer = torch.empty(max(sizes), dtype=torch.uint8, device=group.device)
        if writes := self._rank_info.local_rank == 0:
            path.parent.mkdir(0o700, exist_ok=True)
        with open(path if writes else os.devnull, "wb") as file:
            file.write(encode_header(headers))
            for name, size in zip(headers, sizes, strict=True):
                with self._explained(f"Receiving {name} from the trainer"):
                    group.broadcast(buffer[:size])
                self._on_progress()
                if writes:
                    file.write(as_bytes(buffer[:size]))

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise ModelError(
                f"{action} failed, or took over {self._timeout:g} s ({reason:.200}). Call "
                "init_weight_transfer_engine again."
            ) from None
