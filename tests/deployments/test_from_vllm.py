"""Command lines and settings that were written for vLLM."""

import json
import shlex
import signal
import sys
from importlib.metadata import version
from unittest.mock import patch

import pytest

from deployments import cli
from deployments.config import Config
from deployments.config.models import parse_models
from deployments.from_vllm import flags
from deployments.from_vllm.parser import flag_of
from deployments.local import launch
from deployments.local.listener import Listener
from engine.config import StartupError

PLAIN = Config(model="m")
PARSER = cli.make_parser()


def config_of(line, command="serve"):
    settings = vars(PARSER.parse_args([command, *shlex.split(line)]))
    del settings["command"]
    return Config.parse(Listener.other_than_its_own(settings) if command == "serve" else settings)


def refusal_of(line, capsys, command="serve"):
    """The one line that the command exits with."""
    argv = ["rayloom", *command.split(), *shlex.split(line)]
    with (
        patch.object(sys, "argv", argv),
        patch.object(signal, "signal"),
        patch.object(Listener, "claimed", side_effect=AssertionError("it was not refused")),
        pytest.raises(SystemExit) as ending,
    ):
        cli.main()
    assert ending.value.code
    [message] = (capsys.readouterr().err or ending.value.code).splitlines()
    return message


@pytest.mark.parametrize("line", ["--version", "-v", "serve --version"])
def test_the_version(line, capsys):
    with pytest.raises(SystemExit, match="0"):
        PARSER.parse_args(line.split())
    assert capsys.readouterr().out == f"{version('rayloom')}\n"


def test_the_flags_for_logs_and_traces():
    config = config_of("m --enable-log-requests --disable-log-stats --otlp-traces-endpoint c:4317")
    assert (config.enable_log_requests, config.disable_log_stats) == (True, True)
    assert config.otlp_traces_endpoint == "c:4317"


def test_tls_is_for_rayloom_serve_and_is_refused_in_a_serve_config(capsys):
    assert "ssl_certfile and ssl_keyfile must be" in refusal_of("m --ssl_certfile none.pem", capsys)
    with pytest.raises(StartupError, match="ssl_certfile: Rayloom has TLS only in `rayloom serve`"):
        Config.parse({"model": "m", "ssl_certfile": "server.pem"})


def test_the_quickstart_command_is_taken():
    config = config_of("NousResearch/Meta-Llama-3-8B-Instruct --dtype auto --api-key token-abc123")
    assert config == Config(model="NousResearch/Meta-Llama-3-8B-Instruct", api_key="token-abc123")


@pytest.mark.parametrize(
    "line",
    [
        "--model m",
        "--model=m --port 1",
        "m --model m",
        "--port 1 m",
        "m --tensor-parallel-size 1 --pipeline_parallel_size=1",
        "-tp 1 m -pp=1 -O2",
        "m --quantization None -q ''",
        "m --kv-cache-dtype auto --cpu-offload-gb 0.0",
        "m --enable-chunked-prefill --disable-log-requests --no-enable-log-requests",
        "m --enable-chunked-prefill True --enable-lora=false --no-enable_prefix_caching false",
        "--enable-auto-tool-choice m",
        "m --swap-space 4 --seed 42 --uvicorn-log-level warning",
        "m --max-model-len auto",
        "m --max-model-len -1 --block-size None",
        "m --max-model-len=AUTO --revision None --tool-call-parser None --reasoning-parser ''",
        "m --load-format hf --model-impl vllm --hf-token",
        """m --allowed-methods '["*"]' --compilation-config '{}' --allowed-media-domains None""",
        "m --structured-outputs-config.backend auto",
    ],
)
def test_these_ask_for_nothing(line):
    assert config_of(line) == PLAIN


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("dtype", "half", "float16"),
        ("dtype", "float", "float32"),
        ("max_model_len", "32k", 32000),
        ("max_model_len", "32K", 32768),
        ("max_model_len", "25.6k", 25600),
        ("max_num_batched_tokens", "1M", 2**20),
        ("kv_cache_memory_bytes", "1.5g", 1_500_000_000),
        ("kv_cache_memory_bytes", "2G", 2**31),
        ("allowed_origins", '["*"]', ["*"]),
        ("allowed_origins", '["http://a", "http://b"]', ["http://a", "http://b"]),
        ("allowed_media_domains", '["a.test"]', ["a.test"]),
        ("allowed_origins", "*", ["*"]),
        ("served_model_name", '["a", "b"]', ["a", "b"]),
        ("reasoning_parser", "none", "none"),
        ("download_dir", "a_b", "a_b"),
        ("hf_overrides", '{"a_b": {"c": 1}}', {"a_b": {"c": 1}}),
        ("default_chat_template_kwargs", '{"enable_thinking": false}', {"enable_thinking": False}),
        ("catalogues", '{"cities": "cities.txt"}', {"cities": "cities.txt"}),
    ],
)
def test_a_value_means_the_same_as_a_flag_and_as_a_key(key, text, value):
    dashed = flag_of(key)
    configs = [
        config_of(f"m {dashed} {shlex.quote(text)}"),
        config_of(f"m --{key}={shlex.quote(text)}"),
        *(Config.parse({"model": "m", name: text}) for name in (key, dashed[2:])),
        Config.parse({"model": "m", key: value}),
    ]
    assert [getattr(config, key) for config in configs] == [value] * 5


@pytest.mark.parametrize(
    "line",
    [
        """-sc '{"method": "draft_model", "model": "d", "num_speculative_tokens": 3}'""",
        "-sc.model d -sc.num_speculative_tokens 3",
        "--spec-model d --spec-tokens 3",
        "--speculative-model d --num-speculative-tokens=3",
        """--spec-tokens 3 --speculative_config '{"model": "d", "revision": null}'""",
    ],
)
def test_each_way_to_ask_for_a_draft_model_is_taken(line):
    expected = Config(model="m", speculative_config={"model": "d", "num_speculative_tokens": 3})
    assert config_of(f"m {line}") == expected


def test_adapters_are_named_in_both_of_vllms_forms():
    as_json = """'{"name": "b", "path": "org/b", "base_model_name": "m"}'"""
    config = config_of(f"m --enable-lora --lora-modules a=/x=1 {as_json} --max-cpu-loras 9")
    assert [(one.name, one.path) for one in config.lora_modules] == [("a", "/x=1"), ("b", "org/b")]


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("--kv-cache-memory 1K", {"kv_cache_memory_bytes": 1024}),
        ("--device-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
        ("--max-logprobs -1", {"max_logprobs": 2**31}),
        ("""--limit-mm-per-prompt '{"image": 2, "video": 0}'""", {"max_images": 2}),
        ("--limit-mm-per-prompt image=2,video=0", {"max_images": 2}),
        ("--limit-mm-per-prompt.image.count 0", {"max_images": 0}),
        ("--revision v2 --tokenizer-revision v2", {"revision": "v2", "tokenizer_revision": "v2"}),
        ("--task generate", {"runner": "generate"}),
        ("--task embed --convert auto", {"convert": "embed"}),
        ("--task score", {"convert": "classify"}),
        ("--convert none", {"convert": "none"}),
        ("--no-enable-reasoning", {"reasoning_parser": "none"}),
        ("--no-enable-auto-tool-choice", {"enable_auto_tool_choice": False}),
        ("--no-enable-prompt-tokens-details", {"enable_prompt_tokens_details": False}),
        ("--scheduling-policy fcfs", {"scheduling_policy": "fcfs"}),
        ("--hf-token False", {"hf_token": False}),
        (
            "--dtype half --kv-cache-dtype float16",
            {"dtype": "float16", "kv_cache_dtype": "float16"},
        ),
        ("-q int8 --kv-cache-dtype fp8_e4m3", {"quantization": "int8", "kv_cache_dtype": "fp8"}),
        ("--enforce-eager=True", {"enforce_eager": True}),
        (
            "--hf_overrides.a_b.c 1.5 --hf-overrides.a_b.d=x --hf-overrides.e+ f,g",
            {"hf_overrides": {"a_b": {"c": 1.5, "d": "x"}, "e": ["f", "g"]}},
        ),
    ],
)
def test_other_spellings_reach_our_keys(line, settings):
    assert config_of(f"m {line}") == Config(model="m", **settings)


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("m", ("m",)),
        ("m --served-model-name a b/c a", ("a", "b/c")),
        ("--served-model-name a b --model m", ("a", "b")),
        ("--served-model-name a m", ("a",)),
        ("m --served-model-name '[beta] 7'", ("[beta] 7",)),
    ],
)
def test_a_model_may_have_several_names(line, names):
    config = config_of(line)
    assert (config.model, config.model_names) == ("m", names)


def test_check_takes_the_same_engine_flags():
    line = "--model m --dtype half --max_model_len 2K -tp 1 --hf-overrides.a 1 --download-dir d"
    assert config_of(line, "check") == config_of(line) != PLAIN


def test_flags_override_a_config_file(tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_text("model: m\nport: 9\nmax-model-len: 1k\ndtype: half\ntensor-parallel-size: 1\n")
    assert Listener.parse(vars(PARSER.parse_args(["serve", "--config", str(file)]))).port == 9
    expected = Config(model="m", max_model_len=5, dtype="float16")
    assert config_of(f"--max-model-len 5 --config {file}") == expected


# On the right are the words that vLLM's `load_config_file` makes of the file.
@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("no-enable-prefix-caching: true", "--no-enable-prefix-caching"),
        ("no_enable_prefix_caching: yes", "--no-enable-prefix-caching"),
        ("enable-prefix-caching: false", "--no-enable-prefix-caching"),
        ("no-enable-prefix-caching: false\nno-enforce-eager: false", ""),
        ("no-enable-reasoning: true", "--no-enable-reasoning"),
        ("served-model-name: []\nlora-modules: []\nquantization: null", ""),
        (
            "served-model-name: [7, 3.5]\nrevision: 1234567",
            "--served-model-name 7 3.5 --revision 1234567",
        ),
        ("revision: 2024-08-26\napi-key: 123456", "--revision 2024-08-26 --api-key 123456"),
        ("lora-modules: {name: a, path: b}", """--lora-modules '{"name": "a", "path": "b"}'"""),
        (
            "block-size: 32\ngpu-memory-utilization: 0.5",
            "--block-size 32 --gpu-memory-utilization 0.5",
        ),
        (
            "hf-overrides.a_b.c: 4k\nhf_overrides.d+: e,f",
            """--hf-overrides '{"a_b": {"c": 4000}, "d": ["e", "f"]}'""",
        ),
        ("speculative-config.model: d\nspec-tokens: 3", "-sc.model d --spec-tokens 3"),
        ("limit-mm-per-prompt.image: 2", "--limit-mm-per-prompt.image 2"),
    ],
)
def test_a_config_file_means_what_its_flags_do(text, line, tmp_path):
    (file := tmp_path / "vllm.yaml").write_text(text)
    assert config_of(f"m --config {file}") == config_of(f"m {line}")


def test_a_flag_overrides_a_files_switch_or_object_and_a_dotted_one_only_its_field(tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_text("no-enable-prefix-caching: true\nhf-overrides.a: 1\nhf-overrides: {b: 2}")
    config = config_of(f"m --config {file} --enable-prefix-caching --hf-overrides.b 3")
    assert (config.enable_prefix_caching, config.hf_overrides) == (True, {"a": 1, "b": 3})
    assert config_of(f"""m --config {file} --hf-overrides '{{"c": 4}}'""").hf_overrides == {"c": 4}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("no-enable-chunked-prefill: true", "cannot turn chunked prefill off"),
        ("compilation-config.mode: 3", "compilation_config: Rayloom has no"),
        ("no-enable-prefix-cache: true", "did you mean 'enable_prefix_caching'"),
        ("api-key: []", "a key may not be empty"),
    ],
)
def test_a_config_file_is_refused_as_its_flags_are(text, message, tmp_path, capsys):
    (file := tmp_path / "vllm.yaml").write_text(text)
    assert message in refusal_of(f"m --config {file}", capsys)


def test_a_serve_config_takes_those_keys_too():
    entry = {"model": "m", "no-enable-prefix-caching": True, "hf-overrides.a": 1}
    [config] = parse_models({"enable_prefix_caching": True, "models": [entry]})
    expected = {"enable_prefix_caching": False, "hf_overrides": {"a": 1}, "traffic_share": 100}
    assert config == Config(model="m", **expected)


@pytest.mark.parametrize("command", ["check", "run-batch -i in -o out"])
def test_a_command_with_no_clients_skips_a_files_address_and_refuses_the_flags(
    command, tmp_path, capsys
):
    file = tmp_path / "vllm.yaml"
    file.write_text("model: m\nhost: 0.0.0.0\nport: 9\nssl-certfile: c.pem\n")
    assert config_of(f"--config {file}", command.split()[0]) == PLAIN
    assert "TLS only in `rayloom serve`" in refusal_of("m --ssl-certfile c.pem", capsys, command)
    assert "unknown flag --port" in refusal_of("m --port 9", capsys, command)


def test_settings_without_effect_are_named_in_one_line(caplog):
    Config.parse({"model": "m", "seed": 1, "swap_space": 4, "tensor_parallel_size": 1})
    [note] = caplog.messages
    assert note.startswith("These settings have no effect: seed (")
    assert "swap_space" in note
    assert "tensor_parallel_size" not in note


def test_no_flag_takes_two_values_to_the_same_end_without_a_word(caplog):
    for key, (_, harmless) in flags.LACKING.items():
        caplog.clear()
        if len(harmless) > 1 and not isinstance(harmless[-1], flags.SameAs):
            Config.parse({"model": "m", key: harmless[-1]})
            assert f"no effect: {key} (" in caplog.text


def test_every_listed_flag_is_taken_at_its_harmless_values_and_else_refused_by_name():
    assert not set(flags.NAMES) & Config.model_fields.keys()
    assert flags.SHORT_FLAGS.keys() <= flags.LACKING.keys() | Config.model_fields.keys()
    for key, (message, harmless) in flags.LACKING.items():
        is_switch = isinstance(harmless[0], bool)
        for value in (False, True) if is_switch else (*harmless, None, "77"):
            if isinstance(value, flags.SameAs) or (key, str(value).lower()) in flags.IMPLYING:
                continue
            text = json.dumps(value) if isinstance(value, list | dict) else str(value)
            line = f"m {flag_of(key)} {shlex.quote(text)}"
            if value is None or value in harmless:
                assert config_of(line) == Config.parse({"model": "m", key: value}) == PLAIN
                continue
            is_for_a_config = key in Listener.model_fields  # The command has these flags itself.
            with pytest.raises(StartupError) as refusal:
                Config.parse({"model": "m", key: value}) if is_for_a_config else config_of(line)
            assert str(refusal.value) == f"{key}: {message}"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m -pp 2", "pipeline_parallel_size: Rayloom has no pipeline parallelism"),
        ("m -pp 2 --enable-sleep-mode", "pipeline parallelism; enable_sleep_mode: Rayloom cannot"),
        ("m --lora-dtype float16", "lora_dtype: Rayloom applies LoRA only"),
        ("m --speculative-config ngram", "speculative_config: must be a JSON object"),
        ("m --kv-cache-dtype fp8_e5m2", "kv_cache_dtype: Input should be 'auto', 'fp8'"),
        ("m --kv-cache-dtype float16", "must be auto, fp8, or the same as dtype"),
        ("m --no-enable-chunked-prefill", "cannot turn chunked prefill off"),
        ("m -O3", "optimization_level: Rayloom has no"),
        ("m -cc.mode=3", "compilation_config: Rayloom has no"),
        ("m --code-revision v2", "code_revision: Rayloom has no"),
        ("m --task score --convert embed", "means that convert is classify, but that is set to"),
        ("m --no-enable-reasoning --reasoning-parser qwen3", "means that reasoning_parser is none"),
        ("m --convert reward", "convert: Input should be"),
        ("m --max-model-len 1.5K", "max_model_len: K takes a whole number; did you mean 1.5k?"),
        ("m --max-model-len long", "max_model_len: Input should be a valid integer"),
        ("m --max-num-seqs 1k", "max_num_seqs: Input should be a valid integer"),
        ("m --dtype int8", "dtype: Input should be 'auto'"),
        ("m --allowed-origins [*]", "allowed_origins: must be a JSON list"),
        ("m --hf-overrides {a:1}", "hf_overrides: must be a JSON object"),
        ("m --hf-overrides.a", "--hf-overrides.a: expected one argument"),
        ("m --limit-mm-per-prompt 3", "limit_mm_per_prompt: must be a JSON object"),
        ("m --served-model-name a ''", "served_model_name: Value error, must be a name"),
        ("m --api-key ''", "a key may not be empty"),
        ("m --max-model-length 5", "flag --max-model-length (did you mean --max-model-len?)"),
        ("m n", "unexpected argument 'n'"),
        ("m --model n", "two models were given"),
        ("--port 1", "name a model"),
        ("m --config /no/such.yaml", "cannot read --config"),
    ],
)
def test_a_refusal_is_one_line_and_a_failing_exit(line, message, capsys):
    refusal = refusal_of(line, capsys)
    assert refusal.startswith("rayloom: ")
    assert message in refusal


def test_a_hub_token_is_refused_without_being_shown(capsys):
    refusal = refusal_of("m --hf-token made-up", capsys)
    assert "HF_TOKEN" in refusal
    assert "made-up" not in refusal


def test_paths_are_made_absolute_but_a_templates_text_is_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "m").mkdir()
    (tmp_path / "chat.jinja").touch()
    line = "m --download-dir new --chat-template chat.jinja --catalogues.a a.txt --catalogues.b=~/b"
    config = launch._with_absolute_paths(config_of(line))
    paths = config.model, config.download_dir, config.chat_template, *config.catalogues.values()
    assert paths == tuple(str(tmp_path / n) for n in ("m", "new", "chat.jinja", "a.txt", "home/b"))
    assert config.model_names == ("m",)

    text = "{{ messages[0].content }} " * 500
    config = launch._with_absolute_paths(config_of(f"m --chat-template '{text}'"))
    assert (config.chat_template, config.download_dir) == (text, None)
