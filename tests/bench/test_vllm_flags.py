"""Command lines that were written for `vllm bench serve`."""

import base64
import io
import json
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bench import BenchError
from bench.results import stored
from bench.workload import requests
from deployments.cli import make_parser
from harness.models.text import SMOLLM
from harness.models.tokenizing import as_served, tokenizer_of
from harness.models.vision import SMOLVLM

PARSER = make_parser()
# Those of vLLM 0.32, from its source.
VLLM_FLAGS = (Path(__file__).parent / "stored/vllm-flags.txt").read_text().split()
QUESTIONS = [f"What is {number} times two?" for number in range(6)]


@pytest.fixture(autouse=True)
def _load_each_tokenizer_once(monkeypatch):
    monkeypatch.setattr(requests, "load_tokenizer", lambda name, _: tokenizer_of(name))


@pytest.fixture
def file(tmp_path):
    """It reads as each of the data sets that come from a file."""
    records = [
        {
            "prompt": question,
            "output_tokens": 9,
            "turns": [question, "Why?"],
            "category": "math" if number % 2 else "qa",
            "conversations": [{"from": "human", "value": question}, {"value": "It is a number."}],
        }
        for number, question in enumerate(QUESTIONS)
    ]
    (tmp_path / "data").write_text("\n".join(map(json.dumps, records)))
    return f"--dataset-path {tmp_path / 'data'}"


def options_of(line):
    return PARSER.parse_args(["bench", "serve", *shlex.split(line)])


def bodies_of(line, tokenizer=SMOLLM):
    options = options_of(f"--num-prompts 6 {line}")
    workload = requests.Workload(options, "m", tokenizer, None)
    found = workload.requests(workload.count_for(options.num_prompts), np.random.default_rng(0))
    return [json.loads(one.body) | {"counted": one.input_tokens} for one in found]


def test_no_flag_of_vllms_is_unknown(capsys):
    for flag in VLLM_FLAGS:
        with pytest.raises(SystemExit):
            options_of(f"{flag} --and-no-other")
        said = capsys.readouterr().err
        assert f"argument {flag}: " in said or "unknown flag --and-no-other" in said


@pytest.mark.parametrize(
    "line",
    [
        "--random_input_len 9 --ignore_eos --extra_body '{\"a_b\": 1}'",
        "--random-input_len=9 --ignore-eos true --extra-body.a_b 1",
        "--random-input-len 9 --ignore-eos=True --no-insecure --extra-body.a_b=1",
        "--random-input-len 9 --ignore-eos --extra-body.a_b 1 --tokenizer-mode auto --header",
    ],
)
def test_the_spellings_of_serve_are_taken(line):
    expected = options_of("--random-input-len 9 --ignore-eos --extra-body '{\"a_b\": 1}'")
    assert options_of(line) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dataset-name hf", "--dataset-name: the benchmark has no hf data set"),
        ("--hf_split train", "--hf-split: the benchmark has no hf data set"),
        ("--timed-trace-label-timestamp at", "label-timestamp: a trace's keys must have"),
        ("--backend openai-embeddings", "has no openai-embeddings"),
        ("--use-beam-search --num-prompts 1", "give --beam-width"),
        ("--tokenizer-mode mistral", "--tokenizer-mode: the benchmark counts"),
        ("--random-mm-bucket-config '{(9, 9, 16): 1}'", "has no video"),
        ("--random-mm-bucket-config '{(9, 9): 1'", "must be like {(256"),
        ("--random-range-ratio.input 0.5", "must be from 0 to under 1, or two"),
        ("--input-length 5", "unknown flag --input-length (did you mean --input-len?)"),
    ],
)
def test_a_refusal_is_one_line_with_its_reason(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        options_of(line)
    [said] = capsys.readouterr().err.splitlines()
    assert message in said


def test_the_general_lengths_win_over_a_data_sets_own(file):
    bodies = bodies_of("--input-len 12 --output-len 7 --random-input-len 5 --random-output-len 5")
    served = as_served(tokenizer_of(SMOLLM), [one["prompt"] for one in bodies])
    assert ({*map(len, served)}, {one["max_tokens"] for one in bodies}) == ({12}, {7})
    for name in ("sharegpt", "custom", "spec_bench", "prefix_repetition"):
        source = "--prefix-repetition-num-prefixes 2" if name == "prefix_repetition" else file
        line = f"--dataset-name {name} {source} --{name}_output_len 5"
        assert {one["max_tokens"] for one in bodies_of(line)} == {5}
        assert {one["max_tokens"] for one in bodies_of(f"{line} --output-len 7")} == {7}
    assert bodies_of(f"--dataset-name custom {file} --custom-output-len -1")[0]["max_tokens"] == 9


@pytest.mark.parametrize("name", ["custom", "spec_bench"])
def test_a_files_completions_are_rendered_as_chats_unless_that_is_skipped(name, file, monkeypatch):
    line, tokenizer = f"--dataset-name {name} {file} --disable-shuffle", tokenizer_of(SMOLLM)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    expected = [(text, len(tokenizer.encode(text))) for text in texts]
    assert [(one["prompt"], one["counted"]) for one in bodies_of(line)] == expected
    assert [one["prompt"] for one in bodies_of(f"{line} --skip-chat-template")] == QUESTIONS
    assert [one["messages"] for one in bodies_of(f"{line} --backend openai-chat")] == chats
    monkeypatch.setattr(tokenizer, "chat_template", None)
    assert [one["prompt"] for one in bodies_of(line)] == QUESTIONS


def test_the_templates_variables_reach_whoever_renders(file, monkeypatch):
    monkeypatch.setattr(tokenizer_of(SMOLLM), "chat_template", "{{ a }}{{ messages[0].content }}")
    line = f"--dataset-name custom {file} --disable-shuffle --chat-template-kwargs.a Q:"
    assert bodies_of(line)[0]["prompt"] == f"Q:{QUESTIONS[0]}"
    assert bodies_of(f"{line} --backend openai-chat")[0]["chat_template_kwargs"] == {"a": "Q:"}


def test_how_many_of_a_files_prompts_are_sent(file):
    line = f"--dataset-name spec_bench {file} --skip-chat-template --spec-bench-category math"
    for more, times in {"": 2, "--no-oversample": 1, "--num-prompts -1": 1}.items():
        sent = Counter(one["prompt"] for one in bodies_of(f"{line} {more}"))
        assert sent == dict.fromkeys(QUESTIONS[1::2], times)
    assert len(bodies_of(f"{line} --no-oversample --num-prompts 2")) == 2


def test_prompts_repeat_a_few_prefixes_and_share_nothing_else():
    line = "--dataset-name prefix_repetition --prefix-repetition-num-prefixes 3 "
    bodies = bodies_of(line + "--prefix-repetition-prefix-len 20 --prefix-repetition-suffix-len 8")
    served = as_served(tokenizer_of(SMOLLM), [one["prompt"] for one in bodies])
    assert {*map(len, served)} == {28}
    assert list(Counter(tuple(ids[:20]) for ids in served).values()) == [2, 2, 2]
    assert len({tuple(ids[:21]) for ids in served}) == 6


def test_input_and_output_may_vary_by_their_own_ratios():
    ratios = """--random-range-ratio '{"input": 0, "output": 0.5}'"""
    bodies = bodies_of(f"--input-len 10 --output-len 4 {ratios} --num-prompts 99")
    assert {(one["counted"], one["max_tokens"]) for one in bodies} == {(10, n) for n in range(2, 7)}


def test_images_follow_their_buckets_and_their_limit():
    line = """--dataset-name random-mm --backend openai-chat --input-len 40 --num-prompts 30
        --random-mm-base-items-per-request 2 --random-mm-num-mm-items-range-ratio 1
        --random-mm-limit-mm-per-prompt '{"image": 3, "video": 0}'
        --random-mm-bucket-config '{(20, 30, 1): 0.9, (8, 9, 1): 0.1, (7, 7, 16): 0.0}'"""
    contents = [one["messages"][0]["content"] for one in bodies_of(line, SMOLVLM)]
    images = [[] if isinstance(content, str) else content[:-1] for content in contents]
    files = (base64.b64decode(one["image_url"]["url"].split(",")[1]) for r in images for one in r)
    sizes = Counter(Image.open(io.BytesIO(file)).size for file in files)
    assert ({*map(len, images)}, sizes.keys()) == ({0, 1, 2, 3}, {(30, 20), (9, 8)})
    assert sizes[30, 20] > 3 * sizes[9, 8]


def test_sampling_fields_and_adapters_reach_the_requests():
    line = "--input-len 40 --min-p 0.1 --frequency-penalty 0.2 --presence-penalty 0.3 "
    line += "--repetition-penalty 1.4 --logprobs 2 --lora-modules a b"
    bodies = bodies_of(f"{line} --lora-assignment round-robin")
    penalties = {"frequency_penalty": 0.2, "presence_penalty": 0.3, "repetition_penalty": 1.4}
    assert bodies[0].items() >= (penalties | {"min_p": 0.1, "logprobs": 2}).items()
    assert "".join(one["model"] for one in bodies) == "ababab"
    chats = bodies_of(f"{line} --backend openai-chat --num-prompts 30")
    assert {(one["model"], one["top_logprobs"]) for one in chats} == {("a", 2), ("b", 2)}


def test_another_data_sets_flags_are_named(file, capsys):
    bodies_of(f"--dataset-name sharegpt {file} --input-len 5 --custom-output-len 5")
    assert "no effect on such prompts: --input-len, --custom-output-len." in capsys.readouterr().err
    with pytest.raises(BenchError, match="random reads no --dataset-path"):
        bodies_of(file)


def test_a_result_is_appended_to_vllms_file_and_both_are_read(tmp_path):
    (path := tmp_path / "all.json").write_text('{"output_throughput": 1}')
    options = options_of(f"--append-result --result-filename {path}")
    for throughput in (2, 3):
        stored.save({"model_id": "m", "date": "", "output_throughput": throughput}, options, "")
    assert len(path.read_text().splitlines()) == 3
    assert [run["output_throughput"] for run in stored.load(path)["runs"]] == [1, 2, 3]
