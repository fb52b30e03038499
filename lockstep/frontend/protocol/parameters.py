"""Converts a request's JSON to its typed body, and deals with parameters that the type lacks."""

import difflib
import re
from typing import TypeVar

import msgspec
import structlog

from lockstep.frontend.errors import ApiError
from lockstep.frontend.protocol.options import Json, Parameters

log = structlog.get_logger()

MAX_LOGGED_NAMES = 256
MAX_COMPARED_NAMES = 64
# Any other key could be a user's text, so it stays out of the log.
LOGGABLE_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")

Body = TypeVar("Body", bound=Parameters)


class ParameterParser:
    """A parameter is honoured, known to have no effect, refused, or unknown.

    An unknown one is refused if it looks like a misspelling, or if `strict` is set. Otherwise it is
    ignored, and logged once. Extra keys on the items of a list, such as messages and tools, are not
    parameters, and are always ignored.
    """

    def __init__(self, defaults: Json, strict: bool) -> None:
        self._defaults = defaults
        self._strict = strict
        self._logged: set[str] = set()

    def parse(self, fields: Json, body_type: type[Body], with_defaults: bool = True) -> Body:
        """Convert decoded JSON to `body_type`. A null counts as absent."""
        given = {name: value for name, value in fields.items() if value is not None}
        for other, name in body_type.other_names.items():
            if other in given and other not in body_type.__struct_fields__:
                value = given.pop(other)
                if given.setdefault(name, value) != value:
                    raise ApiError(f"`{other}` means `{name}`, so give only one.", param=other)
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
        num_unknown = 0
        for name, value in fields.items():
            if name in known:
                if isinstance(inner := getattr(parsed, name), Parameters):
                    self._check_names(value, inner, f"{path}{name}.")
            elif value is None or name in parsed.without_effect:
                continue
            elif name not in parsed.unsupported:
                num_unknown += 1
                if num_unknown <= MAX_COMPARED_NAMES and (meant := _misspelling_of(name, known)):
                    message = f"There is no parameter `{path}{name}`. Did you mean `{meant}`?"
                    raise ApiError(message, code="unsupported_parameter", param=path + name)
                self.ignore(path + name)
            elif value != parsed.unsupported[name]:
                raise unsupported(path + name)


def _misspelling_of(name: str, known: set[str]) -> str | None:
    """Return the known name that differs only in case, in punctuation, or by a slip or two."""
    by_letters = {each.replace("_", ""): each for each in known}
    letters = re.sub("[_-]", "", name[:64].lower())
    close = difflib.get_close_matches(letters, by_letters, 1, cutoff=0.88)
    return by_letters[close[0]] if close else None


def unsupported(name: str, what: str | None = None) -> ApiError:
    """Return the error for a parameter, or for `what` in it, that is not implemented."""
    message = f"{what or f'The parameter `{name}`'} is not supported."
    return ApiError(message, code="unsupported_parameter", param=name)
