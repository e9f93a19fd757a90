"""A chat's messages and tools as the text of a prompt, and the markup to expect in its answer."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from deployments.api.card import ModelCard
from deployments.api.errors import invalid
from deployments.api.jobs.dialect import Dialect, find_dialect
from deployments.api.jobs.forms.calls import string_kinds
from deployments.api.requests.inputs import Chat
from deployments.api.requests.structures import Form
from deployments.config import Config
from postprocess.markup.formats import HERMES, REASONING_FORMATS, ReasoningFormat
from postprocess.messages import Markup, ResponseTemplate
from preprocess.chat.fitting import Conversation, fit
from preprocess.chat.messages import (
    USUAL_ROLES,
    Message,
    read_messages,
    text_of,
    with_special_tokens_escaped,
    without_images,
)
from preprocess.chat.probing import Prober, Traits, turn
from preprocess.families.family import Family
from preprocess.prompts import (
    RESERVED_TEMPLATE_VARIABLES,
    PromptEncoder,
    PromptError,
    PromptTooLong,
)
from preprocess.special_text import unescaped

# Enough of a prompt's end to hold what the template has begun of the answer.
_PREFIX_LETTERS = 256


class Rendered(NamedTuple):
    # With the special tokens that were typed in it escaped, as `special_text.py` says.
    text: str
    add_special_tokens: bool
    image_urls: list[str]
    # The text of a last message that is the assistant's.
    begun: str


class Chats:
    def __init__(
        self, config: Config, card: ModelCard, encoder: PromptEncoder, family: Family | None
    ) -> None:
        self._config = config
        self._card = card
        self._encoder = encoder
        self._family = family
        self.dialect = find_dialect(config, self._apply_template, encoder.response_template)
        prober = Prober(self._apply_template, with_tools=False)
        self._keeps_role = lru_cache(64)(prober.keeps_role)
        encoder.guard_turn_markers(_between_turns(prober))

    def render(self, chat: Chat, has_form: bool) -> Rendered:
        """`has_form` says that the answer is held to a form."""
        if reserved := RESERVED_TEMPLATE_VARIABLES & chat.template_variables.keys():
            raise invalid("chat_template_kwargs", f"may not set {min(reserved)}")
        # A message takes a token at least, and a template is slow over a great many.
        if len(chat.messages) > self._card.max_model_len:
            raise PromptTooLong(len(chat.messages))
        tower = self._card.missing_tower
        messages, urls = read_messages(chat.messages, vision=bool(self._family or tower))
        if urls and tower:
            raise PromptError(
                f"this model takes no images here: Rayloom lacks the vision tower of {tower}, "
                "and serves only its text"
            )
        if len(urls) > self._config.max_images:
            raise PromptError(f"the images are over the limit of {self._config.max_images}")
        messages = list(map(self._in_a_known_role, messages))
        if not self._config.special_tokens_in_messages:
            special_text = self._encoder.special_text
            messages = [with_special_tokens_escaped(one, special_text) for one in messages]
            chat = replace(chat, documents=special_text.escape(chat.documents))
        dialect = self._dialect_for(chat, has_form)
        text = self._render_whole(chat, dialect, messages)
        special_tokens = bool(chat.add_special_tokens)
        if self._family and chat.add_special_tokens is None:
            # As transformers' processors do, since some of their templates leave BOS out.
            special_tokens = not self._encoder.starts_with_bos(text)
        if self._family and urls:
            marker = self._family.marker
            if marker in unescaped(self._render_whole(chat, dialect, without_images(messages))):
                raise PromptError(f"text that is sent with images may not contain {marker}")
            if (places := text.count(marker)) != len(urls):
                raise PromptError(
                    f"the chat template has a place for {places} of {len(urls)} images"
                )
        last = messages[-1]["content"] if messages[-1]["role"] == "assistant" else []
        return Rendered(text, special_tokens, urls, text_of(last, "" if self._family else "\n"))

    def markup(self, chat: Chat, form: Form, rendered: Rendered) -> Markup | None:
        wanted, tools = form.wanted, chat.callable_tools
        if wanted and wanted.is_catalogue:
            if tools:
                raise invalid("tool_choice", "must be none with a choice or a catalogue")
            return None
        dialect = self._dialect_for(chat, wanted is not None)
        calls, template = dialect.calls if tools else None, None
        # It would find calls where the request has said that there are none.
        if dialect.response_template and (tools or not chat.tools):
            prefix = unescaped(rendered.text)[-_PREFIX_LETTERS - len(rendered.begun) :]
            template = ResponseTemplate(dialect.response_template, prefix, chat.tools_for_template)
        if not (calls or dialect.reasoning or template):
            return None
        by_kind = calls is not None and calls.pairs is not None
        markup = Markup(
            reasoning=dialect.reasoning,
            thinking=_thinking(dialect.reasoning, rendered),
            calls=calls,
            tools={tool.name: string_kinds(tool) if by_kind else {} for tool in tools},
            template=template,
        )
        tags = self._encoder.special_tokens_in(markup.texts)
        return replace(markup, tag_ids=frozenset(tags.values()))

    def _dialect_for(self, chat: Chat, has_form: bool) -> Dialect:
        needs_teaching = not self.dialect.calls and chat.enforces_calls(has_form)
        return self.dialect.taught() if needs_teaching else self.dialect

    def _in_a_known_role(self, message: Message) -> Message:
        role = message["role"]
        return (
            message
            if role in USUAL_ROLES or self._keeps_role(role[:64])
            else message | {"role": "user"}
        )

    def _render_whole(self, chat: Chat, dialect: Dialect, messages: list[Message]) -> str:
        traits = dialect.traits_with_tools if chat.tools else dialect.traits
        whole = Conversation(messages, chat.tools_for_template, chat.documents)
        writer = dialect.calls or HERMES
        try:
            return self._render_fitted(
                chat, fit(whole, traits, writer, dialect.explain_beside_system)
            )
        except PromptError:
            # No probe foresees all that a template refuses. Plain turns are what every one takes.
            plain = Traits(system=traits.system, system_at_any_end=traits.system_at_any_end)
            return self._render_fitted(chat, fit(whole, plain, writer))

    def _render_fitted(self, chat: Chat, fitted: Conversation) -> str:
        options: dict[str, Any] = {}
        if effort := chat.reasoning_effort:
            options = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        options |= chat.template_variables
        prompted = chat.add_generation_prompt and not chat.continue_final_message
        return self._apply_template(
            fitted.messages,
            options
            | {
                "tools": fitted.tools or None,
                "documents": fitted.documents or None,
                "add_generation_prompt": prompted,
                "continue_final_message": chat.continue_final_message,
            },
        )

    def _apply_template(self, messages: list[Message], options: dict[str, Any]) -> str:
        """A text model's template takes content as one string, and a vision model's as parts."""
        if not self._family:
            messages = [one | {"content": text_of(one["content"])} for one in messages]
        defaults = self._config.default_chat_template_kwargs
        own = {"chat_template": self._card.chat_template}
        return self._encoder.render_chat(messages, defaults | options | own)


def _between_turns(prober: Prober) -> str:
    """What the template writes to end one turn and begin another, without tags for reasoning."""
    turns = turn("user", "zq_first"), turn("assistant", "zq_answer"), turn("user", "zq_last")
    text = prober.render(*turns).partition("zq_first")[2].partition("zq_last")[0]
    for form in REASONING_FORMATS.values():
        text = text.replace(form.opener.strip(), "").replace(form.closer.strip(), "")
    return text


def _thinking(
    form: ReasoningFormat | None, rendered: Rendered
) -> Literal["possible", "begun"] | None:
    if form is None:
        return None
    # A template may open the reasoning, or turn it off by writing an empty one.
    end = rendered.text[-_PREFIX_LETTERS:].rstrip()
    left_open = form.opener in rendered.begun and form.closer not in rendered.begun
    if end.endswith(form.opener.strip()) or (
        left_open and end.endswith(rendered.begun.strip()[-16:])
    ):
        return "begun"
    return None if end.endswith(form.closer) else "possible"
