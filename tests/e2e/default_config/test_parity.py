"""Greedy output over HTTP against transformers in float32."""

from concurrent.futures import ThreadPoolExecutor

from harness.models.text import SMOLLM
from tests.e2e.prompts import TEXTS


def check(server, smollm, text):
    [choice] = server.complete(text, 24).choices
    prompt = smollm.tokenizer.encode(text)
    expected = smollm.greedy(prompt, 24)
    assert (choice.prompt_token_ids, choice.token_ids) == (prompt, expected)
    assert choice.text == smollm.tokenizer.decode(expected, skip_special_tokens=True)


def test_alone(server, smollm):
    for text in TEXTS[:4]:
        check(server, smollm, text)


def test_in_a_crowd(server, smollm):
    for text in TEXTS:
        smollm.greedy(smollm.tokenizer.encode(text), 24)
    with ThreadPoolExecutor(24) as users:
        list(users.map(lambda text: check(server, smollm, text), TEXTS * 3))


def test_with_a_warm_prefix_cache(server, smollm):
    text = "A prefix that no other test uses. " + TEXTS[4]
    check(server, smollm, text)
    hits = server.total("prefix_cache_hits")
    check(server, smollm, text)
    cacheable = (len(smollm.tokenizer.encode(text)) - 1) // 16 * 16
    assert server.total("prefix_cache_hits") - hits == cacheable > 0


def test_the_openai_client_streams_a_chat(server, smollm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = smollm.tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    expected = smollm.greedy(prompt, 200, eos_token_id=2)
    text = smollm.tokenizer.decode(expected, skip_special_tokens=True)
    ask = {"model": SMOLLM, "messages": messages, "temperature": 0}

    opening, *chunks, last = server.client.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    whole = server.client.chat.completions.create(**ask)

    assert "Paris" in text
    assert opening.choices[0].delta.to_dict() == {"role": "assistant", "content": ""}
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "stop"]
    assert (opening.object, whole.object) == ("chat.completion.chunk", "chat.completion")
    assert whole.id.startswith("chatcmpl-")
    assert whole.choices[0].message.to_dict() == {"role": "assistant", "content": text}
    assert (whole.choices[0].finish_reason, whole.choices[0].stop_reason) == ("stop", None)
    assert last.choices == []
    counts = {"prompt_tokens", "completion_tokens", "total_tokens"}
    assert last.usage.model_dump(include=counts) == whole.usage.model_dump(include=counts)
    assert whole.usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt), len(expected))
