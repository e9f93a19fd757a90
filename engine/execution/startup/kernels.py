"""Chooses a GPU's kernels: Triton's where they work on this card, and their twins where not."""

import logging
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from engine.config import EngineConfig, StartupError
from engine.execution.runner import kv_cache_spec
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.interface import AttentionSpec, HeadNorms, Kernels, upload
from engine.kernels.twins.backend import TorchKernels
from engine.kernels.twins.trials import Verdict, judge, kernels_used
from engine.kernels.twins.workload import Rotation, Workload
from engine.kv_cache import KVCache, LayerCache
from engine.layers.context import ForwardContext
from engine.models.files import one_line
from engine.models.interface import Model

if TYPE_CHECKING:
    from engine.kernels.gpu.backend import TritonKernels

_log = logging.getLogger("rayloom")


def first_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    """A GPU starts on the twins, and adopts Triton's kernels once it has a model to try."""
    if device.type == "cpu":
        return CpuKernels(dtype, torch.get_num_threads())
    return TorchKernels(device, dtype)


class _Observer:
    """An `Attention` that computes nothing, and notes how the layers call it."""

    def __init__(self, num_heads: int) -> None:
        self._num_heads = num_heads
        self.rotations: dict[tuple[bool, bool], Rotation] = {}
        self.specs: dict[AttentionSpec, None] = {}

    def rotate_and_store(
        self, heads: Tensor, rope_table: Tensor | None, norms: HeadNorms | None, cache: LayerCache
    ) -> Tensor:
        self.rotations[rope_table is None, norms is None] = Rotation(rope_table, norms)
        return heads[:, : self._num_heads].contiguous()

    def attend(self, queries: Tensor, cache: LayerCache, spec: AttentionSpec) -> Tensor:
        self.specs[spec] = None
        return queries


def observe(model: Model, kernels: Kernels, block_size: int) -> Workload:
    shape, observer = model.shape, _Observer(model.shape.num_heads)
    spec = kv_cache_spec(shape, kernels, block_size)
    zero = upload(np.zeros(1, np.int64), kernels.device)
    cache = KVCache(spec, 1, kernels.device)
    context = ForwardContext(positions=zero, attention=observer, kv_cache=cache)
    hidden = model.forward(embeddings := model.embed(zero), context)
    return Workload(
        device=hidden.device,
        dtype=embeddings.dtype,
        cache=spec,
        num_heads=shape.num_heads,
        vocabulary=shape.vocab_size,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        rotations=tuple(observer.rotations.values()),
        attention_specs=tuple(observer.specs),
    )


def load_triton(device: torch.device, dtype: torch.dtype) -> "TritonKernels":
    try:
        # Imported late, because a CPU build of torch comes without Triton.
        from triton.runtime import driver

        from engine.kernels.gpu.backend import TritonKernels

        if device.type == "cuda":
            driver.active.get_current_target()  # Builds Triton's own C module.
    except ImportError as error:
        raise StartupError(f"Triton cannot be loaded: {one_line(error)}") from error
    except Exception as error:  # from the compiler, the linker or Triton's search for them
        raise StartupError(
            "Triton cannot build its launcher, for which it needs a C compiler and Python's "
            f"headers (on Debian and Ubuntu, gcc and python3-dev): {one_line(error)}"
        ) from error
    return TritonKernels(device, dtype)


def adopt_triton(
    config: EngineConfig, kernels: TorchKernels, workload: Workload
) -> tuple["TritonKernels | None", dict[str, Verdict]]:
    """Triton's back end if it loads, and how each of its kernels did beside its twin."""
    try:
        triton = load_triton(kernels.device, kernels.cache_dtype)
    except StartupError as error:
        if config.gpu_kernels == "triton":
            raise
        _log.warning("%s. All kernels are replaced by slower PyTorch twins.", error)
        return None, dict.fromkeys(kernels_used(workload), Verdict(False, str(error)))

    verdicts = {}
    for kernel in kernels_used(workload):
        verdicts[kernel] = verdict = _try_kernel(kernel, triton, workload)
        if verdict.passed or config.gpu_kernels == "triton":
            kernels.adopt(kernel, triton)
        if not verdict.passed:
            outcome = "It is replaced by its slower PyTorch twin"
            if config.gpu_kernels == "triton":
                outcome = "It is used all the same, because gpu_kernels is triton"
            _log.warning("The kernel %s %s. %s.", kernel, verdict.finding, outcome)
    return triton, verdicts


def _try_kernel(kernel: str, triton: "TritonKernels", workload: Workload) -> Verdict:
    try:
        if kernel == "paged_attention":
            triton.tune(workload)
        return judge(kernel, triton, workload)
    except Exception as error:  # Triton, its compilers and CUDA each raise types of their own
        finding = f"fails with {type(error).__name__}: {one_line(error)}"
    try:
        if workload.device.type == "cuda":
            torch.cuda.synchronize()
    except RuntimeError as error:
        # A bad memory access leaves CUDA unusable for the rest of the process.
        raise StartupError(f"the kernel {kernel} {finding}. Set gpu_kernels to torch") from error
    return Verdict(False, finding)
