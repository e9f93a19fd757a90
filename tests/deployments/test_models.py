"""The `models` list, the slice of the config that each deployment gets, and live limits."""

import json
from dataclasses import replace

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema
from transformers import AutoTokenizer

from deployments import cli
from deployments.app import build
from deployments.config.models import parse_models, with_limits
from deployments.postprocess import PostprocessActor
from engine.config import StartupError
from harness.models.embedding import save_embedder
from harness.models.text import save_tiny
from harness.serving.server import ROOT
from tests.pipeline import Pipeline
from tests.reading import Reading

TWO = {
    "dtype": "float32",
    "max-prompts": 7,
    "api_key": "secret",
    "models": ["org/a", {"model": "b", "served-model-name": ["c", "d"], "max_prompts": "9"}],
}


def test_keys_beside_the_list_hold_for_each_entry_that_does_not_set_them():
    found = [(one.model_names, one.dtype, one.max_prompts) for one in parse_models(TWO)]
    assert found == [(("org/a",), "float32", 7), (("c", "d"), "float32", 9)]
    flags = [
        "--dtype=float32",
        "--max-prompts=7",
        "--api-key=secret",
        "--models",
        json.dumps(TWO["models"]),
    ]
    settings = vars(cli.make_parser().parse_args(["serve", *flags]))
    assert parse_models(
        {key: settings[key] for key in settings.keys() - {"command", "host", "port"}}
    ) == parse_models(TWO)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": "a", "models": ["b"]}, "either model or models"),
        *(({"models": bad}, "must be a list") for bad in ([], "a", {"model": "a"})),
        ({"models": ["a", 5]}, "entry 2: expected keys and values"),
        ({"models": [{"dtype": "float32"}]}, "entry 1: model: Field required"),
        ({"models": ["a", {"model": "b", "dtpye": 1}]}, "entry 2: unknown config key 'dtpye'"),
        ({"models": [{"model": "a", "api_key": "k"}]}, "api_key holds for the whole app"),
        (
            {"models": ["a", {"model": "b", "served_model_name": ["c", "a"]}]},
            "two have the name 'a'",
        ),
        ({"models": ["a/b", "a-b"]}, "two have the name 'Engine-a-b'"),
    ],
)
def test_a_mistake_is_named(settings, words):
    with pytest.raises(StartupError, match=words):
        parse_models(settings)


def test_the_manuals_example_is_valid():
    example = (ROOT / "docs" / "several-models.md").read_text().split("```yaml")[1].split("```")[0]
    [app] = ServeDeploySchema.model_validate(yaml.safe_load(example)).applications
    assert len(parse_models(app.args)) == 2


def arguments(app):
    """Of each deployment but the ingress, by its name."""
    _, engines, _, pool, *_ = app._bound_deployment.init_args
    bound = [one._bound_deployment for one in (*engines, pool) if one]
    return {one.name: one.init_args for one in bound}


def test_engines_and_the_pool_get_nothing_but_their_own_keys(small_model, tmp_path):
    embedder = {"model": save_embedder(tmp_path), "served_model_name": "my/embedder"}
    models = [{"model": small_model.name, "served_model_name": "chat"}, embedder]
    before = arguments(build({"models": models}))
    assert list(before) == ["Engine-chat", "Engine-my-embedder", "Postprocess"]
    embedder["max_num_seqs"] = 3
    after = arguments(
        build({"models": models, "max_body_bytes": 9, "max_prompts": 2, "api_key": "k"})
    )
    assert [before[name] == after[name] for name in before] == [True, False, True]
    assert list(arguments(build({"models": [embedder]}))) == ["Engine"]


def test_one_pool_writes_each_models_text_with_its_own_tokenizer(small_model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("gpt2")
    save_tiny(tmp_path, "llama", vocab_size=len(tokenizer), max_position_embeddings=1024)
    tokenizer.save_pretrained(tmp_path)
    names = [small_model.name, str(tmp_path)]
    entries, _, _, pool, *_ = build({"models": names})._bound_deployment.init_args
    _, tokenizers, *_ = pool._bound_deployment.init_args
    table = PostprocessActor(1, tokenizers)._table
    body = {"prompt": "The loom", "max_tokens": 8, "temperature": 0}
    for name, entry in zip(names, entries, strict=True):
        pipeline = Pipeline(name)
        [alone] = pipeline.ask(**body)["choices"]
        card = replace(pipeline.setup.card, vocabulary=entry.card.vocabulary)
        pipeline.reading, pipeline.table = Reading(replace(pipeline.setup, card=card)), table
        assert alone["text"]
        assert pipeline.ask(**body)["choices"] == [alone]


def test_the_ingress_and_the_pool_scale_for_the_most_demanding_model(small_model):
    quick = {"model": small_model.name, "served_model_name": "quick", "upscale_delay_s": 1}
    patient = {"model": small_model.name, "upscale_delay_s": 9, "downscale_delay_s": 9999}
    app = build({"models": [patient, quick], "ingress_max_replicas": 2})
    scaling = app._bound_deployment._deployment_config.autoscaling_config
    assert scaling.policy.policy_kwargs == {"upscale_delay_s": 1, "downscale_delay_s": 9999}


def test_a_model_that_cannot_be_read_is_named(small_model):
    with pytest.raises(StartupError, match=r"^lost: model '/no/such'"):
        build({"models": [{"model": "/no/such", "served_model_name": "lost"}, small_model.name]})


def test_live_limits_go_over_those_of_the_args():
    configs = parse_models(TWO)
    limits = {"max-body-bytes": "5", "max_images": 2, "models": {"d": {"max_images": 1}}}
    found = [
        (one.max_body_bytes, one.max_images, one.max_prompts)
        for one in with_limits(configs, limits)
    ]
    assert found == [(5, 2, 7), (5, 1, 9)]
    assert with_limits(configs, {}) == configs


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"dtype": "float16"}, "'dtype' is not a limit"),
        ({"max_prompts": 0}, "max_prompts: Input should be greater"),
        ({"models": {"b": {}}}, "there is no model 'b'"),
        ({"models": {"c": {"max_body_bytes": 5}}}, "holds for the whole app"),
        ([], "expected keys and values"),
    ],
)
def test_a_mistake_in_live_limits_is_named(limits, words):
    with pytest.raises(StartupError, match=words):
        with_limits(parse_models(TWO), limits)
