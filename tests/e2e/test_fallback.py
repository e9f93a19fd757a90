import pytest
import torch

from harness.serving.server import Server, wait_until
from tests.e2e import broken_kernel


@pytest.mark.gpu
@pytest.mark.long
def test_a_server_with_a_broken_kernel_says_so_and_answers_right(small_model):
    device, prompt = "cuda" if torch.cuda.is_available() else "cpu", [5, 600, 70, 8]
    with Server() as server:
        server.run_in_every_process(broken_kernel)
        server.environment["TRITON_INTERPRET"] = str(int(device == "cpu"))
        settings = {"dtype": "float32", "max_model_len": 512, "num_gpu_blocks_override": 100}
        server.serve_run(model=small_model.name, device=device, **settings)
        assert server.complete(prompt, 8).choices[0].token_ids == small_model.greedy(prompt, 8)
        wait_until(lambda: server.metric("rayloom:engine_fallbacks", part="gated_activation") == 1)
        assert server.metric("rayloom:engine_fallbacks") == 1
        assert "The kernel gated_activation differs from its reference" in server.log
