"""A data set's prompts as request bodies."""

from argparse import Namespace
from typing import Any, NamedTuple

import orjson
from numpy.random import Generator

from bench.workload.counting import Prompt, Ruler, load_tokenizer
from bench.workload.files import FilePrompts
from bench.workload.messages import as_messages, is_plain
from bench.workload.synthetic import RandomPrompts


class Request(NamedTuple):
    body: bytes
    input_tokens: int
    # What the server should count, where that is known.
    expected_input: int | None
    expected_output: int | None


class Workload:
    def __init__(self, options: Namespace, model: str, tokenizer: str, context: int | None) -> None:
        random = options.dataset_name.startswith("random")
        self._fields = _shared_fields(options, model, random or options.ignore_eos)
        chat = options.backend == "openai-chat"
        loaded = load_tokenizer(tokenizer, options.trust_remote_code)
        self.ruler = ruler = Ruler(loaded, chat, self._fields)
        self._prompts = (
            RandomPrompts(options, ruler, context) if random else FilePrompts(options, ruler)
        )

    def requests(self, count: int, rng: Generator, **defaults: Any) -> list[Request]:
        return [self._request(prompt, defaults) for prompt in self._prompts.sample(count, rng)]

    def _request(self, prompt: Prompt, defaults: dict[str, Any]) -> Request:
        own: dict[str, Any] = {"prompt": prompt.content, "max_tokens": prompt.output_tokens}
        is_exact = True
        if self.ruler.chat:
            messages = as_messages(prompt.content)
            if prompt.image_urls:
                parts = [{"type": "image_url", "image_url": {"url": u}} for u in prompt.image_urls]
                text = {"type": "text", "text": prompt.content}
                messages = [{"role": "user", "content": [*parts, text]}]
            is_exact = is_plain(messages)
            own = {"messages": messages, "max_completion_tokens": prompt.output_tokens}
        fields = self._fields
        runs_to_the_end = fields.get("ignore_eos") and not fields.get("stop")
        return Request(
            orjson.dumps(defaults | own | fields),
            prompt.input_tokens,
            prompt.input_tokens if is_exact else None,
            prompt.output_tokens * (fields.get("n") or 1) if runs_to_the_end else None,
        )


def _shared_fields(options: Namespace, model: str, ignore_eos: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {"model": model}
    if options.beam_width:
        # Not streamed: no beam is known before the search ends, and vLLM refuses to.
        fields |= {"use_beam_search": True, "n": options.beam_width}
    else:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    if ignore_eos:
        fields["ignore_eos"] = True
    for name in ("temperature", "top_p", "top_k"):
        if (value := getattr(options, name)) is not None:
            fields[name] = value
    return fields | options.extra_body
