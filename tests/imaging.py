"""The ingress's work on a chat with images, with no Ray around it."""

import asyncio
import json
from functools import cache
from unittest.mock import patch

from deployments.api.jobs.builder import JobBuilder
from deployments.api.jobs.images import ImageLoader
from deployments.config import Config
from deployments.model_card import load_preprocessing, read_model


@cache
def _read(model):
    card, tokenizer = read_model(Config(model=model))
    return card, *load_preprocessing(Config(model=model), tokenizer)


def draft(config, messages, **fields):
    jobs = JobBuilder(config, *_read(config.model), lambda: 10**6)
    return jobs.chat(json.dumps({"messages": messages} | fields).encode())[1]


def prepare(model, messages, **settings):
    """The prompt, with pixels in place of references, and the model's `VisionSpec`."""
    config = Config(model=model, **settings)

    async def complete():
        async with ImageLoader(config).completed(draft(config, messages)) as job:
            return job.prompts[0]

    with patch("ray.put", lambda tiles: tiles):
        return asyncio.run(complete()), _read(model)[0].vision
