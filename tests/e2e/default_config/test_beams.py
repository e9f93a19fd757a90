"""Beam search over HTTP, on SmolLM2."""

import openai
import pytest

from harness.engine.beams import assert_same_beams
from harness.models.text import SMOLLM
from harness.serving.server import wait_until

MESSAGES = [{"role": "user", "content": "Name one fruit. Answer with a single word."}]
BEAMS = {"use_beam_search": True}
EOS = 2


def chat(server, extra=None, **fields):
    extra = BEAMS | {"return_token_ids": True} | (extra or {})
    create = server.client.chat.completions.create
    return create(model=SMOLLM, messages=MESSAGES, max_tokens=8, extra_body=extra, **fields)


def test_the_reference_request_equals_transformers(server, smollm):
    reply = chat(server, n=30)
    expected = smollm.beams(reply.prompt_token_ids, 30, 8, eos=[EOS])
    choices = reply.choices
    assert_same_beams([(tuple(one.token_ids), one.score) for one in choices], expected)
    assert [one.index for one in choices] == list(range(30))
    for one in choices:
        assert one.message.content == smollm.tokenizer.decode(one.token_ids, True)
        ending = ("stop", EOS) if one.token_ids[-1] == EOS else ("length", None)
        assert (one.finish_reason, one.stop_reason) == ending
    assert {one.finish_reason for one in choices} == {"stop", "length"}
    assert reply.usage.completion_tokens == sum(len(tokens) for tokens, _ in expected)
    assert reply.usage.prompt_tokens == len(reply.prompt_token_ids)
    server.wait_until_idle()


def test_options_reach_the_search(server, smollm):
    options = {"length_penalty": -0.5, "early_stopping": True, "repetition_penalty": 1.3}
    reply = chat(server, options | {"min_tokens": 2}, n=5, temperature=0)
    expected = smollm.beams(reply.prompt_token_ids, 5, 8, [EOS], min_new_tokens=2, **options)
    assert_same_beams([(tuple(one.token_ids), one.score) for one in reply.choices], expected)


def test_a_stream_with_logprobs_equals_the_whole_reply(server):
    fields = {"n": 4, "logprobs": True, "top_logprobs": 2}
    chat(server, n=1)  # so that both find the prompt cached
    whole = chat(server, **fields)
    *chunks, last = chat(server, **fields, stream=True, stream_options={"include_usage": True})
    assert last.usage == whole.usage
    for one in whole.choices:
        opening, final = (c.choices[0] for c in chunks if c.choices[0].index == one.index)
        assert (opening.delta.role, opening.finish_reason) == ("assistant", None)
        assert (final.delta.content, final.finish_reason) == (
            one.message.content,
            one.finish_reason,
        )
        assert final.score == pytest.approx(one.score, abs=1e-4)
        entries = final.logprobs.content
        spelled = b"".join(bytes(entry.bytes) for entry in entries).decode()
        assert spelled.removesuffix("<|im_end|>") == one.message.content
        mean = sum(entry.logprob for entry in entries) / len(entries)
        assert mean == pytest.approx(one.score, abs=1e-4)
        assert {len(entry.top_logprobs) for entry in entries} == {2}
    server.wait_until_idle()


def test_completions_with_several_prompts_stops_and_logprobs(server):
    fields = {"n": 3, "stop": ["."], "logprobs": 1, "length_penalty": 0, **BEAMS}
    fields["skip_special_tokens"] = False
    prompts = ["The capital of France is", "Two plus two is"]
    choices = server.complete(prompts, 12, **fields).choices
    alone = [one for prompt in prompts for one in server.complete(prompt, 12, **fields).choices]
    assert [(one.index, one.text) for one in choices] == list(enumerate(c.text for c in alone))
    assert (choices[0].text, choices[0].stop_reason) == (" Paris", ".")
    for one in choices:
        logprobs = one.logprobs
        whole = "".join(logprobs.tokens)
        assert whole.split(".")[0] == one.text
        entries = logprobs.tokens, logprobs.text_offset, logprobs.token_logprobs
        for token, offset, value, top in zip(*entries, logprobs.top_logprobs, strict=True):
            assert whole[offset:].startswith(token)
            assert top[token] == value
    server.wait_until_idle()


def test_fewer_candidates_than_beams_give_fewer_choices(server):
    reply = server.complete(["a", "b"], 1, n=5, allowed_token_ids=[100, 101], **BEAMS)
    assert [one.index for one in reply.choices] == [0, 1, 5, 6]
    assert reply.usage.completion_tokens == 4


def test_a_width_that_cannot_fit_is_refused_at_once(server):
    before = server.total("prefilled_tokens")
    with pytest.raises(openai.BadRequestError, match="cannot fit the KV cache") as refusal:
        server.complete("Hello", 256, n=1024, **BEAMS)
    assert refusal.value.param == "n"
    assert server.total("prefilled_tokens") == before


@pytest.mark.parametrize("stop", [[], ["never said"]], ids=["running ahead", "with stops"])
def test_a_disconnect_aborts_the_search(server, stop):
    body = {"prompt": "Hello", "n": 8, "max_tokens": 2000, "ignore_eos": True, "stop": stop}
    connection = server.begin(body | BEAMS)
    wait_until(lambda: server.total("kv_blocks_used") > 2)
    connection.close()
    server.wait_until_idle(seconds=10)
    assert server.total("unclaimed") == 0
