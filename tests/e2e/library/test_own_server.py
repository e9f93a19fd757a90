"""An `LLM` in a process that has no Ray."""

import asyncio
import os
import pickle
import signal
import stat
from pathlib import Path

import psutil
import pytest

from harness.models.adapters import save_adapter
from harness.serving.programs import Program
from harness.serving.server import living, wait_until
from rayloom import LLM, AppError, LoRARequest, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
PROGRAMS = Path(__file__).with_name("programs")


def started_processes():
    [server] = [one for one in psutil.Process().children() if "private" in one.cmdline()[-1]]
    return [server, *server.children(recursive=True)]


@pytest.fixture(scope="module")
def llm(small_model):
    before = dict(os.environ), os.getcwd(), signal.getsignal(signal.SIGINT)
    settings = {"dtype": "float32", "device": "cpu", "max_queue_length": 64, "enable_lora": True}
    with LLM(Path(small_model.name), **settings) as llm:
        assert (dict(os.environ), os.getcwd(), signal.getsignal(signal.SIGINT)) == before
        family, socket = started_processes(), Path(*llm._client.sender.connect.args)
        yield llm
    assert living(family) == []
    assert not socket.parent.exists()


def test_more_prompts_than_its_queue_holds_get_transformers_tokens_in_order(llm, small_model):
    prompts = [[5, 6 + number % 3] for number in range(600)]
    expected = [small_model.greedy(prompt, 5) for prompt in prompts[:3]] * 200
    assert [one.outputs[0].token_ids for one in llm.generate(prompts, GREEDY)] == expected


def test_an_adapter_by_its_path_from_a_copy_of_the_llm(llm, small_model, tmp_path):
    tuned = save_adapter(small_model, tmp_path)
    with pickle.loads(pickle.dumps(llm)) as copy:
        [output] = copy.generate([5, 6], GREEDY, lora_request=LoRARequest("a", 1, str(tmp_path)))
    assert output.outputs[0].token_ids == tuned.greedy([5, 6], 5)


def test_leaving_a_stream_and_cancelling_a_call_abort_their_requests(llm):
    endless = SamplingParams(max_tokens=None, ignore_eos=True)

    async def until_open(count):
        while len((await llm._client.sender.ask("/status"))["requests"]) != count:  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    async def leave():
        call = asyncio.create_task(llm.aio.generate([[5]] * 2, endless))
        async for output in llm.aio.stream([5], endless):
            assert not output.finished
            break
        await until_open(2)
        call.cancel()
        await until_open(0)

    asyncio.run(leave())


def test_no_port_speaks_http_to_the_app_and_only_its_user_reaches_its_socket(llm):
    titles = [" ".join(one.cmdline()) for one in started_processes()]
    assert not [title for title in titles if "proxy" in title.lower().partition(" --")[0]]
    [ingress] = [one for one in started_processes() if ":Ingress" in one.cmdline()[0]]
    # These are Ray's own port and Serve's, which both ask for the token in the private folder.
    assert len([one for one in ingress.net_connections() if one.status == "LISTEN"]) == 2
    assert stat.S_IMODE(Path(*llm._client.sender.connect.args).parent.stat().st_mode) == 0o700


def test_a_wrong_setting_is_refused_by_name():
    with pytest.raises(AppError, match="unknown config key 'max_modle_len'"):
        LLM("any", max_modle_len=5)


@pytest.mark.long
def test_a_model_that_cannot_start_gives_its_cause(small_model):
    with pytest.raises(AppError, match="max_model_len is 99999, over the model's"):
        LLM(small_model.name, max_model_len=99999)


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "a kill"])
def test_two_llms_in_a_running_loop_end_with_their_program(small_model, number):
    with Program() as program:
        program.start(PROGRAMS / "twice.py", small_model.name)
        program.wait_for("Both have answered.")
        assert len(program.descendants("raylet/raylet")) == 2
        program.process.send_signal(number)
        program.process.wait(60)
        wait_until(lambda: not program.leftovers(), 20)
