"""The CPU's counterpart of a CUDA graph: a forward pass that is recorded once and then replayed.

A replay is one native call. It spends no time in Python, and does not compete for Python's lock
with the threads that deliver tokens. Unlike a CUDA graph, one record serves any number of rows.
"""

import traceback
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from engine.config import StartupError
from engine.kernels.cpu.attention.paged import PagedAttention
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.interface import BatchLayout
from engine.layers.context import ForwardContext
from engine.layers.decoder import Model

# These calls touch no value. They allocate memory, or describe it, as `__get__` does for `x.shape`.
_WITHOUT_VALUES = {"empty", "frombuffer", "data_ptr", "untyped_storage", "is_contiguous"}
_WITHOUT_VALUES |= {"__get__", "__len__", "dim", "numel", "size", "stride"}
# Nor do these if they give a view, but most of them copy when they cannot.
_VIEWS = {"__getitem__", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_VIEWS |= {"split", "chunk", "transpose", "contiguous", "to", "float"}


class CpuGraph:
    def __init__(self, model: Model, kernels: CpuKernels, largest: ForwardContext) -> None:
        """`largest` has as many rows as any step that is to be replayed."""
        self._launcher = kernels.launcher
        embeddings = torch.empty(len(largest.positions), model.shape.hidden_size)
        inputs = embeddings, largest.layouts[0].slots, largest.positions
        # NumPy's copies take a fraction of the time of torch's.
        self._inputs = [tensor.numpy() for tensor in inputs]
        self._attentions = cast(list[PagedAttention], list(largest.attentions.values()))
        with self._launcher.recording() as self.program, _OnlyLaunches():
            self._hidden = model.forward(embeddings, largest)

    def holds(self, layout: BatchLayout) -> bool:
        return len(layout.host_positions) <= len(self._inputs[0])

    def replay(self, embeddings: Tensor, layout: BatchLayout) -> Tensor:
        """Each row's hidden state. Valid until the next replay."""
        rows = len(layout.host_positions)
        for recorded, given in zip(
            self._inputs, (embeddings, layout.slots, layout.positions), strict=True
        ):
            recorded[:rows] = given.numpy()
        for attention in self._attentions:
            attention.rewrite(layout)
        self._launcher.run(self.program, rows)
        return self._hidden[:rows]


class _OnlyLaunches(TorchFunctionMode):
    """Refuses a torch call that reads or writes values, since no replay would repeat it.

    It is not a dispatch mode, because `tolist` and `numpy` read values without the dispatcher.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in _WITHOUT_VALUES:
            return func(*args, **kwargs)
        # A second tensor would be an index or a size, whose value the call reads.
        if name in _VIEWS and len(inputs := _tensors_in([args, *kwargs.values()])) == 1:
            result, memory = func(*args, **kwargs), inputs[0].untyped_storage().data_ptr()
            if all(one.untyped_storage().data_ptr() == memory for one in _tensors_in(result)):
                return result
        stack = traceback.extract_stack()[:-1]
        caller = next(one for one in stack[::-1] if not one.filename.startswith(torch.__path__[0]))
        raise StartupError(
            f"the torch call {name} at {caller.filename}:{caller.lineno} cannot be recorded in the "
            "CPU's replayed pass. Pass it to kernels.change_rows, or set enforce_eager"
        )


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []
