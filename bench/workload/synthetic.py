"""The random data sets: text or token ids, and text with images.

Prompts have exactly the lengths asked for, and part at their first own token.

Random ids change their number when they are decoded and encoded again. So the text is made of words
that are one token wherever they stand, and is then counted and repaired for the tokenizers that
merge across words.
"""

import base64
import io
import math
from argparse import Namespace
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import Generator
from PIL import Image

from bench import BenchError
from bench.workload.counting import Prompt, TokenCounter

_IDS_CONSIDERED = 2**16
_REPAIR_ROUNDS = 64


class RandomPrompts:
    def __init__(self, options: Namespace, counter: TokenCounter, context: int | None) -> None:
        self._options = options
        self._exact = ExactPrompts(counter)
        has_images = options.dataset_name == "random-mm"
        self._images = _image_counts(options) if has_images else (0, 0)
        if has_images and not counter.chat:
            raise BenchError("images need --backend openai-chat")
        if options.random_token_ids and counter.chat:
            raise BenchError("--random-token-ids needs --backend openai")
        if options.output_len == -1:
            raise BenchError("--output-len -1 needs a file that has the lengths")
        if options.dataset_name == "prefix_repetition":
            self._num_prefixes = options.prefix_repetition_num_prefixes
            self._prefix = options.prefix_repetition_prefix_len
            self._inputs = _span(options.prefix_repetition_suffix_len, 0)
            self._outputs = _span(options.output_len or options.prefix_repetition_output_len, 0)
        else:
            self._num_prefixes, self._prefix = 1, options.random_prefix_len
            of_input, of_output = options.random_range_ratio
            self._inputs = _span(options.input_len or options.random_input_len, of_input)
            self._outputs = _span(options.output_len or options.random_output_len, of_output)
        longest = self._prefix + self._inputs[1] + self._outputs[1]
        if context and longest > context:
            raise BenchError(
                f"prefix, input and output take up to {longest} tokens, "
                f"and the server's context is {context}"
            )

    def sample(self, count: int, rng: Generator) -> list[Prompt]:
        if count < self._num_prefixes:
            raise BenchError(f"{self._num_prefixes} prefixes need at least as many prompts")
        shares = map(len, np.array_split(range(count), self._num_prefixes))
        prompts = [prompt for share in shares for prompt in self._with_one_prefix(share, rng)]
        if self._num_prefixes > 1 and not self._options.disable_shuffle:
            return [prompts[at] for at in rng.permutation(count)]
        return prompts

    def _with_one_prefix(self, count: int, rng: Generator) -> list[Prompt]:
        inputs, outputs, images = (
            rng.integers(low, high + 1, count).tolist()
            for low, high in (self._inputs, self._outputs, self._images)
        )
        make = self._exact.token_ids if self._options.random_token_ids else self._exact.texts
        contents: list[Any] = make(inputs, self._prefix, rng)
        return [
            Prompt(content, self._prefix + own, output, [self._image(rng) for _ in range(pictured)])
            for content, own, output, pictured in zip(
                contents, inputs, outputs, images, strict=True
            )
        ]

    def _image(self, rng: Generator) -> str:
        """Blotches, which make a file of about a photo's size, where noise makes a far larger."""
        sizes = self._options.random_mm_bucket_config or Counter(self._options.random_image_size)
        weights = np.array(list(sizes.values()))
        width, height = rng.choice(list(sizes), p=weights / weights.sum()).tolist()
        coarse = rng.integers(256, size=(height // 16 + 2, width // 16 + 2, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((width, height)).save(file := io.BytesIO(), "JPEG")
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _image_counts(options: Namespace) -> tuple[int, int]:
    usual = options.random_mm_base_items_per_request
    fewest, most = _span(usual, options.random_mm_num_mm_items_range_ratio, least=0)
    if (limit := options.random_mm_limit_mm_per_prompt) is None:
        return fewest, most
    if fewest > limit:
        raise BenchError(f"--random-mm-limit-mm-per-prompt is under the fewest images, {fewest}")
    return fewest, min(most, limit)


def _span(length: int, ratio: float, least: int = 1) -> tuple[int, int]:
    # The ends are rounded first, because 100 * 1.1 is a little over 110.
    low, high = (round(length * (1 + change), 6) for change in (-ratio, ratio))
    return max(math.floor(low), least), math.ceil(high)


class ExactPrompts:
    def __init__(self, counter: TokenCounter) -> None:
        self._counter = counter
        self._ids = counter.ordinary_ids()

    def token_ids(self, lengths: list[int], prefix: int, rng: Generator) -> list[list[int]]:
        """Each has the same `prefix` tokens, and then its length in tokens of its own."""
        ids = rng.permutation(self._ids)
        shared = rng.choice(ids, prefix).tolist()
        return [shared + own for own in _distinct_rows(ids, ids, lengths, rng)]

    def texts(self, lengths: list[int], prefix: int, rng: Generator) -> list[str]:
        """As `token_ids`. What the server adds to a text counts towards its own length."""
        words = rng.permutation(self._words)
        first_words, added = self._first_words(words[: max(4 * len(lengths), 1024)])
        if min(lengths) <= added:
            raise BenchError(
                f"a prompt of {min(lengths)} tokens cannot be made: the server adds {added} to any "
                f"text, so the shortest is {added + 1}"
            )
        shared = ""
        if prefix:
            start = [first_words[0], *rng.choice(words, prefix - 1)]
            [shared] = self._repaired("", [start], [added + prefix], rng)
        own_lengths = [length - added for length in lengths]
        rows = _distinct_rows(words if prefix else first_words, words, own_lengths, rng)
        return self._repaired(shared, rows, [prefix + length for length in lengths], rng)

    @cached_property
    def _words(self) -> np.ndarray:
        """Each is a space and letters, and makes one token after another word."""
        backend, ids = self._counter.backend, self._ids[:_IDS_CONSIDERED]
        spellings = {}
        for token, twice in zip(ids, backend.decode_batch([[one] * 2 for one in ids]), strict=True):
            first, _, second = twice.lstrip(" ").partition(" ")
            if first == second and first.isalpha():
                spellings[token] = f" {first}"
        found = backend.encode_batch_fast([word * 3 for word in spellings.values()], False, False)
        words = [
            word
            for (token, word), encoding in zip(spellings.items(), found, strict=True)
            if encoding.ids[-2:] == [token, token]
        ]
        if not words:
            raise BenchError("the tokenizer has no whole words; use --random-token-ids")
        return np.array(words, object)

    def _first_words(self, words: np.ndarray) -> tuple[np.ndarray, int]:
        """Spellings that make one token at the start, and how many tokens are added to a text.

        A tokenizer may put a space there and a template may trim one, so both forms are tried.
        """
        choices = []
        for spellings in (words.tolist(), [word[1:] for word in words]):
            lengths = self._counter.prompt_lengths(spellings)
            # A length that few words have is a merge with the template.
            usual = (size for size, count in Counter(lengths).items() if 20 * count >= len(words))
            least = min(usual, default=min(lengths))
            choices.append((np.array(spellings, object)[np.array(lengths) == least], least - 1))
        return min(choices, key=lambda choice: (choice[1], -len(choice[0])))

    def _repaired(
        self, shared: str, rows: list[list[str]], lengths: list[int], rng: Generator
    ) -> list[str]:
        """Redraws the end of each row that misses. Its start, which sets it apart, stays."""
        texts, wrong = [""] * len(rows), list(range(len(rows)))
        for _ in range(_REPAIR_ROUNDS):
            for index in wrong:
                texts[index] = shared + "".join(rows[index])
            counted = self._counter.prompt_lengths([texts[index] for index in wrong])
            lacking = {i: lengths[i] - count for i, count in zip(wrong, counted, strict=True)}
            wrong = [index for index in wrong if lacking[index]]
            if not wrong and len(set(texts)) == len(texts):
                return texts
            for index in wrong:
                row, change = rows[index], lacking[index]
                # Cutting alone could go back and forth around the length for ever.
                del row[max(len(row) + change - 1, 1) if change < 0 else len(row) :]
                row += rng.choice(self._words, max(change, 1)).tolist()
        raise BenchError("found no distinct texts of these lengths; use --random-token-ids")


def _distinct_rows(
    firsts: np.ndarray, others: np.ndarray, lengths: list[int], rng: Generator
) -> list[list]:
    """Each row starts with its number, in as few items as that takes, and goes on at random."""
    rows: list[list] = [[] for _ in lengths]
    for number, index in enumerate(np.argsort(lengths, kind="stable").tolist()):
        row = rng.choice(others, lengths[index]).tolist()
        rest, digit = divmod(number, len(firsts))
        row[0], room = firsts.item(digit), len(firsts)
        for place in range(1, len(row)):
            if room >= len(lengths):
                break
            rest, digit = divmod(rest, len(others))
            row[place], room = others.item(digit), room * len(others)
        if rest:
            raise BenchError(
                f"only {room} different prompts of the shortest length can be made; "
                "ask for fewer or longer ones"
            )
        rows[index] = row
    return rows
