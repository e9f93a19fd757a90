"""A step's result while it is on its way from the device to the host."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.execution.outputs.selector import Shortlist, join_shortlists
from engine.execution.outputs.vocabulary import Scored, join_scores
from engine.messages import TokenIds
from engine.step.result import StepResult, no_tokens


class Milestone:
    """The point that the device's queue has been filled to when this is made."""

    def __init__(self, device: torch.device) -> None:
        # `torch.cuda.Event` would look for the current stream in Python, at ten times the cost.
        self._event = torch.Event(device) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def is_reached(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()


class Download:
    """A tensor on its way to the host. Copies that were queued earlier arrive before it."""

    def __init__(self, tensor: Tensor) -> None:
        # Always a copy, since the next replay of a graph overwrites the tokens of this one.
        self._tensor = tensor.to("cpu", non_blocking=True, copy=True)
        self.arrival = Milestone(tensor.device)

    def wait(self) -> np.ndarray:
        self.arrival.wait()
        return self._tensor.numpy()

    def token_ids(self) -> TokenIds:
        return self.wait().astype(np.int32)


class PendingResult(NamedTuple):
    """The runner's `PendingStep`. Its `result` is the only call that waits for the device."""

    tokens: Download
    scored: list[Scored]
    shortlists: list[Shortlist]
    num_searches: int
    draft_tokens: Download | None = None
    num_accepted: Download | None = None
    # Each rank's last run of page moves that is over.
    moves: Download | None = None

    def ready(self) -> bool:
        return (self.num_accepted or self.tokens).arrival.is_reached()

    def result(self) -> StepResult:
        return StepResult(
            token_ids=self.tokens.token_ids(),
            draft_token_ids=self.draft_tokens.token_ids() if self.draft_tokens else no_tokens(),
            num_accepted=self.num_accepted.token_ids() if self.num_accepted else no_tokens(),
            logprobs=join_scores(self.scored),
            searches=join_shortlists(self.shortlists, self.num_searches),
            last_finished_move=int(self.moves.wait().min()) if self.moves else 0,
        )
