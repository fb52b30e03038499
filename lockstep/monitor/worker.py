"""The monitor of every rank but rank 0."""

import asyncio

import msgspec

from lockstep.launch.signals import exit_status_for
from lockstep.monitor.base import Monitor
from lockstep.monitor.protocol import (
    Admitted,
    Heartbeat,
    LeaderAddress,
    Message,
    MonitorArgs,
    RankHeartbeat,
    Register,
    SignalReceived,
    Stop,
    receive,
    send,
)

# After a fault is reported, the leader gets this long to reply with the cause that it has chosen.
REPLY_TIMEOUT_SECONDS = 1.0


class WorkerMonitor(Monitor):
    """Reports to the leader, rank 0's monitor, and decides alone only when that does not answer."""

    def __init__(self, args: MonitorArgs) -> None:
        super().__init__(args)
        self._leader: asyncio.StreamWriter | None = None
        self._leader_silent_seconds = 0.0

    def on_rank_message(self, message: Message) -> None:
        if isinstance(message, LeaderAddress):
            self.spawn(self._receive_from_leader(message))
        else:
            super().on_rank_message(message)

    def report(self, message: SignalReceived | Stop) -> None:
        send(self._leader, message)
        if isinstance(message, Stop):
            delay = REPLY_TIMEOUT_SECONDS if self._leader else 0
            asyncio.get_running_loop().call_later(delay, self.stop, message)
        elif not self._leader:
            self.stop(Stop(exit_status_for(message.signum, self.args.is_server)))

    def tick(self, seconds: float, heartbeat: RankHeartbeat) -> None:
        send(self._leader, heartbeat)
        if self._leader:
            self._leader_silent_seconds += seconds
        if self._leader_silent_seconds > self.args.step_timeout:
            self._on_leader_lost("its host does not answer")

    async def _receive_from_leader(self, leader: LeaderAddress) -> None:
        try:
            async with asyncio.timeout(self.args.config.join_timeout):
                reader, self._leader = await asyncio.open_connection(leader.address, leader.port)
        except OSError as error:
            reason = error.strerror or "timed out"
            self._on_leader_lost(f"{leader.address} port {leader.port}: {reason}")
            return
        send(self._leader, Register(self.args.rank, leader.ticket))
        async for message in receive(reader):
            self._leader_silent_seconds = 0
            if isinstance(message, Heartbeat):
                self.ready = message.ready
            elif isinstance(message, Admitted):
                self.args = msgspec.structs.replace(
                    self.args, run_id=message.run_id, secret=message.secret
                )
            elif isinstance(message, Stop):
                self.stop(message)
        self._on_leader_lost("its monitor has gone")

    def _on_leader_lost(self, detail: str) -> None:
        progress = self.recorder.progress()
        cause = f"rank 0 was cut off from rank {self.args.rank} {progress}: {detail}"
        self.stop(Stop(1, cause, faulty_rank=0, progress=progress))
