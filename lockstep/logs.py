"""The structlog set-up that every process uses. The log goes to standard error."""

import logging
import os
import sys

import msgspec
import structlog


class LogSettings(msgspec.Struct, frozen=True):
    """The values of --log-level and --log-format."""

    level: str = "info"
    format: str = "text"


def configure(settings: LogSettings, **context: object) -> None:
    """Set up logging for this process. `context` is added to each of its log lines."""
    renderer: structlog.typing.Processor
    if settings.format == "json":
        renderer = structlog.processors.JSONRenderer(default=_to_json_value)
        # Progress bars and torch's C++ warnings would put lines that are not JSON in the log.
        # The libraries read these variables at import, here and in child processes.
        quiet = {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        os.environ.update(quiet | {"TORCH_CPP_LOG_LEVEL": "ERROR"} | dict(os.environ))
    else:
        renderer = structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), sort_keys=False)
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(settings.level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    structlog.contextvars.bind_contextvars(**context)
    logging.basicConfig(handlers=[_StructlogHandler()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


def adopt_library_logs() -> None:
    """Send the Hugging Face libraries' messages through our log.

    Call this after importing them, because on import each installs its own plain-text handler.
    """
    for name in ("transformers", "huggingface_hub"):
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True


class _StructlogHandler(logging.Handler):
    """Passes records from the standard library's logging to structlog."""

    def emit(self, record: logging.LogRecord) -> None:
        level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
        event = record.getMessage().strip()
        structlog.get_logger().log(level, event, library=record.name, exc_info=record.exc_info)


def _to_json_value(value: object) -> object:
    return msgspec.structs.asdict(value) if isinstance(value, msgspec.Struct) else str(value)
