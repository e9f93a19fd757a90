"""The pages that a search's beams hold, beside those of its slot."""

import numpy as np
from numpy.typing import NDArray

from engine.scheduling.kv.pages import PageAllocator, Pages
from engine.scheduling.kv.states import StateTable
from engine.step.limits import Limits
from engine.step.plan import Indices


class BeamPages:
    """Each row of a beam takes the next cell, which is the room for one token in a block.

    So beams share blocks, and a fork copies no KV. Only the device knows which cells make up which
    beam. A cell is kept until the search ends, even if its beam dies.
    """

    def __init__(
        self,
        allocator: PageAllocator,
        limits: Limits,
        blocks: Pages,
        num_cells: int,
        state_table: StateTable | None,
        slot: int,
    ) -> None:
        """It starts with so many cells taken, in [groups of layers, 0 or 1] blocks of the slot."""
        self._allocator, self._limits, self._state_table = allocator, limits, state_table
        self.blocks, self.num_cells = blocks, num_cells
        allocator.retain(blocks.ravel())
        # With linear attention, one for each beam.
        self.states = state_table.lend(slot) if state_table else np.empty(0, np.int32)

    def reserve(self, cells: int) -> bool:
        """Add blocks until it has so many free cells, unless too few blocks are free."""
        groups, held = self.blocks.shape
        if (missing := self._limits.blocks_for(self.num_cells + cells) - held) > 0:
            if groups * missing > self._allocator.num_free:
                return False
            fresh = self._allocator.allocate(groups * missing).reshape(groups, missing)
            self.blocks = np.hstack([self.blocks, fresh])
        return True

    def take_cells(self, count: int) -> NDArray[np.int32]:
        """As `BeamRows.cells` has them."""
        size, first = self._limits.block_size, self.num_cells
        columns, places = np.divmod(np.arange(first, first + count, dtype=np.int32), size)
        self.num_cells += count
        return self.blocks[:, columns] * size + places

    def fork_states(self, parents: Indices) -> None:
        if self._state_table:
            self.states = self._state_table.fork_beams(self.states, parents)

    def free(self) -> None:
        self._allocator.release(self.blocks.ravel())
        if self._state_table:
            self._state_table.allocator.release(self.states)
