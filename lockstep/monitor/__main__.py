"""The entry point of a monitor process.

Standard input is a socket to the rank that started it. The first line on it is `MonitorArgs`.
"""

import asyncio
import os
import socket

import msgspec

from lockstep import logs
from lockstep.monitor.leader import LeaderMonitor
from lockstep.monitor.protocol import MonitorArgs
from lockstep.monitor.worker import WorkerMonitor


async def main() -> None:
    rank_socket = socket.socket(fileno=0)
    # The read is unbuffered, so that the messages after the first line stay in the socket.
    args = msgspec.json.decode(rank_socket.makefile("rb", 0).readline(), type=MonitorArgs)
    logs.configure(args.logs, rank=args.rank, process="monitor")
    monitor = LeaderMonitor(args) if args.rank == 0 else WorkerMonitor(args)
    await monitor.run(rank_socket)
    os._exit(0)  # A normal exit would wait for any thread that is stuck writing to a disk.


asyncio.run(main())
