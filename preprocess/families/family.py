"""What the families have in common: an image is tiles, and a tile is a grid of square patches.

Some models cut an image into tiles of one size, each of which is a single patch here. The others
take it whole, as one tile of any number of patches. `VisionSpec` has more on both.
"""

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from engine.messages import TokenIds, VisionSpec
from preprocess.pictures import PictureError
from preprocess.prompts import PromptEncoder
from preprocess.updates import Update

Size = tuple[int, int]
# What `mm_processor_kwargs` can set. A larger value never gives an image fewer tokens.
Options = dict[str, int]


class OptionError(ValueError):
    """A mistake in `mm_processor_kwargs`, in words that follow that name."""


class Expanded(NamedTuple):
    token_ids: TokenIds
    # For each image, its `Image.positions`.
    positions: list[NDArray[np.int32]]


class VisionFamily:
    model_types: ClassVar[tuple[str, ...]]
    # What the chat template writes for an image.
    marker = "<image>"
    # Whether the text model must do more with an image than take its embeddings as input.
    needs_native_text = False
    # The name of transformers' class for its images, if that is not the one its files name.
    processor_class = ""
    # Other names that an option goes by.
    aliases: ClassVar[dict[str, str]] = {}
    # The most that each option is for an image in low detail.
    low_detail: ClassVar[Options] = {}

    def __init__(
        self,
        config: Any,
        processor: Any,
        encoder: PromptEncoder,
        kwargs: Mapping[str, Any],
        is_on_gpu: bool,
    ) -> None:
        """`processor` is transformers' for images, and `kwargs` is `mm_processor_kwargs`."""
        self.config = config
        self.processor = processor
        self.encoder = encoder
        self.options = self.default_options(is_on_gpu)
        self.options |= self._read_options(kwargs)
        rescales, normalises = processor.do_rescale, processor.do_normalize
        self.spec = VisionSpec(
            patch_size=self.patch_size(),
            patch_tokens=self.patch_tokens(),
            max_patches=self.max_patches(self.options),
            scale=processor.rescale_factor if rescales else 1.0,
            mean=tuple(processor.image_mean) if normalises else (0.0,),
            std=tuple(processor.image_std) if normalises else (1.0,),
            two_way=self.is_two_way(),
            rope_axes=self.rope_axes(),
        )
        self._target = tuple(encoder.from_text(self.marker, False).tolist())

    # What a family says of itself

    def patch_size(self) -> int:
        return self.config.vision_config.image_size

    def patch_tokens(self) -> int:
        return 1

    def is_two_way(self) -> bool:
        return False

    def rope_axes(self) -> tuple[int, ...]:
        return ()

    def default_options(self, is_on_gpu: bool) -> Options:
        return {}

    def max_patches(self, options: Options) -> int:
        """The most that one tile can have. It raises `OptionError` if the options are no use."""
        return 1

    def grid(self, size: Size, options: Options) -> tuple[int, int]:
        """The rows and columns of patches in each tile of an image of this width and height."""
        return 1, 1

    def content(self, size: Size, options: Options) -> TokenIds:
        """What replaces the image's marker."""
        rows, columns = self.grid(size, options)
        count = rows * columns * self.spec.patch_tokens
        return np.full(count, self.config.image_token_id, np.int32)

    def is_too_thin(self, size: Size, max_pixels: int) -> bool:
        """Whether it cannot be resized, or only by way of a picture of more pixels than these."""
        return False

    def resize(self, image: Image.Image, num_tiles: int, tile: Size) -> NDArray[np.uint8]:
        """[tiles, 3, height, width]. The engine rescales and normalises."""
        return np.asarray(image.resize(tile, self.processor.resample)).transpose(2, 0, 1)[None]

    def run_processor(self, image: Image.Image, **options: Any) -> NDArray[np.uint8]:
        """A `resize` for a family whose processor also crops, pads or cuts."""
        made = self.processor(images=[image], do_rescale=False, do_normalize=False, **options)
        pixels = np.asarray(made["pixel_values"], np.uint8)
        return pixels.reshape(-1, *pixels.shape[-3:])

    # What the server asks of it

    def request_options(self, kwargs: Mapping[str, Any]) -> Options:
        """The engines have room for the server's own largest tile, and for none larger."""
        options = self.options | self._read_options(kwargs)
        if (patches := self.max_patches(options)) > self.spec.max_patches:
            raise OptionError(
                f"lets an image have {patches} tokens, "
                f"over the {self.spec.max_patches} of the server's own mm_processor_kwargs"
            )
        return options

    def in_low_detail(self, options: Options) -> Options:
        most = self.low_detail
        return options | {name: min(most[name], options.get(name, most[name])) for name in most}

    def expand(
        self, text: str, images: Sequence[tuple[Size, Options]], add_special_tokens: bool
    ) -> Expanded:
        updates = [Update(self._target, self.marker, self.content(*image)) for image in images]
        token_ids, ranges = self.encoder.with_updates(text, add_special_tokens, updates)
        positions = []
        for image, update, start in zip(images, updates, ranges[:, 0], strict=True):
            embedded = start + np.flatnonzero(update.content == self.config.image_token_id)
            shape = -1, *self.grid(*image), self.spec.patch_tokens
            positions.append(embedded.astype(np.int32).reshape(shape))
        return Expanded(token_ids, positions)

    def tiles(
        self, image: Image.Image, positions: NDArray[np.int32]
    ) -> tuple[NDArray[np.uint8], list[bytes]]:
        """The pixels that the prompt has these positions for, and a hash of each tile."""
        count, _, height, width = expected = self.spec.pixels_shape(positions)
        tiles = np.ascontiguousarray(self.resize(image, count, (width, height)))
        if tiles.shape != expected:
            raise PictureError(f"is resized to {tiles.shape}, and the model takes {expected}")
        # Two blank images of other shapes may have the same bytes.
        shape = width.to_bytes(8)
        return tiles, [blake2b(tile.data, digest_size=16, salt=shape).digest() for tile in tiles]

    def _read_options(self, kwargs: Mapping[str, Any]) -> Options:
        given = dict(kwargs)
        if isinstance(given.get("size"), dict):
            given |= {f"size.{name}": value for name, value in given.pop("size").items()}
        options: Options = {}
        for spelling, value in given.items():
            if (name := self.aliases.get(spelling, spelling)) not in self.options:
                known = ", ".join(self.options) or "none"
                raise OptionError(f"has {spelling!r:.50}, and this model's options are: {known}")
            if type(value) is not int or not 0 < value < 2**31:
                raise OptionError(f"needs a whole number from 1 to {2**31 - 1} as {spelling}")
            if options.setdefault(name, value) != value:
                raise OptionError(f"has two values for {name}")
        return options
