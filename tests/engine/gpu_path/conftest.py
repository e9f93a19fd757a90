import pytest


@pytest.fixture
def few_graphs(monkeypatch):
    """A graph of each kind for the smallest steps, for odd ones, and for the largest."""
    monkeypatch.setattr("engine.execution.graphs._sizes", lambda largest, _: [1, 17, largest])
