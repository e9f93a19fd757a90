"""Chat messages as clients send them, to what chat templates expect."""

from typing import Any

from preprocess.prompts import PromptError

Message = dict[str, Any]


def for_template(messages: list[Message], vision: bool) -> tuple[list[Message], list[str]]:
    """The messages without null keys, and the URLs of their images.

    A text model's template takes a message's content as one string, a vision model's as parts.
    """
    converted, urls = [], []
    for message in messages:
        if not isinstance(message.get("role"), str):
            raise PromptError("each needs a role")
        parts = []
        for part in parts_of(message):
            if isinstance(part, dict) and part.get("type") == "image_url":
                if not vision:
                    raise PromptError("this model takes no image_url parts")
                urls.append(_url(part))
                parts.append({"type": "image"})
            else:
                parts.append({"type": "text", "text": _text(part)})
        content = parts if vision else "\n".join(part["text"] for part in parts)
        present = {key: value for key, value in message.items() if value is not None}
        converted.append(present | {"content": content})
    return converted, urls


def without_images(messages: list[Message]) -> list[Message]:
    blank = {"type": "text", "text": ""}
    return [
        one | {"content": [part if "text" in part else blank for part in one["content"]]}
        for one in messages
    ]


def parts_of(message: Message) -> list[Any]:
    content = message.get("content")
    if content is None and message.get("role") == "assistant":
        content = ""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise PromptError("content must be a string or a list of parts")
    return content


def _url(part: dict[str, Any]) -> str:
    source = part.get("image_url")
    if not isinstance(url := source.get("url") if isinstance(source, dict) else source, str):
        raise PromptError("an image_url part needs a string in image_url.url")
    return url


def _text(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("text", "refusal"):
        raise PromptError(f"content parts of type {kind!r:.50} are not supported")
    if not isinstance(text := part.get(kind), str):
        raise PromptError(f"a {kind} part needs a string in {kind!r}")
    return text
