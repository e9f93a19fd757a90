"""From a request for the scores of pairs, each a query and a document, to its job."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain

import numpy as np

from engine.messages import SECOND_TEXT, TokenIds
from preprocess.card import ModelCard
from preprocess.config import PreprocessConfig
from preprocess.errors import invalid
from preprocess.job import EmbeddingJob
from preprocess.jobs.embeddings import TEXTS_AT_ONCE, job_of, tokens_to_keep, too_long
from preprocess.prompts import PromptEncoder, PromptError, PromptTooLong
from preprocess.requests import ScoreRequest
from preprocess.special_text import is_escaped

# Each document repeats its query, so a short body can be much work. These bound the quick ones.
_QUICK_LETTERS, _QUICK_PAIRS = 2**18, 512


class PairJobs:
    def __init__(
        self,
        config: PreprocessConfig,
        card: ModelCard,
        encoder: PromptEncoder,
        before_slow_work: Callable[[str], None],
    ) -> None:
        assert card.embedding is not None
        self._config, self._card, self._encoder = config, card, encoder
        self._prefix, self._template = card.embedding.prefix, card.chat_template
        self._before_slow_work = before_slow_work

    def job(self, request: ScoreRequest) -> EmbeddingJob:
        queries, documents, card = request.queries, request.documents, self._card
        if len(documents) > (limit := self._config.max_embedding_inputs):
            raise invalid("documents", f"is over the limit of {limit} inputs")
        if request.instruction and not self._template:
            raise invalid("instruction", "needs a chat template that takes a query and a document")
        repeated = len(queries[0]) + len(request.instruction or "")
        if len(documents) > _QUICK_PAIRS or repeated * len(documents) > _QUICK_LETTERS:
            self._before_slow_work("documents")
        keep = tokens_to_keep(request.truncate_to, self._config, card)

        inputs: list[TokenIds] = []
        num_cut = 0
        try:
            first = self._texts(queries, request.max_query_tokens, request, is_query=True)
            first = iter(list(first) * len(documents)) if len(queries) == 1 else first
            second = self._texts(documents, request.max_document_tokens, request, is_query=False)
            for query, document in zip(first, second, strict=True):
                ids, was_cut = self._fitted(query, document, keep, request)
                if len(ids) > card.max_model_len:
                    raise too_long(card, len(inputs), len(ids), "documents")
                inputs.append(ids)
                num_cut += was_cut
        except PromptTooLong as error:
            raise too_long(card, len(inputs), error.at_least, "documents") from None
        except PromptError as error:
            raise invalid("documents", f"at index {len(inputs)}, {error}") from None
        return job_of(inputs, card, request.priority, num_cut=num_cut)

    def _texts(
        self, texts: list[str], most: int | None, request: ScoreRequest, is_query: bool
    ) -> Iterator["_Text"]:
        """No more of each than could fit, and one token to show that it does not."""
        most = min(most or 2**31, self._card.max_model_len + 1)
        prefix = self._prefix if is_query and not self._template else ""
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            some = [prefix + text for text in texts[start : start + TEXTS_AT_ONCE]]
            encoded = self._encoder.tokenize_each(some, False, most, request.keeps_start)
            for text, ids in zip(some, encoded, strict=True):
                yield _Text(self._encoder, ids, text if len(ids) < most else None)

    def _fitted(
        self, query: "_Text", document: "_Text", keep: int | None, request: ScoreRequest
    ) -> tuple[TokenIds, bool]:
        """The pair in at most `keep` tokens, and whether it had to be cut for that."""
        room = whole = len(query.ids) + len(document.ids)
        if keep:
            room = min(room, keep)
        while True:
            sizes = _shares(len(query.ids), len(document.ids), room)
            texts = [
                text.cut(size, request.keeps_start)
                for text, size in zip((query, document), sizes, strict=True)
            ]
            ids = (
                self._rendered(texts, request.instruction)
                if self._template
                else self._joined(texts)
            )
            if not keep or len(ids) <= keep:
                return ids, room < whole
            if (room := room - (len(ids) - keep)) < 2:
                raise PromptError(f"a truncation to {keep} tokens leaves no room for text")

    def _joined(self, texts: list["_Text"]) -> TokenIds:
        frame = self._encoder.pair_frame
        parts = [([part] if part >= 0 else texts[~part].ids, kind) for part, kind in frame]
        ids = self._encoder.from_ids(list(chain.from_iterable(ids for ids, _ in parts)))
        marks = np.array([SECOND_TEXT * kind for _, kind in parts], np.int32)
        return ids | marks.repeat([len(ids) for ids, _ in parts])

    def _rendered(self, texts: list["_Text"], instruction: str | None) -> TokenIds:
        system = instruction or self._prefix
        said = {"system": system} if system else {}
        said |= {"query": texts[0].text, "document": texts[1].text}
        if not self._config.special_tokens_in_messages:
            said = self._encoder.special_text.escape(said)
        messages = [{"role": role, "content": text} for role, text in said.items()]
        options = self._config.default_chat_template_kwargs | {"chat_template": self._template}
        prompt = self._encoder.render_chat(messages, {"add_generation_prompt": False} | options)
        if instruction and said["system"].strip() not in prompt:
            raise invalid("instruction", "is left out by the model's chat template")
        if is_escaped(prompt):
            self._before_slow_work("documents")
        return self._encoder.from_text(prompt, add_special_tokens=False)


class _Text:
    def __init__(self, encoder: PromptEncoder, ids: list[int], sent: str | None) -> None:
        """`sent` is None if the ids may be of only a part of it."""
        self._encoder, self.ids, self._sent = encoder, ids, sent

    @cached_property
    def text(self) -> str:
        return self._sent or self._encoder.decode(self.ids, skip_special_tokens=False)

    def cut(self, size: int, keeps_start: bool) -> "_Text":
        if size == len(self.ids):
            return self
        kept = self.ids[:size] if keeps_start else self.ids[len(self.ids) - size :]
        return _Text(self._encoder, kept, None)


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The longer text is cut first, as by transformers' `longest_first`."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
