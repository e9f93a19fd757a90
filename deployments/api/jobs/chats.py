"""A chat's messages and tools as the text of a prompt, and the markup to expect in its answer."""

import re
from typing import Literal, NamedTuple

from deployments.api.errors import invalid
from deployments.api.schema import Chat, ChatRequest
from deployments.config import Config
from postprocess.markup import calls, reasoning
from postprocess.messages import CallFormat, Markup
from preprocess.families.family import Family
from preprocess.messages import Message, for_template, without_images
from preprocess.prompts import (
    RESERVED_TEMPLATE_VARIABLES,
    PromptEncoder,
    PromptError,
    PromptTooLong,
)
from preprocess.tools import as_plain_messages, with_parsed_calls


class Rendered(NamedTuple):
    text: str
    add_special_tokens: bool
    image_urls: list[str]
    # The text of a last message that is the assistant's.
    begun: str


class Chats:
    def __init__(
        self, config: Config, encoder: PromptEncoder, family: Family | None, context: int
    ) -> None:
        self._config = config
        self._encoder = encoder
        self._family = family
        self._context = context
        template = encoder.template_source
        self._knows_tools = bool(re.search(r"\btools\b", template))
        self._knows_developers = "developer" in template
        parser = config.reasoning_parser
        self._thinks = reasoning.CLOSER in template if parser == "auto" else parser != "none"
        self._call_format = self._find_call_format(template)

    def render(self, chat: Chat) -> Rendered:
        if reserved := RESERVED_TEMPLATE_VARIABLES & chat.chat_template_kwargs.keys():
            raise invalid("chat_template_kwargs", f"may not set {min(reserved)}")
        # A message takes a token at least, and a template is slow over a great many.
        if len(chat.messages) > self._context:
            raise PromptTooLong(len(chat.messages))
        messages, urls = for_template(self._in_its_terms(chat), vision=self._family is not None)
        if len(urls) > self._config.max_images:
            raise PromptError(f"the images are over the limit of {self._config.max_images}")
        text, special_tokens = self._apply_template(chat, messages), chat.add_special_tokens
        if self._family and "add_special_tokens" not in chat.model_fields_set:
            # As transformers' processors do, since some of their templates leave BOS out.
            special_tokens = not self._encoder.starts_with_bos(text)
        if self._family and urls:
            marker = self._family.marker
            if marker in self._apply_template(chat, without_images(messages)):
                raise PromptError(f"text that is sent with images may not contain {marker}")
            if (places := text.count(marker)) != len(urls):
                raise PromptError(
                    f"the chat template has a place for {places} of {len(urls)} images"
                )
        last = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
        begun = last if isinstance(last, str) else "".join(part.get("text", "") for part in last)
        return Rendered(text, special_tokens, urls, begun)

    def markup(self, request: ChatRequest, prompt: str) -> Markup | None:
        wanted = request.structure[1]
        if wanted and wanted.choice:
            if request.callable_tools:
                raise invalid("tool_choice", "must be none with structured_outputs.choice")
            return None
        thinking: Literal["possible", "begun"] | None = None
        # A template may open the block, or turn thinking off by writing an empty one.
        if self._thinks and not (end := prompt[-64:].rstrip()).endswith(reasoning.CLOSER):
            thinking = "begun" if end.endswith(reasoning.OPENER) else "possible"
        if not (tools := request.callable_tools):
            return Markup(thinking) if thinking else None
        if self._call_format is None and request.tool_choice == "auto":
            problem = "auto needs a model that writes Hermes or Llama 3 calls; try required"
            raise invalid("tool_choice", problem)
        names = frozenset(tool.name for tool in tools)
        return Markup(thinking, self._call_format or "hermes", names)

    def hides(self, markup: Markup | None) -> bool:
        """Whether skipping special tokens would skip tags that the pool must see."""
        tags = [reasoning.CLOSER] if markup and markup.thinking else []
        tags += [calls.OPENER] if markup and markup.calls == "hermes" else []
        return any(map(self._encoder.is_special, tags))

    def _find_call_format(self, template: str) -> CallFormat | None:
        if (parser := self._config.tool_call_parser) != "auto":
            return parser
        if not self._knows_tools or (calls.OPENER in template and "<function=" not in template):
            return "hermes"
        return "llama3_json" if "ipython" in template else None

    def _in_its_terms(self, chat: Chat) -> list[Message]:
        messages = list(map(with_parsed_calls, chat.messages))
        if not self._knows_tools:
            messages = as_plain_messages(messages, chat.tools_for_template)
        if self._knows_developers:
            return messages
        return [
            one | {"role": "system"} if one.get("role") == "developer" else one for one in messages
        ]

    def _apply_template(self, chat: Chat, messages: list[Message]) -> str:
        variables = chat.chat_template_kwargs.copy()
        if chat.tools and self._knows_tools:
            variables["tools"] = chat.tools_for_template
        if chat.reasoning_effort:
            effort = chat.reasoning_effort
            variables = {
                "reasoning_effort": effort,
                "enable_thinking": effort != "none",
            } | variables
        prompted = chat.add_generation_prompt is not False and not chat.continue_final_message
        return self._encoder.render_chat(messages, prompted, chat.continue_final_message, variables)
