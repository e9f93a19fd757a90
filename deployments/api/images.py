"""From a chat's image URLs to pixels in the object store, off the event loop and within limits."""

import asyncio
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from math import prod
from typing import Any

import aiohttp
import numpy as np
import ray
from numpy.typing import NDArray
from yarl import URL

from deployments.config import Config
from deployments.transport.failures import QueueFull
from engine.messages import Image
from preprocess.errors import invalid
from preprocess.families.family import VisionFamily
from preprocess.job import Job
from preprocess.pictures import (
    Picture,
    blaming_image,
    image_error,
    is_inline,
    open_pictures,
    unless_optional,
)

_MAX_REDIRECTS = 5


class ImageLoader:
    def __init__(self, config: Config, family: VisionFamily) -> None:
        self.config = config
        self._family = family
        self.bytes_in_flight = 0
        # They have separate threads, so that a refusal never waits for other requests' decoding.
        self._headers, self._decoders = ThreadPoolExecutor(1), ThreadPoolExecutor(2)

    async def open(self, urls: list[str], optional: Container[int] = ()) -> list[Picture | None]:
        remote = {index: url for index, url in enumerate(urls) if not is_inline(url)}
        files = await Downloads(self.config).fetch(remote, optional)
        arguments = urls, files, optional, self.config, self._family.is_too_thin
        return await asyncio.wrap_future(self._headers.submit(open_pictures, *arguments))

    async def add_pixels(
        self,
        job: Job,
        pictures: list[Picture | None],
        until_the_end: ExitStack,
        optional: Container[int] = (),
    ) -> Job | None:
        """They count as in flight until the request ends, since a replay needs them again.

        An optional picture that fails becomes None in `pictures`, and the job must be made again.
        """
        [prompt] = job.prompts
        size = sum(prod(self._family.spec.pixels_shape(one)) for one in prompt.image_positions)
        if size > (limit := self.config.max_pixel_bytes_in_flight):
            raise invalid("messages", f"the resized images are over the limit of {limit} bytes")
        if self.bytes_in_flight + size > limit:
            raise QueueFull
        self._count_in_flight(size)
        counted = until_the_end.enter_context(ExitStack())
        counted.callback(self._count_in_flight, -size)
        images, opened = [], [(index, one) for index, one in enumerate(pictures) if one]
        # They go one at a time, so that requests take turns and a disconnect ends the work.
        for (index, picture), positions in zip(opened, prompt.image_positions, strict=True):
            pictures[index] = None
            with unless_optional(index in optional):
                task = self._decoders.submit(
                    _store, self._family, index, picture, positions, job.salt
                )
                images.append(await asyncio.wrap_future(task))
                pictures[index] = picture
        if len(images) < len(opened):
            counted.close()
            return None
        return replace(job, prompts=[replace(prompt, images=tuple(images))])

    def _count_in_flight(self, size: int) -> None:
        self.bytes_in_flight += size


def _store(
    family: VisionFamily, index: int, picture: Picture, positions: NDArray[np.int32], salt: bytes
) -> Image:
    with blaming_image(index):
        tiles, hashes = family.tiles(picture.decode(), positions)
    reference: Any = ray.put(tiles)
    return Image(reference, [one + salt for one in hashes], positions)


class Downloads:
    """Those of one request. They share one time limit, and one limit on their size."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._room = config.max_body_bytes

    async def fetch(self, urls: dict[int, str], optional: Container[int]) -> dict[int, bytes]:
        """An `optional` one that fails is not in the result."""
        checked: dict[int, URL] = {}
        files: dict[int, bytes] = {}
        for index, url in urls.items():
            with unless_optional(index in optional):
                checked[index] = self._allowed(index, url)
        if not checked:
            return {}

        async def fetch_one(index: int, url: URL) -> None:
            with unless_optional(index in optional):
                files[index] = await self._fetch(session, index, url)

        async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as session:
            tasks = [asyncio.create_task(fetch_one(*one)) for one in checked.items()]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
        return files

    def _allowed(self, index: int, text: str, base: URL | None = None) -> URL:
        try:
            url = URL(text) if base is None else base.join(URL(text))
            host = url.host or ""
        except ValueError:
            raise image_error(index, "has a URL that is not valid", 422) from None
        if url.scheme not in ("http", "https"):
            raise image_error(index, "needs a data:, http: or https: URL", 422)
        if host not in map(str.lower, self._config.allowed_media_domains):
            place = "is at" if base is None else "is redirected to"
            problem = f"{place} {host!r:.100}, which allowed_media_domains does not list"
            raise image_error(index, problem, 422)
        return url

    async def _fetch(self, session: aiohttp.ClientSession, index: int, url: URL) -> bytes:
        seconds = self._config.media_fetch_timeout_s
        try:
            async with asyncio.timeout(seconds):
                for _ in range(_MAX_REDIRECTS + 1):
                    async with session.get(url, allow_redirects=False) as reply:
                        if reply.status // 100 != 3 or "Location" not in reply.headers:
                            return await self._read(index, reply)
                        url = self._allowed(index, reply.headers["Location"], url)
            problem = f"is redirected more than {_MAX_REDIRECTS} times"
        except TimeoutError:
            problem = f"did not arrive in {seconds:g} s"
        except (aiohttp.ClientError, ValueError) as error:
            problem = f"could not be fetched: {type(error).__name__}"
        raise image_error(index, problem, 422)

    async def _read(self, index: int, reply: aiohttp.ClientResponse) -> bytes:
        if reply.status != 200:
            raise image_error(index, f"could not be fetched: status {reply.status}", 422)
        chunks = []
        async for chunk in reply.content.iter_any():
            self._room -= len(chunk)
            if self._room < 0:
                limit = self._config.max_body_bytes
                raise image_error(
                    index, f"takes the downloads over the limit of {limit} bytes", 422
                )
            chunks.append(chunk)
        return b"".join(chunks)
