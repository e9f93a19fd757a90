"""The engine's only way to the device."""

from typing import Protocol

from engine.step.limits import Capacity
from engine.step.plan import StepPlan
from engine.step.result import StepResult


class PendingStep(Protocol):
    """A step that has been submitted, and that the device may still be running."""

    def ready(self) -> bool:
        """Whether `result` would return without waiting."""

    def result(self) -> StepResult:
        """Wait for the step to end."""


class Executor(Protocol):
    capacity: Capacity

    def submit(self, plan: StepPlan) -> PendingStep:
        """Queue a step behind the earlier ones, without waiting for their results."""
