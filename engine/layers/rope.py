"""Rotary position embeddings, with the scalings that stretch them over a longer context."""

import math
from typing import Any

import torch
from torch import Tensor

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def make_rope_table(config: Any, head_dim: int, positions: int) -> Tensor:
    """[positions, head_dim] in float32: each position's cosines, and then its sines."""
    parameters = dict(config.rope_parameters)
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    frequencies = 1.0 / parameters["rope_theta"] ** exponents
    magnitude = 1.0
    # Each scaling slows some share of each frequency by `factor`.
    match parameters["rope_type"]:
        case "linear":
            slowed = torch.ones_like(frequencies)
        case "llama3":
            slowed = _llama3_share(parameters, frequencies)
        case "yarn":
            growth = config.max_position_embeddings / parameters["original_max_position_embeddings"]
            parameters["factor"] = parameters.get("factor") or growth
            slowed, magnitude = _yarn_share(parameters, head_dim), _yarn_magnitude(parameters)
        case _:
            slowed = torch.zeros_like(frequencies)
    stretched = frequencies / parameters.get("factor", 1.0)
    angles = torch.arange(positions)[:, None] * (stretched * slowed + frequencies * (1 - slowed))
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(magnitude)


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
