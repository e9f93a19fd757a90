"""Copies several of a plan's arrays to the device at once."""

import numpy as np
import torch
from torch import Tensor

from engine.kernels.interface import upload
from engine.step.plan import Indices


def upload_together(device: torch.device, *arrays: Indices) -> list[Tensor]:
    """Each part starts on a multiple of 16 bytes, as Triton compiles anew for other addresses."""
    starts = np.cumsum([0, *(len(array) + len(array) % 2 for array in arrays)]).tolist()
    parts = [slice(at, at + len(array)) for at, array in zip(starts, arrays, strict=False)]
    packed = np.zeros(starts[-1], np.int64)
    for part, array in zip(parts, arrays, strict=True):
        packed[part] = array
    uploaded = upload(packed, device)
    return [uploaded[part] for part in parts]
