"""The fields of a request, with the checks that need nothing but the request itself."""

from typing import Annotated, Any, Literal, Self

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
    "truncate_prompt_tokens": (),
    "web_search_options": (),
}

# Fields that only a beam search honours.
_SEARCH_ONLY = ("length_penalty", "early_stopping", "logprobs")
MAX_WIDTH = 1024

_Alternatives = Annotated[int, Field(ge=0, le=20)]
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
    use_beam_search: bool = False
    # Beyond this, a long beam's length to its power would overflow.
    length_penalty: float = Field(1.0, ge=-32, le=32)
    early_stopping: bool | Literal["never"] = False

    @property
    def least_output(self) -> int:
        """A limit that was asked for must fit. A default one shrinks to the room there is."""
        return self.max_tokens or max(self.min_tokens, 1)

    @property
    def alternatives(self) -> int | None:
        """How many to give with each token's logprob. None if no logprobs are wanted."""
        raise NotImplementedError

    @classmethod
    def parse(cls, fields: dict[str, Any], defaults: dict[str, Any]) -> Self:
        _refuse_unsupported(fields)
        try:
            request = cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            path = ".".join(map(str, problem["loc"]))
            message = f"{path:.100}: {problem['msg']}"
            raise ApiError(message, str(problem["loc"][0]), kind="Bad Request") from None
        for name in defaults.keys() - request.model_fields_set:
            # A search is scored by the model alone, and by what the request itself asks for.
            if not request.use_beam_search or name == "skip_special_tokens":
                setattr(request, name, defaults[name])
        request._check_together()
        return request

    def _check_together(self) -> None:
        if self.stream_options is not None and not self.stream:
            raise invalid("stream_options", "needs stream to be true")
        if self.use_beam_search:
            if self.n > MAX_WIDTH:
                raise invalid("n", f"is over the limit of {MAX_WIDTH} beams")
            return
        if self.temperature == 0 and self.n > 1:
            raise invalid("n", "must be 1 when temperature is 0, as all choices would be equal")
        for name in _SEARCH_ONLY:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise invalid(name, "is supported only with use_beam_search")


class CompletionRequest(GenerationRequest):
    # Its four forms are told apart in `jobs`, which checks token ids as one array.
    prompt: Any
    add_special_tokens: bool = True
    # False asks for nothing, although it equals 0.
    logprobs: Annotated[
        _Alternatives | None, BeforeValidator(lambda value: None if value is False else value)
    ] = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class ChatRequest(GenerationRequest):
    # Left as sent, because the keys that a message may have are the chat template's to say.
    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: _Alternatives = 0

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def _check_together(self) -> None:
        super()._check_together()
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    for name, neutral in _UNSUPPORTED.items():
        if fields.get(name) is not None and fields[name] not in neutral:
            raise invalid(name, "is not supported")
