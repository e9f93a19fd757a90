"""Two versions of a model under one name: which one answers, and how that is told and changed."""

import asyncio
import logging
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from deployments.api.reading.tasks import ModelSetup
from deployments.api.reading.versions import VersionStatus, choose_version, conversation_of
from deployments.api.routes import ROUTES
from deployments.api.served import ServedModel
from deployments.api.shares import Shares
from deployments.config.models import engine_name, parse_models, with_limits
from deployments.metrics.demand import Demand
from deployments.metrics.exposition import render
from deployments.metrics.handover import IngressState
from deployments.metrics.ledger import Answer, Ledger, Trouble
from deployments.metrics.reporter import Reporter
from engine.config import StartupError
from harness.engine.actors import settle
from harness.models.embedding import save_embedder
from tests.deployments.loops import in_simulated_time
from tests.pipeline import Pipeline, app_of, call

CONVERSATIONS = [conversation_of({"user": str(number)}, None) for number in range(4000)]
PROMPT, PIN = [5, 6, 7], "x-rayloom-version"
BODY = {"model": "chat", "prompt": PROMPT, "max_tokens": 6, "temperature": 0}
BODY |= {"ignore_eos": True, "return_token_ids": True}


def versions(*keys):
    models = [{"model": "m", "model_version": f"v{at}"} | one for at, one in enumerate(keys, 1)]
    return parse_models({"served_model_name": "chat", "models": models})


def shares_of(configs):
    return [config.traffic_share for config in configs]


def test_the_first_version_without_a_share_gets_what_is_left():
    assert shares_of(versions({}, {})) == [100, 0]
    assert shares_of(configs := versions({"traffic_share": 10}, {}, {})) == [10, 90, 0]
    limits = {"models": {"chat": {"shares": {"v3": 25}, "max_queue_length": 7}}}
    assert shares_of(changed := with_limits(configs, limits)) == [75, 0, 25]
    assert [config.max_queue_length for config in changed] == [7] * 3
    assert shares_of(with_limits(configs, {})) == [10, 90, 0]


def test_the_manuals_example_is_valid():
    manual = (Path(__file__).parents[2] / "docs" / "rollouts.md").read_text()
    [app] = yaml.safe_load(manual.split("```yaml")[1].split("```")[0])["applications"]
    configs = parse_models(app["args"])
    assert (shares_of(configs), engine_name(configs[1], configs)) == ([90, 10], "Engine-chat-v2")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (({}, {"model_version": None}), "give each a model_version"),
        (({}, {"model_version": "v1"}), "two have the name 'Engine-chat-v1'"),
        (({}, {"model_version": "a\r\nb"}), "entry 2: model_version"),
        (({}, {"served_model_name": ["chat", "more"]}), "must have all the same names"),
        (({"traffic_share": 50}, {"traffic_share": 10}), "add up to 100, and not to 60"),
        (({"traffic_share": 70}, {"traffic_share": 70}, {}), "add up to 100, and not to 140"),
    ],
)
def test_a_mistake_is_named(keys, words):
    with pytest.raises(StartupError, match=words):
        versions(*keys)


def chosen(**shares):
    statuses = {version: VersionStatus(share) for version, share in shares.items()}
    return [choose_version(one, statuses)[0] for one in CONVERSATIONS]


def test_conversations_follow_the_shares_and_move_only_to_the_version_that_gains():
    before, after = chosen(a=60, b=30, c=10), chosen(c=40, a=40, b=20)
    for found, shares in ((before, [60, 30, 10]), (after, [40, 20, 40])):
        assert [found.count(one) / 40 for one in "abc"] == pytest.approx(shares, abs=2.5)
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {"c"}
    assert set(chosen(a=0, b=100)) == {"b"}


def conversation(path, **fields):
    return conversation_of(fields, ROUTES[path].parse(fields).request())


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/v1/chat/completions", "messages"),
        ("/v1/messages", "messages"),
        ("/v1/responses", "input"),
    ],
)
def test_a_conversation_is_known_by_its_opening_or_by_the_clients_id(path, field):
    def of(*texts, **more):
        roles = ("user", "assistant") * len(texts)
        turns = [{"role": role, "content": one} for role, one in zip(roles, texts, strict=False)]
        return conversation(path, **{field: turns}, max_tokens=1, **more)

    marked = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]
    assert of("Hi") == of(marked) == of("Hi", "Hello", "More") != of("Ho")
    for own_id in ({"user": "u"}, {"prompt_cache_key": "u"}, {"metadata": {"user_id": "u"}}):
        assert of("Hi", **own_id) == of("Ho", **own_id) != of("Hi")


@pytest.fixture(scope="module")
def references(small_model, retrained_model):
    return {"v1": small_model, "v2": retrained_model}


def halves(folders, **keys):
    keys |= {"served_model_name": "chat", "traffic_share": 50, "enable_log_requests": True}
    return [
        Pipeline(folder, keys=keys | {"model_version": version})
        for version, folder in folders.items()
    ]


@pytest.fixture(scope="module")
def pipelines(references):
    return halves({version: one.name for version, one in references.items()})


@asynccontextmanager
async def serving(pipelines):
    async with app_of(pipelines) as (api, actors):

        async def finish(request):
            while not request.done():
                for one in actors:
                    await (one.step() if one.dispatcher.ready else asyncio.sleep(0.01))
            return request.result()

        def start(*request):
            return asyncio.create_task(call(api, *request))

        def ask(*request):
            return finish(start(*request))

        yield SimpleNamespace(api=api, actors=actors, start=start, finish=finish, ask=ask)


def named(answer):
    return dict(answer.headers).get(PIN.encode(), b"").decode()


def checked_version(answer, references):
    reply = answer.json()
    assert reply["choices"][0]["token_ids"] == references[named(answer)].greedy(PROMPT, 6)
    assert reply["system_fingerprint"] == named(answer)
    return named(answer)


async def versions_that_answer(app, references):
    answers = [await app.ask("/v1/completions", BODY | {"user": user}) for user in "abcdefgh"]
    return {checked_version(answer, references) for answer in answers}


def test_every_protocol_names_the_version_and_can_pin_it(pipelines, references, caplog):
    async def scenario():
        async with serving(pipelines) as app:
            assert await versions_that_answer(app, references) == {"v1", "v2"}
            turns = [{"role": "user", "content": "Hi"}]
            chat = {"messages": turns, "input": turns, "max_tokens": 3, "max_output_tokens": 16}
            for version in references:
                for path in ("/v1/messages", "/v1/responses", "/tokenize", "/v1/chat/completions"):
                    answer = await app.ask(path, chat | {"stream": True}, {PIN: version})
                    assert (answer.status, named(answer)) == (200, version)
                marks = [f'"system_fingerprint":"{version}"' in data for _, data in answer.events()]
                assert marks[:-1] == [True] * (len(marks) - 1)
            unknown = await app.ask("/v1/completions", BODY, {PIN: "v3"})
            assert (unknown.status, b"there are v1, v2" in unknown.body) == (400, True)
            [listed] = (await app.ask("/v1/models")).json()["data"]
            assert [(one["id"], one["share"]) for one in listed["versions"]] == [
                ("v1", 50),
                ("v2", 50),
            ]

    logging.getLogger("rayloom").addHandler(caplog.handler)
    try:
        asyncio.run(scenario())
    finally:
        logging.getLogger("rayloom").removeHandler(caplog.handler)
    assert "model 'chat', version v2," in caplog.text


def test_a_version_without_an_engine_takes_no_traffic_and_gives_none_away(pipelines, references):
    async def scenario():
        async with serving(pipelines) as app:
            old, new = app.actors
            running = app.start("/v1/completions", BODY, {PIN: "v2"})
            await settle()
            await new.step()
            await new.kill_engine()
            new.dispatcher._hear_of_trouble(Answer({}, {"Engine": Trouble("No GPU.", 1.0)}, True))
            new.dispatcher._demands()
            assert await versions_that_answer(app, references) == {"v1"}
            assert new.dispatcher._demands()["Engine"].requests > 1, "or it would never wake"
            pinned = await app.ask("/v1/completions", BODY, {PIN: "v2"})
            assert (pinned.status, b"cannot start: No GPU." in pinned.body) == (503, True)
            assert (await app.ask("/health?model=chat")).status == 200

            await old.kill_engine()
            waiting = [app.start("/v1/completions", BODY | {"user": user}) for user in "abcd"]
            await settle()
            await new.start_engine()
            for request in (running, *waiting):
                assert checked_version(await app.finish(request), references) == "v2"

    asyncio.run(scenario())


def test_requests_do_not_wait_for_weights_that_a_redeploy_has_taken_away(pipelines):
    async def scenario():
        async with serving(pipelines[:1]) as app:
            [actors], running = app.actors, app.start("/v1/completions", BODY)
            await settle()
            await actors.kill_engine()
            waiting = app.start("/v1/completions", BODY)
            await settle()
            actors.dispatcher._hear_of_trouble(Answer({}, {}, True, replaced={"Engine"}))
            for answer in await asyncio.gather(running, waiting):
                assert (answer.status, b"Send the request again" in answer.body) == (503, True)

    asyncio.run(scenario())


def test_embeddings_have_versions_too(tmp_path):
    folder = save_embedder(tmp_path)

    async def scenario():
        async with serving(halves({"v1": folder, "v2": folder})) as app:
            answers = [await app.ask("/v1/embeddings", {"input": text}) for text in "abcdefgh"]
            assert {(one.status, named(one)) for one in answers} == {(200, "v1"), (200, "v2")}

    asyncio.run(scenario())


def test_the_route_changes_the_shares_and_names_mistakes(pipelines, references):
    async def scenario():
        async with serving(pipelines) as app:

            async def change(shares):
                return await app.ask("/v1/shares", {"model": "chat", "shares": shares})

            assert (await change({"v2": 100})).json()["shares"] == {"v1": 0, "v2": 100}
            for shares, words in [
                ({"v3": 1}, b"no version 'v3'"),
                ({"v1": -1}, b"from 0 to 100"),
                ({"v1": 1, "v2": 1}, b"add up to 100"),
                (None, b"shares"),
            ]:
                answer = await change(shares)
                assert (answer.status, words in answer.body) == (400, True)
            assert await versions_that_answer(app, references) == {"v2"}
            assert (await change({})).json()["shares"] == {"v1": 50, "v2": 50}

    asyncio.run(scenario())


class Ingress:
    """The shares of one ingress replica, with a real line to the ledger."""

    def __init__(self, app, share):
        self.reporter = Reporter("app")

        async def ask(method, *arguments):
            return await getattr(app.ledger, method)(*arguments)

        self.reporter._call = ask
        self.reporter.demand_sources.append(lambda: {"Ingress": Demand()})
        self.reporter.state_source = lambda: IngressState("", 1, 0, {}, [])
        self.models = []
        for config in versions({}, {"traffic_share": share}):
            card = SimpleNamespace(
                name="chat", model_id="m", adapter_shapes={}, adapters={}, catalogues={}
            )
            setup = ModelSetup(config=config, card=card, encoder=None)
            self.models.append(ServedModel(setup, SimpleNamespace(config=config)))
            self.models[-1].versions = self.models
        self.shares = Shares(self.models, self.reporter)

    @classmethod
    async def start(cls, app, share):
        await (ingress := cls(app, share)).shares.follow_config()
        return ingress

    @property
    def share(self):
        return self.models[1].share


@in_simulated_time
async def test_an_admins_shares_reach_every_replica_and_hold_until_the_config_changes():
    app = SimpleNamespace(ledger=Ledger("app"))
    first, second = await Ingress.start(app, 10), await Ingress.start(app, 10)
    await asyncio.sleep(1)
    await first.shares.change("chat", {"v2": 70})
    assert (first.share, second.share) == (70, 70)

    await first.reporter.close()
    app.ledger = Ledger("app")
    await asyncio.sleep(4)
    assert (await Ingress.start(app, 10)).share == 70

    redeployed = await Ingress.start(app, 20)
    await asyncio.sleep(4)
    assert (second.share, redeployed.share) == (70, 20)
    assert (await Ingress.start(app, 10)).share == 10, "going back does not revive the order"


def test_a_models_metrics_add_up_its_versions_and_each_has_some_of_its_own():
    key = "vllm:generation_tokens", ""
    totals = {("a@b@v1", key): 1, ("a@b@v2", key): 2, ("a@b@removed", key): 4}
    text = render(totals, ["a@b"], {"a@b@v1": 90, "a@b@v2": 10}).decode()
    found = Counter()
    for sample in (
        one for family in text_string_to_metric_families(text) for one in family.samples
    ):
        found[sample.name, sample.labels["model_name"], sample.labels.get("version")] += (
            sample.value
        )
    assert +found == {
        ("vllm:generation_tokens_total", "a@b", None): 7,
        ("rayloom:version_generation_tokens_total", "a@b", "v1"): 1,
        ("rayloom:version_generation_tokens_total", "a@b", "v2"): 2,
        ("rayloom:version_share", "a@b", "v1"): 90,
        ("rayloom:version_share", "a@b", "v2"): 10,
    }
