"""Catalogues for an engine that has no ingress in front of it."""

from dataclasses import replace
from itertools import chain

import numpy as np

from engine.messages import AllowedItems
from preprocess.catalogues.tries import Codes, sort_codes


def allowed_items(codes, subset=None, excluded=(), is_normalized=False):
    """No code may start another. `subset` and `excluded` number them in their sorted order."""
    flat = Codes(np.array([*chain(*codes)], np.int32), np.array([*map(len, codes)]))
    trie, _ = sort_codes(flat, with_endings=False)
    return AllowedItems(
        trie=replace(trie, members=np.array(subset or [], np.int32)),
        ending=0,
        subset=subset and slice(0, len(subset)),
        excluded=np.array(excluded, np.int32),
        is_normalized=is_normalized,
    )
