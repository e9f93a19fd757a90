"""The kernels of linear attention. A task whose row starts no run has nothing to do.

The scan does the same arithmetic for a row wherever it stands, so a prefill and a decode give the
same bits. The GPU's matrix products would not, and would save under a third of the work.
"""

from collections.abc import Iterator

from engine.kernels import recurrence as column
from engine.kernels.cpu.compiler.functions import (
    LOG2_E,
    exp2,
    log1p,
    maximum,
    minimum,
    multiply_add,
    sigmoid,
    sqrt,
    vector,
    where,
)
from engine.kernels.cpu.compiler.memory import Pointer
from engine.kernels.cpu.compiler.values import (
    Value,
    Variable,
    code_of,
    loop,
    repeat_while,
    spans,
    target,
    when,
)
from engine.kernels.cpu.launcher import Kernel
from engine.kernels.cpu.layers import sum_of_squares
from engine.kernels.cpu.threads import CpuTask

# The scan takes so many rows through one strip of a matrix before it turns to the next.
_TILE_ROWS = 32


def _tiles_of_run(
    task: CpuTask, runs: Pointer, states: Pointer, stride: Value, size: int, most_rows: int
) -> Iterator[tuple[Value, Value, Value, Pointer]]:
    """Loop over the task's run, some rows at a time, which end at any checkpoint.

    Gives the first row, their number, the first position, and `size` elements of their state.
    """
    row = Variable(task.first_row)
    end = row + runs[row * column.NUM_COLUMNS + column.RUN_LENGTH]
    with repeat_while(lambda: row < end):
        cells = runs + row * column.NUM_COLUMNS
        count = minimum(cells[column.ROWS_TO_STOP], most_rows)
        position, state = cells[column.POSITION], states + cells[column.STATE] * stride
        with when(position == 0):
            for span in spans(size):
                state[span] = vector(0.0)
        yield row.get(), count, position, state
        checkpoint = cells[(count - 1) * column.NUM_COLUMNS + column.CHECKPOINT]
        with when(checkpoint > 0):
            for span in spans(size):
                (states + checkpoint * stride)[span] = state[span]
        row += count


def _convolve(
    task: CpuTask,
    x: Pointer,
    weight: Pointer,
    bias: Pointer | None,
    rings: Pointer,
    runs: Pointer,
    output: Pointer,
    stride: Value,
    *,
    taps: int,
    channels: int,
) -> None:
    for row, _, position, ring in _tiles_of_run(task, runs, rings, stride, taps * channels, 1):
        oldest_first = [ring + (position + 1 + tap) % taps * channels for tap in range(taps)]
        for span in spans(channels):
            oldest_first[-1][span] = (x + row * channels)[span]
            total = bias[span] if bias else vector(0.0)
            for tap, inputs in enumerate(oldest_first):
                total = multiply_add(inputs[span], (weight + tap * channels)[span], total)
            (output + row * channels)[span] = total * sigmoid(total)


def _scan(
    task: CpuTask,
    heads: Pointer,
    gates: Pointer,
    rates: Pointer,
    biases: Pointer,
    skips: Pointer | None,
    matrices: Pointer,
    runs: Pointer,
    output: Pointer,
    stride: Value,
    num_key_heads: Value,
    num_heads: Value,
    least_step: Value,
    largest_step: Value,
    *,
    key_dim: int,
    value_dim: int,
) -> None:
    """The selective scan if there are `skips`, or else the delta rule."""
    head, size = task.column, (key_dim + 1) * value_dim
    key_head, all_keys = head // (num_heads // num_key_heads), num_key_heads * key_dim
    width = 2 * all_keys + num_heads * value_dim
    gates_width = num_heads * (value_dim + 1 if skips else 2)
    # Several vectors at once, so that no addition waits for the one before it.
    lanes = 4 * target().lanes
    queries, keys = (Pointer.on_stack(_TILE_ROWS * key_dim) for _ in range(2))
    kept, strengths = (Pointer.on_stack(_TILE_ROWS) for _ in range(2))
    # In the matrix, the lines of a strip are so far apart that they evict each other from L1.
    strip = Pointer.on_stack(key_dim * lanes)
    tiles = _tiles_of_run(task, runs, matrices + head * size, stride, size, _TILE_ROWS)
    for first_row, count, position, matrix in tiles:
        inputs, last_position = heads + first_row * width, matrix + key_dim * value_dim
        for row in loop(0, count):
            own_gates = gates + (first_row + row) * gates_width + head
            is_new = (row > 0) | (last_position[0] != position.to_float()) | (position == 0)
            step = _softplus(own_gates[gates_width - num_heads] + biases[head])
            if skips:
                strength = step = minimum(maximum(step, least_step), largest_step)
            else:
                strength = sigmoid(own_gates[0])
            query = inputs + row * width + key_head * key_dim
            _copy(query, queries + row * key_dim, key_dim, None if skips else key_dim**-0.5)
            _copy(query + all_keys, keys + row * key_dim, key_dim, None if skips else 1.0)
            kept[row] = where(is_new, exp2(rates[head] * step * -LOG2_E), 1.0)
            strengths[row] = where(is_new, strength, 0.0)

        for span in spans(value_dim, lanes):
            in_matrix, in_strip = (matrix + span.start, value_dim), (strip, lanes)
            recalled, line = Variable(vector(0.0, lanes)), span._replace(start=0)
            if not skips:
                for dim in loop(0, key_dim):
                    stored = (matrix + dim * value_dim)[span]
                    recalled.set(multiply_add(stored, keys[dim], recalled))
            for row, is_first, is_last in _rows_with_ends(count):
                source, source_width = in_matrix if is_first else in_strip
                result, result_width = in_matrix if is_last else in_strip
                value = (inputs + row * width + 2 * all_keys + head * value_dim)[span]
                keep, answer = kept[row], Variable(vector(0.0, lanes))
                change = (value if skips else value - recalled * keep) * strengths[row]
                query, key = queries + row * key_dim, keys + row * key_dim
                recalled.set(0.0)
                for dim in loop(0, key_dim):
                    before = (source + dim * source_width)[line]
                    updated = multiply_add(change, key[dim], before * keep)
                    (result + dim * result_width)[line] = updated
                    answer.set(multiply_add(updated, query[dim], answer))
                    if not (is_last or skips):  # The same pass recalls for the next row's key.
                        recalled.set(multiply_add(updated, key[key_dim + dim], recalled))
                if skips:
                    gate = (gates + (first_row + row) * gates_width + head * value_dim)[span]
                    answer.set(multiply_add(value, skips[head], answer) * gate * sigmoid(gate))
                (output + ((first_row + row) * num_heads + head) * value_dim)[span] = answer
            last_position[span] = vector((position + count - 1).to_float(), lanes)


def _rows_with_ends(count: Value) -> Iterator[tuple[Value, bool, bool]]:
    """Loop over so many rows. Whether one is the first, and the last, is known at compile time."""
    last = count - 1
    with when(last == 0):
        yield last, True, True
    with when(last > 0):
        yield Value(code_of(0)), True, False
        for row in loop(1, last):
            yield row, False, False
        yield last, False, True


def _copy(x: Pointer, copy: Pointer, width: int, length: float | None) -> None:
    """Scales the vector to this length, if one is given."""
    scale = length / sqrt(sum_of_squares(x, width) + 1e-6) if length else 1.0
    for span in spans(width):
        copy[span] = x[span] * scale


def _softplus(x: Value) -> Value:
    return maximum(x, 0.0) + log1p(exp2(maximum(x, 0 - x) * -LOG2_E))


CONVOLVE, SCAN = Kernel(_convolve), Kernel(_scan)
