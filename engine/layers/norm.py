"""Normalisation."""

import torch
from torch import Tensor

from engine.layers.context import Scope


class RMSNorm:
    def __init__(self, scope: Scope, width: int, eps: float) -> None:
        self._kernels = scope.kernels
        self.weight = scope.read("weight", width).to(scope.kernels.device, torch.float32, copy=True)
        self.eps = eps

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """Adds the last layer's update to the residual in place, and normalises the sum."""
        return self._kernels.add_rms_norm(residual, update, self.weight, self.eps)
