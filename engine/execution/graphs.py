"""CUDA graphs, which replay many kernels with one launch.

A graph has fixed shapes. So there is one for each of some numbers of rows, and a step is padded to
the next of them. A step replays one graph for its forward pass, and another to sample. The graphs
share their memory, since only one runs at a time.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.kernels.gpu.attention.tasks import TaskPlanner
from engine.kernels.interface import TaskCounts, upload_into
from engine.progress import Progress
from engine.step.limits import Limits
from engine.step.plan import Indices

# From slots, positions and token ids, and attention's tasks, to hidden states.
Forward = Callable[[Tensor, Tensor, Tensor, tuple[Tensor, TaskCounts]], Tensor]
# From hidden states, slots and positions to tokens.
Sample = Callable[[Tensor, Tensor, Tensor], Tensor]

# A larger step keeps a GPU busy for longer than Python takes to launch its kernels.
_MAX_ROWS = 4096
# Below each number of rows, the sizes are so far apart.
_DECODE_SPACING = {8: 1, 128: 8, 512: 16, _MAX_ROWS: 64}
_MIXED_SPACING = {256: 16, 1024: 32, 2048: 64, _MAX_ROWS: 256}


def _sizes(largest: int, spacing: dict[int, int]) -> list[int]:
    sizes = [0]
    for limit, step in spacing.items():
        sizes += range(sizes[-1] + step, limit + 1, step)
    return [size for size in sizes[1:] if size < largest] + [largest]


def capture(work: Callable[[], object], memory: Any) -> torch.cuda.CUDAGraph:
    work()  # Triton compiles and cuBLAS allocates on first use, which a capture does not allow.
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread calls CUDA at any time, which must not spoil the capture.
    capturing = torch.cuda.graph(graph, pool=memory, capture_error_mode="thread_local")
    # The outer context restores the stream even after a failed capture, which torch's does not.
    with torch.cuda.stream(torch.cuda.current_stream()), capturing:
        work()
    return graph


def _aligned(size: int) -> int:
    """Each input starts on a multiple of 16 bytes, as Triton compiles anew for other addresses."""
    return size + size % 2


class _GraphsBySize:
    def __init__(self, work: Callable[[int], None], sizes: list[int], memory: Any) -> None:
        self.sizes = sizes
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        # Largest first, so that the smaller graphs fit in the memory that it has reserved.
        for size in Progress(sizes[::-1], desc=f"Capturing {len(sizes)} CUDA graphs"):
            self._graphs[size] = capture(partial(work, size), memory)
            memory = self._graphs[size].pool()
        self.memory = memory

    def size_for(self, rows: int) -> int:
        return self.sizes[bisect_left(self.sizes, rows)]

    def replay(self, size: int) -> None:
        self._graphs[size].replay()


def _most_rows(limits: Limits) -> int:
    return min(limits.max_step_tokens + limits.max_beams, _MAX_ROWS)


class GivenEmbeddings:
    """Lets a step give a graph its embeddings, in place of those that the graph looks up."""

    def __init__(self, limits: Limits, row: Tensor) -> None:
        self._embeddings = row.new_zeros(_most_rows(limits), len(row))
        self._are_given, self._were_given = row.new_zeros(1, dtype=torch.bool), False

    def give(self, embeddings: Tensor | None) -> None:
        if embeddings is not None:
            self._embeddings[: len(embeddings)] = embeddings
        if self._were_given != (embeddings is not None):
            self._were_given = embeddings is not None
            self._are_given.fill_(self._were_given)

    def or_else(self, looked_up: Tensor) -> Tensor:
        return self._embeddings[: len(looked_up)].where(self._are_given, looked_up)


class StepGraphs:
    def __init__(
        self,
        forward: Forward,
        samples: Sequence[Sample],
        limits: Limits,
        planner: TaskPlanner,
        row: Tensor,
        of_head: bool = False,
    ) -> None:
        """`samples` has each method of sampling. `row` is like a row that `forward` returns.

        A draft head has no decode rows, and samples once from each row.
        """
        self.planner = planner
        self._limits = limits
        self._forward = forward
        self.max_rows = _most_rows(limits)
        self._max_decodes = max_decodes = min(limits.max_sequences, self.max_rows)
        self._hidden = row.new_zeros(self.max_rows, len(row))
        indices = partial(row.new_zeros, dtype=torch.int64)
        # Three numbers for each row, and then the tasks.
        self._inputs = indices(3 * _aligned(self.max_rows) + planner.longest_table(self.max_rows))
        self._sample_inputs = indices(3 * _aligned(limits.max_samples))
        self._tokens = indices(limits.max_samples)

        # A capture runs its work once. With inputs of zero that has no tasks, and writes only to
        # the scratch block and to what slot 0 will be given anew.
        mixed_sizes = _sizes(self.max_rows, _MIXED_SPACING)
        self.mixed = _GraphsBySize(partial(self._run_forward, True), mixed_sizes, None)
        decode_sizes = [] if of_head else _sizes(max_decodes, _DECODE_SPACING)
        memory = self.mixed.memory
        self.decode = _GraphsBySize(partial(self._run_forward, False), decode_sizes, memory)
        sample_sizes = _sizes(self.max_rows if of_head else limits.max_samples, _DECODE_SPACING)
        self.sampling = [
            _GraphsBySize(partial(self._run_sample, one), sample_sizes, memory) for one in samples
        ]

    def forward(
        self,
        slots: Indices,
        positions: Indices,
        tokens: Indices,
        tasks: tuple[Indices, TaskCounts],
        too_far: Tensor | None = None,
    ) -> Tensor:
        """Each row's hidden state, and then padding. Valid until the next replay.

        `too_far` is what to take off each position, here and in `sample`.
        """
        table, counts = tasks
        only_decodes = not counts.block_tasks and len(slots) <= self._max_decodes
        graphs = self.decode if only_decodes else self.mixed
        size = graphs.size_for(len(slots))
        self._write(self._inputs, size, (slots, positions, tokens), table, too_far)
        graphs.replay(size)
        return self._hidden

    def sample(
        self,
        rows: Indices,
        slots: Indices,
        positions: Indices,
        method: int,
        too_far: Tensor | None = None,
    ) -> Tensor:
        """A token for each of these rows of the last forward pass. Valid until the next replay."""
        size = self.sampling[method].size_for(len(rows))
        self._write(self._sample_inputs, size, (slots, positions, rows), rows[:0], too_far)
        self.sampling[method].replay(size)
        return self._tokens[: len(rows)]

    def _write(
        self,
        inputs: Tensor,
        size: int,
        lines: tuple[Indices, ...],
        rest: Indices,
        too_far: Tensor | None,
    ) -> None:
        """The first line has slots. A row of padding has the spare one, and zeros in the others."""
        padded = np.zeros((len(lines), _aligned(size)), np.int64)
        padded[0] = self._limits.spare_slot
        padded[:, : len(lines[0])] = lines
        packed = np.append(padded, rest)
        upload_into(inputs[: len(packed)], packed)
        if too_far is not None:
            inputs[_aligned(size) :][: len(too_far)] -= too_far

    def _read(self, inputs: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """The three lines of `_write`, and the rest."""
        end = 3 * _aligned(size)
        return inputs[:end].view(3, -1)[:, :size], inputs[end:]

    def _run_forward(self, with_blocks: bool, size: int) -> None:
        (slots, positions, tokens), table = self._read(self._inputs, size)
        counts = self.planner.counts_for_any(size, self._limits.max_sequences, with_blocks)
        self._hidden[:size] = self._forward(slots, positions, tokens, (table, counts))

    def _run_sample(self, sample: Sample, size: int) -> None:
        (slots, positions, rows), _ = self._read(self._sample_inputs, size)
        self._tokens[:size] = sample(self._hidden.index_select(0, rows), slots, positions)
