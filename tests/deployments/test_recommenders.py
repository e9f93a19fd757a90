"""Named catalogues of items with ids: their searches beside plain ones, and changes to them."""

import asyncio
import json
import random
import shutil
from functools import cache

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import TokenizersBackend

from deployments.api import catalogues
from engine.execution.outputs import selector
from engine.execution.outputs.pending import PendingResult
from harness.engine.beams import assert_same_beams
from harness.engine.driving import random_prompts
from tests.pipeline import Pipeline, Refusal, app_of, call

EOS, [PROMPT] = 2, random_prompts([21])
CODES = [[a, b, c] for a in range(10, 14) for b in range(20, 24) for c in range(30, 33)]
ROWS = [{"id": number, "tokens": code} for number, code in enumerate(CODES)]


def pipeline_of(model, folder, keys=None, **settings):
    (file := folder / "items.json").write_text(json.dumps(ROWS))
    named = {"items": {"path": str(file), "updatable": True}, "fixed": str(file)}
    keys = {"skip_tokenizer_init": True} if keys is None else keys
    return Pipeline(model, keys={"catalogues": named} | keys, **settings)


@pytest.fixture(scope="module")
def shop(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    (model := folder / "model").mkdir()
    for pattern in ("*config.json", "*.safetensors*"):
        for file in type(folder)(small_model.name).glob(pattern):
            if "tokenizer" not in file.name:
                shutil.copy(file, model)
    return pipeline_of(model, folder, max_num_batched_tokens=23, max_num_beams=80)


def search(width=None, prompt=PROMPT, fields=(), **wanted):
    body = {"prompt": prompt, "n": width, "use_beam_search": True, "return_token_ids": True}
    return "/v1/completions", body | {"structured_outputs": {"catalogue": "items"} | wanted} | dict(
        fields
    )


def update(**change):
    return "/v1/update_catalogue", {"name": "items"} | change


def scored(reply):
    return [(tuple(choice["token_ids"]), choice["score"]) for choice in reply["choices"]]


@cache
def logits_after(reference, tokens):
    return reference.logits(tokens)[-1]


class Plain:
    """Lists and sorting, with transformers' logits."""

    def __init__(self, reference, rows, normalize=False, subset=None, exclude=(), bias=()):
        self._reference, self._normalize, self._bias = reference, normalize, dict(bias)
        codes = {tuple(row["tokens"]) for row in rows}
        ending = (EOS,) * any(one[:end] in codes for one in codes for end in range(len(one)))
        self._codes, self.ids = {code + ending for code in codes}, {}
        for row in rows:
            is_in = subset is None or subset in row["subsets"]
            if is_in and row["id"] not in exclude and row["tokens"] not in exclude:
                self.ids.setdefault((*row["tokens"], *ending), []).append(row["id"])

    def tokens_at(self, level):
        return sorted({code[level] for code in self._codes if len(code) > level})

    def total(self, code):
        total = 0.0
        for level, token in enumerate(code):
            logits = logits_after(self._reference, (*PROMPT, *code[:level]))
            among = logits[self.tokens_at(level)] if self._normalize else logits
            total += float(logits[token] - among.logsumexp(0)) + self._bias.get(token, 0)
        return total

    def ranked(self, codes):
        return sorted(((one, self.total(one) / len(one)) for one in codes), key=lambda one: -one[1])

    def search(self, widths, count):
        depth, live, finished, choices = max(map(len, self._codes)), [()], [], 0
        num_choices = sum(len(self.tokens_at(level)) > 1 for level in range(depth))
        for level in range(depth):
            choices += len(self.tokens_at(level)) > 1
            width = widths[-1 if choices == num_choices else min(max(choices, 1), len(widths)) - 1]
            longer = {
                code[: level + 1] for code in self.ids if len(code) > level and code[:level] in live
            }
            best = sorted(longer, key=self.total, reverse=True)[: 2 * width]
            finished += [code for code in best[:width] if code in self.ids]
            live = [code for code in best if code not in self.ids][:width]
        return self.ranked(finished)[:count]


def random_rows(rng):
    """Codes are shared, some levels have one token, and one code may start another."""
    levels = [
        range(10 * at, 10 * at + rng.choice([1, 1, 3, 4])) for at in range(1, rng.randint(3, 7))
    ]
    lengths = [len(levels)] if rng.random() < 0.6 else range(1, len(levels) + 1)
    return [
        {
            "id": f"sku-{number}",
            "tokens": [rng.choice(level) for level in levels[: rng.choice(lengths)]],
            "subsets": ["all", *rng.sample("abc", rng.randint(0, 2))],
        }
        for number in range(rng.randint(4, 40))
    ]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_random_searches_equal_plain_ones_and_wide_ones_equal_scoring_every_item(
    shop, small_model, monkeypatch, runs_ahead
):
    monkeypatch.setattr(PendingResult, "ready", lambda _: not runs_ahead)
    monkeypatch.setattr(selector, "MAX_ROWS", 256 if runs_ahead else 5)
    rng = random.Random(runs_ahead)

    async def one_search(api, rows):
        row, other = rng.sample(rows, 2)
        wanted = {"normalize": rng.random() < 0.5, "subset": rng.choice([None, *row["subsets"]])}
        wanted["exclude"] = rng.choice(
            [[], [one["id"] for one in rows[::2] if one is not row], ["none"]]
        )
        wanted["exclude"] += [other["tokens"]] * (other["tokens"] != row["tokens"])
        bias = rng.choice([{}, {}, {10: 1.5, 21: -2.0}])
        plain = Plain(small_model, rows, **wanted, bias=bias)
        widths = rng.choice([[40], [1], [3], [2, 4, 9], [5, 2], [1, 1, 1, 1, 1, 6]])
        count = rng.choice([widths[-1], min(widths[-1], 2)])
        fields = {"early_stopping": "never", "logit_bias": bias, "logprobs": rng.choice([None, 2])}
        fields["beam_widths"] = widths if [count] != widths else None
        # Only the pool sees this, so the host chooses the beams.
        fields["stop"] = rng.choice([[], [], ["never"]])
        reply = (await call(api, *search(count, fields=fields, **wanted))).json()
        expected = (
            plain.ranked(plain.ids)[:count] if widths == [40] else plain.search(widths, count)
        )
        assert_same_beams(scored(reply), expected)
        for choice in reply["choices"]:
            assert choice["item_ids"] == plain.ids[tuple(choice["token_ids"])]
            assert choice["text"].split() == [str(one) for one in choice["token_ids"] if one != EOS]

    async def run():
        async with app_of([shop]) as (api, [actors]):
            for rows in map(random_rows, [rng] * 12):
                assert (await call(api, *update(replace=True, add=rows))).status == 200
                await actors.answer(asyncio.gather(*(one_search(api, rows) for _ in range(5))))

    asyncio.run(run())


@pytest.mark.parametrize("steps", range(5))
def test_a_search_keeps_the_version_that_it_began_with_even_on_another_engine(
    shop, small_model, steps
):
    rows = [*ROWS[1::2], {"id": 99, "tokens": [10, 20]}]

    async def run():
        async with app_of([shop]) as (api, [actors]):
            before = (await call(api, "/v1/catalogues")).json()["data"][0]
            early = asyncio.create_task(call(api, *search(60, fields={"stop": "never"})))
            for _ in range(1 + steps):
                await actors.step()
            change = update(remove=[row["id"] for row in ROWS[::2]], add=rows[-1:])
            [after] = (await call(api, *change)).json()["data"]
            assert not early.done()
            late = asyncio.create_task(call(api, *search(20)))
            if steps % 2:
                await actors.kill_engine()
                await actors.start_engine()
            return before, after, *[(await actors.answer(one)).json() for one in (early, late)]

    before, after, early, late = asyncio.run(run())
    assert (before["items"], after["items"]) == (48, 25)
    assert early["catalogue_version"] == before["version"] != after["version"]
    assert late["catalogue_version"] == after["version"]
    assert_same_beams(scored(early), Plain(small_model, ROWS).search([60], 60))
    assert_same_beams(scored(late), Plain(small_model, rows).search([20], 20))


def test_a_bad_change_is_refused_and_changes_nothing_and_a_reload_undoes_the_others(shop):
    async def ask_all(ask):
        [first, _] = (await ask("/v1/catalogues")).json()["data"]
        for change, status, message in [
            ({"remove": [0], "add": [ROWS[0], {"id": 5, "tokens": [10**6]}]}, 400, "in row 2"),
            ({"add": [{"id": "a", "tokens": [5]}]}, 400, "has numbers as its ids"),
            ({"add": [[5]]}, 400, "an id for every item"),
            ({"remove": CODES}, 400, "at least one item"),
            ({"name": "fixed", "remove": [0]}, 403, "not updatable"),
            ({"name": "other", "remove": [0]}, 404, "no catalogue 'other'"),
            ({}, 400, "must have rows"),
        ]:
            answer = await ask(*update(**change))
            assert (answer.status, message in answer.json()["error"]["message"]) == (status, True)
        assert (await ask("/v1/catalogues")).json()["data"][0] == first
        assert (await ask(*update(remove=["0", 1]))).json()["data"][0]["items"] == 46
        assert (await ask(*update(reload=True))).json()["data"] == [first]

    shop.in_one_app(ask_all)


def test_a_follower_gives_its_version_to_a_new_keeper(shop, monkeypatch):
    monkeypatch.setattr("deployments.catalogue_keeper._RETURN_S", 0)

    async def run():
        async with app_of([shop]) as (api, _):
            await call(api, *update(remove=[0]))
            follower, new = api._models[0].catalogues["items"], catalogues.find_keeper("app")
            await follower.close()
            del new._actor._kept[follower.source.key]
            await follower.start("app")
            return (await call(api, *update(remove=[1]))).json()["data"][0]["items"]

    assert asyncio.run(run()) == 46


def test_levels_of_one_token_take_no_step_and_a_normalized_search_no_whole_head(
    small_model, tmp_path, monkeypatch
):
    pipeline, steps, heads = pipeline_of(small_model.name, tmp_path), [], []
    runner, framed = pipeline.engine.executor.runner, [[5, a, 6, b, 6, c, 7] for a, b, c in CODES]
    launch, logits = runner.launch, runner.model.logits
    monkeypatch.setattr(
        runner, "launch", lambda plan: steps.append(len(plan.slots)) or launch(plan)
    )
    monkeypatch.setattr(runner.model, "logits", lambda *one: heads.append(one) or logits(*one))

    def rows_by_step(codes, normalize):
        wanted, salt = {"choice": codes, "normalize": normalize}, f"{codes[0]} {normalize}"
        steps.clear()
        pipeline.ask(**search(8)[1] | {"structured_outputs": wanted, "cache_salt": salt})
        return steps

    assert rows_by_step(CODES, True) == [21, 4, 8]
    assert rows_by_step([[5, *code, 7] for code in CODES], True) == [22, 4, 8]
    assert rows_by_step(framed, True) == [22, 2 * 4, 2 * 8]
    assert not heads
    # The model's own score of the last token takes a pass.
    assert rows_by_step(framed, False) == [22, 2 * 4, 2 * 8, 8]


def test_a_history_that_has_grown_by_an_item_is_a_prefix_hit(shop):
    [history] = random_prompts([50], seed=5)
    replies = [shop.ask(**search(9, history + more)[1]) for more in ([], CODES[0])]
    assert [one["usage"]["prompt_tokens_details"]["cached_tokens"] for one in replies] == [0, 48]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("beams", [False, True])
def test_samples_and_streams_name_their_items_too(shop, stream, beams):
    fields = {"use_beam_search": beams, "stream": stream, "return_token_ids": False}
    reply = shop.ask(**search(3, fields=fields, exclude=list(range(3, 48)))[1])
    chunks, texts, ids = reply if stream else [reply], [""] * 3, {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        texts[choice["index"]] += choice["text"]
        ids[choice["index"]] = choice.get("item_ids")
    assert texts == [f"10 20 {30 + ids[index][0]}" for index in range(3)]
    assert len({chunk["catalogue_version"] for chunk in chunks}) == 1


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (search(2, subset="hats"), "no item in a subset 'hats'"),
        (search(2, exclude=CODES), "no item left"),
        (search(2, fields={"max_tokens": 2}), "no item left"),
        (search(2, fields={"use_beam_search": False}, normalize=True), "only with use_beam_search"),
        (search(9, fields={"beam_widths": [16, 8]}), "n: may not be over the last"),
        (search(fields={"beam_widths": [81]}), "beam_widths: is over the limit of 80"),
        (search(2, prompt="some words"), "prompt: it has a word that the tokenizer lacks"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(shop, request_, message):
    with pytest.raises(Refusal, match=message):
        shop.ask(**request_[1])


def test_without_a_tokenizer_ids_go_in_and_come_out(shop, small_model):
    fields = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    expected = small_model.greedy([5, 6], 4)
    for prompt in ([5, 6], "5 6"):
        [choice] = shop.ask(prompt=prompt, **fields)["choices"]
        assert choice["token_ids"] == list(map(int, choice["text"].split())) == expected


@pytest.mark.parametrize("unknown", ["<t_1>", None], ids=["with <unk>", "without"])
def test_a_tokenizer_of_semantic_ids_spells_prompts_and_items(small_model, tmp_path, unknown):
    backend = Tokenizer(models.WordLevel({f"<t_{token}>": token for token in range(211)}, unknown))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    TokenizersBackend(tokenizer_object=backend).save_pretrained(tmp_path / "words")
    pipeline = pipeline_of(small_model.name, tmp_path, {"tokenizer": str(tmp_path / "words")})
    reply = pipeline.ask(**search(5, " ".join(f"<t_{token}>" for token in PROMPT))[1])
    assert_same_beams(scored(reply), Plain(small_model, ROWS).search([5], 5))
    for choice in reply["choices"]:
        assert choice["text"] == " ".join(f"<t_{one}>" for one in CODES[choice["item_ids"][0]])
    with pytest.raises(Refusal, match="in row 2, an item that the model cannot write"):
        pipeline.ask(prompt=PROMPT, structured_outputs={"choice": ["<t_5>", "<t_5> hat"]})
