"""The slices of the config that the engines and the store get. They see no other key."""

from pydantic import BaseModel, Field, ValidationInfo, field_validator

from engine.config import EngineConfig

# An engine with several ranks ends when one of them has been silent for so long.
RANK_TIMEOUT_S = 20.0
# Ray takes no bundle that asks for nothing.
_FEWEST_CPUS_OF_A_RANK = 0.01


class EngineReplicaConfig(EngineConfig):
    engine_replicas: int = Field(
        1, ge=0, description="Replicas of Engine, or the fewest. 0 lets an idle model sleep."
    )
    engine_max_replicas: int | None = Field(
        None, validate_default=True, description="Autoscale Engine up to this."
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
    prefill_replicas: int = Field(
        0, ge=0, description="Replicas of Prefill, which only compute long prompts, or the fewest."
    )
    prefill_max_replicas: int | None = Field(None, description="Autoscale Prefill up to this.")
    prefill_target_tokens: int = Field(
        32768, ge=1, description="The queued prompt tokens for each that autoscaling aims for."
    )
    prefill_min_tokens: int = Field(
        512, ge=1, description="A prompt with so many uncached tokens goes to a prefill engine."
    )
    inline_batch_bytes: int = Field(
        1024, ge=0, description="Smaller token batches skip the object store. 0: none do."
    )
    disable_log_stats: bool = Field(False, description="Do not log an engine's traffic every 10 s.")

    @field_validator("engine_gpus")
    @classmethod
    def _whole_gpus_for_ranks(cls, share: float, info: ValidationInfo) -> float:
        if share < 1 and info.data.get("tensor_parallel_size", 1) > 1:
            raise ValueError("must be 1 with tensor_parallel_size, as each rank needs a whole GPU")
        return share

    @field_validator("prefill_replicas", "prefill_max_replicas")
    @classmethod
    def _can_pass_pages(cls, count: int | None, info: ValidationInfo) -> int | None:
        has_cache = info.data.get("enable_prefix_caching", True)
        if count and (not has_cache or info.data.get("kv_offloading_size") == 0):
            raise ValueError("needs enable_prefix_caching, and a kv_offloading_size above 0")
        if count and info.data.get("prefill_replicas") == 0:
            raise ValueError("needs prefill_replicas of at least 1")
        return count

    @property
    def most_engines(self) -> int:
        prefills = self.prefill_max_replicas or self.prefill_replicas
        return (self.engine_max_replicas or self.engine_replicas) + prefills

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


class StoreConfig(BaseModel):
    kv_store_size: float | None = Field(
        None,
        ge=0,
        allow_inf_nan=False,
        description="GiB of Ray's object store for KV that leaves the engines, for all models. "
        "0: none. Default: a quarter of the object store of its node.",
    )
    kv_store_spills: bool = Field(
        False, description="Let Ray write the store's KV to disk, so that it can have any size."
    )
    kv_store_resource: str = Field(
        "node:__internal_head__",
        min_length=1,
        description="The store runs on a node that has this resource. By default that is the head.",
    )
