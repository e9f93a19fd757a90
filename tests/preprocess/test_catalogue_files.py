"""A catalogue is the same from any file that a team's tools write, and a bad row is named."""

import csv
import io
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from tokenizers import Tokenizer, models, pre_tokenizers

from preprocess.catalogues import files
from preprocess.catalogues.changes import CatalogueChange, changed, load
from preprocess.catalogues.rows import CatalogueError, Speller
from preprocess.catalogues.tries import codes_of
from preprocess.config import CatalogueFile

WORDS = ["<eos>", "<unk>", *(f"<s_{token}>" for token in range(2, 20))]
TOKENIZER = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
TOKENIZER.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
SPELLER = Speller(TOKENIZER, len(WORDS), [0])
ROWS = [
    (7, [5, 6, 7], "shoes"),
    (3, [5, 6, 7], "hats"),
    (12, [4, 9, 10], "shoes"),
    (0, [5, 2, 3], None),
]
NAMES = "item_id", "tokens", "category"
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]


def contents(catalogue):
    """Each item's id, code and subsets."""
    (tokens, lengths), members = (codes := codes_of(catalogue.trie)), catalogue.trie.members
    return [
        (
            None if catalogue.ids is None else catalogue.ids[item].item(),
            tokens[start : start + length].tolist(),
            {name for name, part in catalogue.subsets.items() if item in members[part]},
        )
        for item, (start, length) in enumerate(zip(codes.starts(), lengths, strict=True))
    ]


def as_csv(cell=str, names=NAMES, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(
        [names, *((number, cell(code), subset) for number, code, subset in ROWS)]
    )
    return text.getvalue()


def spelt(code):
    return [WORDS[token] for token in code]


def loaded(folder, name, data, **settings):
    if isinstance(data, pa.Table):
        parquet.write_table(data, folder / name)
    elif data is not None:
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return load(CatalogueFile(path=str(folder / name), **settings), SPELLER)


TABLE = pa.Table.from_pylist(RECORDS)
BY_LEVEL = "sku,a,b,c,Shelf\n" + "".join(f"{n},{a},{b},{c},{s or ''}\n" for n, (a, b, c), s in ROWS)
EXPORTS = {
    "records.json": json.dumps(RECORDS, indent=2),
    "words.json": json.dumps([one | {"tokens": spelt(one["tokens"])} for one in RECORDS]),
    "records.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "python.csv": as_csv(),
    "titled.csv": "sep=,\nProducts\n\n"
    + as_csv(names=["Item ID", "tokenIds", "category"])
    + "  \n",
    "digits.json": json.dumps([one | {"tokens": [*map(str, one["tokens"])]} for one in RECORDS]),
    "numpy.csv": as_csv(lambda code: f"[{' '.join(f'{one:2}' for one in code)}]"),
    "words.csv": as_csv(spelt),
    "postgres.csv": as_csv(lambda code: f"{{{','.join(map(str, code))}}}", quoting=csv.QUOTE_ALL),
    "EXCEL.CSV": "\ufeff" + as_csv(names=[" ID", "Tokens ", "Category"], delimiter=";") + ";;\r\n",
    "tabs.tsv": as_csv(lambda code: " ".join(map(str, code)), delimiter="\t", lineterminator="\r"),
    "lists.parquet": TABLE.append_column("text", [["a title"] * 4]),
    "narrow.parquet": TABLE.cast(
        pa.schema(
            zip(
                NAMES,
                [pa.uint16(), pa.list_(pa.int8(), 3), pa.dictionary(pa.int8(), pa.string())],
                strict=True,
            )
        )
    ),
}


@pytest.mark.parametrize("rows_at_once", [3, 100])
@pytest.mark.parametrize("name", [*EXPORTS, "levels.csv", "spark.parquet"])
def test_every_export_gives_the_same_catalogue(tmp_path, name, rows_at_once, monkeypatch):
    monkeypatch.setattr(files, "_ROWS_AT_ONCE", rows_at_once)
    monkeypatch.setattr("preprocess.catalogues.tries._SORTED_AT_ONCE", rows_at_once - 2)
    if name == "levels.csv":
        columns = {"id_column": "sku", "item_columns": list("abc"), "subset_column": "shelf"}
        catalogue = loaded(tmp_path, name, BY_LEVEL, **columns)
    elif name == "spark.parquet":
        (tmp_path / name).mkdir()
        (tmp_path / name / "_SUCCESS").touch()
        for part in (0, 2):
            parquet.write_table(TABLE.slice(part, 2), tmp_path / name / f"part-{part}.parquet")
        catalogue = loaded(tmp_path, name, None)
    else:
        catalogue = loaded(tmp_path, name, EXPORTS[name])
    by_code = sorted(ROWS, key=lambda row: row[1])
    assert contents(catalogue) == [
        (number, code, {subset} - {None}) for number, code, subset in by_code
    ]
    assert not catalogue.needs_ending
    assert catalogue.trie.version == loaded(tmp_path, "a.json", json.dumps(RECORDS)).trie.version


@pytest.mark.parametrize(
    ("name", "data", "ids"),
    [
        ("a.csv", "id,tokens\n007,5\n8,6\n", [b"007", b"8"]),
        ("a.csv", "id,tokens\n1,5\n2,6\n3,7\né,8\n", [b"1", b"2", b"3", "é".encode()]),
        ("a.json", '{"1": ["<s_5>"], "2": [6]}', [1, 2]),
        ("a.json", '[{"id": "1", "tokens": [5]}]', [b"1"]),
        ("a.jsonl", f'{{"id": {2**64 - 1}, "tokens": [5]}}', [b"%d" % (2**64 - 1)]),
    ],
)
def test_an_id_keeps_its_spelling(tmp_path, monkeypatch, name, data, ids):
    monkeypatch.setattr(files, "_ROWS_AT_ONCE", 3)
    catalogue = loaded(tmp_path, name, data)
    assert catalogue.ids.tolist() == ids
    names = [one.decode() if isinstance(one, bytes) else str(one) for one in ids]
    assert sorted(catalogue.find([*names, "7", "x" * 200], SPELLER)) == list(range(len(ids)))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.txt"])
def test_a_file_that_is_no_table_has_a_text_on_each_line(tmp_path, name):
    catalogue = loaded(tmp_path, name, "<s_5> <s_6>\n<s_7>\n")
    assert (contents(catalogue), catalogue.needs_ending) == (
        [(None, [5, 6], set()), (None, [7], set())],
        True,
    )
    assert not loaded(tmp_path, name, None, add_eos=False).needs_ending


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        (
            "a.csv",
            "id,tokens\n1,5\n\n2,5 99\n",
            r"in row 4, an item that the model cannot write: \[5, 99",
        ),
        ("a.csv", "id,tokens\n1,5\n2,\n", "in row 3, an item that the model cannot write"),
        (
            "a.csv",
            "id,tokens\n1,5\n2,<s_5> hat\n",
            "in row 3, an item that the model cannot write",
        ),
        ("a.csv", "id,tokens\n1,5\n2,6,7\n", "in row 3, a row that does not have 2 cells"),
        ("a.csv", "id,tokens\n1,5\n,6\n", "in row 3, an id that is neither"),
        ("a.csv", "id,name\n1,5\n", "none of the columns tokens"),
        ("a.csv", "id,tokens\né,5\n".encode("cp1252"), "must be UTF-8"),
        ("a.jsonl", '[5]\n\n{"id": 1\n', "in line 3, what is not JSON"),
        ("a.jsonl", '{"tokens": [5]}\n[6]\n', "in line 2, what is not an object"),
        ("a.json", '[{"id": 1, "tokens": [5]}, {"id": 2}]', "in row 2, an item that is neither"),
        (
            "a.json",
            '[{"id": 1, "tokens": [5]}, {"tokens": [6]}]',
            "in row 2, an id that is neither",
        ),
        (
            "a.json",
            '[{"tokens": [5], "subsets": ["a", 1.5]}]',
            "in row 1, a subset that is neither",
        ),
        ("a.json", f"[[5], [{2**40}]]", "in row 2, an item that the model cannot write"),
        ("a.json", "[[5], [true]]", "in row 2, an item that is neither"),
        ("a.json", '[[5], [6, "<s_5> <s_6>"]]', "in row 2, an item that the model cannot write"),
        ("a.jsonl", "# A note\n[5]\n", "in line 1, what is not JSON"),
        ("a.json", "5", "at least one item"),
        ("a.parquet", pa.table({"tokens": [[5], [6, None]]}), "in row 2, an item that is neither"),
        ("a.parquet", pa.table({"tokens": [[5], None]}), "in row 2, an item that is neither"),
        ("a.parquet", "id,tokens\n1,5\n", "cannot be read: Parquet"),
    ],
)
def test_a_bad_row_is_named(tmp_path, name, data, message):
    with pytest.raises(CatalogueError, match=message):
        loaded(tmp_path, name, data)


codes = st.lists(st.integers(2, 4), min_size=1, max_size=3)
records = st.dictionaries(st.integers(0, 12), st.tuples(codes, st.sets(st.sampled_from("abc"))))


@given(
    first=records.filter(len),
    changes=st.lists(st.tuples(records, st.lists(st.integers(0, 12) | codes)), max_size=3),
    spell=st.sampled_from([int, "item-{}".format]),
)
def test_changes_leave_what_a_dict_would_have(first, changes, spell):
    def as_json(rows):
        return json.dumps(
            [
                {"id": spell(n), "tokens": code, "subsets": [*subsets]}
                for n, (code, subsets) in rows.items()
            ]
        )

    file, expected = CatalogueFile(path="unread"), first
    catalogue = changed(
        None, CatalogueChange("a", replaces=True, add=as_json(first)), file, SPELLER
    )
    for added, removed in changes:
        kept = {n: row for n, row in expected.items() if n not in removed and row[0] not in removed}
        names = json.dumps([one if isinstance(one, list) else spell(one) for one in removed])
        change = CatalogueChange("a", remove=names, add=as_json(added))
        if kept | added:
            catalogue, expected = changed(catalogue, change, file, SPELLER), kept | added
        else:
            with pytest.raises(CatalogueError, match="at least one item"):
                changed(catalogue, change, file, SPELLER)
    found = {
        n.decode() if isinstance(n, bytes) else n: tuple(row) for n, *row in contents(catalogue)
    }
    assert (found, len(catalogue)) == (
        {spell(n): row for n, row in expected.items()},
        len(expected),
    )
