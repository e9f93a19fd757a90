"""The engine's only way to the device."""

from concurrent.futures import Future
from typing import Protocol

from engine.messages import Adapter, TokenIds, Trie
from engine.snapshot import EngineSummary
from engine.step.limits import Capacity
from engine.step.plan import MaskPlan, StepPlan
from engine.step.result import StepResult


class PendingStep(Protocol):
    """A step that has been submitted, and that the device may still be running."""

    def ready(self) -> bool:
        """Whether `result` would return without waiting."""

    def result(self) -> StepResult:
        """Wait for the step to end."""


class PendingForward(Protocol):
    """A step of which only the forward pass has been submitted. No other may come between."""

    def ready(self) -> bool:
        """Whether the device has finished it, and now waits."""

    def draft_token_ids(self) -> TokenIds:
        """As in its result. This waits for the draft model, and not for the forward pass."""

    def finish(self, masks: MaskPlan) -> PendingStep:
        """Queue the rest of the step."""


class Executor(Protocol):
    capacity: Capacity
    # What runs more slowly than it should: kernels that their references replace, and "graphs".
    fallbacks: tuple[str, ...]

    def summarize(self) -> EngineSummary:
        """For the log."""

    def submit(self, plan: StepPlan) -> PendingStep:
        """Queue a step behind the earlier ones, without waiting for their results."""

    def submit_forward(self, plan: StepPlan) -> PendingForward:
        """As `submit`, for a step whose masks depend on the result of the one before it."""

    def load_adapter(self, slot: int, adapter: Adapter) -> Future[None]:
        """Start to fill an adapter slot, which no plan may name meanwhile."""

    def load_catalogue(self, trie: Trie) -> None:
        """Copy it to the device, so that no step has to. Any thread may call this."""
