"""The ingress's work on a chat with images, with no Ray around it."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from unittest.mock import patch

from deployments.api.images import ImageLoader
from deployments.api.reading.tasks import PausedRequest
from deployments.config import Config
from tests.reading import Reading, setup_of


@cache
def _read(model):
    return setup_of(Config(model=model))


def loader_of(config):
    return ImageLoader(config, _read(config.model).family)


async def load(loader, config, messages, **fields):
    reading = Reading(replace(_read(config.model), config=config))
    if not isinstance(outcome := reading.read({"messages": messages} | fields), PausedRequest):
        return outcome.job.prompts[0]
    pictures = await loader.open(outcome.urls)
    job = reading.resume(outcome, [picture.size for picture in pictures]).job
    with ExitStack() as until_the_end:
        return (await loader.add_pixels(job, pictures, until_the_end)).prompts[0]


def prepare(model, messages, mm_processor_kwargs=None, **settings):
    """The prompt, with pixels in place of references, and the model's `VisionSpec`."""
    config = Config(model=model, **settings)
    with patch("ray.put", lambda tiles: tiles):
        loading = load(loader_of(config), config, messages, mm_processor_kwargs=mm_processor_kwargs)
        return asyncio.run(loading), _read(model).card.vision
