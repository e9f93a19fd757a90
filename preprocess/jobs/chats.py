"""A chat's messages and tools as the text of a prompt, and the markup to expect in its answer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

from postprocess.markup.formats import HERMES, REASONING_FORMATS, ReasoningFormat
from postprocess.messages import Markup, ResponseTemplate
from preprocess.card import ModelCard
from preprocess.chat.dialect import ChatTemplate, Dialect
from preprocess.chat.fitting import Conversation, fit, render_whole
from preprocess.chat.messages import (
    USUAL_ROLES,
    ChatImage,
    Message,
    read_messages,
    text_of,
    with_commentary,
    with_mentions_hidden,
    with_special_tokens_escaped,
    without_images,
)
from preprocess.chat.parts import Unreadable
from preprocess.chat.probing import Prober, TemplateTraits, turn
from preprocess.config import PreprocessConfig
from preprocess.errors import invalid
from preprocess.families.family import OptionError, Options, Size, VisionFamily
from preprocess.fields import Function, RequestedFormat
from preprocess.output_formats.calls import string_kinds
from preprocess.prompts import (
    RESERVED_TEMPLATE_VARIABLES,
    PromptEncoder,
    PromptError,
    PromptTooLong,
)
from preprocess.requests import Chat
from preprocess.special_text import unescaped

# Enough of a prompt's end to hold what the template has begun of the answer.
_PREFIX_LETTERS = 256
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max", "ultra")
# A template that writes any word as the effort is gpt-oss's, whose model knows these.
_USUAL_EFFORTS = ("low", "medium", "high")


class Rendered(NamedTuple):
    # The special tokens that were typed in it are escaped, as `special_text.py` says.
    text: str
    add_special_tokens: bool
    images: list[ChatImage]
    # The text of a last message that is the assistant's.
    begun: str


class Chats:
    def __init__(
        self,
        config: PreprocessConfig,
        card: ModelCard,
        encoder: PromptEncoder,
        family: VisionFamily | None,
    ) -> None:
        self._config = config
        self._card = card
        self._encoder = encoder
        self._family = family
        self._template = ChatTemplate(config, encoder, card.chat_template, bool(family))
        self._dialect = card.dialect
        self._prober = Prober(self._template.render, with_tools=False)
        self._keeps_role = lru_cache(64)(self._prober.keeps_role)
        self._known_effort = lru_cache(64)(self._nearest_effort)
        self._turn_markers, tags = _turn_markers_and_tags(self._dialect, encoder)
        encoder.guard_turn_markers(self._turn_markers)
        ends = {*self._turn_markers, *encoder.spell(list(card.eos_token_ids))}
        # The special tokens that a reply can show, by whether it skips them.
        self._in_replies = {True: tags - ends, False: encoder.special_text.spellings - ends}

    def read(self, chat: Chat) -> Chat:
        """Puts its messages in one shape, and finds the images that the model is to see."""
        if chat.images is not None:
            return chat
        if reserved := RESERVED_TEMPLATE_VARIABLES & chat.template_variables.keys():
            raise invalid("chat_template_kwargs", f"may not set {min(reserved)}")
        if chat.mm_processor_kwargs:
            self.image_options(chat)  # A mistake in them is refused before any image is fetched.
        # A message takes a token at least, and a template is slow over a great many.
        if len(chat.messages) > self._card.max_model_len:
            raise PromptTooLong(len(chat.messages))
        messages, images = read_messages(chat.messages, chat.refuses_new_media)
        if images:
            messages, images = _showing_only(self._images_to_show(images), messages, images)
        return replace(chat, messages=messages, images=images)

    def image_options(self, chat: Chat) -> Options:
        if not self._family:
            raise invalid("mm_processor_kwargs", "is not supported, as this model takes no images")
        try:
            return self._family.request_options(chat.mm_processor_kwargs)
        except OptionError as error:
            raise invalid("mm_processor_kwargs", str(error)) from None

    def render(
        self, chat: Chat, has_format: bool, skips_special_tokens: bool, sizes: Sequence[Size | None]
    ) -> Rendered:
        """Takes a chat that has been `read`. An image whose size is None becomes a note."""
        messages, images = chat.messages, chat.images or []
        if not all(sizes):
            opened = [at for at, size in enumerate(sizes) if size]
            messages, images = _showing_only(opened, messages, images)
        messages = list(map(self._in_a_known_role, messages))
        last = messages[-1]["content"] if messages[-1]["role"] == "assistant" else []
        tools, documents = _for_template(chat.listed_tools), chat.documents
        options = self._options_of(chat)
        if not self._config.special_tokens_in_messages:
            special_text, kept = self._encoder.special_text, self._in_replies[skips_special_tokens]
            messages = [with_special_tokens_escaped(one, special_text, kept) for one in messages]
            tools, documents, options = special_text.escape([tools, documents, options])
        dialect = self._dialect_for(chat, has_format)
        whole = Conversation(messages, tools, documents)
        text = self._render_whole(whole, dialect, options)
        special_tokens = bool(chat.add_special_tokens)
        if self._family and chat.add_special_tokens is None:
            # transformers' processors do the same, since some of their templates leave BOS out.
            special_tokens = not self._encoder.starts_with_bos(text)
        if self._family and images:
            marker = self._family.marker
            only_text = whole._replace(messages=without_images(messages, range(len(images)), ""))
            if marker in unescaped(self._render_whole(only_text, dialect, options)):
                raise PromptError(f"text that is sent with images may not contain {marker}")
            if (places := text.count(marker)) != len(images):
                raise PromptError(
                    f"the chat template has a place for {places} of {len(images)} images"
                )
        begun = text_of(last, "" if self._family else "\n")
        return Rendered(text, special_tokens, images, begun)

    def markup(self, chat: Chat, fmt: RequestedFormat, rendered: Rendered) -> Markup | None:
        wanted, tools = fmt.wanted, chat.callable_tools
        if wanted and wanted.is_catalogue:
            if tools:
                raise invalid("tool_choice", "must be none with a choice or a catalogue")
            return None
        dialect = self._dialect_for(chat, wanted is not None)
        calls, template = dialect.calls if tools else None, None
        # It would find calls where the request has said that there are none.
        if dialect.response_template and (tools or not chat.tools):
            prefix = unescaped(rendered.text)[-_PREFIX_LETTERS - len(rendered.begun) :]
            template = ResponseTemplate(
                dialect.response_template, prefix, _for_template(chat.tools)
            )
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

    def _images_to_show(self, images: list[ChatImage]) -> list[int]:
        """Gives their numbers. A note stands for each of the others."""
        if not self._family:
            if any(image.is_new for image in images):
                cause = f" here: {why}" if (why := self._card.why_text_only) else ""
                raise PromptError(f"this model takes no images{cause}")
            return []
        from_tools = [at for at, image in enumerate(images) if image.is_from_tool]
        if (excess := len(images) - self._config.max_images) > len(from_tools):
            raise PromptError(f"the images are over the limit of {self._config.max_images}")
        return sorted(set(range(len(images))).difference(from_tools[: max(excess, 0)]))

    def _options_of(self, chat: Chat) -> dict[str, Any]:
        """The template's variables, and the arguments of `apply_chat_template`."""
        options: dict[str, Any] = {}
        if effort := chat.reasoning_effort and self._known_effort(chat.reasoning_effort):
            options["reasoning_effort"] = effort
        if chat.wants_reasoning is not None:
            # The second is DeepSeek's and Granite's name for the switch.
            options |= dict.fromkeys(("enable_thinking", "thinking"), chat.wants_reasoning)
        options["add_generation_prompt"] = (
            chat.add_generation_prompt and not chat.continue_final_message
        )
        options["continue_final_message"] = chat.continue_final_message
        return options | chat.template_variables

    def _nearest_effort(self, wanted: str) -> str | None:
        """Chooses among those that the template takes. The higher one wins a tie."""

        def prompt(effort: str) -> str:
            switch = {"enable_thinking": True, "thinking": True}
            return self._prober.render(turn("user", "Hi"), reasoning_effort=effort, **switch)

        candidates = [wanted]
        if wanted in (*_EFFORTS, "none"):
            rank = _EFFORTS.index(wanted) if wanted in _EFFORTS else 0
            candidates += sorted(
                _EFFORTS, key=lambda one: (abs(at := _EFFORTS.index(one) - rank), -at)
            )
        if "zq_effort" in prompt("zq_effort"):
            candidates = [one for one in candidates if one in _USUAL_EFFORTS]
        return next(filter(prompt, candidates), None)

    def _dialect_for(self, chat: Chat, has_format: bool) -> Dialect:
        needs_teaching = not self._dialect.calls and chat.enforces_calls(has_format)
        return self._dialect.taught() if needs_teaching else self._dialect

    def _in_a_known_role(self, message: Message) -> Message:
        role = message["role"]
        is_known = role in USUAL_ROLES or self._keeps_role(role[:64])
        return message if is_known else message | {"role": "user"}

    def _render_whole(self, whole: Conversation, dialect: Dialect, options: dict[str, Any]) -> str:
        traits = dialect.traits_with_tools if whole.tools else dialect.traits
        writer = dialect.calls or HERMES
        guarded = () if self._config.special_tokens_in_messages else self._turn_markers

        def render(fitted: Conversation) -> str:
            if dialect.cuts_at_closer and (fmt := dialect.reasoning):
                hide = partial(with_mentions_hidden, opener=fmt.opener, closer=fmt.closer)
                fitted = fitted._replace(messages=list(map(hide, fitted.messages)))
            return render_whole(apply, fitted, self._encoder.special_text, guarded)

        def apply(fitted: Conversation) -> str:
            lists = {"tools": fitted.tools or None, "documents": fitted.documents or None}
            text = self._template.render(fitted.messages, options | lists)
            return with_commentary(text) if traits.commentary else text

        try:
            return render(fit(whole, traits, writer, dialect.explain_beside_system))
        except PromptError:
            # No probe foresees all that a template refuses. Plain turns are what every one takes.
            plain = TemplateTraits(system=traits.system, system_at_any_end=traits.system_at_any_end)
            return render(fit(whole, plain, writer))


def _showing_only(
    numbers: list[int], messages: list[Message], images: list[ChatImage]
) -> tuple[list[Message], list[ChatImage]]:
    left_out, note = set(range(len(images))).difference(numbers), str(Unreadable("an image"))
    return without_images(messages, left_out, note), [images[at] for at in numbers]


def _for_template(tools: Sequence[Function]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": tool.definition} for tool in tools]


def _turn_markers_and_tags(dialect: Dialect, encoder: PromptEncoder) -> tuple[set[str], set[str]]:
    """The added tokens that only the template may write, and those of the model's own markup."""
    template = dialect.response_template and ResponseTemplate(dialect.response_template, "", [])
    markup = Markup(reasoning=dialect.reasoning, calls=dialect.calls, template=template or None)
    tags = encoder.added_tokens_in("\0".join(markup.texts))
    # Templates write tags for reasoning between turns too. Harmony's are themselves turn markers.
    formats = (dialect.reasoning, *REASONING_FORMATS.values())
    pairs = (fmt.opener + fmt.closer for fmt in formats if fmt and not fmt.gap)
    thinking = encoder.added_tokens_in("".join(pairs))
    # The tags of results stand inside a user's turn, where some agents write them themselves.
    inside = tags | encoder.added_tokens_in("<tool_response></tool_response>")
    around_calls = encoder.added_tokens_in(dialect.call_frames) - inside
    return (encoder.added_tokens_in(dialect.turn_frames) | around_calls) - thinking, tags


def _thinking(
    fmt: ReasoningFormat | None, rendered: Rendered
) -> Literal["possible", "begun"] | None:
    if fmt is None:
        return None
    # A template may open the reasoning, or turn it off by writing an empty one.
    end = unescaped(rendered.text[-2 * _PREFIX_LETTERS :]).rstrip()
    left_open = fmt.opener in rendered.begun and fmt.closer not in rendered.begun
    if end.endswith(fmt.opener.strip()) or (
        left_open and end.endswith(rendered.begun.strip()[-16:])
    ):
        return "begun"
    return None if end.endswith(fmt.closer) else "possible"
