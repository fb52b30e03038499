"""The log's one line for each request that has ended or was refused. It holds no user's text."""

from contextvars import ContextVar

import structlog

log = structlog.get_logger()

# Set for the routes in --disable-access-log-for-endpoints, and for requests from the command line.
IS_QUIET = ContextVar("is_quiet", default=True)


def log_access(event: str, **fields: object) -> None:
    (log.debug if IS_QUIET.get() else log.info)(event, **fields)
