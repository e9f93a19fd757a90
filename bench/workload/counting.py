"""A prompt's length as a server counts it: with special tokens, or inside the chat template.

Chat messages are read in every shape that servers take, but only to be counted.
"""

import json
import re
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from bench import BenchError

_BATCH = 256
_PROBE = "Rayloom"

Message = dict[str, Any]
Messages = list[Message]

# Where each type of part has its text.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}


class Prompt(NamedTuple):
    content: str | list[int] | Messages
    # The tokens of its images are not counted here.
    input_tokens: int
    output_tokens: int
    image_urls: Sequence[str] = ()


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    # Imported late, because it takes seconds that client processes and plots can spare.
    from bench.tokenizer import read_tokenizer

    try:
        return read_tokenizer(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # each tokenizer class fails in its own way
        cause = textwrap.shorten(str(error), 160)
        raise BenchError(f"cannot load the tokenizer {name!r}; set --tokenizer. {cause}") from error


class TokenCounter:
    def __init__(self, tokenizer: Any, chat: bool, fields: dict[str, Any]) -> None:
        """`fields` are those that every request has. Two of them change its length."""
        self.chat = chat
        self.backend = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self._tokenizer = tokenizer
        self._special_tokens = bool(fields.get("add_special_tokens", not chat))
        self._variables = fields.get("chat_template_kwargs") or {}
        self._as_parts = False
        # A vision model's template passes over content that is not a list of parts.
        self._as_parts = chat and _PROBE not in self.render([_PROBE])[0]

    def ordinary_ids(self) -> list[int]:
        added = self.backend.get_added_tokens_decoder()
        return sorted(set(self.backend.get_vocab().values()) - added.keys())

    def prompt_lengths(self, prompts: Sequence[str | Messages]) -> list[int]:
        return self.lengths(self.render(prompts) if self.chat else prompts, self._special_tokens)

    def lengths(self, texts: Sequence[Any], special_tokens: bool = False) -> list[int]:
        # Texts are encoded in batches, because an encoding takes some hundred bytes a token.
        batches = (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))
        encode = self.backend.encode_batch_fast
        return [len(one) for part in batches for one in encode(part, False, special_tokens)]

    def render(self, prompts: Sequence[str | Messages]) -> list[str]:
        if self._tokenizer.chat_template is None:
            raise BenchError("the tokenizer has no chat template; use --backend openai")
        template = str(self._tokenizer.chat_template)
        chats = [for_template(as_messages(one), template, self._as_parts) for one in prompts]
        try:
            return self._tokenizer.apply_chat_template(
                chats, tokenize=False, add_generation_prompt=True, **self._variables
            )
        except Exception as error:  # a template is the model's code, and may raise anything
            raise BenchError(f"the chat template failed: {error!r:.200}") from error


def as_messages(content: Any) -> Messages:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def text_of(content: Any) -> str:
    return "\n".join(_text(part) for part in _parts(content) if not _is_image(part))


def is_blank(message: Message) -> bool:
    """Raises a ValueError if the message has a shape that no server reads."""
    content, calls = message.get("content"), _calls(message)
    return not (text_of(content).strip() or calls or any(map(_is_image, _parts(content))))


def is_plain(messages: Messages) -> bool:
    """Whether all servers make the same prompt of these. For the rest, each has its own way."""
    return all(
        message["role"] not in ("developer", "tool")
        and isinstance(message.get("content"), str)
        and message.keys() == {"role", "content"}
        for message in messages
    )


def for_template(messages: Messages, template: str, as_parts: bool) -> Messages:
    """The messages in the terms that this chat template knows, and without images."""
    knows_tools, converted = re.search(r"\btools\b", template), []
    for message in messages:
        role, text, calls = message["role"], text_of(message.get("content")), _calls(message)
        fields = {key: value for key, value in message.items() if value is not None}
        fields.pop("tool_calls", None)
        if role == "developer" and "developer" not in template:
            role = "system"
        if not knows_tools:
            role = "user" if role == "tool" else role
            text += "".join(json.dumps(call["function"], ensure_ascii=False) for call in calls)
        elif calls:
            fields["tool_calls"] = calls
        content = [{"type": "text", "text": text}] if as_parts else text
        converted.append(fields | {"role": role, "content": content})
    return converted


def _parts(content: Any) -> list[Any]:
    if not isinstance(content, str | list | None):
        raise ValueError(f"content must be a string, a list or null, not {content!r:.40}")
    return [content] if isinstance(content, str) else content or []


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"


def _text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if (key := _TEXT_KEYS.get(str(kind))) is None:
        raise ValueError(f"content parts of type {kind!r:.40} are not supported")
    if not isinstance(text := part.get(key), str | None):
        raise ValueError(f"a {kind} part needs a string under {key!r}")
    return text or ""


def _calls(message: Message) -> list[dict[str, Any]]:
    """Clients send a call's arguments as JSON text, and templates take an object."""
    try:
        return [
            call | {"function": _parsed(call["function"])}
            for call in message.get("tool_calls") or ()
        ]
    except (LookupError, TypeError, AttributeError):
        raise ValueError("each of tool_calls needs a function with a name") from None


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
    arguments: Any = function.get("arguments") or {}
    try:
        return {"name": function["name"], "arguments": json.loads(arguments)}
    except (TypeError, ValueError):  # an object already, or a model's broken JSON
        return {"name": function["name"], "arguments": arguments}
