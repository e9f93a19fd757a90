"""Chooses a GPU's kernels: Triton's where they work on this card, or else the reference ones."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch

from engine.config import EngineConfig, StartupError
from engine.execution.startup.observing import observe
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.gpu.attention.tasks import TaskPlanner
from engine.kernels.interface import Kernels
from engine.kernels.reference.backend import TorchKernels
from engine.kernels.reference.verification import Verdict, kernels_used, verify_kernel
from engine.kernels.reference.workload import KernelWorkload
from engine.layers.decoder import Model
from engine.models.checkpoints.files import one_line
from engine.progress import Progress
from engine.sharding.ranks import Ranks

if TYPE_CHECKING:
    from engine.kernels.gpu.backend import TritonKernels

_log = logging.getLogger("rayloom")

# No CUDA graph can hold their references.
_NEEDED_FOR_GRAPHS = "paged_attention", "convolve", "delta_rule", "selective_scan"


def first_kernels(device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype) -> Kernels:
    """A GPU starts on the reference kernels, and adopts Triton's once it has a model to try."""
    if device.type == "cpu":
        return CpuKernels(dtype, torch.get_num_threads(), cache_dtype=cache_dtype)
    return TorchKernels(device, dtype, cache_dtype)


def load_triton(
    device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype | None = None
) -> "TritonKernels":
    try:
        # Imported late, because a CPU build of torch comes without Triton.
        from triton.runtime import driver

        from engine.kernels.gpu.backend import TritonKernels

        if device.type == "cuda":
            driver.active.get_current_target()  # Builds Triton's own C module.
    except ImportError as error:
        raise StartupError(f"Triton cannot be loaded: {one_line(error)}") from error
    except Exception as error:  # the compiler, the linker and Triton each have their own types
        raise StartupError(
            "Triton cannot build its launcher, for which it needs a C compiler and Python's "
            f"headers (on Debian and Ubuntu, gcc and python3-dev): {one_line(error)}"
        ) from error
    return TritonKernels(device, dtype, cache_dtype)


class KernelChooser:
    """It is made before the weights load, since a product decides how its weights are laid out."""

    def __init__(self, config: EngineConfig, kernels: Kernels) -> None:
        # How each kernel that was tried did beside its reference.
        self.verdicts: dict[str, Verdict] = {}
        self._config, self._is_forced = config, config.gpu_kernels == "triton"
        self._kernels: TorchKernels | None = None
        self._triton: TritonKernels | None = None
        self._why_no_triton = ""
        if not isinstance(kernels, TorchKernels) or config.gpu_kernels == "torch":
            return
        self._kernels = kernels
        try:
            self._triton = load_triton(kernels.device, kernels.dtype, kernels.cache_dtype)
        except StartupError as error:
            if self._is_forced:
                raise
            _log.warning("%s. All kernels are replaced by slower PyTorch reference kernels.", error)
            self._why_no_triton = str(error)
        else:
            from engine.kernels.gpu.products.tuning import ProductChooser  # It needs Triton.

            kernels.product = ProductChooser(kernels, partial(self._try_product, self._triton))

    @property
    def fallbacks(self) -> list[str]:
        """The kernels that slower ones stand in for."""
        failed = [name for name, verdict in self.verdicts.items() if not verdict.passed]
        return [] if self._is_forced else failed

    def adopt_kernels(self, model: Model, ranks: Ranks) -> TaskPlanner | None:
        """There is a planner only with the kernels that CUDA graphs need.

        All ranks adopt the same ones, or they could pad a step or draw a token differently.
        """
        kernels, triton, block_size = self._kernels, self._triton, self._config.block_size
        if kernels is None:
            return None
        workload = observe(model, kernels, block_size)
        if triton is None:
            self.verdicts = dict.fromkeys(
                kernels_used(workload), Verdict(False, self._why_no_triton)
            )
            return None
        replaced = set()
        for kernel in Progress(kernels_used(workload), desc="Compiling and trying the kernels"):
            own = _catching_failure(
                kernel, partial(_tune_and_verify, kernel, triton, workload), triton
            )
            if self._accepts(
                kernel, min(ranks.all_gather_object(own), key=lambda verdict: verdict.passed)
            ):
                kernels.adopt(kernel, triton)
            else:
                replaced.add(kernel)
        # Each has timed its own, but tiles decide which graph a step takes.
        triton.tiles = ranks.all_gather_object(triton.tiles)[0]
        if replaced.intersection(_NEEDED_FOR_GRAPHS):
            return None
        return triton.tiles.planner([one.cache for one in workload.attentions])

    def _try_product(
        self, triton: "TritonKernels", name: str, trial: Callable[[], Verdict]
    ) -> bool:
        return self._accepts(name, _catching_failure(name, trial, triton))

    def _accepts(self, kernel: str, verdict: Verdict) -> bool:
        if kernel not in self.verdicts or self.verdicts[kernel].passed:
            self.verdicts[kernel] = verdict
        if not verdict.passed:
            outcome = "It is replaced by a slower one"
            if self._is_forced:
                outcome = "It is used all the same, because gpu_kernels is triton"
            _log.warning("The kernel %s %s. %s.", kernel, verdict.finding, outcome)
        return verdict.passed or self._is_forced


def _tune_and_verify(kernel: str, triton: "TritonKernels", workload: KernelWorkload) -> Verdict:
    if kernel == "paged_attention":
        triton.tune(workload)
    return verify_kernel(kernel, triton, workload)


def _catching_failure(
    kernel: str, trial: Callable[[], Verdict], triton: "TritonKernels"
) -> Verdict:
    try:
        return trial()
    except Exception as error:  # Triton, its compilers and CUDA each raise types of their own
        finding = f"fails with {type(error).__name__}: {one_line(error)}"
    try:
        if triton.device.type == "cuda":
            torch.cuda.synchronize()
    except RuntimeError as error:
        # A bad memory access leaves CUDA unusable for the rest of the process.
        raise StartupError(f"the kernel {kernel} {finding}. Set gpu_kernels to torch") from error
    return Verdict(False, finding)
