"""Which lines of a batch are done. The output file is the only record that outlasts a run.

A result is written with one call, as soon as it is known. So a kill loses only work in progress,
and leaves at most one line cut short. The lines wait in a temporary database on disk, which keeps
memory flat however many there are.
"""

import codecs
import fcntl
import json
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import BinaryIO

from deployments.batch.lines import (
    MAX_LINE_BYTES,
    RESULT_START,
    BadLine,
    BatchError,
    BatchRequest,
    Line,
    read_request,
    read_result,
)

_TABLE = """
    CREATE TABLE lines (
        number INTEGER PRIMARY KEY, digest TEXT, copy INTEGER, custom_id TEXT,
        is_done INTEGER DEFAULT 0, UNIQUE (digest, copy)
    );
    CREATE INDEX by_custom_id ON lines (custom_id, number);
    CREATE TABLE texts (number INTEGER PRIMARY KEY, text BLOB);
"""
_ID_PREFIX = "batch_req_"


class Journal:
    def __init__(self, database: sqlite3.Connection, results: BinaryIO) -> None:
        self._database, self._results = database, results
        self.num_lines = self.num_done = self.num_failed = 0
        database.executescript(_TABLE)

    def waiting(self) -> Iterator[Line]:
        query = """
            SELECT number, digest, copy, text FROM lines JOIN texts USING (number)
            WHERE NOT is_done ORDER BY number
        """
        for number, digest, copy, text in self._database.execute(query):
            yield Line(number, f"{_ID_PREFIX}{digest}_{copy}", text)

    def request_of(self, line: Line) -> BatchRequest:
        """Raises `BadLine`."""
        query = """
            SELECT min(number) FROM lines
            WHERE custom_id = (SELECT custom_id FROM lines WHERE number = ?)
        """
        [first] = self._database.execute(query, [line.number]).fetchone()
        if first not in (None, line.number):
            # Without the id, so that the output has each id once.
            raise BadLine("duplicate_custom_id", f"has the custom_id of line {first}")
        return read_request(line.text)

    def record(self, result: bytes, is_success: bool) -> None:
        self._results.write(result)
        self._results.flush()
        self._count(is_success)

    def add_requests(self, requests: BinaryIO) -> None:
        for number, text in enumerate(_lines_of(requests), 1):
            if not text:
                continue
            digest = blake2b(text, digest_size=12).hexdigest()
            # Lines that are the same are told apart by their order.
            query = "SELECT coalesce(max(copy) + 1, 0) FROM lines WHERE digest = ?"
            [copy] = self._database.execute(query, [digest]).fetchone()
            self._database.execute(
                "INSERT INTO lines VALUES (?, ?, ?, ?, 0)",
                (number, digest, copy, _custom_id_of(text)),
            )
            self._database.execute("INSERT INTO texts VALUES (?, ?)", (number, text))
            self.num_lines += 1

    def resume(self) -> None:
        """Note the results that an earlier run has left."""
        results, length = self._results, 0
        results.seek(0)
        for number, text in enumerate(results, 1):
            if not text.endswith(b"\n") and RESULT_START.startswith(text[: len(RESULT_START)]):
                break
            if text.strip() and not self._mark_done(text):
                raise BatchError(
                    f"line {number} of {results.name} is not the result of any line of this input. "
                    "Remove that line or the file, or name another output"
                )
            length += len(text)
        results.truncate(length)

    def _mark_done(self, result: bytes) -> bool:
        try:
            result_id, is_success = read_result(result)
        except ValueError:
            return False
        digest, _, copy = result_id.removeprefix(_ID_PREFIX).partition("_")
        query = "UPDATE lines SET is_done = 1 WHERE digest = ? AND copy = ? AND NOT is_done"
        self._count(is_success)
        return result_id.isascii() and self._database.execute(query, (digest, copy)).rowcount == 1

    def _count(self, is_success: bool) -> None:
        self.num_done += 1
        self.num_failed += not is_success


@contextmanager
def open_journal(requests: Path, results: Path) -> Iterator[Journal]:
    with ExitStack() as stack:
        source = stack.enter_context(requests.open("rb"))
        if results.exists() and not results.is_file():
            raise BatchError(f"{results} must be a plain file, so that a later run can resume")
        output = stack.enter_context(results.open("ab+"))
        try:
            # A server that this process forks does not inherit a lock of this kind.
            fcntl.lockf(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise BatchError(f"another run is writing {results}") from None
        journal = Journal(stack.enter_context(closing(sqlite3.connect(""))), output)
        try:
            journal.add_requests(source)
            journal.resume()
        except sqlite3.OperationalError as error:
            raise BatchError(f"cannot keep the input in the temporary folder: {error}") from error
        yield journal


def _custom_id_of(text: bytes) -> str | None:
    """As JSON, which keeps 1 and "1" apart."""
    try:
        return json.dumps(read_request(text).custom_id)
    except BadLine as fault:
        return None if fault.custom_id is None else json.dumps(fault.custom_id)


def _lines_of(file: BinaryIO) -> Iterator[bytes]:
    """Without the white space around them. Of one that is over the limit, only the start."""
    read_line = partial(file.readline, MAX_LINE_BYTES + 1)
    for text in iter(read_line, b""):
        if len(text) <= MAX_LINE_BYTES or text.endswith(b"\n"):
            yield text.removeprefix(codecs.BOM_UTF8).strip()
            continue
        yield text
        while text and not text.endswith(b"\n"):
            text = read_line()
