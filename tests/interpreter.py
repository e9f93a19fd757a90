"""Makes Triton's interpreter as unforgiving as a card, and takes some wasted work out of it."""

import random
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.language import target_info
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from tests.kernel_memory import LaunchMemory

# NumPy lacks these types, so the interpreter holds their bits in integers.
_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
_VALUE_OF_BITS = {
    "bf16": (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32),
    "fp8e4nv": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy(),
}
_TF32_BITS = np.uint32(0xFFFFE000)
_program_order = random.Random(0)


def install():
    _skip_unread_overflow_checks()
    _patch_the_language_once_per_launch()
    _round_as_a_card_does()
    _shuffle_programs()
    _guard_memory()
    _mend_older_releases()


@contextmanager
def as_card(capability=90):
    """Kernels see this compute capability, and `torch.empty` gives NaN or the largest integer."""
    _program_order.seed(0)
    was_filling = torch.are_deterministic_algorithms_enabled()
    # The public switch for this takes seconds to import torch's compiler.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        with patch.object(target_info, "current_target", lambda: GPUTarget("cuda", capability, 32)):
            yield
    finally:
        torch._C._set_deterministic_algorithms(was_filling)


def _around(owner, *names):
    """Puts the decorated function in place of each of these. It gets the original first."""

    def decorate(function):
        for name in names:
            original = getattr(owner, name)
            setattr(owner, name, lambda *a, _old=original, **k: function(_old, *a, **k))

    return decorate


def _skip_unread_overflow_checks():
    """Each integer operation is done again in 64 bits, for an assertion that only debug reads."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once_per_launch():
    """At each call within a kernel, such as `tl.sum`, it searches all of Triton for built-ins."""
    patches_by_module = {}

    @_around(interpreter, "_patch_lang")
    def patch_once(patch_language, function):
        if function.__module__ not in patches_by_module:
            patches_by_module[function.__module__] = patch_language(function)
        return patches_by_module[function.__module__]

    @_around(GridExecutor, "__call__")
    def launch_afresh(launch, *args, **kwargs):
        patches_by_module.clear()
        return launch(*args, **kwargs)


def _is_narrow(handle):
    return handle.dtype.scalar.name in _NARROW


def _widened(handle):
    if not _is_narrow(handle):
        return handle
    return TensorHandle(_VALUE_OF_BITS[handle.dtype.scalar.name][handle.data], tl.float32)


def _rounded(values, dtype):
    """To the nearest, or to the even one of two. FP8 has no infinity, and takes its largest."""
    wide = torch.from_numpy(np.array(values, np.float32))
    if dtype == tl.float8e4nv:
        wide = wide.clamp(-448, 448)
    bits = torch.uint16 if dtype == tl.bfloat16 else torch.uint8
    return TensorHandle(wide.to(_NARROW[dtype.name]).view(bits).numpy(), dtype)


def _round_as_a_card_does():
    @_around(InterpreterBuilder, "cast_impl", "create_fp_to_fp")
    def cast(original, builder, source, target, rounding=ir.ROUNDING_MODE.RTNE):
        if rounding == ir.ROUNDING_MODE.RTZ:
            return original(builder, source, target, rounding)
        values, target = _widened(source).data, target.scalar
        if tl.float8e4nv in (source.dtype.scalar, target):
            assert target_info.cuda_capability_geq(8, 9), "this card has no FP8"
        if target.name in _NARROW:
            return _rounded(values, target)
        return TensorHandle(values.astype(interpreter._get_np_dtype(target)), target)

    @_around(InterpreterBuilder, "binary_op", "unary_op", "create_fma")
    def compute(original, builder, first, *rest):
        if not _is_narrow(first):
            return original(builder, first, *rest)
        wide = [_widened(one) if isinstance(one, TensorHandle) else one for one in (first, *rest)]
        result = original(builder, *wide).data
        if result.dtype == bool:
            return TensorHandle(result, tl.int1)
        return _rounded(result, first.dtype.scalar)

    @_around(InterpreterBuilder, "create_inline_asm")
    def assembly(_, builder, code, constraints, operands, *rest):
        """The interpreter runs none, and the kernels have only this one instruction."""
        dtype = operands[0].dtype.scalar
        assert code == f"fma.rn.{dtype.name.replace('fp', 'f')}x2 $0, $1, $2, $3;"
        a, b, c = (_widened(one).data.astype(np.float64) for one in operands)
        result = builder.cast_impl(TensorHandle(a * b + c, tl.float64), dtype)
        return SimpleNamespace(get_result=lambda _: result)

    @_around(interpreter.ReduceOps, "sum")
    def add_up(original, reduction, terms):
        if not _is_narrow(terms.handle):
            return original(reduction, terms)
        total = _widened(terms.handle).data.sum(reduction.axis, keepdims=reduction.keep_dims)
        return reduction.to_tensor(_rounded(total, terms.dtype).data, terms.dtype)

    @_around(InterpreterBuilder, "create_dot")
    def dot(original, builder, a, b, total, precision, *rest):
        if a.dtype == tl.float8e4nv:
            assert target_info.cuda_capability_geq(8, 9), "this card has no FP8"
        if a.dtype == tl.float32 and precision == ir.INPUT_PRECISION.TF32:
            cut = ((one.data.view(np.uint32) & _TF32_BITS).view(np.float32) for one in (a, b))
            a, b = (TensorHandle(one, tl.float32) for one in cut)
        return original(builder, _widened(a), _widened(b), total, precision, *rest)

    @_around(interpreter, "_implicit_cvt")
    def take_argument(original, value):
        """Left as Python's float, it would take the precision of whatever it meets."""
        if not isinstance(value, float):
            return original(value)
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)


def _shuffle_programs():
    waiting = []

    @_around(InterpreterBuilder, "set_grid_dim")
    def start_launch(original, builder, *grid):
        waiting[:] = np.ndindex(*grid)
        _program_order.shuffle(waiting)
        original(builder, *grid)

    @_around(InterpreterBuilder, "set_grid_idx")
    def start_program(original, builder, *_):
        original(builder, *waiting.pop())


def _junk(pointers):
    dtype = pointers.get_element_ty()
    junk = np.empty(pointers.data.shape, interpreter._get_np_dtype(dtype))
    # Where a narrow float has all its bits set, it is NaN too.
    junk[...] = np.iinfo(junk.dtype).max if junk.dtype.kind in "iu" else np.nan
    return TensorHandle(junk, dtype)


def _guard_memory():
    """`LaunchMemory` sees every access, and a load gives junk where it is masked or races."""
    kernel, memory, has_other = None, None, False

    def touched(pointers, mask):
        return pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]

    @_around(GridExecutor, "__call__")
    def start_launch(launch, executor, *args, **kwargs):
        nonlocal kernel, memory
        kernel = executor.fn.__name__
        given = (getattr(one, "base", one) for one in tree_leaves((args, kwargs)))
        memory = LaunchMemory(one.untyped_storage() for one in given if torch.is_tensor(one))
        return launch(executor, *args, **kwargs)

    @_around(InterpreterBuilder, "set_grid_idx")
    def start_program(original, *args):
        memory.start_program()
        original(*args)

    InterpreterBuilder.create_barrier = lambda _: memory.barrier()

    @_around(TritonSemantic, "load")
    def note_other(original, semantic, pointers, mask, other, *rest):
        """By the time it reaches the builder, a scalar's `other=0` has become None."""
        nonlocal has_other
        has_other = other is not None
        return original(semantic, pointers, mask, other, *rest)

    @_around(InterpreterBuilder, "create_masked_load")
    def load(original, builder, pointers, mask, other, *rest, **options):
        races = memory.races(touched(pointers, mask))
        if other is None and not has_other:
            other = _junk(pointers)
        loaded = original(builder, pointers, mask, other, *rest, **options)
        if races:
            # It is no error yet, since the rows of a rehearsal race for their scratch memory.
            print(f"A race in {kernel}: it reads what it may still be writing.")
            is_race = np.isin(pointers.data, races) & mask.data
            loaded.data = np.where(is_race, _junk(pointers).data, loaded.data)
        return loaded

    @_around(InterpreterBuilder, "create_masked_store")
    def store(original, builder, pointers, value, mask, *rest):
        memory.store(touched(pointers, mask))
        return original(builder, pointers, value, mask, *rest)

    @_around(InterpreterBuilder, "create_atomic_rmw")
    def update(original, builder, operation, pointers, value, mask, order, *rest):
        memory.atomic(touched(pointers, mask), "ACQUIRE" in order.name, "RELEASE" in order.name)
        return original(builder, operation, pointers, value, mask, order, *rest)


def _mend_older_releases():
    """Triton 3.6 has no constants in bfloat16, and makes an index in a way that NumPy refuses."""
    InterpreterBuilder.get_bf16 = lambda _, value: _rounded([value], tl.bfloat16)

    @_around(interpreter, "_patch_lang_tensor")
    def patch_tensors(original, tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))
