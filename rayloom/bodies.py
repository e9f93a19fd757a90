"""From a call's arguments to the fields of the app's request bodies."""

import base64
import io
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from rayloom.errors import RequestError

Fields = dict[str, Any]
# The app would pass over a field that it does not know, so the others are refused here.
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}
_TOKENIZATION_KEYS = {"add_special_tokens", "truncate_prompt_tokens", "truncation_side"}


def as_list(prompts: Any) -> list[Any]:
    """One prompt, or any collection of them."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(prompts[0], Integral) else prompts


def as_conversations(messages: Any) -> list[Any]:
    if isinstance(messages, str | Mapping):
        raise TypeError("messages must be a list of messages, or a list of such lists")
    messages = list(messages)
    return [messages] if messages and isinstance(messages[0], Mapping) else messages


def one_each(name: str, given: Any, count: int) -> Sequence[Any]:
    """An argument holds for all the inputs, unless it is a list with a value for each."""
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} values for {count} inputs")
    return given


def given_fields(params: Any) -> Fields:
    """Those fields of a class in `params.py` that are not None."""
    if params is None:
        return {}
    fields = {name: one for name in params.__slots__ if (one := getattr(params, name)) is not None}
    if structure := fields.get("structured_outputs"):
        fields["structured_outputs"] = given_fields(structure)
    return fields


def sampling_fields(params: Any, is_chat: bool) -> Fields:
    fields = given_fields(params) | {"return_token_ids": True, "fit_max_tokens": True}
    del fields["detokenize"], fields["output_kind"]
    if "logprobs" in fields:
        fields["logprobs_by_id"] = True
        if is_chat:
            fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    return fields


def tokenization_fields(given: Fields | None) -> Fields:
    if unknown := (given or {}).keys() - _TOKENIZATION_KEYS:
        raise TypeError(f"tokenization_kwargs: {min(unknown)} is not supported")
    return given or {}


def prompt_fields(prompt: Any) -> Fields:
    """Its `prompt` is a text or a list of ids, and never what the app takes for several prompts."""
    fields: Fields = {}
    if isinstance(prompt, Mapping):
        if unknown := prompt.keys() - _PROMPT_KEYS:
            advice = "; give images to `chat`" * ("multi_modal_data" in unknown)
            raise RequestError(f"{min(unknown)} is not supported{advice}", "prompt")
        if salt := prompt.get("cache_salt"):
            fields["cache_salt"] = salt
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    is_ids = isinstance(prompt, list | tuple) and all(isinstance(one, Integral) for one in prompt)
    if not (is_ids or isinstance(prompt, str)):
        raise RequestError(f"a prompt is a text or a list of ids, not {prompt!r:.40}", "prompt")
    return fields | {"prompt": prompt}


def chat_fields(messages: Any) -> Fields:
    """The app takes an image only as a URL, where vLLM also takes one of Pillow's."""

    def with_urls(message: Any) -> Any:
        if not (isinstance(message, Mapping) and isinstance(message.get("content"), list)):
            return message
        parts = [
            image_part(part["image_pil"])
            if isinstance(part, Mapping) and "image_pil" in part
            else part
            for part in message["content"]
        ]
        return {**message, "content": parts}

    if not isinstance(messages, list | tuple):
        raise RequestError(f"a chat is a list of messages, not {messages!r:.40}", "messages")
    return {"messages": list(map(with_urls, messages)), "return_prompt_text": True}


def image_part(image: Any) -> Fields:
    """The image is a URL, a file's bytes, an array of pixels or one of Pillow's."""
    if not isinstance(image, str | bytes):
        from PIL import Image

        try:
            picture = image if isinstance(image, Image.Image) else Image.fromarray(image)
            if picture.mode not in ("RGB", "RGBA", "L", "LA", "P"):
                picture = picture.convert("RGB")
            picture.save(file := io.BytesIO(), "PNG", compress_level=1)
        except (AttributeError, OSError, TypeError, ValueError) as error:
            raise RequestError(f"the image cannot be read: {error}", "messages") from None
        image = file.getvalue()
    if isinstance(image, bytes):
        # The app tells the format from the bytes.
        image = f"data:image/png;base64,{base64.b64encode(image).decode()}"
    return {"type": "image_url", "image_url": {"url": image}}
