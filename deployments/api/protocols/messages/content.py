"""The content blocks of a body's messages, and the chat messages that they make."""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from deployments.api.errors import invalid
from deployments.api.protocols.body import text_or_list
from deployments.api.requests.fields import Fields

Part = dict[str, Any]
_SIGNED = "rayloom:"


def signature_of(omitted_thinking: str) -> str:
    """Clients send it back, and so return reasoning to the model that they were not shown."""
    return _SIGNED + b64encode(omitted_thinking.encode()).decode()


def _blocks_of(kinds: Any) -> Any:
    block = Annotated[kinds, Field(discriminator="type")]
    return text_or_list(block, lambda text: {"type": "text", "text": text})


class TextBlock(Fields):
    type: Literal["text"]
    text: str

    def as_part(self) -> Part:
        return {"type": "text", "text": self.text}


class Base64Source(Fields):
    type: Literal["base64"]
    data: str


class UrlSource(Fields):
    type: Literal["url"]
    url: str


class ImageBlock(Fields):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")

    def as_part(self) -> Part:
        source = self.source
        # The file itself says what its type is.
        url = source.url if isinstance(source, UrlSource) else f"data:;base64,{source.data}"
        return {"type": "image_url", "image_url": url}


class TextSource(Fields):
    type: Literal["text"]
    data: str


class NoCitations(Fields):
    enabled: Literal[False] = False


class DocumentBlock(Fields):
    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""
    citations: NoCitations | None = None

    def as_part(self) -> Part:
        lines = filter(None, (self.title, self.context, self.source.data))
        return {"type": "text", "text": "\n".join(lines)}


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    # A redacted one has none: it is encrypted for another maker's model.
    thinking: str = ""
    signature: str = ""

    @model_validator(mode="after")
    def _restore_omitted(self) -> Self:
        if not self.thinking and self.signature.startswith(_SIGNED):
            self.thinking = b64decode(self.signature.removeprefix(_SIGNED)).decode()
        return self

    def as_part(self) -> Part:
        return {"type": "thinking", "thinking": self.thinking}


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field(default_factory=dict)

    def as_call(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.input}
        return {"id": self.id, "type": "function", "function": function}


_Result: Any = _blocks_of(TextBlock | ImageBlock | DocumentBlock)


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Result = Field(default_factory=list)
    is_error: bool = False

    def as_message(self) -> dict[str, Any]:
        # No chat template has a place for the flag.
        warning = [{"type": "text", "text": "Error:"}] if self.is_error else []
        parts = [*warning, *(block.as_part() for block in self.content)]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


SystemText: Any = text_or_list(TextBlock, lambda text: {"type": "text", "text": text})
_Content: Any = _blocks_of(
    TextBlock | ImageBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock
)


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: _Content

    def as_messages(self) -> Iterator[dict[str, Any]]:
        """Each tool result is a message of its own, ahead of whatever else the user says."""
        parts, calls, results = [], [], []
        for block in self.content:
            if isinstance(block, ToolResultBlock):
                results.append(block.as_message())
            elif isinstance(block, ToolUseBlock):
                calls.append(block.as_call())
            elif not isinstance(block, ThinkingBlock) or block.thinking:
                parts.append(block.as_part())
        if (calls and self.role != "assistant") or (results and self.role != "user"):
            raise invalid("messages", "tool_use is the assistant's, and tool_result the user's")
        yield from results
        if parts or not results:
            yield {"role": self.role, "content": parts, "tool_calls": calls}
