"""Makes the uvicorn server."""

import contextlib
import socket
from typing import Any

import uvicorn

from lockstep.config import Keys
from lockstep.frontend.http.app import build_app
from lockstep.frontend.http.connections import Connections, drop_unread_replies
from lockstep.frontend.service import Service


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service, keys: Keys) -> None:
        protocol: Any = Connections()  # uvicorn only calls it, so it need not be a class.
        config = uvicorn.Config(
            build_app(service, keys),
            http=protocol,
            log_config=None,
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in sockets or ():
            drop_unread_replies(listener)
        await super().startup(sockets)

    def capture_signals(self) -> Any:
        """Leave signals alone, since the monitor decides what they mean."""
        return contextlib.nullcontext()
