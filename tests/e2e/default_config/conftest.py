import pytest

from tests.e2e.server import Server


@pytest.fixture(scope="package")
def server():
    with Server() as server:
        server.serve_run()
        yield server
