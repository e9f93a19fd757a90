"""A stand-in for a CUDA graph, for torch's operators and Triton's interpreter on the CPU.

As on a card, nothing runs during a capture. A replay repeats each call with the numbers and the
addresses that it had then, and runs none of the Python that lay between the calls.
"""

import weakref
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def capture(work, _memory):
    """In place of `engine.execution.graphs.capture`, whose first run only warms a card up."""
    from triton.runtime.interpreter import InterpretedFunction  # Only Linux has Triton.

    graph, run = RecordedGraph(), InterpretedFunction.run

    def launch(kernel, *args, **kwargs):
        graph.note(partial(run, kernel), args, kwargs, results=())

    # The engine takes short cuts through NumPy for tensors on the CPU, which no graph would hold.
    as_on_a_card = patch.object(Tensor, "is_cpu", False)
    with patch.object(InterpretedFunction, "run", launch), as_on_a_card, graph:
        work()
    return graph


class _Address:
    """Where a tensor lay. It does not keep the memory from being freed."""

    def __init__(self, tensor):
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage = self._storage()
        assert storage is not None, f"a graph uses freed memory, of shape {self._layout[1]}"
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []
        # What the capture has allocated, which lives as long as the graph does.
        self._own = []

    def pool(self):
        return None

    def note(self, function, args, kwargs, results):
        self._calls.append((function, *tree_map_only(Tensor, _Address, (args, kwargs, results))))

    def replay(self):
        for function, *recorded in self._calls:
            args, kwargs, results = tree_map_only(_Address, _Address.tensor, recorded)
            values = function(*args, **kwargs)
            for result, value in zip(tree_leaves(results), tree_leaves(values), strict=False):
                result.copy_(value)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # An operator such as `reshape` is a view or a copy, which only its parts tell.
        with self:
            parts = operator.decompose(*args, **kwargs)
        if parts is not NotImplemented:
            return parts
        if operator is torch.ops.aten.lift_fresh.default and not args[0].dim():
            self._own.append(args[0])  # A number, which a card would get as an argument.
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        results = self._results_without_values(operator, args, kwargs)
        self.note(operator, args, kwargs, results)
        return results

    def _results_without_values(self, operator, args, kwargs):
        """This fails, as a capture does, if the host asks for a value."""
        given = {}

        def without_values(tensor):
            given[shape_only := _empty_like(tensor, "meta")] = tensor
            return shape_only

        def with_memory(shape_only):
            if shape_only not in given:
                self._own.append(_empty_like(shape_only, "cpu"))
            return given[shape_only] if shape_only in given else self._own[-1]

        args, kwargs = tree_map_only(Tensor, without_values, (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        return tree_map_only(Tensor, with_memory, operator(*args, **kwargs))


def _empty_like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
