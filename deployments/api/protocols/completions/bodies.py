"""The bodies of /v1/completions and /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal, cast

import orjson
from pydantic import BeforeValidator, Field, ValidationError, WithJsonSchema

from deployments.api.protocols.body import UNSUPPORTED, Body, Hint, Unsupported
from deployments.api.protocols.completions.nested import (
    AllowedTools,
    CustomTool,
    FunctionTool,
    ResponseFormat,
    Tool,
    ToolChoice,
    name_of,
)
from deployments.api.protocols.completions.replies import ChatReply, CompletionReply, ReplyOptions
from deployments.api.protocols.tools import CallShape, OtherTool, Toolbox
from deployments.api.replies.reply import ReplyContext
from preprocess.errors import invalid
from preprocess.fields import (
    FAIL_FAST,
    Choice,
    Fields,
    RequestedFormat,
    Sampling,
    Stops,
    StructuredOutputs,
)
from preprocess.job import Job
from preprocess.requests import (
    MAX_TOOLS,
    BeamSearch,
    Chat,
    GenerationRequest,
    Prompts,
    PromptsField,
    ToolMode,
)

MAX_WIDTH = 1024

_Alternatives = Annotated[int, Field(ge=-1, lt=2**31)]
_Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
_MESSAGE = {
    "type": "object",
    "required": ["role"],
    "properties": {
        "role": {"type": "string", "examples": ["user"]},
        "content": {"type": ["string", "array", "null"], "items": {"type": "object"}},
    },
}


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


def _except(table: Unsupported, name: str) -> Unsupported:
    return {one: values for one, values in table.items() if one != name}


class _GenerationBody(Body, Sampling):
    unsupported: ClassVar[Unsupported] = _except(UNSUPPORTED, "return_prompt_text")

    max_tokens: int | None = Field(None, ge=0)
    fit_max_tokens: bool = False
    n: int = Field(1, ge=1, le=16384)
    best_of: int = 1
    stop: Stops = Field(default_factory=list)
    thinking_token_budget: int = Field(-1, ge=-1, lt=2**63)
    prompt_logprobs: _Alternatives | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_prompt_text: bool = False
    logprobs_by_id: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    use_beam_search: bool = False
    beam_widths: Annotated[list[_Width], FAIL_FAST] = Field(default_factory=list, max_length=64)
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
    guided_whitespace_pattern: str | None = Field(None, max_length=256)

    def _request(
        self, source: Chat | Prompts, max_tokens: int | None, alternatives: int | None
    ) -> GenerationRequest:
        if self.stream_options is not None and not self.stream:
            raise invalid("stream_options", "needs stream to be true")
        if self.stream and self.prompt_logprobs:
            raise invalid("prompt_logprobs", "must be 0 in a stream")
        if self.logprobs_by_id and (alternatives is None or self.echo):
            raise invalid("logprobs_by_id", "needs logprobs, and excludes echo")
        if self.best_of > self.n:
            raise invalid(
                "best_of", "may not be over n; use_beam_search finds the likeliest answers"
            )
        if self.beam_widths and "n" not in self.model_fields_set:
            self.n = self.beam_widths[-1]
        budget = self.thinking_token_budget
        return GenerationRequest(
            source=source,
            sampling=self,
            max_tokens=max_tokens,
            stop=self.stop,
            n=self.n,
            search=self._search(),
            output_format=self._format(),
            thinking_budget=None if budget < 0 else budget,
            alternatives=alternatives,
            prompt_alternatives=self.prompt_logprobs,
            echo=self.echo,
            fits_max_tokens=self.fit_max_tokens,
            with_prompt_text=self.return_prompt_text,
        )

    def _reply_options(self, **of_the_route: Any) -> ReplyOptions:
        usage = self.stream_options
        return ReplyOptions(
            stream=self.stream,
            include_usage=bool(usage and usage.include_usage),
            continuous_usage_stats=bool(usage and usage.continuous_usage_stats),
            return_token_ids=self.return_token_ids,
            return_tokens_as_token_ids=self.return_tokens_as_token_ids,
            return_prompt_text=self.return_prompt_text,
            logprobs_by_id=self.logprobs_by_id,
            echo=self.echo,
            prompt_alternatives=self.prompt_logprobs,
            **of_the_route,
        )

    def _search(self) -> BeamSearch | None:
        if self.use_beam_search:
            if self.n > MAX_WIDTH:
                raise invalid("n", f"is over the limit of {MAX_WIDTH} beams")
            if self.beam_widths and self.n > self.beam_widths[-1]:
                raise invalid("n", "may not be over the last of beam_widths")
            return BeamSearch(self.length_penalty, self.early_stopping, tuple(self.beam_widths))
        for field, neutral in (
            ("length_penalty", 1),
            ("early_stopping", False),
            ("beam_widths", []),
        ):
            if getattr(self, field) != neutral:
                raise invalid(field, "is supported only with use_beam_search")
        return None

    def _format(self) -> RequestedFormat:
        found = {"structured_outputs": self.structured_outputs}
        for fmt in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, field := f"guided_{fmt}")) is not None:
                try:
                    found[field] = StructuredOutputs.model_validate({fmt: value})
                except ValidationError as error:
                    raise invalid(field, error.errors()[-1]["msg"]) from None
        # Clients of guided_json often ask for JSON in this way too, which adds nothing.
        if (given := self.response_format) and not (
            given.type == "json_object" and self.guided_json
        ):
            found["response_format"] = given.as_structured()
        chosen = RequestedFormat.only_one(found)
        if chosen.wanted and chosen.wanted.whitespace_pattern is None:
            chosen.wanted.whitespace_pattern = self.guided_whitespace_pattern
        return chosen


class CompletionBody(_GenerationBody):
    prompt: PromptsField
    add_special_tokens: bool = True
    # False asks for nothing, although it equals 0.
    logprobs: Annotated[
        _Alternatives | None, BeforeValidator(lambda value: None if value is False else value)
    ] = None

    def request(self) -> GenerationRequest:
        if self.thinking_token_budget >= 0:
            raise invalid("thinking_token_budget", "needs /v1/chat/completions")
        prompts = Prompts.read("prompt", self.prompt, self.add_special_tokens)
        return self._request(prompts, self.max_tokens, self.logprobs)

    def reply(self, context: ReplyContext, made: Job) -> CompletionReply:
        options = self._reply_options(
            alternatives=self.logprobs, wants_no_output=self.max_tokens == 0
        )
        return CompletionReply(context, made, options)


def _as_document(value: Any) -> Any:
    """Templates read `text`, so one that has it under other keys gets them all there."""
    if isinstance(value, dict) and not isinstance(value.get("text"), str):
        return {"text": orjson.dumps(value).decode()}
    return {"text": value} if isinstance(value, str) else value


_Document = Annotated[dict[str, Any], BeforeValidator(_as_document)]


class ChatFields(Body):
    """What decides a chat's prompt."""

    unsupported: ClassVar[Unsupported] = _except(UNSUPPORTED, "mm_processor_kwargs")

    # They are left as sent, because the chat template decides which keys a message may have.
    messages: Annotated[list[Annotated[dict[str, Any], WithJsonSchema(_MESSAGE)]], FAIL_FAST] = (
        Field(min_length=1)
    )
    tools: Annotated[list[Tool], FAIL_FAST] = Field(default_factory=list, max_length=MAX_TOOLS)
    documents: Annotated[list[_Document], FAIL_FAST] = Field(default_factory=list, max_length=1024)
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] = Field(default_factory=dict, max_length=16)
    reasoning_effort: Hint = None
    web_search_options: dict[str, Any] | None = None

    def _chat(
        self, mode: ToolMode = "auto", chosen: list[str] | None = None, parallel_calls: bool = True
    ) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            raise invalid("continue_final_message", "excludes add_generation_prompt")
        toolbox = Toolbox()
        for tool in self.tools:
            if isinstance(tool, FunctionTool):
                toolbox.add(tool.function)
            elif isinstance(tool, CustomTool):
                toolbox.add(tool.custom.as_function(), CallShape(tool.custom.name, "custom"))
            else:
                toolbox.leave_out(tool.type)
        if self.web_search_options is not None:
            toolbox.leave_out("web_search_options")
        return Chat(
            messages=self.messages,
            **toolbox.for_chat(mode, chosen),
            parallel_tool_calls=parallel_calls,
            documents=self.documents,
            add_special_tokens=self.add_special_tokens,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=self.continue_final_message,
            reasoning_effort=self.reasoning_effort,
            template_variables=self.chat_template_kwargs,
            mm_processor_kwargs=self.mm_processor_kwargs,
        )


class ChatBody(ChatFields, _GenerationBody):
    unsupported: ClassVar[Unsupported] = _except(ChatFields.unsupported, "return_prompt_text")

    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tool_choice: ToolChoice | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    def request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        choice, names = self.tool_choice, None
        if isinstance(choice, AllowedTools):
            subset = choice.allowed_tools
            mode: ToolMode = subset.mode
            names = [name_of(tool) for tool in subset.tools if not isinstance(tool, OtherTool)]
        elif isinstance(choice, str):
            mode = cast(ToolMode, choice)
        else:
            mode, names = "named", [name_of(choice)]
        chat = self._chat(mode, names, self.parallel_tool_calls)
        return self._request(chat, self._max_tokens, self._alternatives)

    def reply(self, context: ReplyContext, made: Job) -> ChatReply:
        options = self._reply_options(
            alternatives=self._alternatives,
            wants_no_output=self._max_tokens == 0,
            include_reasoning=self.include_reasoning,
            parallel_tool_calls=self.parallel_tool_calls,
            names_a_tool=not isinstance(self.tool_choice, str | AllowedTools),
            custom_tools=frozenset(
                name_of(one) for one in self.tools if isinstance(one, CustomTool)
            ),
        )
        return ChatReply(context, made, options)

    @property
    def _max_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def _alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
