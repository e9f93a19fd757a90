import pytest
import torch

from engine.config import EngineConfig
from engine.core import Engine
from engine.execution import threads
from tests.engine.driving import generate, random_prompts


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("shares_cores", "per_decode"), [(True, 1), (False, 2)])
def test_only_light_steps_on_shared_cores_leave_one_free(
    tiny_llama, two_threads, monkeypatch, shares_cores, per_decode
):
    monkeypatch.setattr(threads, "_LIGHT_STEP", 10 * tiny_llama.model.num_parameters())
    config = EngineConfig(model=tiny_llama.name, device="cpu", num_gpu_blocks_override=200)
    engine, seen = Engine.start(config, shares_cores=shares_cores), []
    forward = engine.runner.model.forward
    engine.runner.model.forward = lambda *a: seen.append(torch.get_num_threads()) or forward(*a)
    for prompt in random_prompts([40, 50]):
        [output] = generate(engine, [{"prompt": prompt, "max_tokens": 4}])
        assert output == tiny_llama.greedy(prompt, 4)
    assert seen == [2, per_decode, per_decode, per_decode] * 2
