"""A rank starts this process, with its orders and then a socket as standard input."""

import asyncio
import os
import socket

import msgspec

from lockstep import logs
from lockstep.monitor.leader import Hub
from lockstep.monitor.protocol import Orders
from lockstep.monitor.worker import Worker


async def main() -> None:
    channel = socket.socket(fileno=0)
    # Unbuffered, so that nothing past the line is taken.
    orders = msgspec.json.decode(channel.makefile("rb", 0).readline(), type=Orders)
    logs.configure(orders.logs, rank=orders.rank, process="sentry")
    await (Worker if orders.rank else Hub)(orders).run(channel)
    os._exit(0)  # Without waiting for a thread that a disk holds up.


asyncio.run(main())
