"""From a chat's image URLs to pixels in the object store, off the event loop and within limits."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import ray

from deployments.api.errors import invalid
from deployments.api.jobs.downloads import Downloads, image_error, is_inline, read_inline
from deployments.config import Config
from deployments.transport.dispatcher import QueueFull
from deployments.transport.generation import Job
from engine.messages import Image
from preprocess.families.family import Family, Size
from preprocess.pictures import Picture, PictureError

# Resizing may pad a photo to a square, but must not blow a thin strip up without bound.
_WORKING_ROOM = 4


class AwaitingImages(NamedTuple):
    """A checked chat, whose prompt depends on the sizes of its images."""

    urls: list[str]
    family: Family
    # The job, and for each image where its tiles start.
    finish: Callable[[list[Size]], tuple[Job, list[list[int]]]]


class ImageLoader:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.bytes_in_flight = 0
        # Apart, so that a refusal never waits for other requests' decoding.
        self._headers, self._decoders = ThreadPoolExecutor(1), ThreadPoolExecutor(2)

    @asynccontextmanager
    async def completed(self, draft: Job | AwaitingImages) -> AsyncIterator[Job]:
        """The pixels count as in flight for the whole block, since a replay needs them again."""
        if isinstance(draft, Job):
            yield draft
            return
        remote = {index: url for index, url in enumerate(draft.urls) if not is_inline(url)}
        files = await Downloads(self._config).fetch(remote)
        pictures, job, starts = await asyncio.wrap_future(
            self._headers.submit(self._lay_out, draft, files)
        )
        size = sum(map(len, starts)) * 3 * draft.family.spec.tile_size**2
        if size > (limit := self._config.max_pixel_bytes_in_flight):
            raise invalid("messages", f"the resized images are over the limit of {limit} bytes")
        if self.bytes_in_flight + size > limit:
            raise QueueFull
        self.bytes_in_flight += size
        try:
            images = []
            # One at a time, so that requests take turns and a disconnect ends the work.
            for index, picture in enumerate(pictures):
                stored = self._decoders.submit(
                    _store, draft.family, index, picture, starts[index], job.salt
                )
                images.append(await asyncio.wrap_future(stored))
            yield replace(job, prompts=[replace(job.prompts[0], images=tuple(images))])
        finally:
            self.bytes_in_flight -= size

    def _lay_out(
        self, draft: AwaitingImages, files: dict[int, bytes]
    ) -> tuple[list[Picture], Job, list[list[int]]]:
        config, pictures, pixels = self._config, [], 0
        for index, url in enumerate(draft.urls):
            file = files.pop(index) if index in files else read_inline(index, url)
            with _blaming(index):
                pictures.append(picture := Picture(file, config.max_image_pixels))
            width, height = picture.size
            if draft.family.working_pixels(picture.size) > _WORKING_ROOM * config.max_image_pixels:
                raise image_error(index, f"is {width}x{height}, which is too thin to resize")
            if (pixels := pixels + width * height) > config.max_request_pixels:
                limit = config.max_request_pixels
                raise image_error(index, f"takes the request over the limit of {limit} pixels")
        return pictures, *draft.finish([picture.size for picture in pictures])


def _store(family: Family, index: int, picture: Picture, starts: list[int], salt: bytes) -> Image:
    with _blaming(index):
        tiles, hashes = family.tiles(picture.decode())
    reference: Any = ray.put(tiles)
    return Image(reference, [one + salt for one in hashes], starts)


@contextmanager
def _blaming(index: int) -> Iterator[None]:
    try:
        yield
    except PictureError as error:
        raise image_error(index, str(error)) from None
