"""The memory that a part of the engine holds."""

import torch


def bytes_held(part):
    return sum(_tensors_in(part).values())


def _tensors_in(part):
    """The bytes behind each tensor, by their address."""
    if isinstance(part, torch.Tensor):
        return {part.untyped_storage().data_ptr(): part.untyped_storage().nbytes()}
    if not isinstance(part, list | tuple):
        part = vars(part).values() if type(part).__module__.startswith("engine.") else ()
    return {address: size for one in part for address, size in _tensors_in(one).items()}
