"""The settings of one engine."""

import json
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

SchedulingPolicy = Literal["fair", "priority", "fcfs"]


class StartupError(Exception):
    """The server cannot start as configured. The message is one line, for the operator."""


class SpeculativeConfig(BaseModel):
    """The fields of `speculative_config`, which `docs/speculative-decoding.md` describes."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    method: Literal["ngram", "draft_model", "mtp", "eagle3"]
    num_speculative_tokens: int = Field(5, ge=1, le=32)
    adaptive: bool = True
    prompt_lookup_min: int | None = Field(None, ge=1, le=32)
    prompt_lookup_max: int | None = Field(None, ge=1, le=32)
    # The rest is for a draft model or an EAGLE-3 head.
    model: str | None = Field(None, min_length=1)
    revision: str | None = None
    quantization: str | None = None
    draft_tensor_parallel_size: int | None = Field(None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _with_method(cls, given: Any) -> Any:
        """vLLM also takes `ngram` as the name of a model, and has a name for each family's MTP."""
        if not isinstance(given, dict):
            return given
        fields = {name: value for name, value in given.items() if value is not None}
        if fields.get("model") in ("ngram", "[ngram]"):
            del fields["model"]
        # A head is told from a draft model by its name, as in vLLM.
        is_eagle3 = "eagle3" in str(fields.get("model")).lower()
        usual = "eagle3" if is_eagle3 else "draft_model" if "model" in fields else "ngram"
        method = str(fields.get("method", usual))
        method = "mtp" if method.endswith("_mtp") else "ngram" if method == "ngram_gpu" else method
        if method not in ("ngram", "draft_model", "mtp", "eagle3"):
            raise ValueError(
                f"the method {method!r:.40} is not supported; use ngram, draft_model, mtp or eagle3"
            )
        return fields | {"method": method}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (takes_model := self.method in ("draft_model", "eagle3")) != bool(self.model):
            raise ValueError(f"the method {self.method} takes {'a' if takes_model else 'no'} model")
        if self.method == "mtp" and (self.revision or self.quantization):
            raise ValueError("the method mtp has the served model's revision and quantization")
        if self.method == "draft_model" and self.draft_tensor_parallel_size not in (None, 1):
            raise ValueError("draft_tensor_parallel_size must be 1 for a draft model")
        shortest, longest = self.ngram_lengths
        if shortest > longest:
            raise ValueError("prompt_lookup_min is over prompt_lookup_max")
        return self

    @property
    def has_head(self) -> bool:
        return self.method in ("mtp", "eagle3")

    @property
    def ngram_lengths(self) -> tuple[int, int]:
        """The fewest and the most tokens that are matched."""
        longest = self.prompt_lookup_max or max(self.prompt_lookup_min or 0, 5)
        return self.prompt_lookup_min or min(longest, 2), longest


class LoraModule(BaseModel):
    """An adapter that is served from the start. vLLM's forms are `NAME=PATH` and JSON."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str = Field(min_length=1)
    # A PEFT folder, or a name on the hub.
    path: str = Field(min_length=1)
    revision: str | None = None
    # vLLM only shows it. An adapter's parent is the model that it is served on.
    base_model_name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        if given.lstrip().startswith("{"):
            return json.loads(given)
        name, equals, path = given.partition("=")
        if not equals:
            raise ValueError(f"must be NAME=PATH, not {given!r:.60}")
        return {"name": name, "path": path}


class EngineConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field(min_length=1, description="A Hugging Face model name, or a folder.")
    revision: str | None = Field(None, description="The branch, tag or commit of a hub model.")
    download_dir: str | None = Field(
        None, min_length=1, description="Where hub files are kept. Default: Hugging Face's cache."
    )
    hf_token: bool = Field(True, description="Send the hub the token that its client has.")
    hf_overrides: dict[str, Any] = Field({}, description="Fields that replace config.json's.")
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = Field(
        "auto", description="pt reads .bin files. dummy gives random weights, for speed runs."
    )
    quantization: str | None = Field(
        None,
        description="fp8 or int8 quantizes a float checkpoint as it loads. "
        "One that is quantized already needs no setting.",
    )
    model_impl: Literal["auto", "native", "transformers"] = Field(
        "auto", description="Whose decoder runs. auto is the native one if it has all it takes."
    )
    runner: Literal["auto", "generate", "pooling"] = Field(
        "auto", description="pooling serves embeddings or scores. auto goes by the files."
    )
    convert: Literal["auto", "none", "embed", "classify"] = Field(
        "auto", description="What to take from a model of another class: vectors, or scores."
    )
    pooler_config: dict[str, Any] = Field(
        {}, description="pooling_type and normalize, in place of what the checkpoint says."
    )
    trust_remote_code: bool = Field(False, description="Run the code in the model's repository.")
    device: Literal["auto", "cuda", "cpu"] = Field(
        "auto", description="auto is the GPU if torch finds one."
    )
    tensor_parallel_size: int = Field(
        1, ge=1, description="How many GPUs of one machine each engine splits the model over."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="auto is bfloat16 where that is faster on the device."
    )
    kv_cache_dtype: Literal["auto", "fp8", "bfloat16", "float16", "float32"] = Field(
        "auto", description="auto is the model's dtype. fp8 takes one byte for each number."
    )
    max_model_len: int | None = Field(
        None,
        ge=2,
        description="The most tokens of prompt plus output. "
        "Default: the model's own, or as many as the KV cache holds.",
    )
    max_num_seqs: int | None = Field(
        None, ge=1, description="Sequences per step. Default: 512 on a GPU, 128 on the CPU."
    )
    max_num_batched_tokens: int | None = Field(
        None,
        ge=1,
        description="Tokens per step; longer prompts are prefilled in chunks. "
        "Default: 8192 on a GPU, 512 on the CPU.",
    )
    max_num_beams: int = Field(
        1024, ge=1, description="Beams per step, beside the sequences. No search may be wider."
    )
    scheduling_policy: SchedulingPolicy = Field(
        "fair", description="priority lets a request preempt others. fcfs goes by arrival alone."
    )
    block_size: Literal[8, 16, 32, 64, 128] = Field(16, description="Tokens per KV block.")
    enable_prefix_caching: bool = Field(True, description="Reuse the KV of known prefixes.")
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="The share of the GPU's memory that one engine may use."
    )
    kv_cache_memory_bytes: int | None = Field(
        None, ge=1, description="The KV cache's size on each rank. Default: from free memory."
    )
    num_gpu_blocks_override: int | None = Field(
        None, ge=1, description="The KV cache's size in blocks, on either device."
    )
    kv_offloading_size: float | None = Field(
        None,
        ge=0,
        allow_inf_nan=False,
        description="GiB of host memory for KV that leaves the device, over all of an engine's "
        "ranks. 0 keeps KV on the device alone. Default: for each rank, 1/16 of what is free.",
    )
    enforce_eager: bool = Field(False, description="Launch kernels one by one, with no graphs.")
    gpu_kernels: Literal["auto", "triton", "torch"] = Field(
        "auto", description="auto takes each Triton kernel that agrees with its PyTorch reference."
    )
    encoder_cache_bytes: int = Field(
        256 * 2**20, ge=0, description="Memory for the embeddings of recent image tiles."
    )
    max_encoder_tiles: int | None = Field(
        None, ge=1, description="Image tiles encoded per step. Default: 8 on a GPU, 1 on the CPU."
    )
    speculative_config: SpeculativeConfig | None = Field(
        None, description="Draft tokens ahead, from n-grams, a draft model or a trained head."
    )
    enable_lora: bool = Field(False, description="Serve LoRA adapters. The next two keys imply it.")
    lora_modules: list[LoraModule] = Field(
        [], description="Adapters as NAME=PATH, where the path is a PEFT folder or a hub name."
    )
    lora_dir: str | None = Field(
        None,
        min_length=1,
        description="Each adapter folder in this one is served, while it is there.",
    )
    max_loras: int = Field(4, ge=1, description="Adapters on the device at once, and so in a step.")
    max_lora_rank: int = Field(16, ge=1, le=512, description="The highest rank of an adapter.")
    lora_target_modules: list[str] = Field(
        [], description="Keep memory for adapters only on these, such as q_proj. Default: on all."
    )

    @field_validator("hf_token", mode="before")
    @classmethod
    def _is_no_token(cls, value: Any) -> Any:
        if str(value).lower() not in ("true", "false"):
            raise ValueError("must be true or false; put the token itself in HF_TOKEN")
        return value

    @field_validator("kv_cache_dtype")
    @classmethod
    def _is_fp8_or_the_dtype(cls, value: str, others: ValidationInfo) -> str:
        if value not in ("auto", "fp8", others.data.get("dtype")):
            raise ValueError("must be auto, fp8, or the same as dtype")
        return value

    @field_validator("kv_offloading_size")
    @classmethod
    def _needs_the_prefix_cache(cls, size: float | None, others: ValidationInfo) -> float | None:
        if size and not others.data.get("enable_prefix_caching", True):
            raise ValueError("needs enable_prefix_caching")
        return size

    @property
    def has_host_tier(self) -> bool:
        is_wanted = self.enable_prefix_caching and self.kv_offloading_size != 0
        return is_wanted and self.runner != "pooling"

    @property
    def takes_adapters(self) -> bool:
        return bool(self.enable_lora or self.lora_modules or self.lora_dir)

    @property
    def cache_location(self) -> dict[str, Any]:
        return {"revision": self.revision, "cache_dir": self.download_dir}

    @property
    def hub_location(self) -> dict[str, Any]:
        """For any call that fetches one of the model's files. True would demand a token."""
        return self.cache_location | {"token": None if self.hf_token else False}

    @property
    def hub_options(self) -> dict[str, Any]:
        """For transformers' `from_pretrained`."""
        return self.hub_location | {"trust_remote_code": self.trust_remote_code}
