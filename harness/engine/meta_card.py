"""torch's `meta` device as a stand-in for a GPU, which notes all that a real one would object to.

Its tensors have shapes but no values, so the real runner starts on it at any size within seconds.
It cannot see wrong numbers, races, or a wait that is hidden inside one of torch's operators.
"""

import inspect
import pickle
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction

from engine.config import EngineConfig
from engine.core import Engine
from engine.kernels.gpu import tuning
from engine.kernels.reference import verification
from engine.models.checkpoints.weights import ShapesOnly
from engine.sharding.ranks import ALONE, NcclGroup
from engine.sharding.shard import Shard

GIB = 2**30
META = torch.device("meta")
_aten = torch.ops.aten
_WAITING = (_aten._local_scalar_dense, _aten.item, _aten.is_nonzero, _aten.nonzero, _aten.equal)
_NO_KERNEL = (_aten.empty, _aten.empty_like, _aten.new_empty, _aten.empty_strided)
_32_BITS = (int, tl.int32)


def _caller():
    ours = [frame for frame in traceback.extract_stack() if "/engine/" in frame.filename]
    frame = next(one for one in reversed(ours) if one.filename != __file__)
    return f"{frame.filename.rpartition('/engine/')[2]}:{frame.lineno}"


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _description(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.is_meta
    return (
        tuple(map(_description, value)) if isinstance(value, list | tuple) else (type(value), value)
    )


# By a call's description: the layout of its result, or None if it has changed its first argument.
_known_calls = {}


def _quickly(operator, args, kwargs):
    """torch checks a call without values in Python, which is slow. The same call passes again."""
    if operator.is_view or torch.Tag.inplace_view in operator.tags or "out" in kwargs:
        return operator(*args, **kwargs)
    call = operator, _description(args), _description([*kwargs.items()])
    if call in _known_calls:
        layout = _known_calls[call]
        return (
            args[0]
            if layout is None
            else torch.empty_strided(*layout[:2], dtype=layout[2], device=META)
        )
    result = operator(*args, **kwargs)
    if result is args[0]:
        _known_calls[call] = None
    elif isinstance(result, torch.Tensor) and result.is_meta and not result.storage_offset():
        _known_calls[call] = result.shape, result.stride(), result.dtype
    return result


class LoneRank(NcclGroup):
    """One rank of several. It makes the real calls of NCCL, which the card stands in for."""

    def __init__(self, shard):
        self.shard, self.broadcasts = shard, []

    def all_gather_object(self, own):
        return [own] * self.shard.size

    def broadcast_object(self, message):
        self.broadcasts.append(pickle.dumps(message))


class MetaCard(TorchDispatchMode):
    def __init__(self, total=80 * GIB):
        super().__init__()
        self.total = self.free = total
        # What this process holds. A test sets it, as it does `free`.
        self.reserved = 0
        # Pairs of a kind and a place.
        self.faults = set()
        # What the host has asked of the card: kernels, copies and replays of graphs.
        self.launches = Counter()
        self.captures = 0
        # The names of the methods of multiplying that were tried.
        self.products = set()
        # The sizes of the registered host memory by its address, and the copies of that memory.
        self.registered, self.page_copies = {}, Counter()
        # Copies on the stream of their own end only while this is set.
        self.ends_copies = True
        self._stream = None
        # How many copies to the host have been started, and how many of them waited for.
        self._downloads = self._arrived = 0
        self._watching = self._capturing = False

    def start(self, model, token_bytes=(), rank=0, **settings):
        """A start may wait and copy as it likes, except in a capture. Steps may not."""
        self._watching = False
        config = EngineConfig(model=str(model), load_format="dummy", **settings)
        size = config.tensor_parallel_size
        engine = Engine.start(
            config, None, token_bytes, LoneRank(Shard(rank, size)) if size > 1 else ALONE
        )
        self._watching = True
        return engine

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operator.overloadpacket
        tensors = _tensors_in([*args, *kwargs.values()])
        on_card = [one.is_meta for one in tensors]
        if kind in (_aten._to_copy, _aten.to):
            given = (one for one in args if isinstance(one, torch.device))
            target = kwargs.get("device") or next(given, args[0].device)
            if target.type != args[0].device.type:
                non_blocking = kwargs.get("non_blocking") or args[3:4] == (True,)
                self._cross(args[0], non_blocking)
                copy = torch.zeros_like(args[0], device=target, dtype=kwargs.get("dtype"))
                if args[0].is_meta and non_blocking:
                    self._downloads = copy.download = self._downloads + 1
                return copy
        elif kind is _aten.copy_ and on_card[0] != on_card[1]:
            if self._is_registered(args[on_card[0]]):
                self._copy_pages(len(args[0]), on_card[0], args[2:3] == (True,))
            else:
                self._cross(args[1], args[2:3] == (True,))
            return args[0]
        elif kind is _aten._has_compatible_shallow_copy_type:
            return False
        elif any(on_card) and kind in _WAITING:
            self._fault("host sync")
            return tensors[0] if kind is _aten.nonzero else 0
        elif any(on_card) and any(one.dim() and not one.is_meta for one in tensors):
            self._fault("mixed devices")
            return tensors[0]
        if kind is _aten.index_put_ and tensors[1].dtype == torch.bool and on_card[1]:
            self._fault("host sync")
        result = _quickly(operator, args, kwargs) if any(on_card) else operator(*args, **kwargs)
        if any(on_card) and not operator.is_view and kind not in _NO_KERNEL:
            self.launches["torch"] += 1
        return result

    def launch(self, function, args, kwargs):
        self.launches["triton"] += 1
        parameters = inspect.signature(function).parameters
        for name, value in (dict(zip(parameters, args, strict=False)) | kwargs).items():
            if isinstance(value, torch.Tensor):
                if not value.is_meta:
                    self._fault("mixed devices", always=True)
                if value.storage_offset() * value.itemsize % 16:
                    self._fault("unaligned pointer", always=True)
            elif name in parameters and parameters[name].annotation in _32_BITS and value >= 2**31:
                self._fault("32-bit overflow", always=True)
        if kwargs.get("enable_fp_fusion") is not True:
            self._fault("fusion left to Triton's default", always=True)

    def try_product(self, product, reference, rows, rounds_inputs, backend):
        """The reference is left out, as it would take a turn for every expert."""
        self.products |= {method.name for method in product.methods.values()}
        x, routing = verification.product_inputs(reference.weight.shape, rows, backend)
        product.multiply(x[:, None] if routing else x, routing)
        return verification.Verdict(True, "was launched")

    def collective(self, *tensors):
        self.launches["collective"] += 1
        tensors = tree_leaves(tensors)
        if not all(one.is_meta and one.is_contiguous() for one in tensors):
            self._fault("a tensor that NCCL refuses", always=True)
        if len({(one.shape, one.dtype) for one in tensors}) > 1:
            self._fault("a tensor that NCCL refuses", always=True)

    def capture(self, work, _memory):
        self._capturing, before = True, self.launches.copy()
        try:
            work()
        finally:
            self._capturing, self.launches = False, before
        self.captures += 1
        return SimpleNamespace(replay=lambda: self.launches.update(graph=1), pool=int)

    def note_milestone(self, milestone):
        milestone.downloads = self._downloads

    def wait_for(self, milestone):
        self._arrived = max(self._arrived, milestone.downloads)

    def read(self, tensor):
        if getattr(tensor, "download", 0) > self._arrived:
            self._fault("a download is read too soon", always=True)
        return tensor

    def new_stream(self):
        def record_event():
            stream.has_waited = False
            return SimpleNamespace(query=lambda: self.ends_copies)

        def wait_stream(_):
            stream.has_waited = True

        stream = SimpleNamespace(
            has_waited=False, wait_stream=wait_stream, record_event=record_event
        )
        return stream

    @contextmanager
    def on_stream(self, stream):
        self._stream = stream
        yield
        self._stream = None

    def register(self, address, size, _flags):
        self.registered[address] = size
        return 0

    def _is_registered(self, tensor):
        return any(0 <= tensor.data_ptr() - at < size for at, size in self.registered.items())

    def _copy_pages(self, count, is_load, non_blocking):
        self.page_copies["load" if is_load else "save"] += count
        self.launches["pages"] += 1
        if not non_blocking:
            self._fault("host sync", always=True)
        if self._stream is None:
            self._fault("a page moves on the steps' stream", always=True)
        elif not self._stream.has_waited:
            self._fault("a page moves before the steps that write it", always=True)

    def _cross(self, source, non_blocking):
        self.launches["copy"] += 1
        if self._capturing:
            self._fault("copy in a capture")
        elif not non_blocking or not (source.is_meta or getattr(source, "pinned", False)):
            self._fault("host sync")

    def _fault(self, kind, always=False):
        if self._watching or self._capturing or always:
            self.faults.add((kind, _caller()))


def _pinned(tensor):
    tensor.pinned = True
    return tensor


def _no_random_values(workload, *shape, seed=0):
    return torch.empty(shape, dtype=workload.dtype, device=META)


def _verify_without_values(kernel, backend, workload):
    verification._TRIALS[kernel](backend, workload)
    return verification.Verdict(True, "was launched")


def _first_that_works(job, candidates, trial):
    """In place of timing them all, which would take most of the time and tell nothing."""
    return next((one for one in candidates if tuning.judged(one, trial)), None)


@contextmanager
def meta_card(compile_kernel=None, **options):
    """`compile_kernel` gets each launch too."""
    card, empty, equal = MetaCard(**options), torch.empty, torch.equal
    milestone, numpy = "engine.execution.outputs.pending.Milestone", torch.Tensor.numpy
    cudart = SimpleNamespace(cudaHostRegister=card.register, cudaHostUnregister=card.registered.pop)

    def run(kernel, *args, grid, warmup, **kwargs):
        card.launch(kernel.fn, args, kwargs)
        if max(grid[1:], default=0) > 65535:
            card._fault("grid too large", always=True)
        if compile_kernel:
            compile_kernel(kernel, *args, grid=grid, **kwargs)

    def empty_maybe_pinned(*args, pin_memory=False, **kwargs):
        return _pinned(empty(*args, **kwargs)) if pin_memory else empty(*args, **kwargs)

    stand_ins = {
        "engine.execution.startup.runner.choose_device": lambda _: META,
        "engine.execution.startup.kernels.verify_kernel": _verify_without_values,
        "engine.kernels.gpu.attention.tuning.verify_kernel": _verify_without_values,
        "engine.kernels.gpu.products.tuning.verify_product": card.try_product,
        "engine.kernels.gpu.tuning.fastest": _first_that_works,
        "engine.execution.graphs.capture": card.capture,
        "engine.execution.startup.graphs.verify_graphs": lambda _: verification.Verdict(True, ""),
        f"{milestone}.__init__": lambda one, _: card.note_milestone(one),
        f"{milestone}.is_reached": lambda _: False,
        f"{milestone}.wait": lambda one: card.wait_for(one),
        "torch.Tensor.numpy": lambda tensor: numpy(card.read(tensor)),
        "engine.models.loading.open_weights": lambda *_: ShapesOnly(),
        "engine.models.heads.open_weights": lambda *_: ShapesOnly(),
        "engine.kernels.reference.workload.KernelWorkload.random": _no_random_values,
        "torch.Tensor.pin_memory": lambda tensor: _pinned(tensor.clone()),
        "torch.distributed.all_reduce": card.collective,
        "torch.distributed.all_gather": card.collective,
        "torch.empty": empty_maybe_pinned,
        "torch.equal": lambda a, b: a.is_meta or equal(a, b),
        "torch.cuda.Stream": card.new_stream,
        "torch.cuda.stream": card.on_stream,
        "torch.cuda.current_stream": lambda: None,
        "torch.cuda.cudart": lambda: cudart,
        "torch.cuda.check_error": lambda status: None,
        "torch.cuda.is_bf16_supported": lambda **_: True,
        "torch.cuda.mem_get_info": lambda: (card.free, card.total),
        "torch.cuda.memory_reserved": lambda: card.reserved,
        "torch.cuda.memory_allocated": lambda: card.reserved,
        "torch.cuda.max_memory_allocated": lambda: card.reserved,
        "torch.cuda.reset_peak_memory_stats": lambda: None,
        "torch.cuda.set_sync_debug_mode": lambda _: None,
    }
    if compile_kernel is None:
        stand_ins["torch.cuda.get_device_capability"] = lambda: (9, 0)
    with ExitStack() as patches:
        for name, stand_in in stand_ins.items():
            patches.enter_context(patch(name, stand_in))
        for kind in (JITFunction, InterpretedFunction):
            patches.enter_context(patch.object(kind, "run", run))
        with card:
            yield card
