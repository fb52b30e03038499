"""A batch job's two files, in OpenAI's format: one JSON object a line."""

import codecs
import fcntl
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from lockstep.frontend.errors import ApiError
from lockstep.frontend.http.body import check_size, read_object
from lockstep.frontend.service import CHAT, COMPLETIONS

RECORD_START = b'{"id":"batch_req_'
SYNC_SECONDS = 1.0


@dataclass
class Line:
    """A request, or with `problem`, a line that is none."""

    number: int  # Among the lines that are not blank, from 1.
    custom_id: str | None = None
    url: str = ""
    body: dict[str, Any] | None = None
    problem: ApiError | None = None

    @property
    def id(self) -> str:
        return f"batch_req_{self.number}"


class _Request(msgspec.Struct):
    url: str
    body: dict[str, Any]
    method: str = "POST"


class _Record(msgspec.Struct):
    id: str
    custom_id: str | None


def read_lines(path: str) -> Iterator[Line]:
    with open(path, "rb") as raw:
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # A byte that is not UTF-8 spoils only its own line.
    encoding, errors = ("utf-16", "replace") if wide else ("utf-8", "surrogateescape")
    seen: set[str] = set()
    with open(path, encoding=encoding, errors=errors) as file:
        # Files that were joined have a byte-order mark on later lines too.
        texts = ((at, text.strip().lstrip("\ufeff")) for at, text in enumerate(file, 1))
        for number, (at, text) in enumerate(((at, text) for at, text in texts if text), 1):
            line = Line(number)
            try:
                _fill(line, text, seen)
            except (ApiError, msgspec.ValidationError) as error:
                line.problem = ApiError(f"Line {at}: {error}", code="invalid_line")
            yield line


def _fill(line: Line, text: str, seen: set[str]) -> None:
    check_size(len(text))
    fields = read_object(text.encode(errors="surrogateescape"), "It")
    name = fields.get("custom_id")
    if not isinstance(name, str):
        raise ApiError("It needs a `custom_id` that is a string.")
    if name in seen:
        raise ApiError(f"An earlier line has the custom_id {name!r} too.")
    seen.add(name)
    line.custom_id = name
    request = msgspec.convert(fields, _Request)
    if request.method.upper() != "POST" or request.url not in (CHAT, COMPLETIONS):
        raise ApiError(f"Only a POST to {CHAT} or {COMPLETIONS} can be run.")
    line.url, line.body = request.url, request.body


class Results:
    """The output file, which is also the record of what is done. Lines are only ever appended."""

    def __init__(self, path: str, input_path: str) -> None:
        if os.path.exists(path) and os.path.samefile(path, input_path):
            raise ValueError("--output is the same file as --input")
        self._file = open(path, "a+b")  # noqa: SIM115 (it is locked for the life of the process)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another job is writing to {path}") from None
        self._named: set[str] = set()
        self._nameless: set[str] = set()
        self._synced = time.monotonic()
        self._resume(path)

    def __contains__(self, line: Line) -> bool:
        return (
            line.id in self._nameless if line.custom_id is None else line.custom_id in self._named
        )

    def append(self, line: Line, response: object, error: object) -> None:
        record = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        self._file.write(msgspec.json.encode(record) + b"\n")
        self._file.flush()
        if time.monotonic() - self._synced > SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def _resume(self, path: str) -> None:
        self._file.seek(0)
        end, last = 0, b"\n"
        for number, last in enumerate(self._file, 1):
            if text := last.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    record = msgspec.json.decode(text, type=_Record)
                except (msgspec.DecodeError, UnicodeError):
                    ours = text.startswith(RECORD_START) or RECORD_START.startswith(text)
                    if ours and not last.endswith(b"\n"):
                        self._file.truncate(end)  # A kill cut this one short.
                        return
                    raise ValueError(
                        f"line {number} of {path} is not a result; name another --output"
                    ) from None
                if record.custom_id is None:
                    self._nameless.add(record.id)
                else:
                    self._named.add(record.custom_id)
            end += len(last)
        if not last.endswith(b"\n"):
            self._file.write(b"\n")
