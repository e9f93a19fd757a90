import pytest

from tests.models import save_servable


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    return save_servable(tmp_path_factory.mktemp("small"))
