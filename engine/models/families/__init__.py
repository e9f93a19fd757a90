"""The models that run on Rayloom's own layers. Each file maps one family's config to them."""

from engine.models.families.deepseek_v3 import DeepseekV3, Glm4MoeLite
from engine.models.families.family import ModelFamily
from engine.models.families.gemma import Gemma2, Gemma3
from engine.models.families.gemma4 import Gemma4, Gemma4Unified
from engine.models.families.glm4 import Glm4, Glm4Moe
from engine.models.families.gpt_oss import GptOss
from engine.models.families.granite import Granite, GraniteMoe, GraniteMoeHybrid
from engine.models.families.llama import Llama
from engine.models.families.ministral3 import Ministral3
from engine.models.families.mistral import Mistral
from engine.models.families.mixtral import Mixtral
from engine.models.families.nemotron_h import NemotronH
from engine.models.families.olmo import Olmo2, Olmo3
from engine.models.families.phi3 import Phi3
from engine.models.families.qwen2 import Qwen2
from engine.models.families.qwen3 import Qwen3
from engine.models.families.qwen3_5 import Qwen3_5, Qwen3_5Moe
from engine.models.families.qwen3_moe import Qwen3Moe, Qwen3VLMoe
from engine.models.families.qwen3_next import Qwen3Next
from engine.models.families.smollm3 import SmolLM3

# The keys are the `model_type` of config.json, or of its `text_config`.
FAMILIES: dict[str, type[ModelFamily]] = {
    "deepseek_v3": DeepseekV3,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
    "glm4": Glm4,
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": Glm4MoeLite,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": GraniteMoeHybrid,
    "llama": Llama,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "nemotron_h": NemotronH,
    "olmo2": Olmo2,
    "olmo3": Olmo3,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen2_5_vl_text": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen3_5Moe,
    "qwen3_5_text": Qwen3_5,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_vl_moe_text": Qwen3VLMoe,
    "qwen3_vl_text": Qwen3,
    "smollm3": SmolLM3,
}

# Vision models whose text part, given text alone, computes just what its family does.
WRAPPERS = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "idefics3": "Idefics3ForConditionalGeneration",
    "llava": "LlavaForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
}
