"""The data sets that come from a file: ShareGPT, Spec-Bench, and prompts as JSON Lines."""

import json
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, cycle, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from numpy.random import Generator

from bench import BenchError
from bench.workload.counting import Messages, Prompt, TokenCounter, is_blank, text_of

FILE_DATA_SETS = ("sharegpt", "custom", "spec_bench")
_DEFAULT_OUTPUT_TOKENS = 256
# The conversations that vLLM's benchmark keeps, in tokens.
_SHORTEST, _LONGEST_PROMPT, _LONGEST_PAIR = 4, 1024, 2048
# A byte order mark comes between records where files were joined.
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
# Scraped text has these, which neither a tokenizer nor UTF-8 takes. Whole pairs are joined by now.
_HALF_A_PAIR = re.compile(r"[\ud800-\udfff]")


class _Entry(NamedTuple):
    content: str | Messages
    # A count of tokens, or an answer to take the count from.
    output: int | str
    category: Any = None


class FilePrompts:
    def __init__(
        self, options: Namespace, counter: TokenCounter, template: TokenCounter | None
    ) -> None:
        """`template` renders each prompt as a chat before it is sent."""
        self._counter, self._template = counter, template
        self._shuffles = not options.disable_shuffle
        self._path = options.dataset_path
        self._sharegpt = options.dataset_name == "sharegpt"
        output = options.output_len or getattr(options, f"{options.dataset_name}_output_len")
        # -1 asks for the file's own lengths.
        self._output = None if output == -1 else output
        readers = {"sharegpt": self._exchange, "custom": self._prompt, "spec_bench": _first_turn}
        records = list(_read(self._path, readers[options.dataset_name]))
        self._entries = list(filter(None, records))
        if skipped := len(records) - len(self._entries):
            note = f"Skipped {skipped} of {len(records)} records in {self._path}, for lack of text."
            print(note, file=sys.stderr)
        if options.dataset_name == "spec_bench" and (category := options.spec_bench_category):
            self._entries = [one for one in self._entries if one.category == category]
            if not self._entries:
                raise BenchError(f"{self._path} has no prompt of the category {category!r}")

    def count(self, most: int | None) -> int:
        return sum(1 for _ in islice(self._usable(range(len(self._entries))), most))

    def sample(self, count: int, rng: Generator) -> list[Prompt]:
        """Goes through the file again if it has too few prompts."""
        order = (rng.permutation if self._shuffles else range)(len(self._entries))
        return list(islice(cycle(self._usable(order)), count))

    def _usable(self, order: Iterable[int]) -> Iterator[Prompt]:
        prompts = filter(None, (self._measure(self._entries[at]) for at in order))
        if (first := next(prompts, None)) is None:
            raise BenchError(f"{self._path} has no usable prompt")
        return chain([first], prompts)

    def _measure(self, entry: _Entry) -> Prompt | None:
        [content] = self._template.render([entry.content]) if self._template else [entry.content]
        [size] = self._counter.prompt_lengths([content])
        output = self._output or entry.output
        if answered := isinstance(output, str):
            [output] = self._counter.lengths([output])
        fits = _SHORTEST <= size <= _LONGEST_PROMPT and size + int(output) <= _LONGEST_PAIR
        if self._sharegpt and (not fits or (answered and int(output) < _SHORTEST)):
            return None
        return Prompt(content, size, int(output))

    def _prompt(self, record: Any) -> _Entry | None:
        record = {"prompt": record} if isinstance(record, str) else record
        content: str | Messages
        # A data frame gives every record every column, so either may be there as null.
        if isinstance(record, dict) and record.get("messages") is not None:
            if not self._counter.chat:
                raise ValueError("messages need --backend openai-chat")
            content = _field(record, list, "messages")
            for message in content:
                if not _field(message, str, "role"):
                    raise ValueError(f"expected a string under 'role' in {message!r:.80}")
            if sum(map(is_blank, content)) == len(content):  # `all` would not check them all
                return None
        elif not (content := _field(record, str, "prompt")).strip():
            return None
        if (output := record.get("output_tokens")) is None:
            return _Entry(content, _DEFAULT_OUTPUT_TOKENS)
        # Data frames save a column with gaps as 12.0, and spreadsheets as "12".
        if not (whole := re.fullmatch(r"([1-9][0-9]*)(\.0+)?", str(output))):
            raise ValueError(f"output_tokens must be a whole number from 1, not {output!r:.40}")
        return _Entry(content, int(whole[1]))

    def _exchange(self, record: Any) -> _Entry | None:
        """A conversation's first question that has an answer."""
        turns = _field(record, list, "conversations", "conversation", "messages")
        for turn, reply in pairwise(turns):
            if _field(turn, str, "from", "role") in ("human", "user"):
                question, answer = _words_of(turn), _words_of(reply)
                has_text = question.strip() and (self._output or answer.strip())
                return _Entry(question, answer) if has_text else None
        return None


def _first_turn(record: Any) -> _Entry | None:
    question = text_of(_field(record, list, "turns")[:1])
    if not question.strip():
        return None
    return _Entry(question, _DEFAULT_OUTPUT_TOKENS, record.get("category"))


def _words_of(turn: Any) -> str:
    if not isinstance(turn, dict | None):
        raise ValueError(f"expected a string under 'value' in {turn!r:.80}")
    return text_of(turn.get("value", turn.get("content"))) if turn else ""


def _field(record: Any, kind: type, *names: str) -> Any:
    """An empty one if it is null, or if the record has no text that could have been meant."""
    if isinstance(record, dict | None):
        fields = record or {}
        value = next((fields[name] for name in names if fields.get(name) is not None), None)
        if isinstance(value, kind):
            return value
        has_text = any(one and isinstance(one, str | list | dict) for one in fields.values())
        if value is None and (fields.keys() & names or not has_text):
            return kind()
    wanted = "a string" if kind is str else "a list"
    raise ValueError(f"expected {wanted} under {names[0]!r} in {record!r:.80}")


def _repaired(value: Any) -> Any:
    if isinstance(value, dict):
        return {_repaired(key): _repaired(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_repaired, value))
    is_suspect = isinstance(value, str) and not value.isascii()
    return _HALF_A_PAIR.sub("\ufffd", value) if is_suspect else value


def _read(path: Path, convert: Callable[[Any], _Entry | None]) -> Iterator[_Entry | None]:
    """Reads one JSON array, or values that follow each other on any number of lines."""
    try:
        text = path.read_text("utf-8-sig").rstrip()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BenchError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None
    # Data frames save a gap as NaN.
    decoder = json.JSONDecoder(strict=False, parse_constant=lambda _: None)
    at, end = _skip(text, 0), len(text)
    try:
        if text.startswith("[", at):
            if not text.endswith("]"):
                raise json.JSONDecodeError("the array is not closed", text, end)
            at, end = at + 1, end - 1
        while (at := _skip(text, at)) < end:
            record, after = decoder.raw_decode(text, at)
            yield convert(_repaired(record))
            at = after
    except json.JSONDecodeError as error:
        raise BenchError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        line = text.count("\n", 0, at) + 1
        raise BenchError(f"{path}, line {line}: {error}") from None


def _skip(text: str, at: int) -> int:
    gap = _BETWEEN_RECORDS.match(text, at)
    return gap.end() if gap else at
