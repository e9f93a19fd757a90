"""The model's own log-probabilities, for a few rows at a time however long the prompt is."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from engine.kernels.interface import upload
from engine.scheduling.plan import ScorePlan

MAX_ROWS = 128


def score(
    logits_of: Callable[[Tensor], Tensor], hidden: Tensor, sampled: Tensor, plan: ScorePlan
) -> list[Tensor]:
    """The fields of `Scores`, on their way to the host."""
    packed = upload(np.concatenate([plan.rows, plan.samples, plan.prompt_tokens]), hidden.device)
    rows, samples, prompt = packed.split(
        [len(plan.rows), len(plan.samples), len(plan.prompt_tokens)]
    )
    targets, parts = torch.cat([sampled[samples], prompt])[:, None], []
    for some_rows, own in zip(rows.split(MAX_ROWS), targets.split(MAX_ROWS), strict=True):
        logprobs = logits_of(hidden[some_rows]).log_softmax(1, dtype=torch.float32)
        likeliest = logprobs.topk(min(int(plan.alternatives.max()), logprobs.shape[1])).indices
        tokens = torch.cat([own, likeliest], dim=1)
        values = logprobs.gather(1, tokens)
        parts.append((tokens, values, (logprobs > values[:, :1]).sum(1, dtype=torch.int32) + 1))
    return [torch.cat(field).to("cpu", non_blocking=True) for field in zip(*parts, strict=True)]
