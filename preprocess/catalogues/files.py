"""Reads a catalogue's rows from a file, a batch at a time. The file's suffix gives its format."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, compress, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import orjson

from preprocess.catalogues.rows import Batch, CatalogueError, Items, as_numbers
from preprocess.config import CatalogueFile

_ROWS_AT_ONCE, _MOST_TITLE_LINES = 2**16, 10
# The names that a table's columns have by default. The first that it has counts.
_ID_COLUMNS = "id", "item_id"
_ITEM_COLUMNS = "tokens", "token_ids", "semantic_id", "sid", "code", "codes", "text", "item"
_SUBSET_COLUMNS = "subsets", "subset", "categories", "category"
# A list in a cell, as JSON, Python, NumPy or SQL print one.
_NUMBERS = re.compile(r"[\s\[({]*[0-9][0-9\s,]*[\s\])}]*")
_NUMBER_SIGNS = re.compile(r"[0-9 ,\[\](){}]*")
_SEPARATORS = str.maketrans("[](){},", " " * 7)
_TEXTS = re.compile(r"""\s*\[\s*(?:(?:"[^"\\]*"|'[^'\\]*')[\s,]*)*\]\s*""")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")


class _Columns(NamedTuple):
    """Which of a table's columns have the parts of an item, its id, and its subsets."""

    item: list[str]
    id: str | None
    subsets: str | None

    @classmethod
    def among(cls, names: Collection[str], file: CatalogueFile) -> "_Columns":
        """`item` is empty if the table has no column of items."""
        by_plain_name = {_plain(name): name for name in names}

        def find(given: str | None, usual: Sequence[str] = ()) -> str | None:
            wanted = map(_plain, [given] if given else usual)
            found = next((by_plain_name[one] for one in wanted if one in by_plain_name), None)
            if given and found is None:
                raise CatalogueError(f"has no column {given!r}, but {list(names)!r:.200}")
            return found

        item = [find(name) for name in file.item_columns] or [find(None, _ITEM_COLUMNS)]
        return cls(
            [name for name in item if name is not None],
            find(file.id_column, _ID_COLUMNS),
            find(file.subset_column, _SUBSET_COLUMNS),
        )

    @property
    def names(self) -> list[str]:
        return [name for name in (*self.item, self.id, self.subsets) if name is not None]

    def batch(
        self,
        cells_of: Callable[[str], Sequence[Any]],
        unit: str,
        numbers: Sequence[int],
        has_types: bool = True,
    ) -> Batch:
        if not self.item:
            names = ", ".join(_ITEM_COLUMNS)
            raise CatalogueError(f"has none of the columns {names}; name one in item_columns")
        first, *others = (_parsed(cells_of(name), name) for name in self.item)
        ids = None if self.id is None else cells_of(self.id)
        subsets = None if self.subsets is None else cells_of(self.subsets)
        return Batch(
            _side_by_side([first, *others]) if others else first,
            ids if has_types or ids is None else as_numbers(ids),
            subsets if has_types or subsets is None else _with_lists(subsets),
            unit,
            numbers,
        )


def read_batches(file: CatalogueFile) -> Iterator[Batch]:
    path, suffix = Path(file.path), Path(file.path).suffix.lower()
    try:
        if suffix in (".parquet", ".pq"):
            yield from _read_parquet(path, file)
            return
        with path.open(encoding="utf-8-sig") as text:
            if "\0" in text.read(1024):
                raise CatalogueError("must be UTF-8, but has zero bytes as UTF-16 does")
            text.seek(0)
            yield from _READERS.get(suffix, _read_lines)(text, file)
    except UnicodeDecodeError as error:
        raise CatalogueError(f"must be UTF-8: {error}") from None
    except CatalogueError:
        raise
    except (OSError, ValueError, csv.Error) as error:
        raise CatalogueError(f"cannot be read: {error}") from None


def batch_of(batch: Batch, file: CatalogueFile) -> Batch:
    """From JSON's values, which are all items, or all objects with a field for each column."""
    if not (len(values := batch.items) and isinstance(values[0], dict)):
        return batch
    if set(map(type, values)) != {dict}:
        raise batch.refuse_first(values, lambda one: type(one) is dict, "what is not an object")
    columns = _Columns.among(dict.fromkeys(chain.from_iterable(values)), file)
    return columns.batch(lambda name: [one.get(name) for one in values], batch.unit, batch.numbers)


def _read_json(text: TextIO, file: CatalogueFile) -> Iterator[Batch]:
    if isinstance(values := json.load(text), dict):
        yield Batch(list(values.values()), as_numbers(list(values)))
    elif isinstance(values, list):
        yield batch_of(Batch(values), file)


def _read_json_lines(text: TextIO, file: CatalogueFile) -> Iterator[Batch]:
    """One whose first lines do not look like JSON is a plain list."""
    if not any(line.lstrip().startswith(("{", "[", '"')) for line in _first_lines(text)):
        yield from _read_lines(text, file)
        return
    for batch in _read_lines(text, file):
        values: list[Any] = []
        try:
            values.extend(map(orjson.loads, batch.items))
        except orjson.JSONDecodeError:
            raise batch.refuse(len(values), "what is not JSON", batch.items[len(values)]) from None
        yield batch_of(batch._replace(items=values), file)


def _read_csv(text: TextIO, file: CatalogueFile) -> Iterator[Batch]:
    """One whose first lines name no column of ids or items is a plain list."""
    named = {*map(_plain, (*_ID_COLUMNS, *_ITEM_COLUMNS, *file.item_columns))}
    for skipped, line in enumerate(_first_lines(text)):
        delimiter = max(",;\t", key=line.count)
        header = next(csv.reader([line], delimiter=delimiter), [])
        # A title may come first. But a lone word below it is an item.
        if named.intersection(map(_plain, header)) and (len(header) > 1 or not skipped):
            break
    else:
        if file.item_columns or file.id_column or file.subset_column:
            raise CatalogueError("has no line with the names of its columns")
        yield from _read_lines(text, file)
        return
    columns = _Columns.among(header, file)
    reader = csv.reader(islice(text, skipped + 1, None), delimiter=delimiter)
    # They are numbered as in a spreadsheet.
    for numbers, rows in _in_batches(reader, lambda row: "".join(row).strip(), skipped + 2):
        places = Batch((), numbers=numbers)
        if set(map(len, rows)) != {len(header)}:
            problem = f"a row that does not have {len(header)} cells"
            raise places.refuse_first(rows, lambda row: len(row) == len(header), problem)
        cells = {name: list(map(itemgetter(header.index(name)), rows)) for name in columns.names}
        yield columns.batch(cells.__getitem__, "row", numbers, has_types=False)


def _first_lines(text: TextIO) -> list[str]:
    lines = list(islice(text, _MOST_TITLE_LINES))
    text.seek(0)
    return lines


def _read_lines(text: TextIO, file: CatalogueFile) -> Iterator[Batch]:
    for numbers, lines in _in_batches(map(str.rstrip, text), bool, first_number=1):
        yield Batch(lines, unit="line", numbers=numbers)


def _read_parquet(path: Path, file: CatalogueFile) -> Iterator[Batch]:
    """Spark and others write a folder of parts, with notes whose names start with _ or a dot."""
    from pyarrow import default_memory_pool, parquet  # Only this format needs it.

    for part in sorted(path.glob("[!_.]*")) if path.is_dir() else [path]:
        table, count = parquet.ParquetFile(part, pre_buffer=False), 0
        columns = _Columns.among(table.schema_arrow.names, file)
        for some in table.iter_batches(_ROWS_AT_ONCE, columns=columns.names, use_threads=False):
            cells = {name: _values_of(some[name], name in columns.item) for name in columns.names}
            unit = "row" if part == path else f"{part.name}, row"
            numbers = range(count + 1, (count := count + len(some)) + 1)
            yield columns.batch(cells.__getitem__, unit, numbers)
    default_memory_pool().release_unused()


_READERS = {
    ".json": _read_json,
    **dict.fromkeys((".jsonl", ".ndjson"), _read_json_lines),
    **dict.fromkeys((".csv", ".tsv"), _read_csv),
}


def _plain(column: str) -> str:
    """`Item ID` and `itemId` are `item_id`."""
    return re.sub(r"[\s_-]", "", column).lower()


def _values_of(column: Any, may_be_codes: bool) -> Any:
    """Codes of one length become a matrix, which spares making a list for each."""
    if may_be_codes and hasattr(column, "value_lengths") and not column.null_count:
        tokens, lengths = column.flatten().to_numpy(False), column.value_lengths().to_numpy()
        if tokens.dtype.kind in "iu" and lengths.min() == lengths.max():
            return tokens.reshape(len(column), lengths[0])
    return column.to_pylist()


def _in_batches(
    rows: Iterator[Any], is_filled: Callable[[Any], object], first_number: int
) -> Iterator[tuple[Sequence[int], list[Any]]]:
    """The rows that are not blank, and their numbers."""
    while some := list(islice(rows, _ROWS_AT_ONCE)):
        numbers, filled = (
            range(first_number, first_number := first_number + len(some)),
            list(map(is_filled, some)),
        )
        if all(filled):
            yield numbers, some
        elif any(filled):
            yield list(compress(numbers, filled)), list(compress(some, filled))


def _parsed(cells: Items, column: str) -> Items:
    """A text that spells a list becomes that, unless its column says that it is text."""
    if isinstance(cells, np.ndarray) or _plain(column) == "text":
        return cells
    if (kinds := set(map(type, cells))) == {list}:
        return cells
    if kinds == {int}:
        return [[cell] for cell in cells]
    # Most catalogues have only codes of one length, which NumPy reads much faster.
    if kinds == {str} and _NUMBER_SIGNS.fullmatch("".join(cells)):
        numbers = np.fromstring(" -1 ".join([*cells, ""]).translate(_SEPARATORS), np.int64, sep=" ")
        table = (
            numbers.reshape(len(cells), -1) if len(numbers) % len(cells) == 0 else numbers[:, None]
        )
        if table.shape[1] > 1 and (table[:, -1] == -1).all():
            return table[:, :-1]
    return list(map(_parsed_cell, cells))


def _parsed_cell(cell: Any) -> Any:
    if type(cell) is not str:
        return [cell] if type(cell) is int else cell
    if _NUMBERS.fullmatch(cell):
        return list(map(int, cell.translate(_SEPARATORS).split()))
    return _as_list(cell)


def _as_list(cell: str) -> list[str] | str:
    return list(map("".join, _QUOTED.findall(cell))) if _TEXTS.fullmatch(cell) else cell


def _with_lists(cells: Sequence[str]) -> list[list[str] | str]:
    parsed = {cell: _as_list(cell.strip()) for cell in set(cells)}
    return list(map(parsed.__getitem__, cells))


def _side_by_side(columns: list[Items]) -> Items:
    """An empty cell adds nothing, so items may differ in length."""
    if all(isinstance(column, np.ndarray) for column in columns):
        return np.hstack(columns)
    cells = (one.tolist() if isinstance(one, np.ndarray) else one for one in columns)
    return [
        [part for cell in row if cell for part in (cell if type(cell) is list else (cell,))]
        for row in zip(*cells, strict=True)
    ]
