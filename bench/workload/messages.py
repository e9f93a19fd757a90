"""Chat messages in every shape that servers take. They are read here only to be counted."""

import json
import re
from typing import Any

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
    """In the terms that this chat template knows, and without images."""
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
