"""What only some models need to know of each row: its state, its adapter, its place for RoPE,
its token. And what only some steps need to: the cells of its beam.

Each lies at a fixed address, where a graph of any size reads as many rows as it has.
"""

import numpy as np
import torch
from torch import Tensor

from engine.kernels import recurrence
from engine.kernels.adapters import NOTHING, count_groups, group_rows
from engine.kernels.interface import ALL_SHARED, BatchLayout, BeamCells, Kernels, upload_into
from engine.kernels.recurrence import Runs
from engine.layers.shape import ModelShape
from engine.step.limits import Limits
from engine.step.plan import BeamRows, Indices, StepPlan, no_indices

# A step whose beams have more tokens than this between them is too long to gain from a graph.
_MOST_CELLS_IN_A_GRAPH = 2**18


class RowInputs:
    def __init__(self, limits: Limits, shape: ModelShape, kernels: Kernels) -> None:
        device = kernels.device
        rows = limits.max_step_tokens + limits.shortest_chunk + limits.max_beams
        self._rope_positions = self._runs = None
        if limits.has_rope_offsets:
            self._rope_positions = torch.zeros(rows, dtype=torch.int64, device=device)
        if shape.has_states:
            self._runs = torch.zeros(rows, recurrence.NUM_COLUMNS, dtype=torch.int64, device=device)
        self.token_ids = None
        if shape.per_layer_parameters:
            self.token_ids = torch.zeros(rows, dtype=torch.int64, device=device)
        self._run_lengths = np.zeros(0, np.int64)
        self._group_size, self._max_adapters = kernels.adapter_group_rows, limits.max_adapters
        sizes = self._count_groups(rows), 1 + self._group_size
        self._adapter_groups = torch.full(sizes, NOTHING, dtype=torch.int32, device=device)
        self._num_groups_written = 0
        self._beam_rows = torch.full((rows, 2), ALL_SHARED, dtype=torch.int32, device=device)
        self._fixed_cells = self._beam_rows.new_zeros(len(limits.windows), _MOST_CELLS_IN_A_GRAPH)
        self._beam_cells, self._end_of_beams = self._fixed_cells, 0
        # For each row: how far its planned position is past its real one. None if no row's is.
        self.too_far: Tensor | None = None

    @property
    def suit_graphs(self) -> bool:
        return self._beam_cells is self._fixed_cells

    def beams(self, rows: int, group: int) -> BeamCells:
        return BeamCells(self._beam_rows[:rows], self._beam_cells[group])

    def adapter_groups(self, rows: int) -> Tensor | None:
        return self._adapter_groups[: self._count_groups(rows)] if self._max_adapters else None

    def rope_positions(self, rows: int) -> Tensor | None:
        return None if self._rope_positions is None else self._rope_positions[:rows]

    def runs(self, layout: BatchLayout) -> Runs | None:
        if self._runs is None:
            return None
        # A graph knows of its steps only whether attention has blocks, which every chunk needs.
        chunks = layout.tasks[1].block_tasks if layout.tasks else len(layout.chunk_lengths)
        return Runs(self._runs[: len(layout.slots)], self._run_lengths, only_decodes=not chunks)

    def write(self, plan: StepPlan) -> None:
        rows = len(plan.slots)
        if plan.adapter_slots is not None or self._num_groups_written:
            self._write_groups(no_indices() if plan.adapter_slots is None else plan.adapter_slots)
        if self._rope_positions is not None:
            places = plan.positions if plan.rope_positions is None else plan.rope_positions
            upload_into(self._rope_positions[:rows], places)
        if self._runs is None:
            return
        # It also clears the last step's rows, since a row of padding must start no run.
        table = np.zeros((max(rows, len(self._run_lengths)), recurrence.NUM_COLUMNS), np.int64)
        lengths = np.append(np.ones(plan.num_decodes, np.int64), plan.chunk_lengths)
        states = (plan.states.states, plan.states.checkpoints) if plan.states else ()
        table[:rows] = recurrence.table_of_runs(lengths, plan.positions, *states)
        self._run_lengths = table[:rows, recurrence.RUN_LENGTH]
        upload_into(self._runs[: len(table)], table)

    def move_back(self, too_far: Tensor | None) -> None:
        """It follows `write`."""
        self.too_far = too_far
        if too_far is not None and self._rope_positions is not None:
            self._rope_positions[: len(too_far)] -= too_far
        if too_far is not None and self._runs is not None:
            self._runs[: len(too_far), recurrence.POSITION] -= too_far

    def real_positions(self, planned: Tensor) -> Tensor:
        return planned if self.too_far is None else planned - self.too_far

    def write_beams(self, beams: list[BeamRows], cells: list[Tensor]) -> None:
        """`cells` has [groups, beams times own tokens] for each. It clears the last step's rows."""
        if not (beams or self._end_of_beams):
            return
        end, count = beams[-1].first_row + beams[-1].num_beams if beams else 0, 0
        table = np.full((max(end, self._end_of_beams), 2), ALL_SHARED, np.int32)
        for one in beams:
            rows = table[one.first_row :][: one.num_beams]
            rows[:, 0] = one.num_shared_tokens
            rows[:, 1] = count + np.arange(len(rows)) * one.num_own_tokens - one.num_shared_tokens
            count += len(rows) * one.num_own_tokens
        upload_into(self._beam_rows[: len(table)], table)
        self._beam_cells, self._end_of_beams = self._fixed_cells, end
        if count > _MOST_CELLS_IN_A_GRAPH:
            # Each group's start on a multiple of 16 bytes, or Triton would compile anew.
            self._beam_cells = cells[0].new_zeros(len(cells[0]), count + -count % 4)
        if cells:
            self._beam_cells[:, :count] = torch.cat(cells, dim=1)

    def _write_groups(self, adapter_slots: Indices) -> None:
        """It also clears the last step's groups, which a padded step would read."""
        count = self._count_groups(len(adapter_slots))
        groups = group_rows(adapter_slots, self._group_size, max(count, self._num_groups_written))
        upload_into(self._adapter_groups[: len(groups)], groups)
        self._num_groups_written = count

    def _count_groups(self, rows: int) -> int:
        return count_groups(rows, self._group_size, self._max_adapters)
