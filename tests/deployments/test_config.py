import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
import yaml

from deployments import cli
from deployments.api.routes import ROUTES
from deployments.app import with_device_chosen
from deployments.config import Config
from deployments.folder_digests import refuse_changed_files
from deployments.local.environment import serve_settings
from deployments.local.listener import Listener
from deployments.model_card import read_model
from engine.config import StartupError
from harness.models.text import SMOLLM
from harness.serving.server import ROOT


def test_a_wrong_key_is_named_with_a_guess():
    with pytest.raises(StartupError) as refusal:
        Config.parse({"model": "m", "max_modle_len": 5, "block_size": 3})
    assert "unknown config key 'max_modle_len' (did you mean 'max_model_len'?)" in str(
        refusal.value
    )
    assert "block_size: Input should be 8, 16" in str(refusal.value)


def test_flags_and_keys_give_the_same_config():
    flags = "serve m --max-model-len 99 --no-enable-prefix-caching --enforce-eager --block-size 32"
    settings = vars(cli.make_parser().parse_args([*flags.split(), "--load-format=dummy"]))
    keys = {"model": "m", "max_model_len": 99, "enable_prefix_caching": False}
    keys |= {"enforce_eager": True, "block_size": 32, "load_format": "dummy"}
    assert (settings.pop("command"), Listener.parse(settings).url)[1] == "http://127.0.0.1:8000"
    assert Config.parse(settings) == Config.parse(keys)


@pytest.mark.parametrize(
    ("cores", "settings", "replicas"),
    [
        (2, {"device": "cuda"}, (1, 1, 1)),
        (8, {"device": "cuda"}, (2, 1, 1)),
        (96, {"device": "cuda"}, (4, 1, 2)),
        (96, {"device": "cpu"}, (1, 1, 1)),
        (96, {"device": "cuda", "ingress_replicas": 1, "postprocess_max_replicas": 3}, (1, 1, 1)),
    ],
)
def test_text_replicas_take_spare_cores_beside_a_gpu(cores, settings, replicas, monkeypatch):
    monkeypatch.setattr("deployments.config.usable_cores", lambda: cores)
    sizings = map(Config(model="m", **settings).sizing, ("Ingress", "Engine", "Postprocess"))
    assert tuple(sizing.fewest for sizing in sizings) == replicas


def test_serve_yaml_is_local_and_sets_what_the_command_does():
    config = yaml.safe_load((ROOT / "serve.yaml").read_text())
    assert config["http_options"] == {"host": "127.0.0.1", "port": 8000}
    assert Config.parse(config["applications"][0]["args"]).model == SMOLLM
    assert config["controller_options"]["runtime_env"]["env_vars"].keys() == serve_settings().keys()


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    first_cells = re.findall(r"^\| (.*?) \|", manual, re.MULTILINE)
    assert {*Config.model_fields, *Listener.model_fields} <= set(
        re.findall(r"`(\w+)`", " ".join(first_cells))
    )


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(StartupError, match="model '/no/such/folder' is not a folder"):
        read_model(Config(model="/no/such/folder"))
    with pytest.raises(StartupError, match=r"has no config\.json"):
        read_model(Config(model=str(tmp_path)))


def test_a_missing_tokenizer_is_named(tiny_llama):
    with pytest.raises(StartupError, match="tokenizer"):
        read_model(Config(model=tiny_llama.name))


def test_a_tokenizer_without_the_tokenizers_back_end_is_refused_by_name(tiny_llama, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "ByT5Tokenizer"}')
    with pytest.raises(StartupError, match="ByT5Tokenizer has no `tokenizers` back end"):
        read_model(Config(model=tiny_llama.name, tokenizer=str(tmp_path)))


def test_generation_config_gives_defaults_and_eos_ids(tiny_llama, tmp_path):
    shutil.copy(f"{tiny_llama.name}/config.json", tmp_path)
    generation = {"eos_token_id": [7, 9], "temperature": 0.6, "do_sample": False, "top_k": None}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    config = Config(model=str(tmp_path), tokenizer=SMOLLM)

    card, _ = read_model(config)
    assert card.eos_token_ids == (2, 7, 9)
    assert card.defaults.model_dump(exclude_unset=True) == {"temperature": 0.6}
    card, _ = read_model(config.model_copy(update={"generation_config": "vllm"}))
    assert (card.eos_token_ids, card.defaults.temperature) == ((2, 7, 9), 1)

    (tmp_path / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(StartupError, match=r"generation_config\.json: top_p"):
        read_model(config)


def test_the_manual_has_every_route_and_request_field():
    pages = "api.md", "responses-and-messages.md", "embeddings.md", "reranking.md"
    manual = " ".join((ROOT / "docs" / page).read_text() for page in pages)
    words = set(re.findall(r"`(\w+)[`.:]", manual))
    for path, route in ROUTES.items():
        assert path.replace(":path", "") in (ROOT / "docs" / "api.md").read_text()
        if route.body:
            assert {*route.body.model_fields, *route.body.unsupported} - words == set()


def test_a_key_comes_from_the_flag_or_else_the_environment_and_is_never_shown(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "from-outside\n")
    for settings, key in (({}, "from-outside"), ({"api_key": "given"}, "given")):
        config = Config.parse({"model": "m"} | settings).with_key_from_environment()
        assert [one.get_secret_value() for one in config.api_key] == [key]
        assert key not in repr(config)
    with pytest.raises(StartupError, match="a key may not be empty"):
        Config.parse({"model": "m", "api_key": ""})


UNUSABLE_KEYS = {
    "empty": ["", " \n"],
    "not expanded": ["${KEY}", "$KEY", "sk-${KEY:-}", "$(cat key)", "{{ key }}", "%KEY%", "None"],
    "printable ASCII": ["clé", "\ufeffkey", "two\nlines"],
}


@pytest.mark.parametrize(
    ("problem", "key"), [(problem, key) for problem, keys in UNUSABLE_KEYS.items() for key in keys]
)
def test_an_unusable_key_stops_the_start_and_is_not_shown(problem, key, monkeypatch):
    for given in (key, ["good", key]):
        with pytest.raises(StartupError, match=f"api_key: .*{problem}") as refusal:
            Config.parse({"model": "m", "api_key": given})
        assert not key.strip() or key not in str(refusal.value)
    monkeypatch.setenv("RAYLOOM_API_KEY", key)
    with pytest.raises(StartupError, match=f"RAYLOOM_API_KEY: .*{problem}"):
        Config(model="m").with_key_from_environment()


@pytest.mark.parametrize("nothing", [[], None, [None]])
def test_a_list_of_no_keys_does_not_open_the_server(nothing):
    with pytest.raises(StartupError, match="a key may not be empty"):
        Config.parse({"model": "m", "api_key": nothing})


@pytest.mark.parametrize("changed", ["*.safetensors", "tokenizer.json", "config.json"])
def test_a_replica_refuses_a_folder_that_changed_after_the_build(small_model, tmp_path, changed):
    config = Config(model=str(folder := shutil.copytree(small_model.name, tmp_path / "model")))
    card, _ = read_model(config)
    (folder / "results.json").write_text("{}")
    refuse_changed_files(card.digests)
    assert read_model(config)[0].model_id == card.model_id

    file = max(folder.glob(changed), key=lambda one: one.stat().st_size)
    data = file.read_bytes()
    file.write_bytes(data + b" " if file.suffix == ".json" else data[:-9999] + bytes(9999))
    with pytest.raises(StartupError, match=f"{file.name} has changed since the app was built"):
        refuse_changed_files(card.digests)
    assert read_model(config)[0].model_id != card.model_id


@pytest.mark.parametrize(
    ("resources", "variable", "device"),
    [
        ([{"CPU": 2}], None, "cuda" if torch.cuda.is_available() else "cpu"),
        ([{"CPU": 2}, {"CPU": 8, "GPU": 1}], None, "cuda"),
        ([{"CPU": 2}, {"CPU": 8}], None, None),
        ([{"CPU": 2}], "RAY_CLUSTER_NAME", None),
    ],
)
def test_auto_goes_by_the_clusters_gpus_or_asks(resources, variable, device, monkeypatch):
    nodes = [{"Alive": True, "Resources": one} for one in resources]
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("ray.nodes", lambda: [*nodes, {"Alive": False, "Resources": {"GPU": 1}}])
    monkeypatch.setenv(variable or "UNRELATED", "1")
    if device:
        assert with_device_chosen(Config(model="m")).device == device
    else:
        with pytest.raises(StartupError, match="set device to cuda or cpu"):
            with_device_chosen(Config(model="m"))


def test_an_engines_replica_loads_no_torch():
    check = "import sys, deployments.engines.replica; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT).returncode == 0


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"prefill_replicas": 1, "kv_offloading_size": 0}, "prefill_replicas: .*above 0"),
        ({"prefill_replicas": 1, "enable_prefix_caching": False}, "needs enable_prefix_caching"),
        ({"prefill_max_replicas": 2}, "needs prefill_replicas"),
        ({"prefill_replicas": 3, "prefill_max_replicas": 2}, "at least prefill_replicas"),
        ({"kv_offloading_size": 4, "enable_prefix_caching": False}, "needs enable_prefix_caching"),
        ({"kv_store_size": "nan"}, "kv_store_size"),
    ],
)
def test_a_tier_or_a_split_that_cannot_work_is_refused_by_name(settings, problem):
    with pytest.raises(StartupError, match=problem):
        Config.parse({"model": "m"} | settings)
