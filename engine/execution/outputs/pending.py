"""A step's result while it is on its way from the device to the host."""

import numpy as np
import torch
from torch import Tensor

from engine.execution.outputs.scorer import Scored, join_scores
from engine.execution.outputs.selector import Shortlist, join_shortlists
from engine.step.result import StepResult


class PendingResult:
    """The runner's `PendingStep`. Its `result` is the only call that waits for the device."""

    def __init__(self, tokens: Tensor, scored: list[Scored], shortlists: list[Shortlist]) -> None:
        self._scored = scored
        self._shortlists = shortlists
        # Always a copy, since the next replay of a graph overwrites the tokens of this one.
        self._tokens = tokens.to("cpu", non_blocking=True, copy=True)
        self._copied = None
        if tokens.is_cuda:
            # The other copies were queued earlier, so this event covers them too.
            self._copied = torch.cuda.Event()
            self._copied.record()

    def ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def result(self) -> StepResult:
        if self._copied is not None:
            self._copied.synchronize()
        return StepResult(
            token_ids=self._tokens.numpy().astype(np.int32),
            logprobs=join_scores(self._scored),
            searches=join_shortlists(self._shortlists),
        )
