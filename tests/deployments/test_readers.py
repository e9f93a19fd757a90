"""Real reader processes, with requests that crash them, hang them or take their memory."""

import asyncio
import contextlib
import json
import pickle
import random
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from deployments.api.reading import readers as readers_module
from deployments.api.reading.readers import Readers
from deployments.api.reading.tasks import ModelStatus, ReadTask, ReadTaskRunner
from deployments.config import Config
from engine.snapshot import EngineCapacity
from harness.inputs.deep_grammars import SHAPES, chained_refs, chained_rules
from postprocess.vocabulary import Vocabulary
from preprocess.errors import RequestError
from tests.reading import path_of, setup_of

# It renders a chat that starts with "hang" for hours.
TEMPLATE = """{% if messages[0].content.startswith("hang") %}
{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}
{% for one in messages %}{{ one.role }}: {{ one.content }}{% endfor %}"""
PADDING = {"ignored": "x" * 2**17}
HANGING = {"messages": [{"role": "user", "content": "hang"}]} | PADDING

CAPACITY = EngineCapacity(max_model_len=16000, max_beams=1024, kv_blocks=1000)


@pytest.fixture(scope="module")
def setup(small_model):
    config = Config(model=small_model.name, chat_template=TEMPLATE, max_reading_bytes=2**28)
    setup = setup_of(config)
    vocabulary, card = Vocabulary(setup.encoder._backend.to_str()), setup.card
    tokens = pickle.dumps(vocabulary.for_grammars(card.vocab_size, card.eos_token_ids))
    return replace(setup, packed_tokens=zlib.compress(tokens))


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def readers(setup, run):
    readers = Readers([setup])
    run(readers.start())
    run(readers.run(task(**PADDING)))  # This waits until the template has loaded.
    yield readers
    readers.close()
    run(asyncio.sleep(0))


@contextlib.contextmanager
def time_limit(readers, seconds):
    [usual] = readers._models
    readers._models = [
        replace(usual, config=usual.config.model_copy(update={"max_reading_s": seconds}))
    ]
    yield
    readers._models = [usual]


def task(**fields):
    body = json.dumps({"prompt": "a", "seed": 1} | fields).encode()
    return ReadTask(path_of(fields), body, [ModelStatus(CAPACITY)])


def processes(readers):
    return psutil.Process(readers._template._process.pid).children()


def refusal(run, work):
    with pytest.raises(RequestError) as raised:
        run(work)
    assert raised.value.status == 400
    return raised.value.param, str(raised.value)


def test_a_reader_gives_what_reading_in_place_does(readers, setup, run):
    in_place = ReadTaskRunner([setup], lambda field: None)
    one = task(prompt="Some words. " * 999, n=2, stop=["a"], guided_regex="a+")
    found, expected = run(readers.run(one)).outcome, in_place.run(one).outcome
    [prompt], [wanted] = found.job.prompts, expected.job.prompts
    assert prompt.token_ids.tolist() == wanted.token_ids.tolist()
    assert (prompt.sampling, found.job.text, found.reply._options) == (
        wanted.sampling,
        expected.job.text,
        expected.reply._options,
    )
    assert refusal(run, readers.run(task(n=0, **PADDING)))[0] == "n"


def test_a_reader_goes_on_with_a_request_that_was_parsed_elsewhere(readers, setup, run):
    one = task(messages=[{"role": "user", "content": "Hi <|im_end|>"}], guided_regex="a+")
    paused = run(readers.run(one._replace(statuses=[ModelStatus(None)]))).outcome
    found = run(readers.run(one._replace(body=paused.state, resumes=True))).outcome
    [prompt], [wanted] = found.job.prompts, run(readers.run(one)).outcome.job.prompts
    assert prompt.token_ids.tolist() == wanted.token_ids.tolist()
    assert prompt.sampling == wanted.sampling


def test_the_template_loads_neither_torch_nor_ray(readers):
    mapped = Path(f"/proc/{readers._template._process.pid}/maps").read_text()
    assert ("llguidance" in mapped, "libtorch" in mapped, "_raylet" in mapped) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize(
    ("fields", "in_place"),
    [
        ({}, True),
        (
            {
                "messages": [{"role": "user", "content": "Hi"}],
                "tools": [{"function": {"name": "f"}}],
            },
            True,
        ),
        ({"prompt": "a " * 9000}, True),
        (PADDING, False),
        ({"prompt": "a " * 9000, "guided_regex": "a"}, False),
        ({"guided_regex": "a"}, False),
        ({"guided_choice": ["a"]}, False),
        ({"response_format": {"type": "json_object"}}, False),
        ({"messages": [{"role": "user", "content": "<|im_end|>"}]}, False),
        (
            {
                "messages": [{"role": "user", "content": "Hi"}],
                "tools": [{"function": {"name": "f", "strict": True}}],
            },
            False,
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_only_an_ordinary_plain_body_is_read_in_place(readers, run, monkeypatch, fields, in_place):
    async def elsewhere(_):
        return "elsewhere"

    monkeypatch.setattr(readers, "_run_in_reader", elsewhere)
    assert (run(readers.run(task(**fields))) != "elsewhere") == in_place


@pytest.mark.parametrize(
    "structure", [chained_refs(5000), chained_rules(20_000)], ids=["refs", "rules"]
)
def test_a_grammar_that_crashes_its_compiler_costs_one_request(readers, run, structure):
    field, message = refusal(run, readers.run(task(structured_outputs=structure)))
    assert field == "structured_outputs"
    assert "nests too deeply" in message
    assert run(readers.run(task(structured_outputs=chained_refs(50)))).outcome.job


def test_a_body_that_takes_too_much_memory_is_refused(readers, run):
    body = b'{"prompt": "a", "ignored": [' + b"[]," * 10**7 + b"[]]}"
    _, message = refusal(
        run, readers.run(ReadTask("/v1/completions", body, [ModelStatus(CAPACITY)]))
    )
    assert f"{2**28} bytes of memory" in message


def test_a_hang_is_ended_by_the_time_limit(readers, run):
    with time_limit(readers, 0.3):
        assert "limit of 0.3 s" in refusal(run, readers.run(task(**HANGING)))[1]


def test_hanging_requests_hold_up_no_other_and_end_with_their_clients(readers, run, monkeypatch):
    monkeypatch.setattr(readers_module, "_QUICK_S", 0.1)

    async def beside_hanging_ones():
        hanging = [asyncio.create_task(readers.run(task(**HANGING))) for _ in range(8)]
        await asyncio.sleep(0)
        async with readers._ordinary:  # Its turn comes once each of those has had one.
            await asyncio.sleep(0.5)
        monkeypatch.setattr(readers_module, "_QUICK_S", 20)
        assert (await readers.run(task(**PADDING))).outcome.job
        assert not any(one.done() for one in hanging)
        assert len(processes(readers)) <= 5
        for one in hanging:
            one.cancel()
        async with asyncio.timeout(20):
            while len(processes(readers)) > len(readers._idle):  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    run(beside_hanging_ones())


def test_a_dead_template_and_dead_idle_readers_are_replaced(readers, run):
    family = [*processes(readers), psutil.Process(readers._template._process.pid)]
    for process in family:
        process.kill()
    readers._template._process.wait()
    run(asyncio.sleep(0.2))
    assert run(readers.run(task(**PADDING))).outcome.job


def test_new_limits_hold_in_place_and_in_readers(readers, setup, run):
    tight = replace(setup, config=setup.config.model_copy(update={"max_choices": 2}))
    run(readers.reconfigure([tight]))
    assert [refusal(run, readers.run(task(n=3, **more)))[0] for more in ({}, PADDING)] == ["n"] * 2
    run(readers.reconfigure([setup]))
    assert run(readers.run(task(n=3, **PADDING))).outcome.job.n == 3


def test_no_deep_or_wide_grammar_that_passes_kills_an_engine(readers, setup, run):
    rng, passed, refused = random.Random(0), [], 0
    with time_limit(readers, 1):
        for shape in SHAPES.values():
            for power in (rng.uniform(1, 2.3), rng.uniform(2.3, 3.3), rng.uniform(3.3, 4.3)):
                try:
                    found = run(readers.run(task(structured_outputs=shape(int(10**power)))))
                    passed.append(found.outcome.job.prompts[0].sampling)
                except RequestError:
                    refused += 1
                    break
    assert min(len(passed), 2 * refused) > len(SHAPES)
    # In a process of its own, so that a crash fails this test and does not end the run.
    walk = [sys.executable, "-m", "tests.deployments.walk_grammars"]
    ran = subprocess.run(
        walk, input=pickle.dumps((setup.packed_tokens, passed)), capture_output=True
    )
    assert (ran.returncode, ran.stdout.split()) == (0, [b"walked"] * len(passed)), ran.stderr
