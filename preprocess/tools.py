"""Tools and their calls for a chat template: as it expects them, or as text if it knows of none."""

import json
from typing import Any

import orjson

from preprocess.messages import Message, parts_of
from preprocess.prompts import PromptError

_INSTRUCTIONS = """You can call these functions:
<tools>
{}
</tools>
To call one, write its name and arguments as JSON, like this:
<tool_call>
{{"name": "the name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def with_parsed_calls(message: Message) -> Message:
    """Clients send a call's arguments as JSON text, and templates take an object."""
    if not (calls := message.get("tool_calls")):
        return message | {"tool_calls": None}
    try:
        return message | {
            "tool_calls": [call | {"function": _parsed(call["function"])} for call in calls]
        }
    except (LookupError, TypeError, AttributeError):
        raise PromptError("each of tool_calls needs a function with a name") from None


def as_plain_messages(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """In the Hermes format."""
    plain = []
    for message in messages:
        if message.get("role") == "tool":
            parts = [_text("<tool_response>"), *parts_of(message), _text("</tool_response>")]
            message = {"role": "user", "content": parts}
        elif calls := message.get("tool_calls"):
            written = [
                _text(f"<tool_call>\n{_json(one['function'])}\n</tool_call>") for one in calls
            ]
            said = parts_of(message) if message.get("content") else []
            message = {"role": message.get("role"), "content": [*said, *written]}
        plain.append(message)
    if not tools:
        return plain
    listing = _INSTRUCTIONS.format("\n".join(_json(tool["function"]) for tool in tools))
    own = parts_of(plain.pop(0)) if plain[0].get("role") in ("system", "developer") else []
    return [{"role": "system", "content": [*own, _text(listing)]}, *plain]


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
    arguments: Any = function.get("arguments") or {}
    try:
        return {"name": function["name"], "arguments": orjson.loads(arguments)}
    except orjson.JSONDecodeError:
        # It is an object already, or the model's own broken JSON, which must not end the chat.
        return {"name": function["name"], "arguments": arguments}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
