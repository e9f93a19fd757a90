"""What a client can ask for, in no protocol's terms. Each protocol reads a body into one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import WithJsonSchema

from preprocess.chat.messages import ChatImage
from preprocess.errors import invalid
from preprocess.fields import Function, RequestedFormat, Sampling

MAX_TOOLS = 1024
ToolMode = Literal["none", "auto", "required", "named"]

_TEXT, _IDS = {"type": "string"}, {"type": "array", "items": {"type": "integer", "minimum": 0}}
_PROMPT_FORMS = [_TEXT, _IDS, *({"type": "array", "items": form} for form in (_TEXT, _IDS))]
# Pydantic leaves it alone. `Prompts.read` tells its forms apart, and ids are checked as one array.
PromptsField = Annotated[Any, WithJsonSchema({"anyOf": _PROMPT_FORMS, "examples": ["Once upon"]})]
_ANY_FORMAT = RequestedFormat()


@dataclass(frozen=True, slots=True)
class Prompts:
    # Each is a text, or a list that should hold token ids.
    each: list[Any]
    add_special_tokens: bool

    @classmethod
    def read(cls, field: str, sent: Any, add_special_tokens: bool) -> Self:
        if isinstance(sent, str):
            return cls([sent], add_special_tokens)
        if isinstance(sent, list):
            if not sent or isinstance(sent[0], int):
                return cls([sent], add_special_tokens)
            if set(map(type, sent)) in ({str}, {list}):
                return cls(sent, add_special_tokens)
        raise invalid(field, "must be a string, strings, token ids, or lists of token ids")


@dataclass(frozen=True, slots=True, kw_only=True)
class Chat:
    # They are as chat templates know them. `preprocess/chat/messages.py` reads their parts.
    messages: list[dict[str, Any]]
    tools: Sequence[Function] = ()
    # Those of them that open the prompt. The messages have the definitions of the others.
    listed_tools: Sequence[Function] = ()
    # The types of the request's tools that cannot be called here.
    left_out_tools: tuple[str, ...] = ()
    tool_mode: ToolMode = "auto"
    # The names of the tools that may be called. None is all of them.
    chosen_tools: Sequence[str] | None = None
    parallel_tool_calls: bool = True
    documents: list[dict[str, Any]] = field(default_factory=list)
    # None leaves it to the model.
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # What the model cannot read becomes a note. With this, it is an error in the user's last words.
    refuses_new_media: bool = True
    reasoning_effort: str | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)
    # None until `Chats.read` has taken them out of the messages, and put those in one shape.
    images: list[ChatImage] | None = None

    def __post_init__(self) -> None:
        unknown = set(self.chosen_tools or ()) - {tool.name for tool in self.tools}
        if unknown or (self.tool_mode == "required" and not self.callable_tools):
            problem = "asks for a tool that tools does not have"
            if self.left_out_tools:
                problem += f", or for {self.left_out_tools[0]!r}, which cannot be called here"
            raise invalid("tool_choice", problem)

    @property
    def wants_reasoning(self) -> bool | None:
        """None leaves it to the template."""
        by_effort = self.reasoning_effort != "none" if self.reasoning_effort else None
        return self.template_variables.get("enable_thinking", by_effort)

    @property
    def callable_tools(self) -> list[Function]:
        if self.tool_mode == "none" or not self.tools:
            return []
        by_name = {tool.name: tool for tool in self.tools}
        names = by_name if self.chosen_tools is None else dict.fromkeys(self.chosen_tools)
        return [by_name[name] for name in names]

    def enforces_calls(self, has_format: bool) -> bool:
        """Whether a grammar holds its calls, and the model cannot write them as it likes."""
        tools = self.callable_tools
        must_call = self.tool_mode != "auto" or has_format
        return bool(tools) and (must_call or any(tool.strict for tool in tools))


class BeamSearch(NamedTuple):
    length_penalty: float
    early_stopping: bool | Literal["never"]
    # For each level, if not `n` at all of them.
    widths: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    source: Chat | Prompts
    sampling: Sampling
    max_tokens: int | None = None
    # With this, the limit always shrinks to the room there is, and by default is all of that.
    fits_max_tokens: bool = False
    with_prompt_text: bool = False
    stop: Sequence[str] = ()
    # The samples of each prompt, or the beams.
    n: int = 1
    search: BeamSearch | None = None
    output_format: RequestedFormat = _ANY_FORMAT
    thinking_budget: int | None = None
    # How many to give with the logprob of each output token, and of each prompt token. -1 is all,
    # and None asks for no logprobs.
    alternatives: int | None = None
    prompt_alternatives: int | None = None
    # Whether the reply starts with the prompt.
    echo: bool = False
    # Whether the reply must know which tokens are reasoning, and which are text.
    delta_per_token: bool = False

    @property
    def chat(self) -> Chat | None:
        return self.source if isinstance(self.source, Chat) else None

    @property
    def least_output(self) -> int:
        """A default limit shrinks to the room there is. So does a chat's, as agents set it high."""
        settings = self.sampling
        # In these cases the client counts on that many tokens.
        is_firm = (not self.chat or settings.ignore_eos) and not self.fits_max_tokens
        is_firm |= settings.truncate_prompt_tokens == -1
        return (is_firm and self.max_tokens) or max(settings.min_tokens, 1)

    @property
    def echoes_logprobs(self) -> bool:
        return self.echo and self.alternatives is not None and self.chat is None

    def settle(self, defaults: dict[str, Any]) -> None:
        """Fill in the model's own defaults, and check the settings against each other."""
        sampling = self.sampling
        for name in defaults.keys() - sampling.model_fields_set:
            # A search is scored by the model alone, and by what the request itself asks for.
            if not self.search or name == "skip_special_tokens":
                setattr(sampling, name, defaults[name])
        if self.max_tokens == 0 and not (self.echo and not sampling.min_tokens):
            raise invalid("max_tokens", "may be 0 only with echo, and without min_tokens")
        if sampling.truncate_prompt_tokens == 0:
            raise invalid("truncate_prompt_tokens", "must be -1, or at least 1")
        if self.search and (self.prompt_alternatives is not None or self.echoes_logprobs):
            field = "echo" if self.echoes_logprobs else "prompt_logprobs"
            raise invalid(field, "cannot score the prompt of a beam search")
        if sampling.temperature == 0 and self.n > 1 and not self.search:
            raise invalid("n", "must be 1 when temperature is 0, as all choices would be equal")


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbeddingRequest:
    """For a vector of each input. That of a classifier has a logit for each label."""

    task: Literal["embed", "classify"] = "embed"
    source: Prompts
    dimensions: int | None = None
    # A longer input is cut to so many tokens, on this side. -1 is the context.
    truncate_to: int | None
    truncation_side: Literal["left", "right"]
    priority: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoreRequest:
    task: Literal["score"] = "score"
    # There is one for all the documents, or one for each.
    queries: list[str]
    documents: list[str]
    instruction: str | None
    # Each text is cut to so many tokens, unless that is 0. Then the pair is cut as an input is.
    max_query_tokens: int
    max_document_tokens: int
    truncate_to: int | None
    keeps_start: bool
    priority: int


@dataclass(frozen=True, slots=True)
class TokenizeRequest:
    # One chat, or one text.
    source: Chat | Prompts
    # Whether the output would be held to a format, which can change how a chat's tools are shown.
    has_format: bool = False
    with_spellings: bool = False


@dataclass(frozen=True, slots=True)
class DetokenizeRequest:
    token_ids: list[int]


Request = GenerationRequest | EmbeddingRequest | ScoreRequest | TokenizeRequest | DetokenizeRequest


class Tokens(NamedTuple):
    """The answer to a `TokenizeRequest`."""

    token_ids: list[int]
    spellings: list[str] | None
    max_model_len: int
