"""Reference kernels between a layer's matrix products: norms, gates, routing and LoRA."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.adapters import NOTHING, AdapterMatrices
from engine.kernels.experts import RouterSpec, Routing
from engine.kernels.interface import SILU, Activation


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), weight.shape, weight, eps)


def add_rms_norm(
    residual: Tensor,
    update: Tensor | None,
    weight: Tensor | None,
    eps: float,
    update_scale: float = 1.0,
) -> Tensor:
    if update is not None:
        residual.add_(update, alpha=update_scale)
    if weight is None:
        return residual.clone()
    return rms_norm(residual, weight, eps).to(residual.dtype)


def gated_activation(
    gate_up: Tensor, activation: Activation = SILU, ups: Tensor | None = None
) -> Tensor:
    if not activation.has_gates:
        return gate_up.relu().square()
    gate, up = gate_up.float().chunk(2, dim=-1) if ups is None else (gate_up.float(), ups.float())
    if limit := activation.limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    steepness = activation.slope + activation.cubic * gate * gate
    return (gate * (gate * steepness).sigmoid() * (up + activation.offset)).to(gate_up.dtype)


def sigmoid_multiply(x: Tensor, gates: Tensor) -> Tensor:
    return (x * gates.float().sigmoid()).to(x.dtype)


def gated_rms_norm(heads: Tensor, gates: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    normed = functional.rms_norm(heads.float(), heads.shape[-1:], eps=eps) * weight
    if gates is not None:
        normed *= functional.silu(gates.float()).view(heads.shape)
    return normed.to(heads.dtype)


def route(
    logits: Tensor, bias: Tensor | None, spec: RouterSpec, scales: Tensor | None = None
) -> Routing:
    scores = logits.float().sigmoid() if spec.sigmoid else logits.float().softmax(dim=1)
    ranks = scores if bias is None else scores + bias
    if left_out := spec.num_groups - spec.top_groups:
        groups = ranks.unflatten(1, (spec.num_groups, -1))
        worst = groups.topk(2).values.sum(2).topk(left_out, largest=False).indices
        ranks = groups.scatter(1, worst[..., None].expand(-1, -1, groups.shape[2]), -torch.inf)
    choices = ranks.flatten(1).topk(spec.top_k).indices
    weights = scores.gather(1, choices)
    if spec.renormalize:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    if scales is not None:
        weights = weights * scales[choices]
    return sort_pairs(choices.int(), weights * spec.scale, spec)


def sort_pairs(choices: Tensor, weights: Tensor, spec: RouterSpec) -> Routing:
    """The routing's `extents` are where each expert's pairs end. Nothing waits for the device."""
    experts, pairs = choices.flatten().sort(stable=True)
    numbers = torch.arange(max(len(pairs), spec.num_experts), device=pairs.device).int()
    places = torch.empty_like(experts).scatter_(0, pairs, numbers)
    return Routing(
        weights=weights,
        places=places.view_as(choices),
        experts=experts.view_as(choices),
        sources=(pairs // spec.top_k).int().view_as(choices),
        extents=torch.searchsorted(
            experts, numbers[: spec.num_experts], right=True, out_int32=True
        ),
    )


def mix_experts(
    pairs: Tensor, routing: Routing, shared: Tensor | None, shared_gate: Tensor | None
) -> Tensor:
    mixed = (pairs.flatten(0, 1)[routing.places] * routing.weights[..., None]).sum(dim=1)
    if shared is not None:
        mixed += shared if shared_gate is None else shared * shared_gate.float().sigmoid()
    return mixed.to(pairs.dtype)


def add_adapters(
    output: Tensor,
    x: Tensor,
    matrices: AdapterMatrices,
    groups: Tensor,
    routing: Routing | None = None,
) -> None:
    """Every row is multiplied by all the adapters, and keeps only its own."""
    a, b, ranks, bounds, *_ = matrices
    (num_slots, experts, parts, rank, _), device = a.shape, x.device
    # The extra place at the end takes what is written for NOTHING.
    slots = torch.full((len(x) + 1,), NOTHING, dtype=torch.int32, device=device)
    slots[groups[:, 1:]] = groups[:, :1]

    def counting(count: int) -> Tensor:
        return torch.arange(count, device=device)

    pairs = counting(len(x) * experts)
    owners, choices = (
        (routing.sources, routing.experts) if routing else (pairs // experts, pairs % experts)
    )
    slots = slots[owners.flatten()]
    entries = slots * experts + choices.flatten()
    is_own = (entries[:, None] == counting(num_slots * experts))[:, :, None, None]
    is_in_rank = (counting(rank) < ranks[slots][:, :, None])[:, None]
    low = (x.flatten(0, -2) @ a.flatten(0, 3).T.to(x.dtype)).unflatten(1, (-1, parts, rank))
    low = low.where(is_own & is_in_rank, 0)
    columns, rows = counting(b.shape[3]), output.view(-1, b.shape[3])
    for part in range(parts):
        is_in_part = (bounds[part] <= columns) & (columns < bounds[part + 1])
        rows += (low[:, :, part].flatten(1) @ b.flatten(0, 2).to(x.dtype)).where(is_in_part, 0)
