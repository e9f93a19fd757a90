"""The fields of a request, with the checks that need nothing but the request itself."""

from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from deployments.api.errors import ApiError, invalid

# Known fields that Rayloom cannot honour, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "bad_words": ([],),
    "cache_salt": (),
    "chat_template": (),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "priority": (0,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "return_tokens_as_token_ids": (False,),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "web_search_options": (),
}

_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_Stops = Annotated[
    list[_Stop],
    Field(fail_fast=True),
    Field(max_length=64),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class _Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: fields[name] for name in cls.model_fields if fields.get(name) is not None}


class _Defaultable(_Fields):
    """The fields whose default a model's generation_config.json may set."""

    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**63)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, gt=0)
    skip_special_tokens: bool = True


class ModelDefaults(_Defaultable):
    max_new_tokens: int | None = Field(None, ge=1)


class StreamOptions(_Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(_Defaultable):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, le=16384)
    seed: int = Field(-1, ge=-(2**63), lt=2**63)
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    allowed_token_ids: Annotated[list[int], Field(fail_fast=True, min_length=1)] | None = None
    stop: _Stops = Field(default_factory=list)
    stop_token_ids: Annotated[list[int], Field(fail_fast=True)] = Field(
        default_factory=list, max_length=128
    )
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    spaces_between_special_tokens: bool = True
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any], defaults: dict[str, Any]) -> Self:
        _refuse_unsupported(fields)
        missing = {name: value for name, value in defaults.items() if fields.get(name) is None}
        try:
            request = cls.model_validate(fields | missing)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            path = ".".join(map(str, problem["loc"]))
            message = f"{path:.100}: {problem['msg']}"
            raise ApiError(message, str(problem["loc"][0]), kind="Bad Request") from None
        if request.stream_options is not None and not request.stream:
            raise invalid("stream_options", "needs stream to be true")
        if request.temperature == 0 and request.n > 1:
            raise invalid("n", "must be 1 when temperature is 0, as all choices would be equal")
        return request


class CompletionRequest(GenerationRequest):
    # Its four forms are told apart in `jobs`, which checks token ids as one array.
    prompt: Any
    add_special_tokens: bool = True


class ChatRequest(GenerationRequest):
    # Left as sent, because the keys that a message may have are the chat template's to say.
    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    for name, neutral in _UNSUPPORTED.items():
        if fields.get(name) is not None and fields[name] not in neutral:
            raise invalid(name, "is not supported")
    # Apart from the others, because 0 asks for logprobs here although it equals false.
    if fields.get("logprobs") is not None and fields["logprobs"] is not False:
        raise invalid("logprobs", "is not supported")
