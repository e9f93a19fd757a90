"""The file of keys, and what each key may do, through OpenAI's and Anthropic's clients."""

import asyncio
import hashlib
import json
import shutil

import anthropic
import openai
import pytest
import yaml

from deployments.api import keys
from deployments.config import Config
from engine.config import StartupError
from harness.models.adapters import save_adapter
from harness.serving.server import write_keys
from preprocess.errors import RequestError
from tests.deployments.loops import in_event_loop
from tests.pipeline import Pipeline

COMPLETE = "/v1/completions"
BODY = {"prompt": list(range(5, 105)), "max_tokens": 7, "ignore_eos": True}
DIGEST = hashlib.sha256(b"secret").hexdigest()
ENTRY = f"- name: search\n  sha256: {DIGEST}\n  models: [chat]\n  weight: 3\n"


def keys_of(file, **settings):
    return keys.Keys(Config(model="m", keys_file=str(file), **settings))


def name_of(known, secret):
    try:
        return known.check({"authorization": f"Bearer {secret}"}).name
    except RequestError as error:
        return error.status


@pytest.mark.parametrize(
    "content",
    [
        ENTRY.encode(),
        f"# Clés\n---\n{ENTRY}\n\n".replace("\n", " \r\n").encode("utf-8-sig"),
        ENTRY.encode("utf-16"),
        ENTRY.replace(DIGEST, DIGEST.upper()).replace("[chat]", "chat").encode(),
        ENTRY.replace(DIGEST, f"[{'ab' * 32}, {DIGEST}]").replace("3\n", "'3'").encode(),
        json.dumps(yaml.safe_load(ENTRY)).encode(),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(tmp_path, content):
    (file := tmp_path / "keys").write_bytes(content)
    key = keys_of(file).check({"x-api-key": "secret"})
    assert (key.team, key.models, key.is_admin) == (("search", 3), ["chat"], False)
    assert [name_of(keys_of(file), one) for one in (DIGEST, "", "Secret")] == [401] * 3


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "cannot be read"),
        ("", "must be a list"),
        ("- [hunter2\n- b: c: d", "not valid YAML, at line 2"),
        ("- hunter2", "entry 1: Input should be a valid dictionary"),
        (ENTRY + "- {name: b, sha256: hunter2}", "entry 2: sha256: String should match"),
        (ENTRY + "  key: hunter2", "entry 1: key: Extra inputs"),
        (ENTRY.replace("3\n", "0\n"), "weight: Input should be greater"),
        (ENTRY.replace("3\n", ".nan\n"), "weight: Input should be"),
        (ENTRY.replace("search", "a,b"), "name: String should match"),
        (ENTRY.replace(DIGEST, hashlib.sha256().hexdigest()), "that of an empty key"),
        (ENTRY + ENTRY.replace(DIGEST, "ab" * 32), "two keys have the name search"),
        (ENTRY + ENTRY.replace("search", "ads"), "search and ads have the same secret"),
    ],
)
def test_a_bad_file_stops_the_start_and_is_not_quoted(tmp_path, content, problem):
    if content is not None:
        (tmp_path / "keys").write_text(content)
    with pytest.raises(StartupError, match=f"keys_file.*{problem}") as refusal:
        keys_of(tmp_path / "keys")
    assert "hunter2" not in str(refusal.value)


@in_event_loop
async def test_keys_come_and_go_and_a_broken_file_changes_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(keys, "_RELOAD_S", 0.001)
    known = keys_of(file := write_keys(tmp_path / "keys", old={}), api_key="plain")
    following = asyncio.create_task(known.follow_file())

    async def names_once_logged(lines):
        while len(caplog.records) < lines:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        return [name_of(known, one) for one in ("old-secret", "new-secret", "plain")]

    write_keys(file, new={})
    assert await names_once_logged(1) == [401, "new", "key-1"]
    file.unlink()
    assert await names_once_logged(2) == [401, "new", "key-1"]
    write_keys(file)
    assert await names_once_logged(3) == [401, 401, "key-1"]
    following.cancel()


def test_a_file_with_no_keys_lets_nobody_in(tmp_path):
    assert name_of(keys_of(write_keys(tmp_path / "keys")), "") == 401


@pytest.fixture(scope="module")
def shared(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    save_adapter(small_model, folder / "adapters/sql")
    shutil.copytree(folder / "adapters/sql", folder / "adapters/poems")
    file = write_keys(
        folder / "keys",
        ops={"admin": True},
        web={"models": ["alias"], "cache": "front"},
        app={"cache": "front"},
        data={"models": ["sql"]},
        front={},
        few={"requests_per_minute": 2, "tokens_per_minute": 60_000},
        brief={"tokens_per_minute": 150},
        calm={"max_open_requests": 2},
    )
    settings = {"keys_file": str(file), "api_key": "plain", "enable_log_requests": True}
    settings |= {"lora_dir": str(folder / "adapters"), "allow_runtime_lora_updating": True}
    return Pipeline(small_model.name, keys=settings | {"served_model_name": ["base", "alias"]})


def as_key(name, **headers):
    return {"x-api-key": f"{name}-secret"} | headers


@pytest.mark.parametrize(
    ("name", "usable", "unnamed"),
    [
        ("app", ["base", "alias", "poems", "sql"], 200),
        ("web", ["base", "alias"], 200),
        ("data", ["sql"], 400),
    ],
)
def test_a_key_sees_and_uses_only_its_models(shared, name, usable, unnamed):
    listed = shared.post("/v1/models", None, as_key(name)).json()["data"]
    assert {one["id"] for one in listed} == {*usable}
    for model in "base", "alias", "sql", "poems":
        asked = [(path, BODY | {"model": model, "prompt": "a"}) for path in (COMPLETE, "/tokenize")]
        for path, body in (*asked, (f"/v1/models/{model}", None)):
            assert shared.post(path, body, as_key(name)).status == (200 if model in usable else 404)
    assert shared.post(COMPLETE, {"prompt": "a"}, as_key(name)).status == unnamed


def test_changing_adapters_or_shares_takes_an_admin_key_or_a_plain_one(shared):
    body = {"lora_name": "nothing", "lora_path": "nowhere"}
    for path in "/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/v1/shares":
        secrets = "app-secret", "ops-secret", "plain"
        statuses = [shared.post(path, body, {"x-api-key": one}).status for one in secrets]
        assert [status == 403 for status in statuses] == [True, False, False]


def test_only_keys_that_name_one_cache_share_it(shared):
    body = BODY | {"prompt": [9] * 100}
    usages = [shared.post(COMPLETE, body, as_key(one)).json() for one in ("web", "front", "app")]
    assert [one["usage"]["prompt_tokens_details"]["cached_tokens"] for one in usages] == [0, 0, 96]


def test_usage_is_counted_and_logged_by_name_and_never_by_secret(shared, caplog):
    def counts():
        kinds = [("tokens", "prompt"), ("tokens", "output"), ("requests", 200), ("requests", 400)]
        return [shared.metrics.count(None, f"rayloom:key_{of}", f"ops,{by}") for of, by in kinds]

    before = counts()
    bodies = BODY, BODY | {"stream": True, "n": 2, "temperature": 1}, BODY | {"n": 0}
    answers = [shared.post(COMPLETE, body, as_key("ops")) for body in bodies]
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [200, 21, 2, 1]
    assert caplog.text.count(", key ops") == 3
    assert "ops-secret" not in f"{caplog.text} {answers} {shared.metrics._by_model[None]._counts}"


def test_past_a_limit_comes_a_429_that_says_when_to_come_back(shared, monkeypatch):
    monkeypatch.setattr("deployments.metrics.usage.monotonic", lambda: 0)

    async def refusals(api):
        answers = [await api(COMPLETE, BODY, as_key("few")) for _ in range(3)]
        return [(one.status, dict(one.headers)) for one in answers]

    (_, first), (second, _), (third, refusal) = shared.in_one_app(refusals)
    assert (second, third, refusal[b"retry-after"]) == (200, 429, b"30")
    assert {name: value for name, value in first.items() if b"ratelimit" in name} == {
        b"x-ratelimit-limit-requests": b"2",
        b"x-ratelimit-remaining-requests": b"1",
        b"x-ratelimit-reset-requests": b"30s",
        b"x-ratelimit-limit-tokens": b"60000",
        b"x-ratelimit-remaining-tokens": b"59900",
        b"x-ratelimit-reset-tokens": b"1s",
    }
    assert refusal[b"x-ratelimit-reset-requests"] == b"1m0s"
    assert refusal[b"x-ratelimit-remaining-tokens"] == b"59786"


def test_a_prompt_must_fit_in_what_is_left_unless_it_never_could(shared, monkeypatch):
    monkeypatch.setattr("deployments.metrics.usage.monotonic", lambda: 0)

    def statuses(*lengths):
        bodies = [BODY | {"prompt": [5] * length} for length in lengths]
        answers = shared.post_all([(COMPLETE, body, as_key("brief")) for body in bodies])
        return [one.status for one in answers]

    assert statuses(100, 100, 40) == [200, 429, 200]
    assert statuses(400, 1) == [200, 429]


def test_a_key_has_only_so_many_requests_open_and_others_go_on(shared):
    answers = shared.post_all([(COMPLETE, BODY, as_key(one)) for one in ["calm"] * 3 + ["app"]])
    assert [one.status for one in answers] == [200, 200, 429, 200]
    assert b"calm is at its limit of 2 open requests" in answers[2].body


def test_a_clients_id_is_in_its_errors_and_stays_text_in_the_log(shared, caplog):
    headers = {"x-request-id": 'é "a"\x1b[2J'}
    with pytest.raises(openai.AuthenticationError) as refusal:
        shared.client().completions.create(
            model="", prompt="", extra_headers={"x-request-id": "abc"}
        )
    assert refusal.value.body["request_id"] == "abc"
    assert shared.post("/nowhere", {}, headers).json()["error"]["request_id"] == 'é "a"\x1b[2J'
    client = shared.client(anthropic, "app-secret")
    with pytest.raises(anthropic.BadRequestError) as refusal:
        client.messages.create(
            model="", messages=[], max_tokens=1, extra_headers={"x-request-id": "def"}
        )
    assert refusal.value.body["request_id"] == "def"
    assert shared.post(COMPLETE, BODY, as_key("app", **headers)).status == 200
    assert r"""(x-request-id 'é "a"\x1b[2J'): 200 from""" in caplog.text
