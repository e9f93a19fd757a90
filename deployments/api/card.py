"""What the API needs to know of the model. `deployments/model_card.py` reads it."""

from dataclasses import dataclass, field

from deployments.api.schema import ModelDefaults
from engine.messages import Catalogue, VisionSpec


@dataclass(frozen=True)
class ModelCard:
    name: str
    # Replicas work together only if this is the same, which it is for the same model and context.
    model_id: str
    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    defaults: ModelDefaults
    vision: VisionSpec | None
    # The `model_type` of a vision model that is served for its text alone.
    missing_tower: str | None
    # What the config's files hold, since a replica's node may not have those.
    chat_template: str | None = None
    catalogues: dict[str, Catalogue] = field(default_factory=dict)
