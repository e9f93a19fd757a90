"""What the driver makes of a deployer that has ended while Ray was still starting."""

from multiprocessing import Pipe
from unittest.mock import Mock

import pytest

from deployments.local import driver
from engine.config import StartupError


@pytest.mark.parametrize("refusal", ["max_model_len is too large", None])
def test_a_deployers_last_word_or_its_death_is_reported(refusal, monkeypatch):
    monkeypatch.setattr(driver, "serve", Mock())
    monkeypatch.setattr(driver.ray, "get_runtime_context", lambda: Mock(gcs_address="address"))
    ours, theirs = Pipe()
    with theirs:
        if refusal:
            theirs.send(refusal)
    with ours, pytest.raises(StartupError, match=refusal or "has died"):
        driver._deploy(ours, {})
