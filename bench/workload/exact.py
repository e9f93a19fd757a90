"""Random prompts that have exactly the lengths asked for, and that part at their first own token.

Random ids change their number when they are decoded and encoded again. So the text is made of words
that are one token wherever they stand, and is then counted and mended for the tokenizers that merge
across words.
"""

from collections import Counter
from functools import cached_property

import numpy as np
from numpy.random import Generator

from bench.errors import BenchError
from bench.workload.counting import Ruler

_IDS_CONSIDERED = 2**16
_MENDING_ROUNDS = 64


class ExactPrompts:
    def __init__(self, ruler: Ruler) -> None:
        self._ruler = ruler
        backend = ruler.backend
        ordinary = set(backend.get_vocab().values()) - backend.get_added_tokens_decoder().keys()
        self._ids = sorted(ordinary)

    def token_ids(self, lengths: list[int], prefix: int, rng: Generator) -> list[list[int]]:
        """Each has the same `prefix` tokens, and then its length in tokens of its own."""
        ids = rng.permutation(self._ids)
        shared = rng.choice(ids, prefix).tolist()
        return [shared + own for own in _distinct_rows(ids, ids, lengths, rng)]

    def texts(self, lengths: list[int], prefix: int, rng: Generator) -> list[str]:
        """As `token_ids`. What the server adds to a text counts towards its own length."""
        words = rng.permutation(self._words)
        openers, added = self._openers(words[: max(4 * len(lengths), 1024)])
        if min(lengths) <= added:
            raise BenchError(
                f"a prompt of {min(lengths)} tokens cannot be made: the server adds {added} to any "
                f"text, so the shortest is {added + 1}"
            )
        shared = ""
        if prefix:
            start = [openers[0], *rng.choice(words, prefix - 1)]
            [shared] = self._mended("", [start], [added + prefix], rng)
        own_lengths = [length - added for length in lengths]
        rows = _distinct_rows(words if prefix else openers, words, own_lengths, rng)
        return self._mended(shared, rows, [prefix + length for length in lengths], rng)

    @cached_property
    def _words(self) -> np.ndarray:
        """Each is a space and letters, and makes one token after another word."""
        backend, ids = self._ruler.backend, self._ids[:_IDS_CONSIDERED]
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

    def _openers(self, words: np.ndarray) -> tuple[np.ndarray, int]:
        """Spellings that make one token at the start, and how many tokens are added to a text.

        A tokenizer may put a space there and a template may trim one, so both forms are tried.
        """
        choices = []
        for spellings in (words.tolist(), [word[1:] for word in words]):
            lengths = self._ruler.prompt_lengths(spellings)
            # A length that few words have is a merge with the template.
            usual = (size for size, count in Counter(lengths).items() if 20 * count >= len(words))
            least = min(usual, default=min(lengths))
            choices.append((np.array(spellings, object)[np.array(lengths) == least], least - 1))
        return min(choices, key=lambda choice: (choice[1], -len(choice[0])))

    def _mended(
        self, shared: str, rows: list[list[str]], lengths: list[int], rng: Generator
    ) -> list[str]:
        """Redraws the end of each row that misses. Its start, which sets it apart, stays."""
        texts, wrong = [""] * len(rows), list(range(len(rows)))
        for _ in range(_MENDING_ROUNDS):
            for index in wrong:
                texts[index] = shared + "".join(rows[index])
            counted = self._ruler.prompt_lengths([texts[index] for index in wrong])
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
