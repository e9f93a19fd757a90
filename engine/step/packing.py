"""A plan in the form that pickles fastest, since rank 0 sends one to the others in every step.

Pickle takes some microseconds for each array and each record, however small. So the arrays that
every plan has go as one buffer.
"""

from dataclasses import fields
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any

import numpy as np

from engine.step.plan import BlockCopies, BlockTableChanges, Indices, StepPlan

# The buffer, the length of each array in it, and the plan's other fields.
PackedPlan = tuple[bytearray, list[int], tuple[Any, ...]]

_RECORDS = {"table_changes": BlockTableChanges, "block_copies": BlockCopies}
_ARRAYS = [one.name for one in fields(StepPlan) if one.type == Indices]
_OTHERS = [one.name for one in fields(StepPlan) if one.name not in (*_ARRAYS, *_RECORDS)]
_ARRAYS_IN_RECORDS = [f"{name}.{one.name}" for name in _RECORDS for one in fields(_RECORDS[name])]
_arrays_of, _others_of = attrgetter(*_ARRAYS, *_ARRAYS_IN_RECORDS), attrgetter(*_OTHERS)


def pack(plan: StepPlan) -> PackedPlan:
    arrays = _arrays_of(plan)
    joined = np.concatenate(arrays, dtype=np.int64)
    return bytearray(joined.data), list(map(len, arrays)), _others_of(plan)


def unpack(packed: PackedPlan) -> StepPlan:
    buffer, lengths, others = packed
    joined = np.frombuffer(buffer, np.int64)
    arrays = (joined[start:end] for start, end in pairwise(accumulate(lengths, initial=0)))
    values: dict[str, Any] = {name: next(arrays) for name in _ARRAYS}
    for name, record in _RECORDS.items():
        values[name] = record(**{one.name: next(arrays) for one in fields(record)})
    return StepPlan(**values, **dict(zip(_OTHERS, others, strict=True)))
