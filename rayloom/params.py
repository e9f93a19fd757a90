"""What a call asks for, under vLLM's names. The app checks the values, and has their defaults."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


Prompt = str | list[int] | TextPrompt | TokensPrompt
Conversation = list[dict[str, Any]]


class RequestOutputKind(Enum):
    """What each output of a stream has: all so far, only what is new, or all at the end."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(slots=True, kw_only=True)
class StructuredOutputsParams:
    """docs/structured-output.md and docs/catalogues.md describe these."""

    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | list[list[int]] | None = None
    grammar: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    catalogue: str | None = None
    exclude: list[Any] | None = None
    subset: str | int | None = None
    normalize: bool | None = None
    whitespace_pattern: str | None = None
    disable_additional_properties: bool | None = None
    strict: bool | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    """A field that is None has the model's default, as in a request that leaves it out."""

    n: int | None = None
    # As in vLLM, None lets an answer fill the context.
    max_tokens: int | None = 16
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    # The client applies these two itself.
    detokenize: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE


@dataclass(slots=True)
class BeamSearchParams:
    """docs/beam-search.md describes these."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool | None = None
    temperature: float | None = None
    length_penalty: float | None = None
    include_stop_str_in_output: bool | None = None
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool | None = None
    early_stopping: bool | str | None = None
    beam_widths: list[int] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None


@dataclass(slots=True, kw_only=True)
class PoolingParams:
    # This one is for `embed`, and the next for `score` and `classify`.
    dimensions: int | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class LoRARequest:
    """Without a path, it names an adapter that the app serves already."""

    lora_name: str
    # vLLM tells adapters apart by this number. Rayloom goes by their files.
    lora_int_id: int = 0
    lora_path: str = ""
