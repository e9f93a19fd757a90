"""What Ray Data's actors do with a batch. tests/e2e/library runs them on Ray."""

import asyncio
import io
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow
import pytest
from PIL import Image

from rayloom import SamplingParams, data
from rayloom.bodies import image_part
from tests.pipeline import Pipeline, Stored
from tests.rayloom.in_process import llm_of

GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)


def mapped(function, columns, *arguments, **options):
    def map_batches(stage, fn_constructor_kwargs, **_):
        return asyncio.run(stage(**fn_constructor_kwargs)(pyarrow.table(columns)))

    return function(SimpleNamespace(map_batches=map_batches), *arguments, **options)


def test_rows_keep_their_columns_and_a_bad_one_has_an_error(llm, small_model):
    columns = {"id": [1, 2, 3, 4], "prompt": [[5, 6], None, [5] * 2000, [7]]}
    table = mapped(data.generate, columns, llm, GREEDY).to_pydict()
    first, last = (
        small_model.tokenizer.decode(small_model.greedy(one, 3)) for one in ([5, 6], [7])
    )
    errors = table.pop("error")
    assert table == columns | {
        "generated_text": [first, None, None, last],
        "generated_reasoning": ["", None, None, ""],
        "finish_reason": ["length", None, None, "length"],
        "num_input_tokens": [2, None, None, 1],
        "num_generated_tokens": [3, None, None, 3],
    }
    assert (errors[0], errors[3]) == (None, None)
    assert "not None" in errors[1]
    assert "maximum context length" in errors[2]


USER = {"role": "user", "content": "Hi"}
GOOD_AND_BAD_ROWS = {
    "an empty text": ("A", ""),
    "no ids": ([5], []),
    "an id past the vocabulary": ([5], [10**8]),
    "a negative id": ([5], [-1]),
    "a null among ids": ([5], [5, None]),
    "no messages": ([USER], []),
    "a null chat": ([USER], None),
    "a null message": ([USER], [USER, None]),
    "no role": ([USER], [{"content": "Hi"}]),
    "a long chat": ([USER], [{"role": "user", "content": "word " * 2000}]),
    "an unknown part": tuple(
        [{"role": "user", "content": [{"type": kind, "text": "Hi"}]}] for kind in ("text", "smell")
    ),
}


@pytest.mark.parametrize("rows", GOOD_AND_BAD_ROWS.values(), ids=GOOD_AND_BAD_ROWS)
def test_no_kind_of_bad_row_fails_the_job(llm, rows):
    good, bad = mapped(data.generate, {"prompt": list(rows)}, llm, GREEDY).to_pylist()
    assert (good["error"], good["num_generated_tokens"]) == (None, 3)
    assert (bool(bad["error"]), bad["generated_text"]) == (True, None)


def test_a_batch_of_bad_rows_has_the_schema_of_any_other(llm):
    params = replace(GREEDY, n=2, temperature=1)
    good, bad = (
        mapped(data.generate, {"prompt": pyarrow.array([one], "string")}, llm, params)
        for one in ("A", None)
    )
    assert good.schema == bad.schema
    assert len(good["generated_text"][0]) == 2


def test_a_column_has_chats_or_texts_to_send_as_chats(llm):
    chats = [[{"role": "user", "content": "Hi"}], [{"role": "user", "content": "Ho", "name": "a"}]]
    expected = [one.outputs[0].text for one in llm.chat(chats, GREEDY)]
    of_chats = mapped(data.generate, {"chat": chats}, llm, GREEDY, column="chat")
    of_texts = mapped(data.generate, {"prompt": ["Hi", "Ho"]}, llm, GREEDY, as_chat=True)
    assert of_chats["generated_text"].to_pylist() == expected
    assert of_texts["generated_text"].to_pylist() == expected


@pytest.mark.parametrize(
    ("cause", "columns", "params"),
    [
        ("no column 'prompt'", {"text": ["A"]}, GREEDY),
        ("a column 'error' already", {"prompt": ["A"], "error": [1]}, GREEDY),
        ("temperature", {"prompt": ["A"]}, SamplingParams(temperature=9)),
        ("logprobs", {"prompt": ["A"]}, SamplingParams(logprobs=1)),
    ],
)
def test_a_mistake_that_is_no_rows_own_fails_the_job(llm, cause, columns, params):
    with pytest.raises(ValueError, match=cause):
        mapped(data.generate, columns, llm, params)


def test_vectors(embedder):
    with llm_of(embedder) as llm:
        table = mapped(data.embed, {"prompt": ["a loom", None, "warp"]}, llm)
        first, last = (one.outputs.embedding for one in llm.embed(["a loom", "warp"]))
    assert table.schema.field("embedding").type == pyarrow.list_(pyarrow.float32())
    vectors = table["embedding"].to_pylist()
    assert vectors == [pytest.approx(first, abs=1e-5), None, pytest.approx(last, abs=1e-5)]
    assert table["error"].is_valid().to_pylist() == [False, True, False]


def test_an_image_is_a_file_a_url_or_pixels(tiny_vision_models, monkeypatch):
    from ray.data.extensions import ArrowTensorArray

    # `ray.put` would start a Ray.
    monkeypatch.setattr("deployments.api.images.ray", SimpleNamespace(put=Stored))
    pixels = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
    (picture := Image.fromarray(pixels[0])).save(file := io.BytesIO(), "PNG")
    png, params = file.getvalue(), replace(GREEDY, max_tokens=8)
    forms = [png], [[png]], [{"bytes": png}], [image_part(png)["image_url"]["url"]]
    with llm_of(Pipeline(tiny_vision_models("llava").name)) as llm:

        def answers(images):
            columns = {"prompt": ["What?"] * len(images), "image": images}
            return mapped(data.generate, columns, llm, params, image_column="image").to_pylist()

        parts = [{"type": "image_pil", "image_pil": picture}, {"type": "text", "text": "What?"}]
        [expected] = llm.chat([{"role": "user", "content": parts}], params)
        for images in *forms, ArrowTensorArray.from_numpy(pixels):
            [row] = answers(images)
            assert row["generated_text"] == expected.outputs[0].text
            assert row["num_input_tokens"] == len(expected.prompt_token_ids)
        broken, without = answers([b"no image", None])
    assert "image" in broken["error"]
    assert without["num_input_tokens"] < len(expected.prompt_token_ids)
