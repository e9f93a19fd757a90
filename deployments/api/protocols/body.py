"""What every protocol's request body has in common, from its JSON to its fields."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Annotated, Any, ClassVar, Self, get_args

import numpy as np
import orjson
from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationError

from deployments.api.replies.reply import Reply, ReplyContext
from preprocess.catalogues.changes import CatalogueChange
from preprocess.chat.messages import text_part
from preprocess.errors import RequestError, invalid
from preprocess.fields import FAIL_FAST, Fields
from preprocess.requests import Request

# Known fields that Rayloom cannot honour, each with the values that ask for nothing.
Unsupported = dict[str, tuple[Any, ...]]
UNSUPPORTED: Unsupported = {
    "audio": (),
    "chat_template": (),
    "ec_transfer_params": ({},),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_embeds": (),
    "repetition_detection": ({},),
    "return_mm_kwargs": (False,),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "suffix": ("",),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}
# These hold on the routes that give one answer to one chat.
UNSUPPORTED_WITH_ONE_ANSWER = UNSUPPORTED | {
    "n": (1,),
    "prompt_logprobs": (),
    "use_beam_search": (False,),
}
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
# This matches an escaped backslash, a whole surrogate pair, or else half of one.
_ESCAPES = re.compile(rb"(?i)(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f][0-9a-f]{2}")
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


@dataclass(frozen=True, slots=True)
class AdapterChange:
    name: str
    # The folder to serve under that name. None removes the adapter.
    path: str | None
    replaces: bool = False


@dataclass(frozen=True, slots=True)
class ShareChange:
    shares: dict[str, float]


# What an admin's request asks for.
Change = AdapterChange | ShareChange | CatalogueChange


class Body(Fields):
    unsupported: ClassVar[Unsupported] = UNSUPPORTED

    model: str | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        for name in sorted(fields.keys() & cls.unsupported.keys()):
            if fields[name] is not None and fields[name] not in cls.unsupported[name]:
                raise invalid(name, "is not supported")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            # Pydantic's path also has the members of unions that it has tried, in brackets.
            path = ".".join(part for part in map(str, problem["loc"]) if "[" not in part)
            message = f"{path:.100}: {problem['msg']:.400}"
            raise RequestError(message, str(problem["loc"][0]), breaks_schema=True) from None

    def request(self) -> Request | Change:
        """Also checks the fields against each other."""
        raise NotImplementedError

    def reply(self, context: ReplyContext, made: Any) -> Reply | dict[str, Any]:
        """`made` is the request's job. For one that needs no engine it is the result itself."""
        raise NotImplementedError

    def drop_chat(self) -> None:
        """Once the request has been made, nothing reads the messages here, which may be large."""
        for name in {"messages", "input"} & vars(self).keys():
            setattr(self, name, [])


def text_or_list(item: Any, from_text: Callable[[str], Any]) -> Any:
    """The type of a list that may be sent as a string. A union would blame the wrong form."""
    return Annotated[
        list[item],
        FAIL_FAST,
        BeforeValidator(
            lambda value: [from_text(value)] if isinstance(value, str) else value,
            json_schema_input_type=str | list[item],
        ),
    ]


def by_type(*known: type[Fields], other: type[Fields]) -> Any:
    """A union that goes by `type`. Without one a value is of the first kind."""
    models = (*known, other)
    numbers = {
        kind: number
        for number, model in enumerate(known)
        for kind in get_args(model.model_fields["type"].annotation)
    }

    def tag_of(value: Any) -> str:
        kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
        return f"[{0 if kind is None else numbers.get(str(kind), len(known))}]"

    tagged = (Annotated[model, Tag(f"[{number}]")] for number, model in enumerate(models))
    return Annotated[reduce(or_, tagged), Discriminator(tag_of)]


# Parts as they were sent. `preprocess/chat/parts.py` reads them.
Content: Any = Annotated[
    text_or_list(dict[str, Any], text_part),
    Field(default_factory=list),
]
# A hint only wishes for a style or an effort, so no value of one fails a request.
Hint = Annotated[str | None, BeforeValidator(lambda value: str(value)[:32])]


def parse_object(body: bytes, max_depth: int) -> dict[str, Any]:
    if body.count(b"[") + body.count(b"{") > max_depth and _depth(body) > max_depth:
        raise RequestError(f"The request body nests deeper than the limit of {max_depth} levels.")
    try:
        fields = _parse(body)
    except orjson.JSONDecodeError as error:
        raise RequestError(f"The request body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("The request body must be a JSON object.")
    return fields


def _parse(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
    # A client that cuts a string in UTF-16 can leave half an emoji, and sends it with every turn.
    return orjson.loads(_ESCAPES.sub(lambda found: found[1] or rb"\ufffd", body))


def _depth(body: bytes) -> int:
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    return int(_DEPTH_CHANGE[marks[~in_string]].cumsum(dtype=np.int32).max(initial=0))
