"""A batch job's output file, which holds its results and so also says where to resume."""

import codecs
import contextlib
import fcntl
import io
import os
import shutil
import tempfile
import time
from collections.abc import Collection
from typing import NamedTuple

import msgspec
import structlog

from lockstep.frontend.batch.input_file import InputLine, LineKey, line_key

log = structlog.get_logger()

# Every line of output starts with this, by which a half-written one is recognised.
RECORD_START = b'{"id":"batch_req_'
SYNC_INTERVAL_SECONDS = 1.0


class _Body(msgspec.Struct):
    model: str | None = None


class _Response(msgspec.Struct):
    body: _Body | None = None


class _Record(msgspec.Struct):
    id: str
    custom_id: str | None
    response: _Response | None = None
    error: object = None
    # Earlier releases did not write these.
    checkpoint: str | None = None
    model_digest: str | None = None
    request_digest: str | None = None


class _EarlierRecord(NamedTuple):
    """What is kept in memory of a record that an earlier run wrote."""

    failed: bool
    checkpoint: str | None
    served_name: str | None
    model_digest: str | None
    request_digest: str | None


class OutputFile:
    """The job's results, locked for the life of the process. Only whole records stay in it."""

    def __init__(self, path: str, input_path: str, checkpoint: str) -> None:
        if os.path.exists(path) and os.path.samefile(path, input_path):
            raise ValueError("--output is the same file as --input")
        if os.path.exists(path) and not os.path.isfile(path):
            raise ValueError(f"--output {path} is not a regular file")
        self._path, self._checkpoint = path, checkpoint
        self._file = _open_locked(path)
        self._failure: OSError | None = None
        self._last_sync = time.monotonic()
        self._earlier: dict[LineKey, _EarlierRecord] = {}
        self._size = 0  # Where the last whole record ends.
        self._resume()

    def __contains__(self, key: LineKey) -> bool:
        """Return whether an earlier run wrote a record of this line."""
        return key in self._earlier

    def has_error(self, key: LineKey) -> bool:
        """Return whether an earlier run wrote an error for this line."""
        return key in self._earlier and self._earlier[key].failed

    def conflict(self, line: InputLine, model_digest: str) -> str | None:
        """Say why an earlier run's answer to a line is not one that this run could have given."""
        earlier = self._earlier.get(line.key)
        if earlier is None or earlier.failed:
            return None
        if earlier.request_digest not in (None, line.digest):
            return "has changed since it was answered"
        # An earlier release's record knows its model only by name.
        is_same = earlier.checkpoint in (None, self._checkpoint)
        if earlier.model_digest:
            is_same = earlier.model_digest == model_digest
        if is_same:
            return None
        return (
            "was answered by other weights, or another config, tokenizer, template or precision, "
            f"as {earlier.checkpoint}"
        )

    def other_names(self, served_names: Collection[str]) -> list[str]:
        """Return the names, other than this run's, in records that say no more of their model."""
        names = {each.served_name for each in self._earlier.values() if not each.checkpoint}
        return sorted(name for name in names if name and name not in served_names)

    def drop_errors(self, keys: Collection[LineKey]) -> None:
        """Remove the errors of these lines, and of lines that had no custom id, from the file."""

        def is_dropped(record: _Record) -> bool:
            key = line_key(record.id, record.custom_id)
            return record.error is not None and (record.custom_id is None or key in keys)

        self._check_unchanged()
        with self._lines() as lines:
            records = ((number, _decode(line)) for number, line in enumerate(lines, 1))
            numbers = {number for number, record in records if record and is_dropped(record)}
        if numbers:
            self._remove_lines(numbers)

    def append(self, line: InputLine, response: object, error: object, model_digest: str) -> None:
        """Write a record. Once this has raised OSError, it raises again and writes no more."""
        if self._failure:
            raise self._failure
        record = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        record["checkpoint"] = self._checkpoint
        record |= {"model_digest": model_digest, "request_digest": line.digest}
        try:
            self._write(msgspec.json.encode(record) + b"\n")
            if time.monotonic() - self._last_sync > SYNC_INTERVAL_SECONDS:
                self.sync()
        except OSError as failure:
            self._failure = failure
            raise

    def sync(self) -> None:
        """Put the records on the disk. Raises OSError if they are no longer under the path."""
        os.fsync(self._file.fileno())
        self._last_sync = time.monotonic()
        self._check_unchanged()

    def _write(self, data: bytes) -> None:
        self._check_unchanged()
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(self._file.fileno(), rest) :]
        except OSError as error:
            with contextlib.suppress(OSError):  # If this fails too, the next run removes the part.
                self._file.truncate(self._size)
            raise OSError(error.errno, error.strerror, self._path) from None
        self._size += len(data)

    def _check_unchanged(self) -> None:
        ours = os.fstat(self._file.fileno())
        if not os.path.exists(self._path):
            raise OSError(f"{self._path} was moved or deleted during the job")
        if not os.path.samestat(ours, os.stat(self._path)):
            raise OSError(f"{self._path} was replaced during the job")
        if ours.st_size != self._size:
            raise OSError(f"{self._path} was changed by another program during the job")

    def _lines(self) -> io.BufferedReader:
        """Return a reader of the locked file, from its start."""
        self._file.seek(0)
        return open(self._file.fileno(), "rb", closefd=False)

    def _resume(self) -> None:
        """Read which lines are done, and remove any records that were only partly written."""
        self._earlier.clear()
        self._size, number, line = 0, 0, b"\n"
        broken = set()
        with self._lines() as lines:
            for number, line in enumerate(lines, 1):
                self._size += len(line)
                if record := _decode(line):
                    body = record.response.body if record.response else None
                    self._earlier[line_key(record.id, record.custom_id)] = _EarlierRecord(
                        record.error is not None,
                        record.checkpoint,
                        body.model if body else None,
                        record.model_digest,
                        record.request_digest,
                    )
                elif _is_partly_written(line):
                    broken.add(number)
                elif _stripped(line):
                    raise ValueError(
                        f"line {number} of {self._path} is not a result; name another --output"
                    )
        if broken:
            log.warning("dropping records that were partly written", lines=sorted(broken)[:10])
        if broken == {number}:  # This needs no room on the disk for a copy.
            self._size = self._file.truncate(self._size - len(line))
        elif broken:
            self._remove_lines(broken)
        elif not line.endswith(b"\n"):
            self._write(b"\n")

    def _remove_lines(self, numbers: set[int]) -> None:
        """Replace the file by a copy without these lines, so that a crash loses no result."""
        target = os.path.realpath(self._path)
        folder, name = os.path.split(target)
        with tempfile.TemporaryDirectory(prefix=f".{name[:100]}.", dir=folder) as scratch:
            copy_path = os.path.join(scratch, name)
            with self._lines() as lines, open(copy_path, "wb") as copy:
                copy.writelines(line for n, line in enumerate(lines, 1) if n not in numbers)
                copy.flush()
                os.fsync(copy.fileno())
            shutil.copymode(target, copy_path)
            replacement = _open_locked(copy_path)
            os.replace(copy_path, target)
        self._file.close()
        self._file = replacement
        self._resume()


def _open_locked(path: str) -> io.FileIO:
    # A buffer would keep the rest of a failed write, and send it later.
    file = io.FileIO(path, "a+")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise ValueError(f"another job is writing to {path}") from None
    return file


def _stripped(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _decode(line: bytes) -> _Record | None:
    try:
        return msgspec.json.decode(_stripped(line), type=_Record)
    except (msgspec.DecodeError, UnicodeError):
        return None


def _is_partly_written(line: bytes) -> bool:
    """Return whether a line that is not a record is the start of one.

    Such a line is the file's last, or else another record follows on the same line: earlier
    releases went on writing after an error.
    """
    text = _stripped(line)
    starts_as_record = RECORD_START.startswith(text.partition(RECORD_START)[0])
    return bool(text) and starts_as_record and (RECORD_START in text[1:] or line[-1:] != b"\n")
