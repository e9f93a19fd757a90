"""One server of a tiny model that sees, with a key, an allowed origin and low limits."""

import pytest

from harness.models.vision import save_servable_vision
from harness.serving import paced
from harness.serving.server import Server

KEY, ORIGIN = "a-key-that-stays-out-of-logs", "http://app.test"


@pytest.fixture(scope="package")
def reference(small_model, tmp_path_factory):
    return save_servable_vision(tmp_path_factory.mktemp("seeing"), small_model.tokenizer)


@pytest.fixture(scope="package")
def server(reference):
    with Server(api_key=KEY) as server:
        server.environment["RAYLOOM_API_KEY"] = KEY
        server.run_in_every_process(paced)
        paced.set_shortest_step(server, 0)
        server.serve_run(
            model=reference.name,
            dtype="float32",
            allowed_origins=[ORIGIN],
            max_choices=4,
            body_timeout_s=5,
            ray_settings={"RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S": "10"},
            max_model_len=2000,
            # Fewer than an image's 64 tokens, so chunks end inside every image.
            max_num_batched_tokens=50,
            engine_threads=1,
        )
        yield server


@pytest.fixture
def slow_steps(server):
    paced.set_shortest_step(server, 0.05)
    yield
    paced.set_shortest_step(server, 0)
