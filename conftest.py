"""This runs before `tests/conftest.py` imports the harness, whose failed asserts should explain."""

import pytest

pytest.register_assert_rewrite("harness")
