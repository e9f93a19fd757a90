"""The random data sets: text or token ids, and text with images."""

import base64
import io
import math
from argparse import Namespace
from typing import Any

import numpy as np
from numpy.random import Generator
from PIL import Image

from bench.errors import BenchError
from bench.workload.counting import Prompt, Ruler
from bench.workload.exact import ExactPrompts


class RandomPrompts:
    def __init__(self, options: Namespace, ruler: Ruler, context: int | None) -> None:
        self._options = options
        self._exact = ExactPrompts(ruler)
        self._images = 0
        if options.dataset_name == "random-mm":
            self._images = options.random_mm_base_items_per_request
        if self._images and not ruler.chat:
            raise BenchError("images need --backend openai-chat")
        if options.random_token_ids and ruler.chat:
            raise BenchError("--random-token-ids needs --backend openai")
        self._inputs = _span(options.random_input_len, options.random_range_ratio)
        self._outputs = _span(options.random_output_len, options.random_range_ratio)
        longest = options.random_prefix_len + self._inputs[1] + self._outputs[1]
        if context and longest > context:
            raise BenchError(
                f"prefix, input and output take up to {longest} tokens, "
                f"and the server's context is {context}"
            )

    def sample(self, count: int, rng: Generator) -> list[Prompt]:
        options, prefix = self._options, self._options.random_prefix_len
        inputs, outputs = (
            rng.integers(low, high + 1, count).tolist()
            for low, high in (self._inputs, self._outputs)
        )
        make = self._exact.token_ids if options.random_token_ids else self._exact.texts
        contents: list[Any] = make(inputs, prefix, rng)
        return [
            Prompt(content, prefix + own, output, [self._image(rng) for _ in range(self._images)])
            for content, own, output in zip(contents, inputs, outputs, strict=True)
        ]

    def _image(self, rng: Generator) -> str:
        """Blotches, which make a file of about a photo's size, where noise makes a far larger."""
        sizes = self._options.random_image_size
        width, height = sizes[rng.integers(len(sizes))]
        coarse = rng.integers(256, size=(height // 16 + 2, width // 16 + 2, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((width, height)).save(file := io.BytesIO(), "JPEG")
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _span(length: int, ratio: float) -> tuple[int, int]:
    # Rounded first, because 100 * 1.1 is a little over 110.
    low, high = (round(length * (1 + change), 6) for change in (-ratio, ratio))
    return max(math.floor(low), 1), math.ceil(high)
