"""Turns the scheduler's decisions for one step into the plain arrays of a `StepPlan`."""
