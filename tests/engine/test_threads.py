import pytest
import torch

from engine.config import EngineConfig
from engine.core import Engine
from engine.execution import threads
from tests.engine.driving import generate, random_prompts

TRIAL = [1, 1, 2, 2] * 3


class Machine:
    """An engine with two threads, on a clock that each step moves by what its threads cost."""

    def __init__(self, reference, shares_cores):
        self.reference, self.now = reference, 0
        config = EngineConfig(model=reference.name, device="cpu", num_gpu_blocks_override=200)
        self.engine = Engine.start(config, shares_cores=shares_cores)
        self.forward = self.engine.runner.model.forward

    def threads_per_step(self, seed, costs, stall_at=None):
        """Of one heavy prefill and then 16 light decodes."""
        seen = []

        def forward(*arguments):
            seen.append(torch.get_num_threads())
            self.now += 1000 if len(seen) == stall_at else costs[seen[-1]]
            return self.forward(*arguments)

        self.engine.runner.model.forward = forward
        [prompt] = random_prompts([40], seed=seed)
        [output] = generate(self.engine, [{"prompt": prompt, "max_tokens": 17}])
        assert output == self.reference.greedy(prompt, 17)
        return seen


@pytest.fixture
def machine(tiny_llama, monkeypatch, request):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    light = 10 * tiny_llama.model.num_parameters()
    for name, value in {"_LIGHT_STEP": light, "_RUN": 2, "_TRIAL": 12, "_PERIOD": 16}.items():
        monkeypatch.setattr(threads, name, value)
    machine = Machine(tiny_llama, shares_cores=getattr(request, "param", True))
    monkeypatch.setattr(threads, "perf_counter", lambda: machine.now)
    yield machine
    torch.set_num_threads(before)


def test_light_steps_take_the_last_core_only_while_it_clearly_helps(machine):
    for seed, (with_two, chosen) in enumerate([(120, 1), (60, 2), (95, 1), (85, 2)]):
        assert machine.threads_per_step(seed, {1: 100, 2: with_two}) == [2, *TRIAL, *[chosen] * 4]


def test_one_stalled_step_does_not_decide_a_trial(machine):
    assert machine.threads_per_step(0, {1: 100, 2: 60}, stall_at=4) == [2, *TRIAL, *[2] * 4]


@pytest.mark.parametrize("machine", [False], indirect=True)
def test_an_engine_with_cores_of_its_own_always_takes_them_all(machine):
    assert machine.threads_per_step(0, {1: 100, 2: 120}) == [2] * 17
