"""A data set's prompts as request bodies."""

import sys
from argparse import Namespace
from collections.abc import Iterable
from itertools import cycle
from typing import Any, NamedTuple

import orjson
from numpy.random import Generator

from bench import BenchError
from bench.workload.counting import Prompt, TokenCounter, as_messages, is_plain, load_tokenizer
from bench.workload.files import FILE_DATA_SETS, FilePrompts
from bench.workload.replay import Replay
from bench.workload.synthetic import RandomPrompts

_DEFAULT_COUNT = 1000
SAMPLING_FIELDS = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "frequency_penalty": float,
    "presence_penalty": float,
    "repetition_penalty": float,
}


class Request(NamedTuple):
    body: bytes
    input_tokens: int
    # What the server should count, where that is known.
    expected_input: int | None
    expected_output: int | None


class Workload:
    def __init__(self, options: Namespace, model: str, tokenizer: str, context: int | None) -> None:
        self._options, name, chat = options, options.dataset_name, options.backend == "openai-chat"
        reads_a_file = name in (*FILE_DATA_SETS, "timed_trace")
        if reads_a_file and not options.dataset_path:
            raise BenchError(f"--dataset-name {name} needs --dataset-path")
        if options.dataset_path and not reads_a_file:
            raise BenchError(f"{name} reads no --dataset-path; give the file's --dataset-name")
        if options.enable_multimodal_chat and not chat:
            raise BenchError("--enable-multimodal-chat needs --backend openai-chat")
        self._fields = _shared_fields(options, model, chat)
        # A trace is read first, so that a bad row does not wait for the tokenizer to load.
        replay = Replay(options, context) if name == "timed_trace" else None
        self.arrivals = replay.arrivals if replay else None
        loaded = load_tokenizer(tokenizer, options.trust_remote_code)
        self.counter = counter = TokenCounter(loaded, chat, self._fields)
        # As in vLLM, a completion of these data sets is a chat that the client has rendered.
        renders = name in ("custom", "spec_bench") and not (chat or options.skip_chat_template)
        variables = {"chat_template_kwargs": options.chat_template_kwargs}
        template = (
            TokenCounter(loaded, True, variables) if renders and loaded.chat_template else None
        )
        self._prompts = replay or (
            FilePrompts(options, counter, template)
            if name in FILE_DATA_SETS
            else RandomPrompts(options, counter, context)
        )
        _name_unread_flags(options, has_template=chat or template is not None)

    def count_for(self, wanted: int | None) -> int:
        """How many requests a run has that asks for so many. 0 or less asks for a whole file."""
        if wanted is None:
            wanted = 0 if isinstance(self._prompts, Replay) else _DEFAULT_COUNT
        if wanted > 0 and self._options.oversample and not self.arrivals:
            return wanted
        if isinstance(self._prompts, FilePrompts | Replay):
            return self._prompts.count(most=wanted if wanted > 0 else None)
        if wanted < 1:
            raise BenchError("--num-prompts must be at least 1, unless the prompts are a file's")
        return wanted

    def requests(self, count: int, rng: Generator, **defaults: Any) -> list[Request]:
        prompts: Iterable[Prompt] = (
            self._prompts.prompts(count, self.counter.ordinary_ids(), rng)
            if isinstance(self._prompts, Replay)
            else self._prompts.sample(count, rng)
        )
        adapters = self._options.lora_modules
        if adapters and self._options.lora_assignment == "random":
            adapters = rng.choice(adapters, count).tolist()
        models = cycle(adapters or [self._fields["model"]])
        return [self._request(prompt, next(models), defaults) for prompt in prompts]

    def _request(self, prompt: Prompt, model: str, defaults: dict[str, Any]) -> Request:
        own: dict[str, Any] = {"prompt": prompt.content, "max_tokens": prompt.output_tokens}
        is_exact = True
        if self.counter.chat:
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
            orjson.dumps(defaults | own | fields | {"model": model}),
            prompt.input_tokens,
            prompt.input_tokens if is_exact else None,
            prompt.output_tokens * (fields.get("n") or 1) if runs_to_the_end else None,
        )


def _name_unread_flags(options: Namespace, has_template: bool) -> None:
    """Scripts give the flags of several data sets at once, so these are no error."""
    unread = [
        flag.option_strings[0]
        for flag, data_sets in options.data_set_flags.items()
        if options.dataset_name not in data_sets and getattr(options, flag.dest) != flag.default
    ]
    if options.chat_template_kwargs and not has_template:
        unread.append("--chat-template-kwargs")
    if unread:
        print(f"These have no effect on such prompts: {', '.join(unread)}.", file=sys.stderr)


def _shared_fields(options: Namespace, model: str, chat: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {"model": model}
    if options.beam_width:
        # A search is not streamed: no beam is known before it ends, and vLLM refuses to.
        fields |= {"use_beam_search": True, "n": options.beam_width}
    else:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    if options.ignore_eos or options.dataset_name.startswith(("random", "timed_trace")):
        fields["ignore_eos"] = True
    for name in SAMPLING_FIELDS:
        if (value := getattr(options, name)) is not None:
            fields[name] = value
    if (count := options.logprobs) is not None:
        fields |= {"logprobs": True, "top_logprobs": count} if chat else {"logprobs": count}
    if chat and options.chat_template_kwargs:
        fields["chat_template_kwargs"] = options.chat_template_kwargs
    return fields | options.extra_body
