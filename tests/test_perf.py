"""CI runs no measurement, so a renamed function could break one unseen."""

from importlib import import_module
from pkgutil import iter_modules

import pytest

import perf

NAMES = [module.name for module in iter_modules(perf.__path__) if module.name != "__main__"]


@pytest.mark.parametrize("name", NAMES)
def test_it_can_be_imported_and_says_what_it_is_for(name):
    assert import_module(f"perf.{name}").__doc__
