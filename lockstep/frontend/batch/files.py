"""A batch job's input and output files, in OpenAI's format of one JSON object on each line."""

import codecs
import fcntl
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from lockstep.frontend.errors import ApiError
from lockstep.frontend.http.body import check_size, parse_json_object
from lockstep.frontend.service import CHAT, COMPLETIONS

# Every line of output starts with this, by which a half-written one is recognised.
RECORD_START = b'{"id":"batch_req_'
SYNC_INTERVAL_SECONDS = 1.0


@dataclass
class InputLine:
    """One line of the input. It holds a request, or else the `error` that makes it invalid."""

    number: int  # Counted from 1, over the lines that are not blank.
    custom_id: str | None = None
    url: str = ""
    body: dict[str, Any] | None = None
    error: ApiError | None = None

    @property
    def id(self) -> str:
        return f"batch_req_{self.number}"


class _InputRecord(msgspec.Struct):
    url: str
    body: dict[str, Any]
    method: str = "POST"


class _OutputRecord(msgspec.Struct):
    id: str
    custom_id: str | None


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
            line = InputLine(number)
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


class OutputFile:
    """The job's results. Lines are only appended, so the file also says where to resume."""

    def __init__(self, path: str, input_path: str) -> None:
        if os.path.exists(path) and os.path.samefile(path, input_path):
            raise ValueError("--output is the same file as --input")
        self._file = open(path, "a+b")  # noqa: SIM115 (it is locked for the life of the process)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another job is writing to {path}") from None
        self._done_custom_ids: set[str] = set()
        self._done_line_ids: set[str] = set()  # For invalid lines that have no custom id.
        self._last_sync = time.monotonic()
        self._resume(path)

    def __contains__(self, line: InputLine) -> bool:
        """Return whether an earlier run wrote the result of this line."""
        if line.custom_id is None:
            return line.id in self._done_line_ids
        return line.custom_id in self._done_custom_ids

    def append(self, line: InputLine, response: object, error: object) -> None:
        record = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        self._file.write(msgspec.json.encode(record) + b"\n")
        self._file.flush()
        if time.monotonic() - self._last_sync > SYNC_INTERVAL_SECONDS:
            self.sync()

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._last_sync = time.monotonic()

    def _resume(self, path: str) -> None:
        """Read which lines are done, and remove a last line that was only partly written."""
        self._file.seek(0)
        end, last = 0, b"\n"
        for number, last in enumerate(self._file, 1):
            if text := last.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    record = msgspec.json.decode(text, type=_OutputRecord)
                except (msgspec.DecodeError, UnicodeError):
                    ours = text.startswith(RECORD_START) or RECORD_START.startswith(text)
                    if ours and not last.endswith(b"\n"):
                        self._file.truncate(end)  # The last run was killed during this write.
                        return
                    raise ValueError(
                        f"line {number} of {path} is not a result; name another --output"
                    ) from None
                if record.custom_id is None:
                    self._done_line_ids.add(record.id)
                else:
                    self._done_custom_ids.add(record.custom_id)
            end += len(last)
        if not last.endswith(b"\n"):
            self._file.write(b"\n")
