"""Rotary position embeddings, with the scalings that stretch them over a longer context."""

import math
from typing import Any

import torch
from torch import Tensor


class Rope:
    def __init__(self, parameters: dict[str, Any], head_dim: int, device: torch.device) -> None:
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies = 1.0 / parameters["rope_theta"] ** exponents
        self._magnitude = 1.0
        # Each scaling slows some share of each frequency by `factor`.
        match parameters["rope_type"]:
            case "linear":
                slowed = torch.ones_like(frequencies)
            case "llama3":
                slowed = _llama3_share(parameters, frequencies)
            case "yarn":
                slowed = _yarn_share(parameters, head_dim)
                self._magnitude = _yarn_magnitude(parameters)
            case _:
                slowed = torch.zeros_like(frequencies)
        stretched = frequencies / parameters.get("factor", 1.0)
        self._frequencies = (stretched * slowed + frequencies * (1 - slowed)).to(device)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines in float32, each [tokens, head_dim / 2]."""
        angles = positions[:, None] * self._frequencies
        if self._magnitude == 1.0:
            return angles.cos(), angles.sin()
        return angles.cos() * self._magnitude, angles.sin() * self._magnitude


def _llama3_share(parameters: dict[str, Any], frequencies: Tensor) -> Tensor:
    turns = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return ((high - turns) / (high - low)).clamp(0, 1)


def _yarn_share(parameters: dict[str, Any], head_dim: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        wavelength = parameters["original_max_position_embeddings"] / times
        return head_dim / 2 * math.log(wavelength / (2 * math.pi), parameters["rope_theta"])

    first = pair_that_turns(parameters.get("beta_fast") or 32)
    last = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return ((torch.arange(head_dim // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


def _yarn_magnitude(parameters: dict[str, Any]) -> float:
    if parameters.get("attention_factor") is not None:
        return parameters["attention_factor"]
    growth = 0.1 * math.log(max(parameters["factor"], 1))
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return (1 + growth * parameters["mscale"]) / (1 + growth * parameters["mscale_all_dim"])
    return 1 + growth
