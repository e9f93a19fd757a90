"""Normalisation."""

from dataclasses import dataclass

from torch import Tensor

from engine.kernels.interface import Kernels


@dataclass(frozen=True)
class RMSNorm:
    kernels: Kernels
    # None where a model has no norm. The sum is then passed on as it is.
    weight: Tensor | None
    eps: float
    update_scale: float = 1.0

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Adds the last layer's update to the residual in place, and normalises the sum."""
        return self.kernels.add_rms_norm(residual, update, self.weight, self.eps, self.update_scale)
