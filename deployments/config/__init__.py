"""The one config model behind `serve.yaml`'s `args` and the flags of `rayloom serve`."""

import os
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, SecretStr, ValidationError, ValidationInfo, field_validator

from deployments.from_vllm.settings import in_our_terms
from engine.config import EngineConfig, StartupError

_CORES_PER_REPLICA = {"Ingress": 4, "Postprocess": 8}
_MOST_CORES_FOR_TEXT = 16
# An engine with several ranks ends when one of them has been silent for so long.
RANK_TIMEOUT_S = 20.0
# Ray takes no bundle that asks for nothing.
_FEWEST_CPUS_OF_A_RANK = 0.01


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Sizing(NamedTuple):
    fewest: int
    most: int
    # Of one replica, with all its actors.
    cpus: float


class Config(EngineConfig):
    served_model_name: str | list[str] | None = Field(
        None, description="The model's names in the API. Replies have the first. Default: as given."
    )
    tokenizer: str | None = Field(None, description="A name or folder. Default: the model's.")
    generation_config: Literal["auto", "vllm"] = Field(
        "auto", description="vllm drops the sampling defaults of generation_config.json."
    )
    chat_template: str | None = Field(
        None, min_length=1, description="A Jinja file, or its text. Default: the model's."
    )
    default_chat_template_kwargs: dict[str, Any] = Field(
        {}, description="Variables for the chat template, which a request's own override."
    )
    tool_call_parser: str = Field(
        "auto", description="How the model writes tool calls. auto tries its chat template."
    )
    reasoning_parser: str = Field(
        "auto", description="How the model marks its reasoning. auto tries its chat template."
    )
    special_tokens_in_messages: bool = Field(
        False, description="Let users, tool results and documents spell special tokens."
    )
    catalogues: dict[str, str] = Field(
        {}, description="Files of items by name, which a request can name in place of a choice."
    )
    api_key: list[SecretStr] = Field(
        [], description="Clients must send one of these. RAYLOOM_API_KEY keeps it out of ps."
    )
    allowed_origins: list[str] = Field([], description="Web origins that may call the API.")

    ingress_replicas: int | None = Field(
        None,
        ge=1,
        description="Replicas of Ingress, or the fewest. Default: 1, more with a GPU.",
    )
    ingress_max_replicas: int | None = Field(None, description="Autoscale Ingress up to this.")
    ingress_target_requests: float = Field(
        512, gt=0, description="The open requests per replica that autoscaling aims for."
    )
    ingress_cpus: float = Field(0.25, ge=0, description="CPUs that Ray reserves for each.")
    engine_replicas: int = Field(1, ge=1, description="Replicas of Engine, or the fewest.")
    engine_max_replicas: int | None = Field(None, description="Autoscale Engine up to this.")
    engine_target_load: float = Field(
        0.8, gt=0, description="The share of an engine's slots or KV that autoscaling aims to fill."
    )
    engine_cpus: float = Field(1, ge=0, description="CPUs that Ray reserves for each rank.")
    engine_gpus: float = Field(1, gt=0, le=1, description="The share of a GPU reserved for each.")
    engine_threads: int | None = Field(
        None, ge=1, description="Threads of a rank on the CPU. Default: the cores, split evenly."
    )
    engine_step_timeout_s: float = Field(
        300,
        gt=0,
        description="An engine whose step takes longer is replaced. It is 20 on several GPUs.",
    )
    postprocess_replicas: int | None = Field(
        None,
        ge=1,
        description="Replicas of Postprocess, or the fewest. Default: 1, more with a GPU.",
    )
    postprocess_max_replicas: int | None = Field(
        None, description="Autoscale Postprocess up to this."
    )
    postprocess_target_busy: float = Field(
        0.3, gt=0, lt=1, description="The share of its time on text that autoscaling aims for."
    )
    postprocess_cpus: float = Field(0.25, ge=0, description="CPUs that Ray reserves for each.")
    inline_batch_bytes: int = Field(
        1024, ge=0, description="Smaller token batches skip the object store. 0: none do."
    )

    upscale_delay_s: float = Field(
        10, ge=0, description="How long load must stay high before replicas are added."
    )
    downscale_delay_s: float = Field(
        300, ge=0, description="How long load must stay low before replicas are removed."
    )
    drain_s: float = Field(
        30, ge=0, description="After this, requests leave an engine or pool replica that is ending."
    )
    shutdown_timeout_s: float = Field(
        25, ge=0, description="How long `rayloom serve` lets open requests go on after a signal."
    )
    max_retries: int = Field(
        5, ge=0, description="How often a request may lose an actor and go on elsewhere."
    )
    recovery_timeout_s: float = Field(
        300, ge=0, description="How long a request waits when no engine or pool replica is ready."
    )

    max_body_bytes: int = Field(32 * 2**20, ge=1, description="The largest request body.")
    max_body_bytes_in_flight: int = Field(
        2**28, ge=1, description="All the bodies that an ingress replica is receiving or reading."
    )
    body_timeout_s: float = Field(30, gt=0, description="The longest pause in a request body.")
    max_reading_s: float = Field(
        30, gt=0, description="The time to parse and tokenize a request, and compile its grammar."
    )
    max_reading_bytes: int = Field(3 * 2**28, ge=1, description="The memory to do that in.")
    max_reply_bytes: int = Field(
        2**28, ge=1, description="The largest reply. A stream's own output does not count."
    )
    max_json_depth: int = Field(64, ge=4, description="The deepest nesting in a request body.")
    max_prompts: int = Field(1024, ge=1, description="Prompts in one request.")
    max_choices: int = Field(16384, ge=1, description="Prompts times n in one request.")
    max_search_tokens: int = Field(
        2**18, ge=1, description="A beam search's width times max_tokens times (1 + logprobs)."
    )
    max_logprobs: int = Field(20, ge=0, description="Alternatives with each scored token.")
    max_prompt_logprobs: int = Field(
        2**20, ge=1, description="A request's scored prompt tokens times n times (1 + logprobs)."
    )
    max_catalogue_items: int = Field(2**18, ge=1, description="Items in a choice.")
    max_grammar_bytes: int = Field(2**20, ge=1, description="A request's schemas or grammar.")
    max_images: int = Field(64, ge=0, description="Images in one request.")
    max_image_pixels: int = Field(50_000_000, ge=1, description="Pixels in one image.")
    max_request_pixels: int = Field(200_000_000, ge=1, description="Pixels in one request.")
    max_pixel_bytes_in_flight: int = Field(
        2**30, ge=1, description="With this much of resized images, an ingress replica answers 429."
    )
    allowed_media_domains: list[str] = Field(
        [], description="The hosts that images may be fetched from."
    )
    media_fetch_timeout_s: float = Field(5, gt=0, description="The time to fetch images in.")
    max_queue_length: int = Field(
        2048, ge=0, description="With this many choices waiting at every engine, requests get 429."
    )
    max_open_choices: int = Field(
        4096, ge=1, description="With this many queued or running, an ingress replica answers 429."
    )
    max_stream_buffer_bytes: int = Field(
        8 * 2**20, ge=1, description="A stream whose client falls this far behind is ended."
    )

    @field_validator("ingress_max_replicas", "engine_max_replicas", "postprocess_max_replicas")
    @classmethod
    def _not_under_the_fewest(cls, most: int | None, info: ValidationInfo) -> int | None:
        fewest_key = str(info.field_name).replace("_max", "")
        if most is not None and most < (info.data.get(fewest_key) or 1):
            raise ValueError(f"must be at least {fewest_key}")
        return most

    @field_validator("engine_gpus")
    @classmethod
    def _whole_gpus_for_ranks(cls, share: float, info: ValidationInfo) -> float:
        if share < 1 and info.data.get("tensor_parallel_size", 1) > 1:
            raise ValueError("must be 1 with tensor_parallel_size, as each rank needs a whole GPU")
        return share

    @field_validator("api_key", mode="before")
    @classmethod
    def _usable_keys(cls, keys: Any) -> Any:
        keys = [keys] if isinstance(keys, str) else keys
        if isinstance(keys, list) and any(not str(key).strip() for key in keys):
            raise ValueError("a key may not be empty")
        return keys

    @field_validator("served_model_name", mode="before")
    @classmethod
    def _usable_names(cls, given: Any) -> Any:
        names = given if isinstance(given, list) else [given]
        if given is not None and not (names and all(isinstance(one, str) and one for one in names)):
            raise ValueError("must be a name or a list of names, none of them empty")
        return given

    @property
    def model_names(self) -> tuple[str, ...]:
        """The names that a request may give. Replies and metrics have the first."""
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))

    @property
    def step_timeout_s(self) -> float:
        """A collective on a GPU has no timeout, so a rank that hangs shows only as a long step."""
        is_given = "engine_step_timeout_s" in self.model_fields_set
        on_several_gpus = self.device == "cuda" and self.tensor_parallel_size > 1
        return RANK_TIMEOUT_S if on_several_gpus and not is_given else self.engine_step_timeout_s

    @property
    def rank_resources(self) -> dict[str, float]:
        """What Ray reserves for each of an engine's ranks, if it has several."""
        cpus = {"CPU": max(self.engine_cpus, _FEWEST_CPUS_OF_A_RANK)}
        return cpus | {"GPU": 1} if self.device == "cuda" else cpus

    def with_key_from_environment(self) -> Self:
        found = (os.environ.get(name, "").strip() for name in ("RAYLOOM_API_KEY", "VLLM_API_KEY"))
        keys = self.api_key or [SecretStr(key) for key in found if key]
        return self.model_copy(update={"api_key": keys})

    def with_gpu_memory_shared(self) -> Self:
        """Engines that share a card share its memory too, unless the config says how."""
        if "gpu_memory_utilization" in self.model_fields_set:
            return self
        share = self.gpu_memory_utilization * self.engine_gpus
        return self.model_copy(update={"gpu_memory_utilization": share})

    def sizing(self, deployment: str) -> Sizing:
        fewest, most, cpus = (
            getattr(self, f"{deployment.lower()}_{key}")
            for key in ("replicas", "max_replicas", "cpus")
        )
        if fewest is None:
            # One GPU can keep several of these busy, while a CPU engine needs the cores itself.
            share = min(usable_cores(), _MOST_CORES_FOR_TEXT) // _CORES_PER_REPLICA[deployment]
            fewest = max(share, 1) if self.device == "cuda" and most is None else 1
        if deployment == "Engine" and self.tensor_parallel_size > 1:
            cpus = self.tensor_parallel_size * self.rank_resources["CPU"]
        return Sizing(fewest, most or fewest, cpus)

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self:
        """Takes vLLM's spellings too."""
        try:
            return cls.model_validate(in_our_terms(settings, cls.model_fields))
        except ValidationError as error:
            problems = [cls._describe(problem) for problem in error.errors()]
            raise StartupError("; ".join(problems)) from None

    @classmethod
    def _describe(cls, problem: Mapping[str, Any]) -> str:
        key = str(problem["loc"][0])
        if problem["type"] != "extra_forbidden":
            return f"{key}: {problem['msg']}"
        guesses = get_close_matches(key, cls.model_fields, n=1)
        hint = f" (did you mean {guesses[0]!r}?)" if guesses else ""
        return f"unknown config key {key!r}{hint}"
