"""The kernel that applies RoPE to queries and keys, and writes keys and values to the cache."""

from engine.kernels.cpu.attention.rows import Row
from engine.kernels.cpu.compiler.control import loop, spans
from engine.kernels.cpu.compiler.memory import Pointer
from engine.kernels.cpu.compiler.values import Value
from engine.kernels.cpu.launcher import Kernel
from engine.kernels.cpu.layers import rms_norm
from engine.kernels.cpu.threads import Task


def _rotate_and_store(
    task: Task,
    heads: Pointer,
    rope_table: Pointer | None,
    query_norm: Pointer | None,
    key_norm: Pointer | None,
    eps: Value,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    block_stride: Value,
    row_table: Pointer,
    block_table: Pointer,
    num_heads: Value,
    num_kv_heads: Value,
    *,
    head_dim: int,
    block_size: int,
) -> None:
    key = Pointer.on_stack(head_dim)
    for index in loop(task.first_row, task.end_row):
        row = Row(row_table, index, block_table)
        angles = rope_table + row.position * head_dim if rope_table else None
        sources = heads + index * (num_heads + 2 * num_kv_heads) * head_dim
        for head in loop(0, num_heads):
            query = queries + (index * num_heads + head) * head_dim
            _transform(sources + head * head_dim, query, query_norm, eps, angles, head_dim)

        block, token = row.blocks[row.position // block_size], row.position % block_size
        for head in loop(0, num_kv_heads):
            page = block * block_stride + head * block_size * head_dim
            new_key = sources + (num_heads + head) * head_dim
            _transform(new_key, key, key_norm, eps, angles, head_dim)
            for dim in loop(0, head_dim):
                keys[page + dim * block_size + token] = key[dim]
            new_value = new_key + num_kv_heads * head_dim
            for span in spans(head_dim):
                (values + page + token * head_dim)[span] = new_value[span]


def _transform(
    source: Pointer,
    output: Pointer,
    norm: Pointer | None,
    eps: Value,
    angles: Pointer | None,
    head_dim: int,
) -> None:
    """Normalise one head if there is a norm, and then rotate it if there are angles."""
    if norm:
        rms_norm(source, norm, output, eps, head_dim)
        source = output
    if angles is None:
        for span in spans(head_dim):
            output[span] = source[span]
        return
    half = head_dim // 2
    for span in spans(half):
        first, second = source[span], (source + half)[span]
        cos, sin = angles[span], (angles + half)[span]
        output[span] = first * cos - second * sin
        (output + half)[span] = second * cos + first * sin


ROTATE_AND_STORE = Kernel(_rotate_and_store)
