"""Converts a request's JSON to its typed body, and deals with parameters that the type lacks."""

import re
from typing import TypeVar

import msgspec
import structlog

from lockstep.frontend.errors import ApiError
from lockstep.frontend.protocol.options import Json, Parameters

log = structlog.get_logger()

MAX_LOGGED_NAMES = 256
# Any other key could be a user's text, so it stays out of the log.
LOGGABLE_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")

Body = TypeVar("Body", bound=Parameters)


class ParameterParser:
    """A parameter is honoured, known to have no effect, refused, or unknown.

    An unknown one is ignored and logged once, or refused if `strict` is set. Extra keys on the
    items of a list, such as messages and tools, are not parameters, and are always ignored.
    """

    def __init__(self, defaults: Json, strict: bool) -> None:
        self._defaults = defaults
        self._strict = strict
        self._logged: set[str] = set()

    def parse(self, fields: Json, body_type: type[Body], with_defaults: bool = True) -> Body:
        """Convert decoded JSON to `body_type`. A null counts as absent."""
        given = {name: value for name, value in fields.items() if value is not None}
        defaults = self._defaults if with_defaults else {}
        try:
            # As in vLLM, a number may be written as 4.0 or "4".
            body = msgspec.convert(defaults | given, body_type, strict=False)
        except msgspec.ValidationError as error:
            _, found, path = str(error).rpartition("`$.")
            param = path.removesuffix("`") if found else None
            raise ApiError(f"Invalid request: {error}", param=param) from None
        self._check_names(given, body, "")
        return body

    def ignore(self, name: str) -> None:
        """Pass over something unknown that a request has named."""
        if self._strict:
            raise unsupported(name)
        if len(self._logged) < MAX_LOGGED_NAMES:
            name = name if LOGGABLE_NAME.fullmatch(name) else "(not a name)"
            if name not in self._logged:
                self._logged.add(name)
                log.warning("ignoring an unknown parameter", parameter=name)

    def _check_names(self, fields: Json, parsed: Parameters, path: str) -> None:
        known = set(parsed.__struct_fields__)
        for name, value in fields.items():
            if name in known:
                if isinstance(inner := getattr(parsed, name), Parameters):
                    self._check_names(value, inner, f"{path}{name}.")
            elif value is None or name in parsed.without_effect:
                continue
            elif name not in parsed.unsupported:
                self.ignore(path + name)
            elif value != parsed.unsupported[name]:
                raise unsupported(path + name)


def unsupported(name: str, what: str | None = None) -> ApiError:
    """Return the error for a parameter, or for `what` in it, that is not implemented."""
    message = f"{what or f'The parameter `{name}`'} is not supported."
    return ApiError(message, code="unsupported_parameter", param=name)
