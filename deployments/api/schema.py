"""The fields of a request, with the checks that need nothing but the request itself."""

from typing import Annotated, Any, ClassVar, Literal, Self

import orjson
from pydantic import BeforeValidator, Field, PrivateAttr, ValidationError, WithJsonSchema

from deployments.api.errors import ApiError, invalid
from deployments.api.structures import (
    FAIL_FAST,
    AllowedTools,
    Choice,
    Fields,
    Function,
    NamedTool,
    ResponseFormat,
    StructuredOutputs,
    Tool,
)

# Known fields that Rayloom cannot honour, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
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
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    "web_search_options": (),
}
MAX_WIDTH = 1024

_Alternatives = Annotated[int, Field(ge=-1, lt=2**31)]
_Phrases = Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], FAIL_FAST]
_Ids = Annotated[list[int], FAIL_FAST]
_TEXT, _IDS = {"type": "string"}, {"type": "array", "items": {"type": "integer", "minimum": 0}}
_PROMPT_FORMS = [_TEXT, _IDS, *({"type": "array", "items": form} for form in (_TEXT, _IDS))]
_MESSAGE = {
    "type": "object",
    "required": ["role"],
    "properties": {
        "role": {"type": "string", "examples": ["user"]},
        "content": {"type": ["string", "array", "null"], "items": {"type": "object"}},
    },
}


class Body(Fields):
    model: str | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any], defaults: dict[str, Any]) -> Self:
        for name, neutral in UNSUPPORTED.items():
            if fields.get(name) is not None and fields[name] not in neutral:
                raise invalid(name, "is not supported")
        try:
            request = cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            path = ".".join(map(str, problem["loc"]))
            message = f"{path:.100}: {problem['msg']}"
            raise ApiError(message, str(problem["loc"][0]), kind="Bad Request") from None
        request._settle(defaults)
        return request

    def _settle(self, defaults: dict[str, Any]) -> None:
        """Fill in what is absent, and check the fields against each other."""


class _Defaultable(Fields):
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


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(Body, _Defaultable):
    alternatives_field: ClassVar[str]

    max_tokens: int | None = Field(None, ge=0)
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, le=16384)
    seed: int = Field(-1, ge=-(2**63), lt=2**63)
    logit_bias: Annotated[dict[int, float], FAIL_FAST] | None = None
    allowed_token_ids: Annotated[_Ids, Field(min_length=1)] | None = None
    bad_words: _Phrases = Field(default_factory=list, max_length=128)
    stop: Annotated[
        _Phrases,
        Field(max_length=64),
        BeforeValidator(
            lambda value: [value] if isinstance(value, str) else value,
            json_schema_input_type=str | list[str],
        ),
    ] = Field(default_factory=list)
    stop_token_ids: _Ids = Field(default_factory=list, max_length=128)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    spaces_between_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    thinking_token_budget: int = Field(-1, ge=-1, lt=2**63)
    prompt_logprobs: _Alternatives | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    use_beam_search: bool = False
    # Beyond this, a long beam's length to its power would overflow.
    length_penalty: float = Field(1.0, ge=-32, le=32)
    early_stopping: bool | Literal["never"] = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # vLLM's older names for the fields of `structured_outputs`.
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Choice | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    priority: int = Field(0, ge=-(2**31), lt=2**31)
    cache_salt: str | None = Field(None, min_length=1, max_length=128)
    _structure: tuple[str, StructuredOutputs | None] = PrivateAttr()

    @property
    def least_output(self) -> int:
        """A limit that was asked for must fit. A default one shrinks to the room there is."""
        return self.max_tokens or max(self.min_tokens, 1)

    @property
    def alternatives(self) -> int | None:
        """How many to give with each token's logprob. None if no logprobs are wanted."""
        raise NotImplementedError

    @property
    def echoes_logprobs(self) -> bool:
        return False

    @property
    def structure(self) -> tuple[str, StructuredOutputs | None]:
        """The field that gives the output's form, and that form."""
        return self._structure

    def _find_structure(self) -> tuple[str, StructuredOutputs | None]:
        found = {"structured_outputs": self.structured_outputs}
        for form in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, field := f"guided_{form}")) is not None:
                fields = {form: value, "whitespace_pattern": self.guided_whitespace_pattern}
                try:
                    found[field] = StructuredOutputs.model_validate(fields)
                except ValidationError as error:
                    raise invalid(field, error.errors()[-1]["msg"]) from None
        # Clients of guided_json often ask for JSON in this way too, which adds nothing.
        if (given := self.response_format) and not (
            given.type == "json_object" and self.guided_json
        ):
            found["response_format"] = given.as_structured()
        first, *others = [name for name, form in found.items() if form] or ["structured_outputs"]
        if others:
            raise invalid(first, f"excludes {others[0]}")
        return first, found[first]

    def _settle(self, defaults: dict[str, Any]) -> None:
        super()._settle(defaults)
        for name in defaults.keys() - self.model_fields_set:
            # A search is scored by the model alone, and by what the request itself asks for.
            if not self.use_beam_search or name == "skip_special_tokens":
                setattr(self, name, defaults[name])
        if self.max_tokens == 0 and not (self.echo and not self.min_tokens):
            raise invalid("max_tokens", "may be 0 only with echo, and without min_tokens")
        if self.truncate_prompt_tokens == 0:
            raise invalid("truncate_prompt_tokens", "must be -1, or at least 1")
        if self.stream_options is not None and not self.stream:
            raise invalid("stream_options", "needs stream to be true")
        if self.stream and self.prompt_logprobs:
            raise invalid("prompt_logprobs", "must be 0 in a stream")
        self._structure = self._find_structure()
        if self.use_beam_search:
            if self.n > MAX_WIDTH:
                raise invalid("n", f"is over the limit of {MAX_WIDTH} beams")
            if self.prompt_logprobs is not None or self.echoes_logprobs:
                field = "echo" if self.echoes_logprobs else "prompt_logprobs"
                raise invalid(field, "cannot score the prompt of a beam search")
            return
        if self.temperature == 0 and self.n > 1:
            raise invalid("n", "must be 1 when temperature is 0, as all choices would be equal")
        for name in ("length_penalty", "early_stopping"):
            if getattr(self, name) != type(self).model_fields[name].default:
                raise invalid(name, "is supported only with use_beam_search")


class CompletionRequest(GenerationRequest):
    alternatives_field = "logprobs"

    # Its four forms are told apart in `jobs`, which checks token ids as one array.
    prompt: Annotated[Any, WithJsonSchema({"anyOf": _PROMPT_FORMS, "examples": ["Once upon"]})]
    add_special_tokens: bool = True
    # False asks for nothing, although it equals 0.
    logprobs: Annotated[
        _Alternatives | None, BeforeValidator(lambda value: None if value is False else value)
    ] = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def echoes_logprobs(self) -> bool:
        return self.echo and self.logprobs is not None

    def _settle(self, defaults: dict[str, Any]) -> None:
        super()._settle(defaults)
        if self.thinking_token_budget >= 0:
            raise invalid("thinking_token_budget", "needs /v1/chat/completions")


def _as_document(value: Any) -> Any:
    """Templates read `text`, so one that has it under other keys gets them all there."""
    if isinstance(value, dict) and not isinstance(value.get("text"), str):
        return {"text": orjson.dumps(value).decode()}
    return {"text": value} if isinstance(value, str) else value


_Document = Annotated[dict[str, Any], BeforeValidator(_as_document)]


class Chat(Body):
    """What decides a chat's prompt."""

    # Left as sent, because the keys that a message may have are the chat template's to say.
    messages: Annotated[list[Annotated[dict[str, Any], WithJsonSchema(_MESSAGE)]], FAIL_FAST] = (
        Field(min_length=1)
    )
    tools: Annotated[list[Tool], FAIL_FAST] = Field(default_factory=list, max_length=1024)
    documents: Annotated[list[_Document], FAIL_FAST] = Field(default_factory=list, max_length=1024)
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = Field(None, max_length=32)

    @property
    def tools_for_template(self) -> list[dict[str, Any]]:
        left_out = {"function": {"strict"}}
        return [tool.model_dump(exclude=left_out, exclude_none=True) for tool in self.tools]

    def _settle(self, defaults: dict[str, Any]) -> None:
        super()._settle(defaults)
        if self.continue_final_message and self.add_generation_prompt:
            raise invalid("continue_final_message", "excludes add_generation_prompt")


class ChatRequest(Chat, GenerationRequest):
    alternatives_field = "top_logprobs"

    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tool_choice: NamedTool | AllowedTools | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def tool_mode(self) -> Literal["none", "auto", "required", "named"]:
        choice = self.tool_choice
        if isinstance(choice, AllowedTools):
            return choice.allowed_tools.mode
        return "named" if isinstance(choice, NamedTool) else choice

    @property
    def callable_tools(self) -> list[Function]:
        by_name = {tool.function.name: tool.function for tool in reversed(self.tools)}
        names = self._chosen_names()
        chosen = reversed(by_name) if names is None else dict.fromkeys(names)
        return [by_name[name] for name in chosen if name in by_name]

    @property
    def enforces_calls(self) -> bool:
        """Whether a grammar holds its calls, and the model cannot write them as it likes."""
        tools = self.callable_tools
        must_call = self.tool_mode != "auto" or self.structure[1] is not None
        return bool(tools) and (must_call or any(tool.strict for tool in tools))

    def _chosen_names(self) -> list[str] | None:
        choice = self.tool_choice
        if isinstance(choice, AllowedTools):
            return [tool.function.name for tool in choice.allowed_tools.tools]
        if isinstance(choice, NamedTool):
            return [choice.function.name]
        return [] if choice == "none" else None

    def _settle(self, defaults: dict[str, Any]) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        super()._settle(defaults)
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        unknown = set(self._chosen_names() or ()) - {tool.function.name for tool in self.tools}
        if unknown or (self.tool_mode == "required" and not self.callable_tools):
            raise invalid("tool_choice", "asks for a tool that tools does not have")


class TokenizeRequest(Body):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(Chat):
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    tokens: _Ids = Field(max_length=2**21)
