"""The draft model of speculative decoding, and what it must have in common with the served one."""

from typing import Any

from engine.config import EngineConfig, StartupError
from engine.models.checkpoints.files import read_json
from engine.models.heads import is_eagle3
from engine.models.info import ModelInfo, longest_contexts, read_config, read_info


def draft_config(config: EngineConfig, target: ModelInfo) -> EngineConfig | None:
    """The settings to start it with, or None if there is no draft model."""
    if not (speculation := config.speculative_config) or speculation.method != "draft_model":
        return None
    shared = {"download_dir", "load_format", "trust_remote_code", "device", "dtype", "block_size"}
    shared |= {"kv_cache_dtype", "gpu_memory_utilization", "enforce_eager", "gpu_kernels"}
    shared |= {"num_gpu_blocks_override", "kv_cache_memory_bytes", "hf_token"}
    own = speculation.model_dump(include={"model", "revision", "quantization"})
    draft = EngineConfig(**config.model_dump(include=shared), **own)
    try:
        if is_eagle3(read_json(draft, "config.json")):
            raise StartupError("it is an EAGLE-3 head, so set the method to eagle3")
        longest, short = longest_contexts(read_config(draft).get_text_config())
        context = min(target.max_model_len, short or longest or target.max_model_len)
        info = read_info(draft := draft.model_copy(update={"max_model_len": context}))
        if info.native and info.native.shape.has_states:
            raise StartupError("its linear attention cannot take back a wrong draft token")
        _check_vocabulary(config, draft, target.vocab_size, info.vocab_size)
    except StartupError as error:
        raise StartupError(f"the draft model {speculation.model!r}: {error}") from error
    return draft


def _check_vocabulary(
    target: EngineConfig, draft: EngineConfig, target_size: int, draft_size: int
) -> None:
    """Models of one series pad their vocabularies differently, so the tokenizers count first."""
    ours, theirs = _tokens_of(target), _tokens_of(draft)
    if not (ours == theirs if ours and theirs else target_size == draft_size):
        raise StartupError(
            f"its vocabulary, of {draft_size} tokens, is not that of {target.model!r}"
        )


def _tokens_of(config: EngineConfig) -> Any:
    """Its tokens without the added ones, whose names change between the releases of a series."""
    return read_json(config, "tokenizer.json", required=False).get("model", {}).get("vocab")
