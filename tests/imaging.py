"""The ingress's work on a chat with images, with no Ray around it."""

import asyncio
import json
from contextlib import ExitStack
from functools import cache
from unittest.mock import patch

from deployments.api.jobs.builder import AwaitingImages
from deployments.api.jobs.images import ImageLoader
from deployments.api.reading.tasks import ReaderSetup, Task, TaskRunner
from deployments.config import Config
from deployments.model_card import load_preprocessing, read_model


@cache
def _read(model):
    card, tokenizer = read_model(Config(model=model))
    return card, *load_preprocessing(Config(model=model), tokenizer)


def loader_of(config):
    return ImageLoader(config, _read(config.model)[2])


async def load(loader, config, messages):
    card, encoder, family = _read(config.model)
    setup = ReaderSetup(config=config, card=card, encoder=encoder, family=family, packed_tokens=b"")
    runner = TaskRunner(setup, lambda field: None)
    task = Task("chat", json.dumps({"messages": messages}).encode(), None)

    async def with_sizes(sizes):
        return runner.run(task._replace(image_sizes=sizes))

    with ExitStack() as until_the_end:
        if isinstance(result := runner.run(task), AwaitingImages):
            result = await loader.load(result.urls, with_sizes, until_the_end)
        return result.job.prompts[0]


def prepare(model, messages, **settings):
    """The prompt, with pixels in place of references, and the model's `VisionSpec`."""
    config = Config(model=model, **settings)
    with patch("ray.put", lambda tiles: tiles):
        return asyncio.run(load(loader_of(config), config, messages)), _read(model)[0].vision
