"""Reads chat messages in all the shapes that clients send, into one shape.

In that shape content is a list of text and image parts, and a call's arguments are an object.
"""

import json
from typing import Any

from preprocess.prompts import PromptError
from preprocess.special_text import SpecialText

Message = dict[str, Any]
Parts = list[dict[str, str]]

# The key under which each type of part has its text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# Each is the name that some clients send, and that some templates read.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_OLDER_NAMES_OF_TOOL = ("function", "ipython")
# The application or the model writes these messages. Others may hold anybody's text.
_TRUSTED_ROLES = ("system", "developer", "assistant")
# Arguments that nest deeper stay a string. Templates and `json` walk an object by recursion.
_DEEPEST_ARGUMENTS = 64


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def text_of(parts: Parts, gap: str = "\n") -> str:
    return gap.join(part["text"] for part in parts if "text" in part)


def read_messages(sent: list[Message], vision: bool) -> tuple[list[Message], list[str]]:
    """The messages without null keys, and the URLs of their images."""
    urls: list[str] = []
    messages = [_read_message(message, urls if vision else None) for message in sent]
    return messages, urls


def with_special_tokens_escaped(message: Message, special_text: SpecialText) -> Message:
    if message["role"] in _TRUSTED_ROLES:
        return message
    message = special_text.escape(message)
    parts = [part for part in message["content"] if "text" in part]
    for part, text in zip(
        parts, special_text.escape_seams([one["text"] for one in parts]), strict=True
    ):
        part["text"] = text
    return message


def without_images(messages: list[Message]) -> list[Message]:
    return [
        one | {"content": [part if "text" in part else text_part("") for part in one["content"]]}
        for one in messages
    ]


def _read_message(sent: Message, urls: list[str] | None) -> Message:
    if not isinstance(role := sent.get("role"), str):
        raise PromptError("each needs a role")
    message = {key: value for key, value in sent.items() if value is not None}
    given = (message.pop(key, None) for key in REASONING_KEYS)
    thoughts = [one for one in given if one and isinstance(one, str)][:1]
    parts = []
    for part in _parts_of(message):
        kind = part.get("type", "text" if "text" in part else None)
        if kind in ("image_url", "input_image"):
            if urls is None:
                raise PromptError(f"this model takes no {kind} parts")
            urls.append(_url(part))
            parts.append({"type": "image"})
        elif kind in ("thinking", "reasoning"):
            thoughts.append(_thought(part))
        # Its text is encrypted for another maker's model.
        elif kind != "redacted_thinking":
            parts.append(text_part(_text(part, kind)))
    if thoughts and role != "assistant":
        parts.insert(0, text_part("\n".join(thoughts)))
    elif thoughts:
        message |= dict.fromkeys(REASONING_KEYS, "\n".join(thoughts))
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = _read_calls(calls)
    role = "tool" if role in _OLDER_NAMES_OF_TOOL else role
    return message | {"role": role, "content": parts or [text_part("")]}


def _parts_of(message: Message) -> list[dict[str, Any]]:
    content = message.get("content") or message.get("refusal") or message.get("content", [])
    parts = [content] if isinstance(content, str | dict) else content
    if not (isinstance(parts, list) and all(isinstance(one, str | dict) for one in parts)):
        raise PromptError("content must be a string or a list of parts")
    return [text_part(part) if isinstance(part, str) else part for part in parts]


def _url(part: dict[str, Any]) -> str:
    source = part.get("image_url")
    if not isinstance(url := source.get("url") if isinstance(source, dict) else source, str):
        raise PromptError("an image_url part needs a string in image_url.url")
    return url


def _text(part: dict[str, Any], kind: Any) -> str:
    if not (isinstance(kind, str) and (key := _TEXT_KEYS.get(kind))):
        raise PromptError(f"content parts of type {kind!r:.50} are not supported")
    if not isinstance(text := part.get(key), str):
        raise PromptError(f"a {kind} part needs a string in {key!r}")
    return text


def _thought(part: dict[str, Any]) -> str:
    thought = part.get(part["type"]) or part.get("text") or ""
    # Mistral's clients nest text parts in it.
    return "\n".join(_text(one, "text") for one in _parts_of({"content": thought}))


def _read_calls(calls: Any) -> list[dict[str, Any]]:
    try:
        return [{"type": "function"} | one | {"function": _read_function(one)} for one in calls]
    except (LookupError, TypeError, AttributeError):
        raise PromptError("each of tool_calls needs a function with a name") from None


def _read_function(call: dict[str, Any]) -> dict[str, Any]:
    name, arguments = call["function"]["name"] + "", call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments)
            json.dumps(parsed, ensure_ascii=False).encode()
            if parsed is None or (isinstance(parsed, dict) and _is_shallow(parsed)):
                arguments = parsed or {}
        except (ValueError, RecursionError):
            pass  # It is the model's own broken JSON, which must not end the chat.
    return {"name": name, "arguments": arguments}


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST_ARGUMENTS):
        containers = (one for one in level if isinstance(one, dict | list))
        level = [
            item for one in containers for item in (one.values() if isinstance(one, dict) else one)
        ]
    return not level
