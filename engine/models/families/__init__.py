"""The models that run on Rayloom's own layers. Each file maps one family's config to them."""

from engine.models.families.family import Family
from engine.models.families.llama import Llama
from engine.models.families.mistral import Mistral
from engine.models.families.qwen2 import Qwen2
from engine.models.families.qwen3 import Qwen3

# By the `model_type` of config.json.
FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}
