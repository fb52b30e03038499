"""A worker's sentry reports to the hub, and decides for itself only when the hub is lost."""

import asyncio

import msgspec

from lockstep.launch.signals import status_after
from lockstep.monitor.base import Sentry
from lockstep.monitor.protocol import (
    Beat,
    Greeting,
    Meet,
    Message,
    Orders,
    Sighting,
    Signalled,
    Stop,
    heard,
    tell,
)

# For the hub to answer a fault with its own account.
ANSWER_SECONDS = 1.0


class Worker(Sentry):
    def __init__(self, orders: Orders) -> None:
        super().__init__(orders)
        self._hub: asyncio.StreamWriter | None = None
        self._silent = 0.0

    def from_rank(self, message: Message) -> None:
        if isinstance(message, Meet):
            self.orders = msgspec.structs.replace(
                self.orders, run=message.run, secret=message.secret
            )
            self.start(self._hear_hub(message))
        else:
            super().from_rank(message)

    def report(self, message: Signalled | Stop) -> None:
        tell(self._hub, message)
        if isinstance(message, Stop):
            wait = ANSWER_SECONDS if self._hub else 0
            asyncio.get_running_loop().call_later(wait, self.stop, message)
        elif not self._hub:
            self.stop(Stop(status_after(message.number, self.orders.serving)))

    def tick(self, seconds: float, sighting: Sighting) -> None:
        tell(self._hub, sighting)
        self._silent += seconds * bool(self._hub)
        if self._silent > self.orders.step_timeout:
            self._lost("its host does not answer")

    async def _hear_hub(self, meet: Meet) -> None:
        try:
            async with asyncio.timeout(self.orders.oversight.join_timeout):
                reader, self._hub = await asyncio.open_connection(meet.address, meet.port)
        except OSError as error:
            self._lost(f"{meet.address} port {meet.port}: {error.strerror or 'timed out'}")
            return
        tell(self._hub, Greeting(self.orders.rank, meet.secret))
        async for message in heard(reader):
            self._silent = 0
            if isinstance(message, Beat):
                self.ready = message.ready
            elif isinstance(message, Stop):
                self.stop(message)
        self._lost("its sentry has gone")

    def _lost(self, detail: str) -> None:
        position = self.recorder.progress()
        cause = f"rank 0 was cut off from rank {self.orders.rank} {position}: {detail}"
        self.stop(Stop(1, cause, 0, position))
