"""Gives the rows of a step that stand for images their embeddings, and their places for RoPE."""

from dataclasses import replace

import torch
from torch import Tensor

from engine.kernels.interface import BatchLayout, upload, upload_together
from engine.layers.context import Deepstack
from engine.layers.decoder import Decoder, Model
from engine.layers.rope import RopeAxes
from engine.models.tower import VisionTower
from engine.step.limits import Limits
from engine.step.plan import ImageTilePlan


class ImageInputs:
    def __init__(
        self, tower: VisionTower, model: Model, limits: Limits, token_ids: Tensor | None
    ) -> None:
        """`token_ids` is as in a `ForwardContext`."""
        self._tower, self._token_ids, self._rope = tower, token_ids, None
        if axes := tower.spec.rope_axes:
            assert isinstance(model, Decoder), "the ingress sends no images to any other"
            self._rope = RopeAxes(model.rope_tables, axes, limits.max_step_tokens)

    def place(
        self, plan: ImageTilePlan, embeddings: Tensor, layout: BatchLayout
    ) -> tuple[BatchLayout, Deepstack | None]:
        """Writes to `embeddings`. Returns the step's layout, and what later layers are to add."""
        device = embeddings.device
        places, rows, cached, visible = upload_together(
            device, plan.cache_places, plan.rows, plan.embeddings, plan.last_visible
        )
        if plan.pixels:
            self._tower.store(plan.pixels, places)
        own, *deeper = self._tower.cache[cached].to(embeddings.dtype).unbind(1)
        embeddings[rows] = own
        if self._token_ids is not None:
            self._token_ids.index_fill_(0, rows, -1)
        if self._rope and plan.coordinates is not None:
            assert layout.rope_positions is not None
            layout.rope_positions[rows] = self._rope.place(upload(plan.coordinates, device))
        last_visible = torch.index_copy(layout.positions, 0, rows, visible)
        deepstack = Deepstack(rows, deeper) if deeper else None
        return replace(layout, last_visible=last_visible), deepstack
