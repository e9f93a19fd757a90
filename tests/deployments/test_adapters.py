"""Naming, adding and removing adapters, through the real app and engine in one process."""

import asyncio
import shutil
from unittest.mock import patch

import anthropic
import pytest

from deployments.api import adapters
from deployments.config.models import parse_models
from deployments.local.launch import local_configs
from deployments.model_card import read_model
from engine.config import StartupError
from harness.models.adapters import save_adapter
from tests.pipeline import Pipeline, Refusal, app_of, call

PROMPT, CHAT = [5, 6, 7, 8], [{"role": "user", "content": "Hello"}]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def tuned(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [save_adapter(small_model, folder / name, seed) for seed, name in enumerate("abc")]


@pytest.fixture(scope="module")
def shared(small_model, tuned, tmp_path_factory):
    keys = {"lora_modules": [f"team/fixed={tuned[0].adapter.path}"], "served_model_name": "base"}
    keys |= {"lora_dir": str(tmp_path_factory.mktemp("lora_dir")), "max_loras": 1}
    return Pipeline(small_model.name, keys=keys | {"allow_runtime_lora_updating": True})


@pytest.fixture
def lora_dir(shared, tmp_path):
    shutil.rmtree(folder := tmp_path / shared.setup.config.lora_dir)
    folder.mkdir()
    return folder


def body_for(model):
    fields = {"max_tokens": 9, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"model": model, "prompt": PROMPT} | fields


def tokens_of(pipeline, model):
    reply = pipeline.ask(**body_for(model))
    assert reply["model"] == model
    return reply["choices"][0]["token_ids"]


def listed(pipeline):
    return {one["id"]: one["parent"] for one in pipeline.post("/v1/models", None).json()["data"]}


def test_the_model_field_picks_the_adapter_on_every_route(shared, small_model, tuned, lora_dir):
    assert tokens_of(shared, "team/fixed") == tuned[0].greedy(PROMPT, 9)
    assert tokens_of(shared, "base") == small_model.greedy(PROMPT, 9)
    assert listed(shared) == {"base": None, "team/fixed": "base"}
    assert shared.post("/v1/models/team/fixed", None).json()["root"] == tuned[0].adapter.path
    cards = (shared.post(f"/v1/models/{name}", None).json() for name in listed(shared))
    assert len({card["fingerprint"] for card in cards} - {None}) == 2

    client, greedy = shared.client(), {"model": "team/fixed", "extra_body": {"temperature": 0}}
    chat = client.chat.completions.create(messages=CHAT, max_tokens=16, **greedy)
    response = client.responses.create(input=CHAT, max_output_tokens=16, **greedy)
    message = shared.client(anthropic).messages.create(messages=CHAT, max_tokens=16, **greedy)
    of_base = client.chat.completions.create(messages=CHAT, max_tokens=16, **greedy | {"model": ""})
    texts = {chat.choices[0].message.content, response.output_text, message.content[0].text}
    assert len(texts) == 1
    assert of_base.choices[0].message.content not in texts
    assert {chat.model, response.model, message.model} == {"team/fixed"}


def test_a_folder_of_lora_modules_is_served_as_it_is_too(small_model, tuned, tmp_path):
    folder = shutil.copytree(tuned[0].adapter.path, tmp_path / "a")
    pipeline = Pipeline(small_model.name, keys={"lora_modules": [f"a={folder}"]})
    for reference in tuned[:2]:
        shutil.copytree(reference.adapter.path, folder, dirs_exist_ok=True)
        assert tokens_of(pipeline, "a") == reference.greedy(PROMPT, 9)


def test_a_folder_is_served_as_it_is_at_each_request(shared, tuned, lora_dir):
    async def one_replica_throughout():
        async with app_of([shared]) as (api, [actors]):

            async def answer():
                pending = asyncio.create_task(call(api, "/v1/completions", body_for("new é")))
                reply = await actors.answer(pending)
                return (
                    reply.json()["choices"][0]["token_ids"] if reply.status == 200 else reply.status
                )

            assert await answer() == 404
            for reference in tuned[1:]:
                shutil.copytree(reference.adapter.path, lora_dir / "new é", dirs_exist_ok=True)
                assert await answer() == reference.greedy(PROMPT, 9)
            shutil.rmtree(lora_dir / "new é")
            assert await answer() == 404

    asyncio.run(one_replica_throughout())


def test_a_bad_adapter_in_the_folder_is_refused_by_name_and_alone(
    shared, small_model, tuned, lora_dir
):
    save_adapter(small_model, lora_dir / "dora", use_dora=True)
    shutil.copytree(tuned[1].adapter.path, lora_dir / "good")
    (lora_dir / "notes.txt").touch()
    with pytest.raises(Refusal, match="the adapter `dora` cannot be served: its use_dora") as error:
        tokens_of(shared, "dora")
    assert (error.value.status, error.value.param) == (400, "model")
    assert tokens_of(shared, "good") == tuned[1].greedy(PROMPT, 9)
    assert "notes.txt" not in listed(shared)


def test_vllms_routes_add_replace_and_remove_and_delete_no_file(shared, tuned, lora_dir):
    for reference in tuned[1:]:
        shutil.copytree(reference.adapter.path, lora_dir / "runs" / reference.adapter.name)
    assert shared.post(LOAD, {"lora_name": "sql", "lora_path": "runs/b"}).status == 200
    assert tokens_of(shared, "sql") == tuned[1].greedy(PROMPT, 9)
    other = {"lora_name": "sql", "lora_path": str(lora_dir / "runs/c")}
    assert b"set load_inplace" in shared.post(LOAD, other).body
    assert shared.post(LOAD, other | {"load_inplace": True}).json()["loaded"]
    assert tokens_of(shared, "sql") == tuned[2].greedy(PROMPT, 9)
    assert [shared.post(UNLOAD, {"lora_name": "sql"}).status for _ in range(2)] == [200, 404]

    (lora_dir / "runs/b").rename(lora_dir / "own")
    assert shared.post(UNLOAD, {"lora_name": "own"}).status == 200
    assert listed(shared).keys() == {"base", "team/fixed"}
    assert shared.post(LOAD, {"lora_name": "own", "lora_path": "own"}).status == 200
    assert tokens_of(shared, "own") == tuned[1].greedy(PROMPT, 9)
    assert (lora_dir / "runs/c/adapter_config.json").exists()


@pytest.mark.parametrize(
    ("name", "path", "problem"),
    [
        ("x", "OUTSIDE", "lora_path: is not a folder inside lora_dir"),
        ("x", "../LINKED", "lora_path: is not a folder inside lora_dir"),
        ("x", "way-out", "lora_path: is not a folder inside lora_dir"),
        ("x", "org/on-the-hub", "lora_path: is not a folder inside lora_dir"),
        ("x", "a\0b", "lora_path: is not a folder inside lora_dir"),
        ("x", ".", "lora_path: is not a folder inside lora_dir"),
        ("x", "runs", "lora_path: the adapter cannot be served: .* has no adapter_config.json"),
        ("../x", "runs/b", "lora_name: must be printable, with no slash"),
        ("..", "runs/b", "lora_name: must be printable, with no slash"),
        ("é" * 200, "runs/b", "lora_dir cannot be changed: File name too long"),
        ("runs", "runs/b", "lora_name: is the name of another folder"),
        ("base", "runs/b", "lora_name: is the name of a model"),
        ("team/fixed", "runs/b", "lora_name: is in lora_modules"),
    ],
    ids=lambda value: value[:12],
)
def test_clients_are_confined_to_the_folder(shared, tuned, lora_dir, name, path, problem):
    outside = tuned[1].adapter.path
    shutil.copytree(outside, lora_dir / "runs/b")
    (lora_dir / "way-out").symlink_to(outside)
    path = path.replace("OUTSIDE", outside).replace("LINKED", "/".join(outside.split("/")[-2:]))
    answer = shared.post(LOAD, {"lora_name": name, "lora_path": path})
    with pytest.raises(Refusal, match=problem):
        raise Refusal(answer.status, answer.json()["error"])
    assert answer.status == 400
    assert {one.name for one in lora_dir.iterdir()} == {"runs", "way-out"}


def test_the_routes_are_off_by_default(small_model, tuned, tmp_path):
    shutil.copytree(tuned[0].adapter.path, tmp_path / "a")
    pipeline = Pipeline(small_model.name, keys={"lora_dir": str(tmp_path)})
    for path in (LOAD, UNLOAD):
        answer = pipeline.post(path, {"lora_name": "a", "lora_path": "a"})
        assert (answer.status, b"allow_runtime_lora_updating" in answer.body) == (404, True)
    assert "a" in listed(pipeline)


def test_a_request_keeps_its_adapter_on_the_next_engine(shared, tuned):
    [reply] = shared.ask_all([body_for("team/fixed") | {"max_tokens": 40}], lose_after=20)
    assert reply["choices"][0]["token_ids"] == tuned[0].greedy(PROMPT, 40)


def test_a_request_whose_adapter_is_overwritten_fails_and_may_be_sent_again(
    shared, tuned, lora_dir
):
    shutil.copytree(tuned[1].adapter.path, folder := lora_dir / "changing")
    load = shared.engine.executor.runner.load_adapter

    def overwrite_and_load(*given):
        shutil.copytree(tuned[2].adapter.path, folder, dirs_exist_ok=True)
        return load(*given)

    with patch.object(shared.engine.executor.runner, "load_adapter", overwrite_and_load):
        answer = shared.post("/v1/completions", body_for("changing"))
    assert (answer.status, b"x-should-retry" in dict(answer.headers)) == (500, False)
    assert b"files have changed" in answer.body
    assert tokens_of(shared, "changing") == tuned[2].greedy(PROMPT, 9)


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2], ids=["cp -r", "cp -a"])
def test_a_folder_that_was_unloaded_and_deleted_can_be_copied_in_again(
    shared, tuned, lora_dir, copy
):
    shutil.copytree(tuned[1].adapter.path, lora_dir / "sql", copy_function=copy)
    assert shared.post(UNLOAD, {"lora_name": "sql"}).status == 200
    assert shared.post("/v1/completions", body_for("sql")).status == 404
    shutil.rmtree(lora_dir / "sql")
    shutil.copytree(tuned[1].adapter.path, lora_dir / "sql", copy_function=copy)
    assert "sql" in listed(shared)
    assert tokens_of(shared, "sql") == tuned[1].greedy(PROMPT, 9)


def test_an_adapter_that_an_earlier_release_has_unloaded_stays_so(shared, tuned, lora_dir):
    shutil.copytree(tuned[1].adapter.path, lora_dir / "old")
    (lora_dir / ".old.unloaded").touch()
    assert shared.post("/v1/completions", body_for("old")).status == 404
    assert shared.post(LOAD, {"lora_name": "old", "lora_path": "old"}).status == 200
    assert tokens_of(shared, "old") == tuned[1].greedy(PROMPT, 9)


@pytest.mark.parametrize("moment", ["in the check", "in the queue", "in the queue, if fixed"])
def test_a_request_whose_adapter_is_deleted_meanwhile_gets_a_404(
    shared, small_model, tuned, lora_dir, moment
):
    folder = shutil.copytree(tuned[1].adapter.path, lora_dir / "going")
    if "fixed" in moment:
        shared = Pipeline(small_model.name, keys={"lora_modules": [f"going={folder}"]})
    owner, name = (shared.engine.executor.runner, "load_adapter")
    if "check" in moment:
        owner, name = adapters, "PeftAdapter"
    read = getattr(owner, name)
    with patch.object(owner, name, lambda *given: shutil.rmtree(folder) or read(*given)):
        answer = shared.post("/v1/completions", body_for("going"))
    assert (answer.status, answer.json()["error"]["param"]) == (404, "model")
    assert b"The model `going` does not exist" in answer.body


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"lora_modules": ["a"]}, "lora_modules.0: .*must be NAME=PATH"),
        ({"lora_modules": ["a=/x", "a=/y"]}, "a model or adapter is named 'a' already"),
        ({"lora_modules": ["a=/nowhere"]}, "the adapter 'a': there is no folder '/nowhere'"),
        ({"lora_dir": "/nowhere"}, "lora_dir: there is no folder"),
        ({"allow_runtime_lora_updating": True}, "needs lora_dir"),
        ({"speculative_config": {"method": "medusa"}}, "the method 'medusa' is not supported"),
        ({"speculative_config": {"method": "eagle3"}}, "eagle3 takes a model"),
        ({"speculative_config": {"method": "deepseek_mtp", "model": "a"}}, "mtp takes no model"),
        ({"speculative_config": {"method": "draft_model"}}, "draft_model takes a model"),
        ({"speculative_config": {"max_tokens": 3}}, "speculative_config.max_tokens: is not supp"),
        ({"speculative_config": {"prompt_lookup_min": 4, "prompt_lookup_max": 3}}, "is over"),
        ({"speculative_config": {"model": "gpt2"}}, "draft model 'gpt2': its vocabulary"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_setting_is_refused_before_any_engine_starts(small_model, settings, problem):
    with pytest.raises(StartupError, match=problem):
        read_model(*parse_models({"model": small_model.name} | settings))


def test_folders_are_made_absolute_and_hub_names_are_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    settings = {"lora_modules": ["a=here", "b=org/name"], "lora_dir": "here", "spec_model": "here"}
    [config] = local_configs({"model": "m"} | settings)
    here = str(tmp_path / "here")
    assert [one.path for one in config.lora_modules] == [here, "org/name"]
    assert config.lora_dir == config.speculative_config.model == here
