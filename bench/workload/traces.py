"""Reads a trace of real traffic: Mooncake's JSON Lines, or Azure's CSV.

Simulators read traces too, so this module imports only the standard library.
"""

import csv
import json
import math
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from bench import BenchError

MOONCAKE_BLOCK_TOKENS = 512
MOONCAKE_TICK_S = 0.001
_MOONCAKE_KEYS = ("timestamp", "input_length", "output_length")
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")


class TracedRequest(NamedTuple):
    # This counts from the trace's first request.
    at_s: float
    prompt_tokens: int
    output_tokens: int
    # Prompts that start with the same ids start with the same blocks of tokens. Azure has none.
    block_ids: tuple[int, ...] = ()


def read_trace(
    path: Path, block_tokens: int = MOONCAKE_BLOCK_TOKENS, tick_s: float | None = None
) -> list[TracedRequest]:
    """Returns the requests in order of time. The first line decides the format.

    `tick_s` is the unit of the timestamps, by default Mooncake's millisecond or Azure's second.
    """
    rows: list[TracedRequest] = []
    parse: Callable[[str], TracedRequest] | None = None
    with path.open(encoding="utf-8", errors="replace") as file:
        for number, text in enumerate(file, 1):
            # Joined files have a byte order mark in the middle, and spreadsheets save empty rows.
            if not (line := text.strip("\ufeff \t\n")).strip(",;"):
                continue
            try:
                if parse is None and not line.startswith("{"):
                    parse, tick_s = partial(_azure_row, _azure_header(line)), tick_s or 1
                    continue
                parse = parse or partial(_mooncake_row, block_tokens)
                rows.append(parse(line))
            except (ValueError, OverflowError, RecursionError, csv.Error) as error:
                raise BenchError(f"{path}, line {number}: {error}") from None
    if not rows:
        raise BenchError(f"{path} has no requests")
    # Ties must not depend on the order of the rows. Mooncake numbers blocks as they first appear,
    # so the last id keeps the recorded order, where the lengths would put short prompts first.
    rows.sort(key=lambda row: (row.at_s, row.block_ids[-1:], row))
    first, tick_s = rows[0].at_s, tick_s or MOONCAKE_TICK_S
    return [TracedRequest(round((row.at_s - first) * tick_s, 6), *row[1:]) for row in rows]


def _mooncake_row(block_tokens: int, line: str) -> TracedRequest:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error.msg}") from None
    if not isinstance(record, dict) or not record.keys() >= set(_MOONCAKE_KEYS):
        raise ValueError(f"expected the keys {', '.join(_MOONCAKE_KEYS)} in {line!r:.80}")
    if not math.isfinite(at := _number(record["timestamp"])):
        raise ValueError(f"timestamp must be a number, not {record['timestamp']!r:.40}")
    prompt, output = (_length(record, key) for key in _MOONCAKE_KEYS[1:])
    ids = [] if record.get("hash_ids") is None else record["hash_ids"]
    if not isinstance(ids, list) or any(type(one) is not int for one in ids):
        raise ValueError(f"hash_ids must be a list of whole numbers, not {ids!r:.40}")
    # Some traces give no id to a last block that is not full.
    if ids and abs(len(ids) * block_tokens - prompt) >= block_tokens:
        raise ValueError(
            f"{len(ids)} hash_ids of {block_tokens} tokens each do not make {prompt} tokens; "
            "for another size of block, set --timed-trace-chunk-hash-size"
        )
    return TracedRequest(at, prompt, output, tuple(ids))


def _azure_header(line: str) -> list[str]:
    known = {name.lower(): name for name in _AZURE_COLUMNS}
    names = [known.get(cell.lower(), cell) for cell in _cells(line)]
    if not set(names) >= set(_AZURE_COLUMNS):
        raise ValueError(
            f"expected a JSON object or the header {','.join(_AZURE_COLUMNS)} in UTF-8, "
            f"not {line!r:.80}"
        )
    return names


def _azure_row(header: list[str], line: str) -> TracedRequest:
    if len(cells := _cells(line)) != len(header):
        raise ValueError(f"expected {len(header)} cells, as in the header, in {line!r:.80}")
    record = dict(zip(header, cells, strict=True))
    try:
        at = datetime.fromisoformat(record["TIMESTAMP"])
    except ValueError:
        wanted = "TIMESTAMP must be like 2023-11-16 18:17:03.97"
        raise ValueError(f"{wanted}, not {record['TIMESTAMP']!r:.40}") from None
    # In the machine's own zone, a change of the clocks would move requests by an hour.
    seconds = at.replace(tzinfo=at.tzinfo or UTC).timestamp()
    prompt, output = (_length(record, name) for name in _AZURE_COLUMNS[1:])
    return TracedRequest(seconds, prompt, output)


def _cells(line: str) -> list[str]:
    """Spreadsheets also save with semicolons or tabs, which no cell of a trace holds."""
    [cells] = csv.reader([line.replace(";", ",").replace("\t", ",")], skipinitialspace=True)
    return [cell.strip() for cell in cells]


def _number(value: Any) -> float:
    """Returns NaN for anything but a number, or the text of one."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _length(record: dict[str, Any], key: str) -> int:
    if not ((tokens := _number(record[key])) >= 1 and tokens.is_integer()):
        raise ValueError(f"{key} must be a whole number from 1, not {record[key]!r:.40}")
    return int(tokens)
