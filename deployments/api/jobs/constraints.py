"""What a request says of its output's form, as a `Constraint` for the engine."""

from functools import lru_cache

import numpy as np
import orjson

from deployments.api.errors import invalid
from deployments.api.jobs.grammars import GrammarError, GrammarWriter
from deployments.api.schema import ChatRequest, GenerationRequest
from deployments.api.structures import StructuredOutputs
from deployments.config import Config
from deployments.model_card import ModelCard
from engine.messages import Catalogue, Constraint, TokenIds
from postprocess.messages import Markup
from preprocess.prompts import PromptEncoder

_BATCH = 1024


class Constraints:
    def __init__(self, config: Config, card: ModelCard, encoder: PromptEncoder) -> None:
        self._config = config
        self._card = card
        self._encoder = encoder
        self._catalogue = lru_cache(8)(self._compile_catalogue)

    def of(
        self, request: GenerationRequest, markup: Markup | None, prompt: TokenIds
    ) -> Constraint | None:
        field, wanted = request.structure
        catalogue = grammar = None
        if wanted and wanted.choice:
            if len(wanted.choice) > (limit := self._config.max_catalogue_items):
                raise invalid(field, f"choice is over the limit of {limit} items")
            catalogue = self._catalogue(orjson.dumps(wanted.choice))
        else:
            try:
                grammar = self._grammar(request, wanted, markup or Markup())
            except GrammarError as error:
                raise invalid(field if wanted else "tools", str(error)) from None
        bad_words = self._bad_words(request.bad_words)
        if grammar or catalogue:
            for name in ("ignore_eos", "min_tokens", "allowed_token_ids"):
                if getattr(request, name):
                    raise invalid(name, "excludes structured output and enforced tool calls")
            return Constraint(
                grammar=grammar,
                catalogue=catalogue,
                ending=self._ending(request, prompt),
                bad_words=bad_words,
            )
        return Constraint(bad_words=bad_words) if bad_words else None

    def _grammar(
        self, request: GenerationRequest, wanted: StructuredOutputs | None, markup: Markup
    ) -> str | None:
        writer = GrammarWriter()
        if isinstance(request, ChatRequest) and markup.calls:
            tools, choice = request.callable_tools, request.tool_choice
            several = request.parallel_tool_calls and isinstance(choice, str)
            if choice != "auto":
                start = writer.calls(tools, markup.calls, several)
            elif wanted:
                start = (
                    f"{writer.calls(tools, markup.calls, several)} | {writer.structured(wanted)}"
                )
            elif any(tool.strict for tool in tools):
                start = writer.prose_or_calls(tools, markup.calls)
            else:
                return None
        elif wanted:
            start = writer.structured(wanted)
        else:
            return None
        if markup.thinking:
            start = writer.after_thinking(markup.thinking == "begun", start)
        return writer.finish(start, self._config.max_grammar_bytes)

    def _compile_catalogue(self, items_as_json: bytes) -> Catalogue:
        items, distinct = orjson.loads(items_as_json), set()
        for at in range(0, len(items), _BATCH):
            # Big-endian, so that bytes sort as token ids do.
            distinct |= {
                np.array(ids, ">i4").tobytes()
                for ids in self._encoder.bare(items[at : at + _BATCH])
            }
        end = np.array(Catalogue.END, ">i4").tobytes()
        tokens = np.frombuffer(end.join(sorted(distinct)) + end, ">i4").astype(np.int32)
        if tokens.max() >= self._card.vocab_size or np.isin(tokens, self._card.eos_token_ids).any():
            raise invalid("structured_outputs", "choice has an item that the model cannot write")
        starts = np.append(0, np.flatnonzero(tokens == Catalogue.END)[:-1] + 1)
        return Catalogue(tokens, starts.astype(np.int32))

    def _bad_words(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        """Each as it is spelt at the start of a text, and after a space."""
        if not words:
            return ()
        forms = [space + word.lstrip() for word in words for space in ("", " ") if word.strip()]
        spellings = self._encoder.bare([*words, *forms])
        size = self._card.vocab_size
        return tuple({tuple(ids) for ids in spellings if ids and max(ids) < size})

    def _ending(self, request: GenerationRequest, prompt: TokenIds) -> int:
        """One EOS only, or each would make a beam of the same text. A chat's ends its turns."""
        if not (eos := self._card.eos_token_ids):
            raise invalid(request.structure[0], "needs a model with an EOS token")
        used = prompt[np.isin(prompt, eos)] if isinstance(request, ChatRequest) else prompt[:0]
        return int(used[-1]) if len(used) else self._encoder.preferred_eos(eos)
