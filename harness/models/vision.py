"""Vision models for the tests, and transformers' answers for them."""

import base64
import io
import sys
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, TokenizersBackend

from harness.models.text import SERVABLE_VOCABULARY, TINY, Reference, save_shaken

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "patch_size": 4}
_TOWER |= {"num_attention_heads": 2, "image_size": 32}
_SPECIAL = ["<s>", "</s>", "<image>", "<start_of_image>", "<end_of_image>", "<global-img>"]
_SPECIAL += ["<fake_token_around_image>", "<end_of_utterance>"]
_LATE_SPECIAL = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
_LATE_SPECIAL += ["[IMG]", "[IMG_BREAK]", "[IMG_END]", "<|image|>"]
_NAMED_TOKENS = "image", "boi", "eoi"
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'MARKER' }}{% endfor %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def noise(width, height, seed=0):
    """Smooth blotches, so that any wrong crop, turn or resize shows."""
    coarse = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def as_file(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def image_part(source):
    """From a picture, a file's bytes or a URL."""
    source = as_file(source) if isinstance(source, Image.Image) else source
    if isinstance(source, bytes):
        source = "data:image/png;base64," + base64.b64encode(source).decode()
    return {"type": "image_url", "image_url": {"url": source}}


def chat(*turns):
    """Each turn is a list of strings and pictures. The user speaks first."""
    return [
        {
            "role": "assistant" if number % 2 else "user",
            "content": [
                {"type": "text", "text": part} if isinstance(part, str) else image_part(part)
                for part in turn
            ],
        }
        for number, turn in enumerate(turns)
    ]


# Strips, because SmolVLM cuts a square image into 17 tiles, and each takes a CPU over a second.
WIDE, TALL = noise(333, 71), noise(61, 301, seed=1)
CHATS = {
    "one": chat([WIDE, "What colours are these?"]),
    "several in an earlier turn": chat(["Compare", WIDE, "with", TALL], ["They differ."], ["How?"]),
    "none": chat(["What is a loom?"]),
}


class VisionReference(Reference):
    auto_class = AutoModelForImageTextToText

    def __init__(self, name, processor=None):
        super().__init__(name)
        self.processor = processor or AutoProcessor.from_pretrained(name, backend="pil")

    def inputs(self, messages, **processor_kwargs):
        """The prompt's ids, and the model's other inputs."""
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        options["processor_kwargs"] = processor_kwargs
        inputs = self.processor.apply_chat_template(messages, add_generation_prompt=True, **options)
        del inputs["attention_mask"]
        return inputs.pop("input_ids")[0].tolist(), dict(inputs)

    def logits(self, token_ids, **inputs):
        """The tokens may go on past the prompt that `inputs` are of."""
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            missing = len(token_ids) - inputs[name].shape[1]
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, missing))
        return super().logits(token_ids, **inputs)


def _tiny_tokenizer(image_token):
    """Llama's and Gemma's kind: byte fallback, a BOS, and tokens for runs of newlines."""
    pieces = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(128)), "▁", "a", "▁a"]
    pieces += ["\n" * count for count in range(1, 7)] + _LATE_SPECIAL
    merges = [("\n" * left, "\n" * right) for left in (1, 2, 3) for right in (1, 2, 3)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [*merges, ("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(_SPECIAL + _LATE_SPECIAL)
    named = {"image_token": image_token, "boi_token": _SPECIAL[3], "eoi_token": _SPECIAL[4]}
    # Gemma 4's processor wants these to be named, even without audio.
    named |= dict.fromkeys(["boa_token", "eoa_token"], "<end_of_utterance>")
    return TokenizersBackend(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", extra_special_tokens=named
    )


def save_servable_vision(folder, text_tokenizer):
    """A tiny LLaVA behind the tokenizer of `save_servable`, which can spell any text."""
    # LLaVA's image token is number 2, as in the tiny tokenizer.
    serialized = text_tokenizer.backend_tokenizer.to_str().replace("<|im_end|>", "<image>")
    tokenizer = TokenizersBackend(
        tokenizer_object=Tokenizer.from_str(serialized), eos_token="<|endoftext|>"
    )
    sizes = {"vocab_size": SERVABLE_VOCABULARY, "max_position_embeddings": 2048}
    return save_tiny_vision(folder, "llava", tokenizer, eos_token_id=0, **sizes)


def save_tiny_vision(folder, family, tokenizer=None, **text_changes):
    text = TINY | {"max_position_embeddings": 1536, "pad_token_id": None} | text_changes
    square = {"height": 32, "width": 32}
    markers = {"qwen": "<|image_pad|>", "gemma4": "<|image|>", "": "<image>"}
    image_token = next(marker for start, marker in markers.items() if family.startswith(start))
    shared = {
        "tokenizer": tokenizer or _tiny_tokenizer(image_token),
        "chat_template": _TEMPLATE.replace("MARKER", "<image>"),
    }
    if family.startswith("qwen"):
        return _save_tiny_qwen(folder, family, text, shared["tokenizer"])
    if family.startswith("gemma4"):
        return _save_tiny_gemma4(folder, family, text, shared["tokenizer"])
    if family == "mistral3":
        return _save_tiny_mistral(folder, text, shared["tokenizer"])
    if family == "llava":
        tower = _TOWER | {"model_type": "clip_vision_model"}
        fields = {"text_config": text | {"model_type": "llama"}, "image_token_index": 2}
        processor = transformers.LlavaProcessor(
            transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=square),
            patch_size=4,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            **shared,
        )
    elif family == "gemma3":
        tower, kinds = _TOWER, ["sliding_attention", "full_attention"]
        text |= {"head_dim": 16, "sliding_window": 12, "layer_types": kinds}
        fields = {"text_config": text | {"query_pre_attn_scalar": 24}, "mm_tokens_per_image": 16}
        fields |= {"image_token_index": 2, "boi_token_index": 3, "eoi_token_index": 4}
        # Tied to its scaled embeddings, a random head would only repeat the last token.
        fields["tie_word_embeddings"] = fields["text_config"]["tie_word_embeddings"] = False
        shared["chat_template"] = "<s>" + _TEMPLATE.replace("MARKER", "<start_of_image>")
        # The processor turns this off again, so a server that heeds it gets other pixels.
        resizer = transformers.Gemma3ImageProcessorPil(size=square, do_pan_and_scan=True)
        processor = transformers.Gemma3Processor(resizer, image_seq_length=16, **shared)
    else:
        tower = _TOWER
        fields = {"text_config": text | {"model_type": "llama"}, "image_token_id": 2}
        fields |= {"scale_factor": 2, "pad_token_id": 1}
        sizes = {"size": {"longest_edge": 80}, "max_image_size": {"longest_edge": 32}}
        resizer = transformers.Idefics3ImageProcessorPil(**sizes)
        processor = transformers.Idefics3Processor(resizer, image_seq_len=16, **shared)
    _save_weights(folder, family, vision_config=tower, **fields)
    processor.save_pretrained(folder)
    return VisionReference(folder)


def _save_tiny_qwen(folder, family, text, tokenizer):
    tower = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
    tower |= {"out_hidden_size": text["hidden_size"], "patch_size": 4, "initializer_range": 0.15}
    # With a slow frequency, a position on the wrong axis would hardly show.
    rope = {"rope_type": "default", "rope_theta": 30.0}
    if family == "qwen2_5_vl":
        kind, sections = transformers.Qwen2_5_VLProcessor, [2, 3, 3]
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    else:
        kind, sections = transformers.Qwen3VLProcessor, [8, 5, 3]
        tower["num_position_embeddings"] = 25
        text = {"head_dim": 32, "num_hidden_layers": 3} | text
    if family.startswith("qwen3_vl"):
        tower["deepstack_visual_indexes"] = [0, 1]
    if family.startswith("qwen3_5"):
        rope, sections = rope | {"partial_rotary_factor": 0.5}, [3, 3, 2]
        text |= {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
    if family.endswith("moe"):
        text |= {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
    text |= {"rope_parameters": rope | {"mrope_section": sections}}
    tokenizer.add_tokens(_LATE_SPECIAL[:3], special_tokens=True)
    image_token_id = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    ids = {"image_token_id": image_token_id, "video_token_id": text["vocab_size"]}
    _save_weights(folder, family, text_config=text, vision_config=tower, **ids)
    resizer = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": 4 * 8**2, "longest_edge": 40 * 8**2}, patch_size=4
    )
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    return _with_processor(folder, kind, resizer, tokenizer, marker, video_processor=None)


def _save_tiny_mistral(folder, text, tokenizer):
    from transformers.models.pixtral import image_processing_pil_pixtral as with_pillow

    # The processor takes one function from a module that needs torchvision. This one has it too.
    sys.modules[name := with_pillow.__name__.replace("_pil", "")] = with_pillow
    from transformers.models.pixtral.processing_pixtral import PixtralProcessor

    del sys.modules[name]
    tokenizer.add_tokens(_LATE_SPECIAL[3:6], special_tokens=True)
    _save_weights(
        folder,
        "mistral3",
        text_config=text | {"model_type": "mistral", "sliding_window": None},
        vision_config=_TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 60},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    resizer = transformers.PixtralImageProcessorPil(size={"longest_edge": 60}, patch_size=4)
    sizes = {"patch_size": 4, "spatial_merge_size": 2}
    return _with_processor(folder, PixtralProcessor, resizer, tokenizer, "[IMG]", **sizes)


def _save_tiny_gemma4(folder, family, text, tokenizer):
    from transformers.models.gemma4.processing_gemma4 import Gemma4Processor

    own = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 36, "pad_token_id": 0}
    own |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    own |= {"use_bidirectional_attention": "vision", "tie_word_embeddings": False}
    resizing = {"patch_size": 2, "pooling_kernel_size": 3}
    if family == "gemma4":
        own |= {"vocab_size_per_layer_input": text["vocab_size"], "hidden_size_per_layer_input": 24}
        own["num_kv_shared_layers"] = 2
        tower = {name: _TOWER[name] for name in _TOWER.keys() - {"image_size"}} | resizing
        tower |= {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
    else:
        tower = resizing | {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70}
        # Its own processor needs torchvision, and gives each 3 by 3 patches as one.
        resizing = {"patch_size": 6, "pooling_kernel_size": 1}
        # transformers has two masks for this model. Its forward pass ignores the window inside an
        # image, and lets global layers look ahead. Its other mask is that of Google and of vLLM.
        from transformers.models.gemma4_unified import modeling_gemma4_unified as modeling

        modeling.create_masks_for_generate = modeling.create_masks_for_vision_model
    tokenizer.pad_token = "</s>"
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in _NAMED_TOKENS}
    ids |= dict.fromkeys(["video_token_id", "audio_token_id"], text["vocab_size"])
    parts = {"text_config": text | own, "vision_config": tower | {"initializer_range": 0.15}}
    _save_weights(folder, family, tie_word_embeddings=False, **parts, **ids)
    resizer = transformers.Gemma4ImageProcessorPil(max_soft_tokens=70, **resizing)
    absent = {"feature_extractor": None, "video_processor": None}
    return _with_processor(folder, Gemma4Processor, resizer, tokenizer, "<|image|>", **absent)


def _save_weights(folder, family, **fields):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **fields)
    save_shaken(AutoModelForImageTextToText.from_config(config), folder)


def _with_processor(folder, kind, resizer, tokenizer, marker, **other_parts):
    """It is put together by hand, since `AutoProcessor` would need torchvision for this kind."""
    template = tokenizer.chat_template = tokenizer.chat_template or _TEMPLATE.replace(
        "MARKER", marker
    )
    resizer.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    # transformers has a tokenizer class of its own for some of these models.
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    parts = {"image_processor": resizer, "tokenizer": tokenizer}
    with patch.object(kind, "check_argument_for_proper_class"):
        return VisionReference(folder, kind(**parts, **other_parts, chat_template=template))
