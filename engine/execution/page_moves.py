"""One rank's pages in host memory, and their copies to and from the device.

The copies run beside the steps, in order: on a stream of their own on a GPU, and in a thread on
the CPU. They start once the steps before them are over.
"""

import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.interface import upload
from engine.kernels.reference.verification import Verdict
from engine.kv_cache import lazy_zeros
from engine.step.plan import Indices, PageMoves

# A page is spread over a pool's planes, so a run is gathered in pieces of this size. A GPU needs
# memory for those, and on the CPU they should stay in its cache.
GPU_PIECE_BYTES, _CPU_PIECE_BYTES = 64 * 2**20, 2**20
_PAUSE_S = 0.0005
# cudaHostRegisterPortable: every CUDA context of the process treats the memory as pinned.
_PORTABLE = 1


class HostPages:
    def __init__(self, pools: list[Tensor], counts: Sequence[int]) -> None:
        """There is one page more than `counts` says of each pool, since page 0 is never used."""
        # All are [pages, planes, words].
        self._pools = [pool.transpose(0, 1) for pool in pools]
        self._tensors = [
            lazy_zeros((count + 1, *pool.shape[1:]), pool.dtype, torch.device("cpu"))
            for pool, count in zip(self._pools, counts, strict=True)
        ]
        # Any thread may read and write the pages that the scheduler's `HostTier` gives it.
        self.arrays: list[NDArray[np.int32]] = [tensor.numpy() for tensor in self._tensors]
        self._device = pools[0].device
        self._thread = ThreadPoolExecutor(1, "page moves")
        self._stream: torch.cuda.Stream | None = None
        self._unfinished: deque[tuple[int, Callable[[], bool]]] = deque()
        self._last_finished = 0

    def start(self, runs: list[PageMoves]) -> None:
        if runs:
            start = self._start_in_thread if self._device.type == "cpu" else self._start_on_stream
            self._unfinished.append((runs[-1].number, start(runs)))

    def last_finished(self, is_idle: bool) -> int:
        """The number of the last run that is over. An idle engine pauses, or it would spin."""
        if is_idle and self._unfinished:
            time.sleep(_PAUSE_S)
        while self._unfinished and self._unfinished[0][1]():
            self._last_finished, _ = self._unfinished.popleft()
        return self._last_finished

    def pin(self) -> None:
        """A GPU copies by itself only to pinned memory. torch's own rounds up to a power of two."""
        self._stream, runtime = torch.cuda.Stream(), torch.cuda.cudart()
        for tensor in filter(torch.numel, self._tensors):
            address = tensor.data_ptr()
            torch.cuda.check_error(int(runtime.cudaHostRegister(address, tensor.nbytes, _PORTABLE)))
            # Or CUDA would go on taking the addresses for pinned after they are freed.
            weakref.finalize(self, runtime.cudaHostUnregister, address).atexit = False

    def verify(self) -> Verdict:
        """Take a page to host memory and back, before any step uses the cache."""
        page, only = self._pools[0][0], np.zeros(1, np.int64)
        pattern = torch.arange(page.numel(), dtype=page.dtype, device=page.device).view_as(page)
        page.copy_(pattern)
        for are_loads in (False, True):
            run = partial(PageMoves, number=0, are_states=False, pages=only, host_pages=only)
            self.start([run(are_loads=are_loads)])
            while self._unfinished:
                self.last_finished(is_idle=True)
            is_right = torch.equal(page, pattern)
            page.zero_()
        return Verdict(is_right, f"a page came back {'whole' if is_right else 'changed'}")

    def _start_in_thread(self, runs: list[PageMoves]) -> Callable[[], bool]:
        def copy() -> None:
            # torch would start a second team of threads, on the cores of the steps.
            for run in runs:
                pool, host = self._pools[run.are_states].numpy(), self.arrays[run.are_states]
                for pages, host_pages in self._pieces(run, _CPU_PIECE_BYTES):
                    if run.are_loads:
                        pool[pages] = host[host_pages]
                    else:
                        host[host_pages] = pool[pages]

        copying = self._thread.submit(copy)
        return lambda: copying.done() and copying.result() is None

    def _start_on_stream(self, runs: list[PageMoves]) -> Callable[[], bool]:
        assert self._stream is not None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for run in runs:
                pool, host = self._pools[run.are_states], self._tensors[run.are_states]
                for pages, host_pages in self._pieces(run, GPU_PIECE_BYTES):
                    indices = upload(pages, self._device)
                    piece = pool.new_empty(len(pages), *pool.shape[1:])
                    if not run.are_loads:
                        torch.index_select(pool, 0, indices, out=piece)
                    # Each copy costs the steps' thread time, so adjacent pages go in one.
                    breaks = np.flatnonzero(np.diff(host_pages) != 1) + 1
                    for start, end in pairwise([0, *breaks.tolist(), len(pages)]):
                        ends = (piece[start:end], host.narrow(0, host_pages[start], end - start))
                        target, source = ends if run.are_loads else ends[::-1]
                        target.copy_(source, non_blocking=True)
                    if run.are_loads:
                        pool.index_copy_(0, indices, piece)
        return self._stream.record_event().query

    def _pieces(self, run: PageMoves, size: int) -> Iterator[tuple[Indices, Indices]]:
        count = max(size // self.arrays[run.are_states][0].nbytes, 1)
        order = run.host_pages.argsort()
        for start in range(0, len(order), count):
            some = order[start : start + count]
            yield run.pages[some], run.host_pages[some]
