"""Makes a catalogue's next version, from its file or from the version before."""

from typing import NamedTuple

import numpy as np
import orjson

from preprocess.catalogues.catalogue import Catalogue
from preprocess.catalogues.files import batch_of, read_batches
from preprocess.catalogues.rows import (
    Batch,
    CatalogueError,
    Speller,
    as_numbers,
    as_texts,
    ids_like,
)
from preprocess.config import CatalogueFile


class CatalogueChange(NamedTuple):
    name: str
    # What it starts from: the file as it is now, nothing, or else the present version.
    reloads: bool = False
    replaces: bool = False
    # Both are JSON lists, as many small objects would stall the processes that they pass through.
    remove: bytes = b"[]"
    add: bytes = b"[]"


def load(file: CatalogueFile, speller: Speller) -> Catalogue:
    return Catalogue.compile(list(map(speller.rows, read_batches(file))), speller.eos, file.add_eos)


def changed(
    catalogue: Catalogue, change: CatalogueChange, file: CatalogueFile, speller: Speller
) -> Catalogue:
    """An added row takes the place of any that has its id."""
    catalogue = load(file, speller) if change.reloads else catalogue
    remove, batch = orjson.loads(change.remove), batch_of(Batch(orjson.loads(change.add)), file)
    if change.replaces:
        return Catalogue.compile([speller.rows(batch)], speller.eos, file.add_eos)
    removed, added, ids = catalogue.find(remove, speller), [], catalogue.ids
    if not (len(removed) or len(batch.items)):
        return catalogue
    if len(batch.items) and (ids is None or batch.ids is None):
        added = [speller.rows(batch)]
    elif ids is not None and batch.ids is not None:
        are_numbers = ids.dtype.kind != "S"
        rows = speller.rows(batch._replace(ids=as_numbers(batch.ids)) if are_numbers else batch)
        assert rows.ids is not None
        if are_numbers and rows.ids.dtype.kind == "S":
            raise CatalogueError("has numbers as its ids, so those that are added must be too")
        added = [rows if are_numbers else rows._replace(ids=as_texts(rows.ids))]
        removed = np.append(removed, catalogue.with_ids(ids_like(ids, batch.ids)))
    return Catalogue.compile([catalogue.rows_without(removed), *added], speller.eos, file.add_eos)
