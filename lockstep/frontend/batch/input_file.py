"""A batch job's input file, in OpenAI's format of one JSON object on each line."""

import codecs
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from lockstep.frontend.errors import ApiError
from lockstep.frontend.http.body import check_size, parse_json_object
from lockstep.frontend.service import CHAT, COMPLETIONS

LineKey = tuple[str, str]


def line_key(line_id: str, custom_id: str | None) -> LineKey:
    """Return what ties a line to its record: its custom id or, if it has none, its place."""
    return ("id", line_id) if custom_id is None else ("custom_id", custom_id)


@dataclass
class InputLine:
    """One line of the input. It holds a request, or else the `error` that makes it invalid."""

    number: int  # Counted from 1, over the lines that are not blank.
    line_number: int  # As an editor counts.
    custom_id: str | None = None
    url: str = ""
    body: dict[str, Any] | None = None
    error: ApiError | None = None

    @property
    def id(self) -> str:
        return f"batch_req_{self.number}"

    @property
    def digest(self) -> str:
        """Identify the request, however its JSON is spaced. A schema's order of keys counts."""
        body = sorted((key, value) for key, value in (self.body or {}).items() if value is not None)
        return hashlib.sha256(msgspec.json.encode([self.url, body])).hexdigest()[:16]

    @property
    def key(self) -> LineKey:
        return line_key(self.id, self.custom_id)


class _InputRecord(msgspec.Struct):
    url: str
    body: dict[str, Any]
    method: str = "POST"


def read_input(path: str) -> Iterator[InputLine]:
    """Yield the lines of an input file that are not blank. The file may be UTF-8 or UTF-16."""
    with open(path, "rb") as raw:
        is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # With surrogateescape, a byte that is not UTF-8 makes only its own line invalid.
    encoding, errors = ("utf-16", "replace") if is_utf16 else ("utf-8", "surrogateescape")
    seen_ids: set[str] = set()
    with open(path, encoding=encoding, errors=errors) as file:
        number = 0
        for line_number, text in enumerate(file, 1):
            # Files that were concatenated have a byte-order mark on later lines too.
            text = text.strip().lstrip("\ufeff")
            if not text:
                continue
            number += 1
            line = InputLine(number, line_number)
            try:
                _parse_line(line, text, seen_ids)
            except (ApiError, msgspec.ValidationError) as error:
                line.error = ApiError(f"Line {line_number}: {error}", code="invalid_line")
            yield line


def _parse_line(line: InputLine, text: str, seen_ids: set[str]) -> None:
    """Fill in `line` from its text. Its custom id is kept even if the rest is invalid."""
    check_size(len(text))
    fields = parse_json_object(text.encode(errors="surrogateescape"), "It")
    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, str):
        raise ApiError("It needs a `custom_id` that is a string.")
    if custom_id in seen_ids:
        raise ApiError(f"An earlier line has the custom_id {custom_id!r} too.")
    seen_ids.add(custom_id)
    line.custom_id = custom_id
    request = msgspec.convert(fields, _InputRecord)
    if request.method.upper() != "POST" or request.url not in (CHAT, COMPLETIONS):
        raise ApiError(f"Only a POST to {CHAT} or {COMPLETIONS} can be run.")
    line.url, line.body = request.url, request.body
