"""The bodies of /v1/responses, and of the route that counts one's tokens."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from deployments.api.errors import invalid
from deployments.api.protocols.body import UNSUPPORTED_WITH_ONE_ANSWER, Body, text_or_list
from deployments.api.protocols.responses.items import Item, as_messages
from deployments.api.protocols.responses.replies import ResponseReply
from deployments.api.replies.reply import Heading
from deployments.api.requests.fields import FAIL_FAST, Fields
from deployments.api.requests.inputs import MAX_TOOLS, Chat, Function, ToolMode, ToolName
from deployments.api.requests.kinds import GenerationRequest, TokenizeRequest, Tokens
from deployments.api.requests.sampling import Sampling, Stops
from deployments.api.requests.structures import Form, StructuredOutputs, any_json_object, json_of
from deployments.transport.job import Job

_Input: Any = text_or_list(Item, lambda text: {"role": "user", "content": text})
_STATEFUL = "previous_response_id", "conversation", "prompt"


def _only_functions(tool: Any) -> Any:
    if isinstance(tool, dict) and (kind := tool.get("type")) != "function":
        raise ValueError(f"a tool of type {kind!r:.60} is not supported; only functions are")
    return tool


class FunctionTool(Function):
    type: Literal["function"]


class NamedFunction(Fields):
    type: Literal["function"]
    name: ToolName


class AllowedFunctions(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedFunction], FAIL_FAST] = Field(max_length=MAX_TOOLS)


class PlainText(Fields):
    type: Literal["text", "json_object"] = "text"


class TextOfSchema(Fields):
    type: Literal["json_schema"]
    name: str = "response"
    json_schema: dict[str, Any] = Field(alias="schema")
    description: str | None = None
    strict: bool | None = None


class TextOptions(Fields):
    format: Annotated[PlainText | TextOfSchema, Field(discriminator="type")] = PlainText()
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Fields):
    effort: str | None = Field(default=None, max_length=32)


class _PromptFields(Body):
    """What decides a response's prompt."""

    unsupported = UNSUPPORTED_WITH_ONE_ANSWER | {
        "background": (False,),
        "context_management": ([],),
        "truncation": ("disabled",),
    }

    input: _Input = Field(min_length=1)
    instructions: str | None = None
    tools: Annotated[list[Annotated[FunctionTool, BeforeValidator(_only_functions)]], FAIL_FAST] = (
        Field(default_factory=list, max_length=MAX_TOOLS)
    )
    tool_choice: (
        Annotated[NamedFunction | AllowedFunctions, Field(discriminator="type")]
        | Literal["none", "auto", "required"]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    structured_outputs: StructuredOutputs | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Any:
        for name in filter(fields.get, _STATEFUL):
            raise invalid(name, "is not supported, as nothing is stored. Send all items in input")
        return super().parse(fields)

    def _chat(self) -> Chat:
        choice, names = self.tool_choice, None
        mode: ToolMode
        if isinstance(choice, AllowedFunctions):
            mode, names = choice.mode, [tool.name for tool in choice.tools]
        elif isinstance(choice, NamedFunction):
            mode, names = "named", [choice.name]
        else:
            mode = choice
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := [*system, *as_messages(self.input)]):
            raise invalid("input", "has nothing for the model to read")
        return Chat(
            messages=messages,
            tools=self.tools,
            tool_mode=mode,
            chosen_tools=names,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            template_variables=self.chat_template_kwargs,
        )

    def _form(self) -> Form:
        given = self.text.format
        wanted: StructuredOutputs | None
        if isinstance(given, TextOfSchema):
            wanted = json_of(given.json_schema, given.strict is not False)
        else:
            wanted = any_json_object() if given.type == "json_object" else None
        return Form.only_one({"text": wanted, "structured_outputs": self.structured_outputs})


class ResponseBody(_PromptFields, Sampling):
    max_output_tokens: int | None = Field(None, ge=1, lt=2**63)
    stop: Stops = Field(default_factory=list)
    include: Annotated[list[str], FAIL_FAST] = Field(default_factory=list)
    top_logprobs: int = Field(0, ge=0, lt=2**31)
    metadata: Annotated[dict[str, str], FAIL_FAST] = Field(default_factory=dict)
    stream: bool = False

    def request(self) -> GenerationRequest:
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return GenerationRequest(
            source=self._chat(),
            sampling=self,
            max_tokens=self.max_output_tokens,
            stop=self.stop,
            form=self._form(),
            alternatives=self.top_logprobs if has_logprobs else None,
            delta_per_token=True,
        )

    def reply(self, heading: Heading, made: Job) -> ResponseReply:
        repeated = {
            *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
            *("temperature", "text", "tool_choice", "tools", "top_logprobs", "top_p"),
        }
        settings = self.model_dump(include=repeated, by_alias=True)
        return ResponseReply(heading, made, self.stream, self.parallel_tool_calls, settings)


class InputTokensBody(_PromptFields):
    def request(self) -> TokenizeRequest:
        return TokenizeRequest(self._chat(), has_form=self._form().wanted is not None)

    def reply(self, heading: Heading, made: Tokens) -> dict[str, Any]:
        return {"object": "response.input_tokens", "input_tokens": len(made.token_ids)}
