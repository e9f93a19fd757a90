"""What worked in an earlier release still does. Each folder here holds one release's files."""

import json
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml
from ray import serve
from ray.serve.schema import ServeDeploySchema

from bench.results import stored
from deployments.config import Config
from deployments.model_card import read_model
from preprocess.catalogues.changes import load
from preprocess.catalogues.files import read_batches
from preprocess.prompts import PromptEncoder
from tests.bench.running import bench
from tests.releases.surface import public_names


def each_file(pattern):
    files = sorted(Path(__file__).parent.glob(f"*/{pattern}"))
    assert files
    return pytest.mark.parametrize("file", files, ids=lambda one: f"{one.parent.name}/{one.name}")


@each_file("names.json")
def test_every_route_field_key_flag_and_metric_still_exists(file):
    today, released = public_names(), json.loads(file.read_text())
    assert all(released.values())
    gone = {kind: set(names) - set(today[kind]) for kind, names in released.items()}
    assert gone == {kind: set() for kind in released}


@each_file("serve*.yaml")
def test_a_serve_config_still_builds_its_app(file, small_model):
    [app] = ServeDeploySchema.model_validate(yaml.safe_load(file.read_text())).applications
    assert Config.parse(app.args).model_dump(include=set(app.args)) == app.args
    built = resolve_name(app.import_path)(app.args | {"model": small_model.name})
    assert isinstance(built, serve.Application)


@each_file("results/*.json")
def test_a_benchmark_result_still_opens_and_is_drawn(file, tmp_path):
    assert stored.load(file).items() >= json.loads(file.read_text()).items()
    assert bench("plot", file, "--output", tmp_path / "plot.png") == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@each_file("catalogue_items.json")
def test_a_catalogue_file_still_has_the_items_that_were_read_from_it(file, small_model):
    items, folder = json.loads(file.read_text("utf-8")), file.with_name("catalogues")
    card, tokenizer = read_model(
        Config(model=small_model.name, catalogues={name: str(folder / name) for name in items})
    )
    files = {name: one.file for name, one in card.catalogues.items()}
    assert files.keys() == {one.name for one in folder.iterdir()}
    speller = PromptEncoder(tokenizer, card.vocab_size, 99).speller(card.eos_token_ids)
    for name, file in files.items():
        assert [item for batch in read_batches(file) for item in batch.items] == items[name]
        assert len(load(file, speller)) == len(items[name])
