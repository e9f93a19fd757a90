"""A replica of `Engine` or `Prefill`. It hosts an actor for each rank, and they die together."""

import asyncio
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.util import get_current_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deployments import preload
from deployments.config.replicas import RANK_TIMEOUT_S, EngineReplicaConfig, StoreConfig
from deployments.engines.actor import EngineActor, PrefillActor
from deployments.engines.cache import Membership
from deployments.engines.log_lines import ModelLabel
from deployments.engines.rank import FollowerActor, RankPlacement, reserved_gpus
from deployments.failed_start import reporting_failure
from deployments.folder_digests import refuse_changed_files
from deployments.server_folder import ServerFolder
from deployments.transport.host import ActorHost
from engine.config import StartupError
from engine.messages import VisionSpec


class Engine(ActorHost):
    _template = "torch"

    async def __init__(  # type: ignore[misc]
        self,
        config: EngineReplicaConfig,
        store: StoreConfig,
        model_id: str,
        digests: Mapping[str, str],
        label: ModelLabel,
        vision: VisionSpec | None,
        packed_tokens: bytes,
        server_folder: ServerFolder | None,
    ) -> None:
        self._followers: list[Any] = []
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        try:
            with reporting_failure(server_folder):
                await asyncio.to_thread(refuse_changed_files, digests)
                placement = await self._place_ranks(config, server_folder)
                context = serve.get_replica_context()
                actor = PrefillActor if context.deployment.startswith("Prefill") else EngineActor
                member = Membership(context.app_name, model_id, store, self._followers)
                await asyncio.gather(
                    self._launch(
                        actor,
                        config,
                        label,
                        vision,
                        packed_tokens,
                        placement,
                        member,
                    ),
                    *(
                        follower.start.remote(config, vision, rank, placement)
                        for rank, follower in enumerate(self._followers, 1)
                    ),
                )
                await self._announce(model_id)
        except Exception:
            self._end_ranks()
            raise

    async def check_health(self) -> None:
        if not self._followers:
            return await super().check_health()
        checks = [rank.check_health.remote() for rank in (self._actor, *self._followers)]
        try:
            await asyncio.wait_for(asyncio.gather(*checks), RANK_TIMEOUT_S)
        except (RayError, TimeoutError):
            # The others may wait in a collective for ever. Requests move on once rank 0 is dead.
            self._end_ranks()
            raise

    async def __del__(self) -> None:
        await super().__del__()
        self._end_ranks()

    async def _place_ranks(
        self, config: EngineReplicaConfig, server_folder: ServerFolder | None
    ) -> RankPlacement:
        """The replica has bundle 0 of its placement group, and lends its GPU to rank 0."""
        if (size := config.tensor_parallel_size) == 1:
            return RankPlacement(reserved_gpus(), None)
        group, on_gpus = get_current_placement_group(), config.device == "cuda"
        if group is None or group.bundle_count != size:
            raise StartupError(
                f"Engine's placement_group_bundles must be {size}, one for each rank"
            )
        remote_class: Any = ray.remote(FollowerActor)
        self._followers = [
            remote_class.options(
                num_cpus=0,
                num_gpus=int(on_gpus),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
                enable_task_events=False,
                runtime_env=preload.runtime_env(self._template),
            ).remote()
            for bundle in range(1, size)
        ]
        self._folder = tempfile.TemporaryDirectory(
            prefix="ranks-", dir=server_folder.path if server_folder else None
        )
        gpus = None
        if on_gpus:
            others = await asyncio.gather(*(one.gpus.remote() for one in self._followers))
            if not all(each := [reserved_gpus(), *others]):
                raise StartupError("Engine's ray_actor_options must keep num_gpus at 1")
            gpus = ",".join(map(str, each))
        return RankPlacement(gpus, Path(self._folder.name) / "meeting")

    def _end_ranks(self) -> None:
        for rank in filter(None, (self._actor, *self._followers)):
            ray.kill(rank)
        if self._folder:
            self._folder.cleanup()
