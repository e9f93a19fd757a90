"""Rotary position embeddings, with the scalings that stretch them over a longer context."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


class Rope(NamedTuple):
    """The kernels turn element i of a head together with element i + head_dim / 2.

    A model that pairs its elements otherwise, or that turns only some, has its queries and keys
    rearranged as they are loaded. Their dot products stay the same.
    """

    # [positions, head_dim] in float32: each position's cosines, and then its sines. With longrope
    # it has the positions of a short sequence, and then those of a long one.
    table: Tensor
    # Which of the checkpoint's elements comes in each place of a head.
    head_order: Tensor
    # [positions] in float32: what a query is multiplied by, if that depends on its position.
    query_scales: Tensor | None = None


class RopeAxes:
    """Positions on several axes, where each frequency follows one of the axes.

    The kernels know only a row's place in a table. So the tables get spare rows, and each step puts
    the angles of its image tokens together there. Text is at one place on all axes, and needs none.
    """

    def __init__(self, tables: list[Tensor], axes: tuple[int, ...], max_rows: int) -> None:
        """`axes` is as in a `VisionSpec`. It must be made before a graph has a table's address."""
        self._tables = tables
        self._first_spare, width = tables[0].shape
        of_pairs = (axes + (0,) * width)[: width // 2]
        self._axis_of_column = torch.tensor(of_pairs * 2, device=tables[0].device)
        for table in tables:
            table.resize_(self._first_spare + max_rows, width)

    def place(self, coordinates: Tensor) -> Tensor:
        """Takes [tokens, axes], and gives each token's place in the tables until the next call."""
        first, end = self._first_spare, self._first_spare + len(coordinates)
        for table in self._tables:
            table[first:end] = table.gather(0, coordinates[:, self._axis_of_column])
        return torch.arange(first, end, device=coordinates.device)


def short_context(parameters: dict[str, Any], max_model_len: int) -> int | None:
    """As `ModelShape.short_context`. None if no sequence can pass it."""
    original = parameters.get("original_max_position_embeddings", max_model_len)
    return original if parameters["rope_type"] == "longrope" and max_model_len > original else None


def make_rope(
    parameters: dict[str, Any],
    *,
    head_dim: int,
    trained_context: int,
    max_model_len: int,
    interleaved: bool,
    device: torch.device,
) -> Rope:
    # The proportional type has the frequencies of a whole head, and stills the slowest of them.
    share = (
        None
        if parameters["rope_type"] == "proportional"
        else parameters.get("partial_rotary_factor")
    )
    width = int(head_dim * (share or 1))
    if original := parameters.get("original_max_position_embeddings"):
        parameters = parameters | {"factor": parameters.get("factor") or trained_context / original}
    frequencies, magnitude = _frequencies(parameters, width)
    short = short_context(parameters, max_model_len)
    angles = torch.arange(short or max_model_len)[:, None] * frequencies
    if short:
        slow, _ = _frequencies(parameters | {"short_factor": parameters["long_factor"]}, width)
        angles = torch.cat([angles, torch.arange(max_model_len)[:, None] * slow])
    table = torch.zeros(len(angles), 2, head_dim // 2)
    table[:, 0] = 1
    table[:, 0, : width // 2] = angles.cos().mul_(magnitude)
    table[:, 1, : width // 2] = angles.sin_().mul_(magnitude)

    turned = torch.arange(width).view(-1, 2).T if interleaved else torch.arange(width).view(2, -1)
    order = torch.cat([turned, torch.arange(width, head_dim).view(2, (head_dim - width) // 2)], 1)
    return Rope(table.flatten(1).to(device), order.flatten())


def _frequencies(parameters: dict[str, Any], width: int) -> tuple[Tensor, float]:
    """Of each pair, and what its cosine and sine are multiplied by."""
    wavelengths = parameters["rope_theta"] ** (torch.arange(0, width, 2).float() / width)
    frequencies, magnitude = 1.0 / wavelengths, 1.0
    # Most scalings slow some share of each frequency by `factor`.
    match parameters["rope_type"]:
        case "linear":
            slowed = torch.ones_like(frequencies)
        case "llama3":
            slowed = _llama3_share(parameters, frequencies)
        case "yarn":
            slowed, magnitude = _yarn_share(parameters, width), _yarn_magnitude(parameters)
        case "proportional":
            frequencies[int(parameters.get("partial_rotary_factor", 1) * width // 2) :] = 0
            return frequencies / parameters.get("factor", 1), magnitude
        case "longrope":
            factors = torch.tensor(parameters["short_factor"], dtype=torch.float32)
            return 1.0 / (factors * wavelengths), _longrope_magnitude(parameters)
        case _:
            return frequencies, magnitude
    return frequencies / parameters["factor"] * slowed + frequencies * (1 - slowed), magnitude


def _longrope_magnitude(parameters: dict[str, Any]) -> float:
    if parameters.get("attention_factor") is not None:
        return parameters["attention_factor"]
    growth = math.log(max(parameters["factor"], 1), parameters["original_max_position_embeddings"])
    return math.sqrt(1 + growth)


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
