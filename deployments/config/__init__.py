"""The keys behind `serve.yaml`'s `args` and the flags of `rayloom serve`."""

import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple, Self, TypeVar

from pydantic import BaseModel, Field, SecretStr, ValidationError, ValidationInfo, field_validator

from deployments.config.replicas import EngineReplicaConfig, StoreConfig
from deployments.from_vllm.settings import in_our_terms
from engine.config import StartupError
from engine.container import usable_cores
from preprocess.config import CatalogueFile, PreprocessConfig, RequestLimits

_Slice = TypeVar("_Slice", bound=BaseModel)

_CORES_PER_REPLICA = {"Ingress": 4, "Postprocess": 8}
_MOST_CORES_FOR_TEXT = 16
# Each protocol has a pattern for a collector's address, and an example.
_OTLP_ENDPOINTS = {
    "grpc": (r"((grpc|https?)://)?[^/\s]+/?", "grpc://127.0.0.1:4317"),
    "http/protobuf": (r"https?://[^/\s]+/\S+", "http://127.0.0.1:4318/v1/traces"),
}

# What is left of a variable or a template that nothing has filled in.
_UNEXPANDED = re.compile(r"\$\{.*\}|\$\(.*\)|\{\{.*\}\}|^(\$[A-Za-z_]\w*|%\w+%|None|null)$")


class HttpLimits(BaseModel):
    """These apply before a request's model is known, so all models share them."""

    max_body_bytes: int = Field(32 * 2**20, ge=1, description="The largest request body.")
    max_body_bytes_in_flight: int = Field(
        2**28, ge=1, description="All the bodies that an ingress replica is receiving or reading."
    )
    body_timeout_s: float = Field(30, gt=0, description="The longest pause in a request body.")
    max_reading_s: float = Field(
        30, gt=0, description="The time to parse and tokenize a request, and compile its grammar."
    )
    max_reading_bytes: int = Field(3 * 2**28, ge=1, description="The memory to do that in.")
    max_json_depth: int = Field(64, ge=4, description="The deepest nesting in a request body.")


class ModelLimits(RequestLimits):
    """Like those above, these can change while the ingress runs."""

    max_reply_bytes: int = Field(
        2**28, ge=1, description="The largest reply. A stream's own output does not count."
    )
    max_pixel_bytes_in_flight: int = Field(
        2**30, ge=1, description="With this much of resized images, an ingress replica answers 429."
    )
    allowed_media_domains: list[str] = Field(
        [], description="The hosts that images may be fetched from."
    )
    media_fetch_timeout_s: float = Field(5, gt=0, description="The time to fetch images in.")
    max_queue_length: int = Field(
        2048, ge=0, description="With this many choices waiting for each engine, requests get 429."
    )
    max_open_choices: int = Field(
        4096, ge=1, description="With this many queued or running, an ingress replica answers 429."
    )
    max_stream_buffer_bytes: int = Field(
        8 * 2**20, ge=1, description="A stream whose client falls this far behind is ended."
    )


def _usable_key(key: Any) -> SecretStr:
    """A mistake in a script must not open the server. No message shows the key."""
    if not isinstance(key, str | None):
        raise ValueError("a key must be text, so put it in quotes")
    if not (key := (key or "").strip()):
        raise ValueError("a key may not be empty; leave the setting out to serve without one")
    if _UNEXPANDED.search(key):
        raise ValueError("a key looks like a variable that was not expanded; give its value")
    if not (key.isascii() and key.isprintable()):
        raise ValueError("a key must be printable ASCII, as clients can send nothing else")
    return SecretStr(key)


def otlp_protocol() -> str:
    """Reads OpenTelemetry's own variables. The default is vLLM's."""
    general = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    return os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or general or "grpc"


class Sizing(NamedTuple):
    fewest: int
    most: int
    # One replica reserves so many, for all its actors.
    cpus: float


class ModelConfig(ModelLimits, PreprocessConfig, EngineReplicaConfig):
    """The keys that each entry of `models` may set for itself."""

    served_model_name: str | list[str] | None = Field(
        None, description="The model's names in the API. Replies have the first. Default: as given."
    )
    model_version: str | None = Field(
        None,
        pattern=r"^[A-Za-z0-9_.-]{1,64}$",
        coerce_numbers_to_str=True,
        description="Tells it from other entries of models with the same name.",
    )
    traffic_share: float | None = Field(
        None, ge=0, le=100, description="Its percent of that name's traffic. Default: what is left."
    )
    tokenizer: str | None = Field(None, description="A name or folder. Default: the model's.")
    tokenizer_revision: str | None = Field(
        None, description="Its branch, tag or commit. Default: revision, if it is the model's."
    )
    skip_tokenizer_init: bool = Field(
        False, description="Load no tokenizer. A text is then token ids with spaces between them."
    )
    generation_config: Literal["auto", "vllm"] = Field(
        "auto", description="vllm drops the sampling defaults of generation_config.json."
    )
    chat_template: str | None = Field(
        None, min_length=1, description="A Jinja file, or its text. Default: the model's."
    )
    enable_prompt_tokens_details: bool = Field(
        True, description="Give cached_tokens in the usage of completions and chats."
    )
    catalogues: dict[str, str | CatalogueFile] = Field(
        {}, description="Files of items by name, each as a path or as an object with its settings."
    )
    allow_runtime_lora_updating: bool = Field(
        False, description="Let clients add and remove the adapters of lora_dir by HTTP."
    )

    engine_target_load: float = Field(
        0.8, gt=0, description="How full autoscaling aims to keep an engine."
    )
    target_ttft_s: float | None = Field(
        None, gt=0, description="In place of that, scale for 99 of 100 first tokens within this."
    )
    upscale_delay_s: float = Field(
        1, ge=0, description="How long load must stay high before replicas are added."
    )
    downscale_delay_s: float = Field(
        300, ge=0, description="How long load must stay low before replicas are removed."
    )
    drain_s: float = Field(
        30, ge=0, description="After this, requests leave an engine or pool replica that is ending."
    )
    max_retries: int = Field(
        5, ge=0, description="How often a request may lose an actor and go on elsewhere."
    )
    recovery_timeout_s: float = Field(
        300, ge=0, description="How long a request waits when no engine or pool replica is ready."
    )

    @field_validator("served_model_name", mode="before")
    @classmethod
    def _usable_names(cls, given: Any) -> Any:
        names = given if isinstance(given, list) else [given]
        if given is not None and not (names and all(isinstance(one, str) and one for one in names)):
            raise ValueError("must be a name or a list of names, none of them empty")
        return given

    @field_validator("allow_runtime_lora_updating")
    @classmethod
    def _confined_to_a_folder(cls, is_allowed: bool, info: ValidationInfo) -> bool:
        if is_allowed and not info.data.get("lora_dir"):
            raise ValueError("needs lora_dir, the folder that clients are confined to")
        return is_allowed

    @property
    def model_names(self) -> tuple[str, ...]:
        """The names that a request may give. Replies and metrics have the first."""
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))

    @property
    def label(self) -> str:
        """Tells it from the app's other models and versions, in the ledger and in the log."""
        return "@".join(filter(None, (self.model_names[0], self.model_version)))


class Config(HttpLimits, StoreConfig, ModelConfig):
    """Every key, as it holds for one model. `models.py` makes one of these for each."""

    api_key: list[SecretStr] = Field(
        [], description="Clients must send one of these. RAYLOOM_API_KEY keeps it out of ps."
    )
    keys_file: str | None = Field(
        None, min_length=1, description="A YAML file of named keys, with their weights and limits."
    )
    allowed_origins: list[str] = Field([], description="Web origins that may call the API.")
    enable_log_requests: bool = Field(
        False, description="Log a line for each request, with none of its text."
    )
    otlp_traces_endpoint: str | None = Field(
        None, description="Send OpenTelemetry spans to this collector, as grpc://HOST:4317."
    )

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
    room_timeout_s: float | None = Field(
        None,
        ge=0,
        description="How long a redeploy waits for room before old replicas go first. "
        "Default: 60, or 600 on a cluster that can get machines.",
    )
    shutdown_timeout_s: float = Field(
        25, ge=0, description="How long open requests may go on after a signal to stop."
    )

    @field_validator(
        *(f"{one}_max_replicas" for one in ("ingress", "engine", "prefill", "postprocess"))
    )
    @classmethod
    def _not_under_the_fewest(cls, most: int | None, info: ValidationInfo) -> int | None:
        fewest_key = str(info.field_name).replace("_max", "")
        if most is None and fewest_key == "engine_replicas" and info.data.get(fewest_key) == 0:
            raise ValueError(f"must be given when {fewest_key} is 0")
        if most is not None and most < (info.data.get(fewest_key) or 1):
            raise ValueError(f"must be at least {fewest_key}, and at least 1")
        return most

    @field_validator("api_key", mode="before")
    @classmethod
    def _usable_keys(cls, keys: Any) -> Any:
        keys = keys if isinstance(keys, list) else [keys]
        return [_usable_key(key) for key in keys or [""]]

    @field_validator("otlp_traces_endpoint")
    @classmethod
    def _usable_collector(cls, endpoint: str | None) -> str | None:
        if endpoint is None:
            return None
        if (protocol := otlp_protocol()) not in _OTLP_ENDPOINTS:
            raise ValueError(f"OpenTelemetry's protocol is {protocol!r}; use grpc or http/protobuf")
        pattern, example = _OTLP_ENDPOINTS[protocol]
        if not re.fullmatch(pattern, endpoint):
            raise ValueError(f"must look like {example}, as OpenTelemetry's protocol is {protocol}")
        return endpoint

    def with_key_from_environment(self) -> Self:
        if self.api_key:
            return self
        keys = []
        for name in filter(os.environ.__contains__, ("RAYLOOM_API_KEY", "VLLM_API_KEY")):
            try:
                keys.append(_usable_key(os.environ[name]))
            except ValueError as error:
                raise StartupError(f"{name}: {error}") from None
        return self.model_copy(update={"api_key": keys})

    def with_gpu_memory_shared(self) -> Self:
        """Engines that share a card share its memory too, unless the config says how."""
        if "gpu_memory_utilization" in self.model_fields_set:
            return self
        share = self.gpu_memory_utilization * self.engine_gpus
        return self.model_copy(update={"gpu_memory_utilization": share})

    def only(self, kind: type[_Slice]) -> _Slice:
        """The slice that a deployment gets."""
        values = {key: getattr(self, key) for key in kind.model_fields}
        return kind.model_construct(self.model_fields_set & values.keys(), **values)

    def sizing(self, deployment: str) -> Sizing:
        name = deployment.lower()
        fewest, most = getattr(self, f"{name}_replicas"), getattr(self, f"{name}_max_replicas")
        is_engine = deployment in ("Engine", "Prefill")
        cpus = self.engine_cpus if is_engine else getattr(self, f"{name}_cpus")
        if fewest is None:
            # One GPU can keep several of these busy, while a CPU engine needs the cores itself.
            share = min(usable_cores(), _MOST_CORES_FOR_TEXT) // _CORES_PER_REPLICA[deployment]
            fewest = max(share, 1) if self.device == "cuda" and most is None else 1
        if is_engine and self.tensor_parallel_size > 1:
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
        key, *inner = map(str, problem["loc"])
        if key in ("speculative_config", "lora_modules"):
            is_extra = problem["type"] == "extra_forbidden"
            return (
                f"{'.'.join([key, *inner])}: {'is not supported' if is_extra else problem['msg']}"
            )
        if problem["type"] != "extra_forbidden":
            return f"{key}: {problem['msg']}"
        guesses = get_close_matches(key, cls.model_fields, n=1)
        hint = f" (did you mean {guesses[0]!r}?)" if guesses else ""
        return f"unknown config key {key!r}{hint}"
