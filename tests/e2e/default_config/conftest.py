import pytest

from harness.serving.server import Server


@pytest.fixture(scope="package")
def server():
    with Server() as server:
        server.serve_run(dtype="float32")
        yield server
