"""The host's account of the encoder cache, and the positions that it plans for images."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.messages import Image, VisionSpec
from engine.scheduling.scheduler import Scheduler
from engine.step.limits import Capacity, ImageTileLimits
from harness.engine.driving import request
from tests.engine.scheduling.device import Device, limits_of

SPEC = VisionSpec(
    patch_size=1, patch_tokens=1, max_patches=16, scale=1, mean=(), std=(), rope_axes=(0, 1, 2)
)


def prompt_of(parts):
    """A part is a length of text, or an image's rows, columns and colour.

    Gives each token's place on the three axes, the embedding that it takes, and the images.
    """
    places, embeddings, images = [], [], []
    for part in parts:
        begin = 1 + max(map(max, places), default=-1)
        if isinstance(part, int):
            places += [(begin + at,) * 3 for at in range(part)]
            embeddings += [None] * part
            continue
        rows, columns, colour = part
        positions = len(places) + np.arange(rows * columns).reshape(1, rows, columns, 1)
        images.append(Image(np.full((1, 3, rows, columns), colour), [bytes(part)], positions))
        places += [
            (begin, begin + row, begin + column) for row, column in np.ndindex(rows, columns)
        ]
        embeddings += [(part, at) for at in range(rows * columns)]
    return places, embeddings, tuple(images)


def run(prompts, step_tokens, cache_tokens, per_step, num_blocks=99):
    """Checks every row of every step, and returns how many image tiles were encoded."""
    limits = limits_of(80, 4, step_tokens, 4, has_rope_axes=True)
    tiles = ImageTileLimits(spec=SPEC, cache_tokens=cache_tokens, per_step=per_step)
    capacity = Capacity(limits=limits, num_blocks=num_blocks, image_tiles=tiles)
    scheduler, device, cache = Scheduler(capacity, True), Device(limits), [None] * cache_tokens
    # The last part is a token of the prompt, and then those of the answer.
    expected = [prompt_of([*parts, 6]) for parts in prompts]
    for number, (places, _, images) in enumerate(expected):
        scheduler.add(request([1] * (len(places) - 5), 5, first_id=number, images=images))
    while step := scheduler.schedule():
        plan, owners = step.plan, scheduler.running.sequence_id[step.plan.slots]
        found = [((place,) * 3, None) for place in plan.rope_positions]
        if seen := plan.image_tiles:
            assert len(seen.pixels) <= per_step
            parts = [(*one.shape[1:], one.flat[0]) for one in seen.pixels]
            made = [(part, at) for part in parts for at in range(part[0] * part[1])]
            for place, embedding in zip(seen.cache_places, made, strict=True):
                cache[place] = embedding
            for row, place, axes in zip(seen.rows, seen.embeddings, seen.coordinates, strict=True):
                found[row] = tuple(axes), cache[place]
        rows = zip(owners, plan.positions, strict=True)
        assert found == [(expected[one][0][at], expected[one][1][at]) for one, at in rows]
        scheduler.commit(step, device.run(plan))
    assert not scheduler.sequences
    return scheduler.lifecycle.counters.encoded_image_tiles


IMAGES = st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(0, 1))


@settings(max_examples=150)
@given(
    prompts=st.lists(st.lists(IMAGES | st.integers(1, 6), max_size=4), min_size=1, max_size=6),
    step_tokens=st.integers(4, 40),
    cache_tokens=st.integers(16, 40),
    per_step=st.integers(1, 4),
    num_blocks=st.integers(20, 40),
)
def test_every_row_gets_its_own_embedding_and_position(
    prompts, step_tokens, cache_tokens, per_step, num_blocks
):
    run(prompts, step_tokens, cache_tokens, per_step, num_blocks)


def test_a_short_prompt_does_not_evict_an_image_that_a_long_one_is_reading():
    prompts = [[(4, 4, 0), 50], [(2, 2, 1)]]
    assert run(prompts, step_tokens=4, cache_tokens=16, per_step=1) == 2
