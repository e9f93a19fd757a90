"""The items of a body's `input`, and the chat messages that they make."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from deployments.api.protocols.body import text_or_list
from deployments.api.requests.fields import FAIL_FAST, Fields


class TextPart(Fields):
    type: Literal["input_text", "output_text", "text"]
    text: str


class RefusalPart(Fields):
    type: Literal["refusal"]
    refusal: str


class ImagePart(Fields):
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"


class ThoughtPart(Fields):
    text: str


_Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]
_Content: Any = text_or_list(_Part, lambda text: {"type": "text", "text": text})
_Thoughts = Annotated[list[ThoughtPart], FAIL_FAST, Field(default_factory=list)]


class MessageItem(Fields):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content = Field(default_factory=list)


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: _Thoughts
    summary: _Thoughts


class CallItem(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Fields):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


def _with_type(item: Any) -> Any:
    """A message may leave its type out, and so may a reference to a stored item."""
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


def as_messages(items: list[Item]) -> list[dict[str, Any]]:
    """A turn of the assistant's comes as several items: its reasoning, its text and its calls."""
    messages: list[dict[str, Any]] = []

    def assistants_turn(goes_on: bool) -> dict[str, Any]:
        if not (goes_on and messages and messages[-1]["role"] == "assistant"):
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for item in items:
        last = messages[-1] if messages else {}
        if isinstance(item, CallOutputItem):
            result = {"tool_call_id": item.call_id, "content": _parts(item.output)}
            messages.append({"role": "tool", **result})
        elif isinstance(item, CallItem):
            function = {"name": item.name, "arguments": item.arguments}
            call = {"id": item.call_id, "type": "function", "function": function}
            assistants_turn(goes_on=True).setdefault("tool_calls", []).append(call)
        elif isinstance(item, ReasoningItem):
            # One that is only encrypted comes from another maker's model.
            if text := "\n".join(part.text for part in item.content or item.summary):
                turn = assistants_turn(goes_on="tool_calls" in last or not _has_text(last))
                turn["content"].append({"type": "thinking", "thinking": text})
        elif item.role == "assistant":
            turn = assistants_turn(goes_on="tool_calls" in last or not _has_text(last))
            turn["content"] += _parts(item.content)
        else:
            messages.append({"role": item.role, "content": _parts(item.content)})
    return messages


def _has_text(message: dict[str, Any]) -> bool:
    """In a turn without calls, text comes after all the reasoning."""
    return any(part["type"] != "thinking" for part in message.get("content", [])[-1:])


def _parts(content: list[Fields]) -> list[dict[str, Any]]:
    """The chat's own reader knows these types."""
    return [part.model_dump() for part in content]
