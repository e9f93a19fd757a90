"""The slices of the config that the engines and the pool get. They see no other key."""

from pydantic import BaseModel, Field, ValidationInfo, field_validator

from engine.config import EngineConfig

# An engine with several ranks ends when one of them has been silent for so long.
RANK_TIMEOUT_S = 20.0
# Ray takes no bundle that asks for nothing.
_FEWEST_CPUS_OF_A_RANK = 0.01


class EngineReplicaConfig(EngineConfig):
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


class PoolConfig(BaseModel):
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
