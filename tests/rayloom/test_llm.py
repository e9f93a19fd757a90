"""Programs as vLLM's users write them, against transformers and against the HTTP API."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import rayloom
from deployments.api.routes import ROUTES
from harness.models.adapters import save_adapter
from harness.models.embedding import texts_of
from harness.serving.server import write_keys
from preprocess.fields import StructuredOutputs
from rayloom import (
    AppError,
    BeamSearchParams,
    LoRARequest,
    PoolingParams,
    RequestError,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
    TokensPrompt,
)
from tests.pipeline import Pipeline
from tests.rayloom.in_process import llm_of

PROMPTS = ["Hello, my name is", "The capital of France is", "The future of AI is"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is a loom?"}]
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


def ids_of(outputs):
    return [one.outputs[0].token_ids for one in outputs]


def test_generate_gives_transformers_tokens_in_the_order_of_the_prompts(llm, small_model, capsys):
    lengths = [9, 1, 4]
    outputs = llm.generate(PROMPTS, [replace(GREEDY, max_tokens=one) for one in lengths])
    for output, prompt, length in zip(outputs, PROMPTS, lengths, strict=True):
        ids, [answer] = small_model.tokenizer(prompt).input_ids, output.outputs
        assert (output.prompt, output.prompt_token_ids, output.finished) == (prompt, ids, True)
        assert answer.token_ids == small_model.greedy(ids, length)
        assert answer.text == small_model.tokenizer.decode(answer.token_ids)
        assert (answer.finish_reason, answer.logprobs) == ("length", None)
    assert "3/3" in capsys.readouterr().err
    assert llm.generate([], use_tqdm=False) == []
    assert capsys.readouterr().err == ""


def test_a_prompt_has_each_of_vllms_forms(llm, small_model):
    ids = small_model.tokenizer(PROMPTS[0]).input_ids
    forms = [PROMPTS[0], {"prompt": PROMPTS[0]}, TokensPrompt(prompt_token_ids=ids), ids]
    alone = [llm.generate(one, GREEDY)[0] for one in (*forms, np.array(ids))]
    assert ids_of(alone + llm.generate(iter(forms), GREEDY)) == [small_model.greedy(ids, 6)] * 9
    assert [one.prompt for one in alone] == [PROMPTS[0]] * 2 + [None] * 3


def test_sampling_gives_the_servers_tokens(pipeline):
    fields = {"n": 2, "temperature": 0.8, "top_p": 0.95, "seed": 7, "logit_bias": {9: 2.0}}
    expected = pipeline.ask(prompt=PROMPTS[0], return_token_ids=True, **fields)["choices"]
    with llm_of(pipeline) as llm:
        [output] = llm.generate(PROMPTS[0], SamplingParams(**fields))
    assert [(one.index, one.text, one.token_ids) for one in output.outputs] == [
        (one["index"], one["text"], one["token_ids"]) for one in expected
    ]


@pytest.mark.parametrize("max_tokens", [None, 500])
def test_an_answer_ends_with_the_context(llm, max_tokens):
    outputs = llm.generate([5] * 1004, replace(GREEDY, max_tokens=max_tokens))
    assert len(ids_of(outputs)[0]) == 20


def test_chat_applies_the_template(llm, small_model):
    tokenizer = llm.get_tokenizer()
    text = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    outputs = llm.chat(CHAT, GREEDY) + llm.chat([CHAT, CHAT], GREEDY, False)
    assert [one.prompt for one in outputs] == [text] * 3
    assert ids_of(outputs) == [small_model.greedy(tokenizer(text).input_ids, 6)] * 3
    [continued] = llm.chat(CHAT, GREEDY, add_generation_prompt=False)
    assert continued.prompt == tokenizer.apply_chat_template(CHAT, tokenize=False)


def test_structured_outputs(llm):
    schema = {"type": "object", "properties": {"is": {"type": "boolean"}}, "required": ["is"]}
    formats = [
        StructuredOutputsParams(choice=["Positive", "Negative"]),
        StructuredOutputsParams(regex=r"\d{3}"),
        StructuredOutputsParams(json=schema, disable_additional_properties=True),
        StructuredOutputsParams(grammar='root ::= "SELECT " ("a" | "b")'),
    ]
    params = [SamplingParams(structured_outputs=one, max_tokens=99, seed=0) for one in formats]
    choice, digits, data, query = (one.outputs[0].text for one in llm.generate(["A"] * 4, params))
    assert choice in ("Positive", "Negative")
    assert (digits.isdigit(), len(digits)) == (True, 3)
    assert isinstance(json.loads(data)["is"], bool)
    assert query in ("SELECT a", "SELECT b")


@pytest.mark.parametrize("method", ["generate", "chat"])
def test_logprobs_are_transformers(llm, small_model, method):
    params = SamplingParams(seed=1, max_tokens=4, logprobs=2, prompt_logprobs=1, ignore_eos=True)
    [output] = getattr(llm, method)(CHAT if method == "chat" else PROMPTS[0], params)
    [answer], prompt = output.outputs, output.prompt_token_ids
    tokens, places = prompt + answer.token_ids, output.prompt_logprobs + answer.logprobs
    rows = small_model.logits(tokens).log_softmax(-1)
    assert places[0] is None
    for at, (row, token, place) in enumerate(zip(rows, tokens[1:], places[1:], strict=False), 1):
        assert place.keys() == {token, *row.topk(1 if at < len(prompt) else 2).indices.tolist()}
        for one, found in place.items():
            assert found.logprob == pytest.approx(row[one].item(), abs=1e-3)
            assert found.rank == (row >= row[one]).sum()
    assert places[1][tokens[1]].decoded_token == small_model.tokenizer.decode(tokens[1])
    own = rows[len(prompt) - 1 : -1].gather(1, torch.tensor(answer.token_ids)[:, None])
    assert answer.cumulative_logprob == pytest.approx(own.sum().item(), abs=1e-3)


def test_each_prompt_may_have_an_adapter_by_its_path(llm, small_model, tmp_path):
    tuned = [save_adapter(small_model, tmp_path / str(seed), seed) for seed in (0, 1)]
    adapters = [LoRARequest("sql", at + 1, str(tmp_path / str(at))) for at in (0, 1)] + [None]
    outputs = llm.generate([[5, 6]] * 3, GREEDY, lora_request=adapters)
    expected = [one.greedy([5, 6], 6) for one in (*tuned, small_model)]
    assert ids_of(outputs) == expected
    assert len(set(map(tuple, expected))) == 3
    assert [one.lora_request for one in outputs] == adapters
    with pytest.raises(RequestError, match="`poet` does not exist"):
        llm.generate("A", lora_request=LoRARequest("poet"))
    with pytest.raises(ValueError, match=r"has no adapter_config\.json"):
        llm.generate("A", lora_request=LoRARequest("sql", 1, str(tmp_path)))


def test_an_app_that_was_joined_serves_only_the_adapters_that_it_allows(small_model, tmp_path):
    tuned = save_adapter(small_model, tmp_path / "poet")
    with llm_of(Pipeline(small_model.name, keys={"lora_dir": str(tmp_path)})) as llm:
        for adapter in LoRARequest("poet"), LoRARequest("poet", 1, str(tmp_path / "poet")):
            outputs = llm.generate([5, 6], GREEDY, lora_request=adapter)
            assert ids_of(outputs) == [tuned.greedy([5, 6], 6)]
        with pytest.raises(RequestError, match="allow_runtime_lora_updating"):
            llm.generate([5, 6], lora_request=LoRARequest("poet", 1, "/another"))


def test_beams_are_transformers_and_begin_with_the_prompt(llm, small_model):
    ids = small_model.tokenizer(PROMPTS[0]).input_ids
    params = BeamSearchParams(beam_width=3, max_tokens=4, ignore_eos=True)
    for output in llm.beam_search([{"prompt": PROMPTS[0]}, {"prompt_token_ids": ids}], params):
        for beam, (tokens, score) in zip(
            output.sequences, small_model.beams(ids, 3, 4), strict=True
        ):
            assert beam.tokens == [*ids, *tokens]
            assert beam.text == small_model.tokenizer.decode(beam.tokens)
            assert (beam.score, beam.cum_logprob) == pytest.approx((score, 4 * score), abs=1e-3)


def test_embeddings_are_transformers_and_a_bad_input_spoils_no_other(embedder):
    folder, texts = embedder.setup.config.model, texts_of(40, 9)
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with llm_of(embedder) as llm:
        inputs = [*texts[:35], "word " * 200, None, *texts[35:]]
        outputs = llm.embed(inputs, return_exceptions=True)
        with pytest.raises(RequestError, match="index 1: This model's maximum context") as caught:
            llm.embed(["short", "word " * 200])
        assert "index 0" not in str(caught.value)
        [cut] = llm.embed("word " * 200, pooling_params=PoolingParams(truncate_prompt_tokens=9))
        assert len(cut.prompt_token_ids) == 9
        with pytest.raises(RequestError, match="generates no text"):
            llm.generate("A")
    assert [outputs.pop(35).index for _ in range(2)] == [35, 36]
    for text, output in zip(texts, outputs, strict=True):
        ids = tokenizer(text, return_tensors="pt").input_ids
        vector = torch.nn.functional.normalize(model(ids).last_hidden_state.mean(1))[0]
        assert output.prompt_token_ids == ids[0].tolist()
        assert output.outputs.embedding == pytest.approx(vector.tolist(), abs=1e-4)


def test_scores_and_classes_are_transformers(ranker):
    (pipeline, model, tokenizer), documents = ranker, texts_of(3, 9)
    with llm_of(pipeline) as llm:
        scores = llm.score("Which loom?", documents)
        raw = PoolingParams(use_activation=False)
        logits = llm.score(["Which loom?"] * 3, documents, pooling_params=raw)
        [classes] = llm.classify("Which loom?", pooling_params=raw)
        with pytest.raises(ValueError, match="data_1 has 2 values for 3 inputs"):
            llm.score(["a", "b"], documents)
    for document, score, logit in zip(documents, scores, logits, strict=True):
        inputs = tokenizer("Which loom?", document, return_tensors="pt")
        expected = model(**inputs).logits
        assert score.prompt_token_ids == inputs.input_ids[0].tolist()
        assert score.outputs.score == pytest.approx(expected.sigmoid().item(), abs=1e-4)
        assert logit.outputs.score == pytest.approx(expected.item(), abs=1e-4)
    expected = model(**tokenizer("Which loom?", return_tensors="pt")).logits[0]
    assert classes.outputs.probs == pytest.approx(expected.tolist(), abs=1e-4)


BAD_PROMPTS = {
    "maximum context length is 1024": [5] * 2000,
    "a prompt is a text or a list of ids": ["two", "prompts"],
    "multi_modal_data is not supported": {"prompt": "A", "multi_modal_data": {"image": b""}},
    "cannot be sent as JSON": "\ud800",
}


@pytest.mark.parametrize("cause", BAD_PROMPTS)
def test_a_bad_prompt_is_raised_with_its_index_or_returned_in_its_place(llm, cause):
    prompts = ["A", BAD_PROMPTS[cause], "B"]
    with pytest.raises(RequestError, match=f"index 1: .*{cause}"):
        llm.generate(prompts, replace(GREEDY, max_tokens=900))
    first, error, last = llm.generate(prompts, GREEDY, return_exceptions=True)
    assert (first.prompt, error.index, last.prompt) == ("A", 1, "B")
    assert cause in error.cause


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("logits_processors", lambda llm: SamplingParams(logits_processors=[])),
        ("best_of", lambda llm: setattr(SamplingParams(), "best_of", 2)),
        ("disable_any_whitespace", lambda llm: StructuredOutputsParams(disable_any_whitespace=1)),
        ("mm_processor_kwargs", lambda llm: llm.generate("A", mm_processor_kwargs={})),
        ("chat_template", lambda llm: llm.chat(CHAT, chat_template="{{ 1 }}")),
        ("padding", lambda llm: llm.generate("A", tokenization_kwargs={"padding": True})),
        ("sampling_params", lambda llm: llm.generate("A", {"temperature": 0})),
        ("sampling_params", lambda llm: llm.generate("A", [GREEDY, GREEDY])),
        ("temperature", lambda llm: llm.generate("A", SamplingParams(temperature=-1))),
        ("hf_overrides", lambda llm: rayloom.LLM("any", hf_overrides=print)),
    ],
)
def test_an_argument_that_is_lacking_or_wrong_is_refused_by_name(llm, name, call):
    with pytest.raises((AttributeError, TypeError, ValueError), match=name):
        call(llm)


def test_the_app_knows_every_field_that_the_package_can_send():
    """It would pass over any other in silence."""
    generation = ROUTES["/v1/completions"].body.model_fields.keys()
    assert set(SamplingParams.__slots__) - generation == {"detokenize", "output_kind"}
    assert set(BeamSearchParams.__slots__) - generation == {"beam_width"}
    structured = {one.alias or name for name, one in StructuredOutputs.model_fields.items()}
    assert set(StructuredOutputsParams.__slots__) == structured


def streamed(llm, prompt, params):
    async def gather():
        return [one async for one in llm.aio.stream(prompt, params)]

    return asyncio.run(gather())


@pytest.mark.parametrize("prompt", [PROMPTS[0], CHAT], ids=["text", "chat"])
def test_a_stream_adds_up_to_the_whole_answer(llm, prompt):
    params = SamplingParams(n=2, seed=3, max_tokens=12, logprobs=1, ignore_eos=True)
    [whole] = (llm.chat if prompt is CHAT else llm.generate)(prompt, params)
    *earlier, last = streamed(llm, prompt, params)
    assert earlier
    assert not any(one.finished for one in earlier)
    assert (last.finished, last.prompt) == (True, whole.prompt)
    assert last.prompt_token_ids == whole.prompt_token_ids
    deltas = streamed(llm, prompt, replace(params, output_kind=RequestOutputKind.DELTA))
    [final] = streamed(llm, prompt, replace(params, output_kind=RequestOutputKind.FINAL_ONLY))
    assert ids_of([final]) == ids_of([whole])
    for ours, theirs in zip(last.outputs, whole.outputs, strict=True):
        assert (ours.text, ours.token_ids) == (theirs.text, theirs.token_ids)
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3)
        pieces = (one.outputs[0] for one in deltas)
        assert "".join(one.text for one in pieces if one.index == ours.index) == ours.text
    with pytest.raises(RequestError, match="maximum context length"):
        streamed(llm, [5] * 2000, params)


def test_cancelling_a_call_or_leaving_a_stream_aborts_its_request(llm, pipeline):
    endless = replace(GREEDY, max_tokens=None)
    counters = pipeline.engine.scheduler.lifecycle.counters

    async def until_running(count):
        while pipeline.engine.snapshot.stats()["running"] != count:  # noqa: ASYNC110
            await asyncio.sleep(0.001)

    async def leave_both():
        call = asyncio.create_task(llm.aio.generate("A", endless))
        await until_running(1)
        call.cancel()
        await until_running(0)
        async for _ in llm.aio.stream("A", endless):
            break
        await until_running(0)

    before = counters.generated_tokens
    asyncio.run(leave_both())
    assert 0 < counters.generated_tokens - before < 1000


def test_the_blocking_form_works_inside_an_event_loop_until_it_is_closed(llm, small_model):
    async def cell():
        return llm.generate([5, 6], GREEDY)

    assert ids_of(asyncio.run(cell())) == [small_model.greedy([5, 6], 6)]
    llm.close()
    with pytest.raises(AppError, match="closed"):
        llm.generate("A")


def test_a_call_by_handle_needs_a_key_and_runs_in_its_teams_share(small_model, tmp_path):
    keys = write_keys(tmp_path / "keys.yaml", search={"weight": 3})
    pipeline, teams = Pipeline(small_model.name, keys={"keys_file": str(keys)}), []
    with llm_of(pipeline, key="wrong") as llm, pytest.raises(AppError, match="api_key"):
        llm.generate("A", return_exceptions=True)
    with llm_of(pipeline, key="search-secret") as llm:
        line = llm._client.sender.connect()._api._models[0].dispatcher._line
        line.add = lambda request, add=line.add: (teams.append(request.team), add(request))
        llm.generate(PROMPTS, GREEDY)
    assert teams == [("search", 3)] * 3
