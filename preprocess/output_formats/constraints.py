"""What a request says of its output format, as a `Constraint` for the engine."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

import numpy as np
import orjson

from engine.messages import Constraint, ThinkingBudget, TokenIds
from postprocess.messages import Markup
from preprocess.card import ModelCard
from preprocess.catalogues.catalogue import Catalogue
from preprocess.catalogues.rows import Batch, CatalogueError
from preprocess.config import PreprocessConfig
from preprocess.errors import invalid
from preprocess.fields import StructuredOutputs
from preprocess.job import WantedItems
from preprocess.output_formats.calls import CallGrammar, StrictToolError
from preprocess.output_formats.grammars import GrammarError, GrammarWriter
from preprocess.prompts import PromptEncoder
from preprocess.requests import Chat, GenerationRequest


class ConstraintBuilder:
    def __init__(
        self,
        config: PreprocessConfig,
        card: ModelCard,
        encoder: PromptEncoder,
        before_slow_work: Callable[[str], None],
    ) -> None:
        self._before_slow_work = before_slow_work
        self._config = config
        self._card = card
        self._encoder = encoder
        self._catalogue = lru_cache(8)(self._compile_catalogue)
        self.speller = encoder.speller(card.eos_token_ids)

    def choice_of(self, request: GenerationRequest) -> Catalogue | None:
        """The catalogue that the request itself has sent, if it has."""
        field, wanted = request.output_format
        if not (wanted and wanted.choice):
            return None
        self._before_slow_work(field)
        if len(wanted.choice) > (limit := self._config.max_catalogue_items):
            raise invalid(field, f"choice is over the limit of {limit} items")
        try:
            return self._catalogue(orjson.dumps(wanted.choice))
        except CatalogueError as error:
            raise invalid(field, f"choice {error}") from None

    def wanted_items(self, request: GenerationRequest, prompt: TokenIds) -> WantedItems | None:
        field, wanted = request.output_format
        if not (wanted and wanted.is_catalogue):
            return None
        named = self._card.catalogues.get(wanted.catalogue or "")
        if wanted.catalogue is not None and named is None:
            raise invalid(field, f"this server has no catalogue {wanted.catalogue!r}")
        if wanted.normalize and not request.search:
            raise invalid(field, "normalize is supported only with use_beam_search")
        by_default = named is not None and named.file.normalize
        # An item has only its own tokens, in which a word is spelt with or without a space.
        words = [space + word for word in _bad_words(request) for space in ("", " ")]
        barred = [*self.speller.codes(words), *([one] for one in request.sampling.stop_token_ids)]
        return WantedItems(
            field=field,
            name=wanted.catalogue,
            subset=None if wanted.subset is None else str(wanted.subset),
            exclude=wanted.exclude,
            barred=[word for word in barred if word and min(word) >= 0],
            normalize=by_default if wanted.normalize is None else wanted.normalize,
            ending=self._ending(request, prompt) if self._card.eos_token_ids else None,
        )

    def of(self, request: GenerationRequest, markup: Markup, prompt: TokenIds) -> Constraint | None:
        """A request with a catalogue gets its constraint from `with_catalogue`."""
        field, wanted = request.output_format
        items = wanted is not None and wanted.is_catalogue
        try:
            grammar = None if items else self._grammar(request, markup)
        except GrammarError as error:
            blamed = field if wanted and not isinstance(error, StrictToolError) else "tools"
            raise invalid(blamed, str(error)) from None
        bad_words = tuple(word.encode() for word in _bad_words(request))
        budget = self._budget(request, markup)
        if not (grammar or items):
            constraint = Constraint(bad_words=bad_words, thinking_budget=budget)
            return constraint if bad_words or budget else None
        for name in ("ignore_eos", "min_tokens", "allowed_token_ids"):
            if getattr(request.sampling, name):
                raise invalid(name, "excludes structured output and enforced tool calls")
        if items:
            return None
        ending = self._ending(request, prompt)
        return Constraint(
            grammar=grammar, ending=ending, bad_words=bad_words, thinking_budget=budget
        )

    def _grammar(self, request: GenerationRequest, markup: Markup) -> str | None:
        (field, wanted), limit = request.output_format, self._config.max_grammar_bytes
        if wanted and len(orjson.dumps(wanted.json_schema)) > limit:
            raise GrammarError(f"is over the limit of {limit} bytes")
        if wanted:
            self._before_slow_work(field)
        chat = request.chat
        if not (chat and markup.calls and chat.enforces_calls(wanted is not None)):
            return self._write(None, wanted, markup) if wanted else None
        if not wanted:
            self._before_slow_work("tools")
        sizes = [(tool.strict, len(orjson.dumps(tool.parameters))) for tool in chat.callable_tools]
        if sum(size for strict, size in sizes if strict) > limit:
            raise GrammarError(f"is over the limit of {limit} bytes")
        if sum(size for _, size in sizes) <= limit:
            with suppress(GrammarError):
                return self._write(chat, wanted, markup)
        # Tools that are not strict may be too much together, though each can be enforced.
        return self._write(chat, wanted, markup, only_strict=True)

    def _write(
        self,
        calling: Chat | None,
        wanted: StructuredOutputs | None,
        markup: Markup,
        only_strict: bool = False,
    ) -> str:
        special_tokens = self._encoder.special_tokens_in(markup.texts)
        writer = GrammarWriter(self._config.max_grammar_bytes, special_tokens)
        opener = markup.reasoning.answer_opener if markup.reasoning else ""
        answer = f"{writer.literal(opener)} {writer.structured(wanted)}" if wanted else ""
        if calling and markup.calls:
            grammar = CallGrammar(writer, markup.calls, calling.callable_tools, only_strict)
            calls = grammar.calls(
                several=calling.parallel_tool_calls and calling.tool_mode != "named"
            )
            if calling.tool_mode != "auto":
                answer = calls
            else:
                answer = f"{calls} | {answer}" if wanted else grammar.prose_or_calls(opener)
        if markup.reasoning and markup.thinking:
            answer = writer.after_thinking(markup.reasoning, markup.thinking == "begun", answer)
        return writer.finish(answer)

    def _compile_catalogue(self, items_as_json: bytes) -> Catalogue:
        rows = self.speller.rows(Batch(orjson.loads(items_as_json)))
        return Catalogue.compile([rows], self.speller.eos)

    def _budget(self, request: GenerationRequest, markup: Markup) -> ThinkingBudget | None:
        tokens, fmt = request.thinking_budget, markup.reasoning
        if request.chat and request.chat.wants_reasoning is False:
            tokens = 0  # This is for a template that has no switch.
        if tokens is None or not (fmt and markup.thinking):
            return None
        return ThinkingBudget(
            tokens=tokens,
            opener=b"" if markup.thinking == "begun" else fmt.opener.encode(),
            closer=fmt.closer.encode(),
            closing_tokens=tuple(self._encoder.bare([fmt.closer])[0]),
        )

    def _ending(self, request: GenerationRequest, prompt: TokenIds) -> int:
        """Picks one EOS, or each would make a beam of the same text. A chat's ends its turns."""
        if not (eos := self._card.eos_token_ids):
            raise invalid(request.output_format.field, "needs a model with an EOS token")
        used = prompt[np.isin(prompt, eos)] if request.chat else prompt[:0]
        return int(used[-1]) if len(used) else self._encoder.preferred_eos(eos)


def _bad_words(request: GenerationRequest) -> list[str]:
    return [word.lstrip() or word for word in request.sampling.bad_words]
