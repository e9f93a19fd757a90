"""The table of attention's tasks, against a plain account of which keys each row must read."""

from collections import defaultdict

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.kernels.gpu.attention import tasks
from engine.kernels.gpu.attention.tasks import (
    END_KEY,
    FIRST_KEY,
    FIRST_ROW,
    HEADER,
    NUM_COLUMNS,
    NUM_ROWS,
    TaskPlanner,
)
from engine.kernels.interface import SharedPrefix

PLANNER = TaskPlanner(num_kv_heads=8, rows_per_block=32)
NO_CHUNKS = np.empty(0, np.int64)
lengths = st.integers(1, 600) | st.integers(1, 40_000)


def rows_of(table):
    return table[tasks.HEADER :].reshape(-1, tasks.NUM_COLUMNS)


@settings(max_examples=150)
@given(
    decodes=st.lists(lengths, min_size=1, max_size=70),
    searches=st.lists(st.tuples(st.integers(1, 70), lengths, st.integers(0, 900)), max_size=3),
    chunks=st.lists(st.tuples(lengths, st.integers(1, 100)), max_size=4),
    kv_heads=st.sampled_from([1, 8, 40, 1000]),
)
def test_each_row_reads_each_key_once_and_fits_a_graph(decodes, searches, chunks, kv_heads):
    planner = TaskPlanner(num_kv_heads=kv_heads, rows_per_block=32)
    positions, shared = list(decodes), []
    for width, prompt, output in searches:
        shared.append(SharedPrefix(len(positions), width, prompt))
        positions += [prompt + output] * width
    positions += [at for start, length in chunks for at in range(start, start + length)]
    chunk_lengths = np.array([length for _, length in chunks], np.int64)
    table, counts = planner.plan(np.array(positions), chunk_lengths, shared)

    parts, partials = defaultdict(list), []
    for first, rows, begin, end, part, num_parts, first_partial, mergers in rows_of(table).tolist():
        for index, row in enumerate(range(first, first + rows)):
            parts[row].append((part, begin, min(end, positions[row] + 1), num_parts, mergers))
            partials += [first_partial + index * num_parts + part] * (num_parts > 1)
    assert sorted(parts) == list(range(len(positions)))
    for row, found in parts.items():
        indices, begins, ends, num_parts, mergers = zip(*sorted(found), strict=True)
        assert indices == tuple(range(len(found)))
        assert set(num_parts) == {len(found)}
        assert (*begins, positions[row] + 1) == (0, *ends)
        assert set(mergers) - {0} == {np.count_nonzero(mergers)}
    assert sorted(partials) == list(range(counts.partials))
    room = planner.counts_for_any(len(positions), 512, with_blocks=counts.block_tasks > 0)
    assert counts.partials <= room.partials
    assert len(table) <= planner.longest_table(len(positions))


def test_one_long_context_among_many_is_split():
    positions = np.array([320] * 255 + [32_000])
    found = rows_of(PLANNER.plan(positions, NO_CHUNKS, [])[0])
    assert (found[:, tasks.END_KEY] - found[:, tasks.FIRST_KEY]).max() < 2000
    assert np.count_nonzero(found[:, tasks.NUM_PARTS] == 1) == 255


def test_a_search_reads_its_prompt_once():
    positions, shared = np.full(16 * 30, 515), [SharedPrefix(30 * at, 30, 512) for at in range(16)]
    table, _ = PLANNER.plan(positions, NO_CHUNKS, shared)
    tasks = table[HEADER:].reshape(-1, NUM_COLUMNS)
    ends = np.minimum(
        tasks[:, END_KEY], positions[tasks[:, FIRST_ROW] + tasks[:, NUM_ROWS] - 1] + 1
    )
    assert (ends - tasks[:, FIRST_KEY]).sum() == 16 * (512 + 30 * 4)
