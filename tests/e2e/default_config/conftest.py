import pytest

from tests.e2e.server import Server


@pytest.fixture(scope="package")
def server():
    with Server() as server:
        server.serve_run(dtype="float32")
        yield server
