"""A step's result while it is on its way from the device to the host."""

import numpy as np
import torch
from torch import Tensor

from engine.execution.outputs.scorer import Scored, join_scores
from engine.execution.outputs.selector import Shortlist, join_shortlists
from engine.step.result import StepResult


class Milestone:
    """The point that the device's queue has been filled to when this is made."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event() if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def is_reached(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()


class PendingResult:
    """The runner's `PendingStep`. Its `result` is the only call that waits for the device."""

    def __init__(self, tokens: Tensor, scored: list[Scored], shortlists: list[Shortlist]) -> None:
        self._scored = scored
        self._shortlists = shortlists
        # Always a copy, since the next replay of a graph overwrites the tokens of this one.
        self._tokens = tokens.to("cpu", non_blocking=True, copy=True)
        # The other copies were queued earlier, so this covers them too.
        self._copied = Milestone(tokens.device)

    def ready(self) -> bool:
        return self._copied.is_reached()

    def result(self) -> StepResult:
        self._copied.wait()
        return StepResult(
            token_ids=self._tokens.numpy().astype(np.int32),
            logprobs=join_scores(self._scored),
            searches=join_shortlists(self._shortlists),
        )
