"""What it takes to know of a model, and of its engines, to build its jobs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from engine.messages import Adapter, Classifier, VisionSpec
from preprocess.chat.dialect import Dialect
from preprocess.config import CatalogueFile
from preprocess.fields import ModelDefaults


@dataclass(frozen=True, kw_only=True)
class EmbeddingCard:
    dimensions: int
    # The lengths that its vectors were trained to be cut to. None is any length.
    shorter_dimensions: tuple[int, ...] | None
    # Whether its vectors have length 1, and so must be scaled again when they are cut short.
    normalizes: bool
    # What goes ahead of every text.
    prefix: str
    # Set if its vectors are logits.
    classifier: Classifier | None = None


class NamedCatalogue(NamedTuple):
    name: str
    file: CatalogueFile
    # The same for as long as the file, its settings and the tokenizer are the same at each deploy.
    key: str


@dataclass(frozen=True)
class ModelCard:
    """It is read from the checkpoint once, by `deployments/model_card.py`."""

    name: str
    # Replicas work together only if this is the same, which it is for the same weights and context.
    model_id: str
    vocab_size: int
    max_model_len: int
    dialect: Dialect
    # A model in a folder has a digest of each file, by its path.
    digests: dict[str, str] = field(default_factory=dict)
    # Set for a model that gives embeddings or scores. The rest is for one that generates.
    embedding: EmbeddingCard | None = None
    # Its place among the models whose vocabularies the pool has.
    vocabulary: int = 0
    eos_token_ids: tuple[int, ...] = ()
    defaults: ModelDefaults = field(default_factory=ModelDefaults.model_construct)
    has_chat_template: bool = True
    # How it is to call tools, in words for the log.
    tool_format: str = ""
    vision: VisionSpec | None = None
    # Set for a vision model that is served for its text alone.
    why_text_only: str | None = None
    # The matrices that an adapter may change, in the engine's own terms.
    adapter_shapes: dict[str, Any] = field(default_factory=dict)
    # These are the adapters of `lora_modules`, by name.
    adapters: dict[str, Adapter] = field(default_factory=dict)
    # What the config's file holds, since a replica's node may not have that. A classifier has
    # the template that joins a query and a document, from wherever that comes.
    chat_template: str | None = None
    catalogues: dict[str, NamedCatalogue] = field(default_factory=dict)

    @property
    def tasks(self) -> tuple[str, ...]:
        """What a request may ask of it, in vLLM's words."""
        if self.embedding is None:
            return ("generate",)
        if (classifier := self.embedding.classifier) is None:
            return ("embed",)
        return ("score", "classify") if len(classifier.labels) == 1 else ("classify",)


class EngineLimits(NamedTuple):
    """The most that one request may ask of the model's engines, which shows once they run."""

    max_model_len: int
    max_beams: int
    # Takes a prompt's length and a width, and gives the most tokens that such a search can reach.
    longest_search: Callable[[int, int], int]
