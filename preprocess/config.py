"""The config keys that decide how a request becomes a job."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class CatalogueFile(BaseModel):
    """An entry of `catalogues`. `docs/catalogues.md` describes its fields."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    path: str = Field(min_length=1)
    id_column: str | None = None
    item_columns: tuple[str, ...] = ()
    subset_column: str | None = None
    add_eos: bool | None = None
    normalize: bool = False
    updatable: bool = False


class RequestLimits(BaseModel):
    max_prompts: int = Field(1024, ge=1, description="Prompts in one request.")
    max_embedding_inputs: int = Field(2048, ge=1, description="Inputs in one embedding request.")
    auto_truncate: bool = Field(
        False, description="Cut an embedding input that is over the context, and do not refuse it."
    )
    max_choices: int = Field(16384, ge=1, description="Prompts times n in one request.")
    max_search_tokens: int = Field(
        2**18, ge=1, description="A beam search's width times max_tokens times (1 + logprobs)."
    )
    max_logprobs: int = Field(20, ge=0, description="Alternatives with each scored token.")
    max_prompt_logprobs: int = Field(
        2**20, ge=1, description="A request's scored prompt tokens times n times (1 + logprobs)."
    )
    max_catalogue_items: int = Field(2**18, ge=1, description="Items in a choice.")
    max_grammar_bytes: int = Field(2**20, ge=1, description="A request's schemas or grammar.")
    max_images: int = Field(64, ge=0, description="Images in one request.")
    max_image_pixels: int = Field(50_000_000, ge=1, description="Pixels in one image.")
    max_request_pixels: int = Field(200_000_000, ge=1, description="Pixels in one request.")


class PreprocessConfig(RequestLimits):
    default_chat_template_kwargs: dict[str, Any] = Field(
        {}, description="Variables for the chat template, which a request's own override."
    )
    mm_processor_kwargs: dict[str, Any] = Field(
        {}, description="How large an image may get, as with min_pixels and max_pixels."
    )
    language_model_only: bool = Field(
        False, description="Serve a vision model for its text alone, and load no vision tower."
    )
    tool_call_parser: str = Field(
        "auto", description="How the model writes tool calls. auto tries its chat template."
    )
    enable_auto_tool_choice: bool = Field(
        True, description="Let the model choose whether to call a tool."
    )
    reasoning_parser: str = Field(
        "auto", description="How the model marks its reasoning. auto tries its chat template."
    )
    special_tokens_in_messages: bool = Field(
        False, description="Let any text in a chat spell special tokens."
    )
