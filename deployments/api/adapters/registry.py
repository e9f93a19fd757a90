"""One model's adapters: those of `lora_modules`, and those that are in `lora_dir` now."""

import asyncio
from functools import lru_cache
from pathlib import Path

from deployments.api.adapters.folder import AdapterFolder
from deployments.api.card import ModelCard
from deployments.api.errors import ApiError, invalid, unknown_model
from deployments.api.requests.kinds import AdapterChange
from deployments.config import Config
from engine.config import StartupError
from engine.messages import Adapter
from engine.models.peft import PeftAdapter

_CHECKS_REMEMBERED = 4096


class Adapters:
    def __init__(self, config: Config, card: ModelCard) -> None:
        self._config, self._shapes = config, card.adapter_shapes
        self._fixed = {one.name: Adapter(one.name, one.path) for one in config.lora_modules}
        self._folder = AdapterFolder(config.lora_dir) if config.lora_dir else None
        self._problem_of = lru_cache(_CHECKS_REMEMBERED)(self._find_problem)
        self._listing: asyncio.Future[list[str]] | None = None
        self._turn_to_list = asyncio.Lock()
        # As of the last look. A name counts only once `find` has confirmed it.
        self.names = dict.fromkeys(self._fixed)

    async def refresh(self) -> None:
        """All who ask while the folder is being listed share the next listing."""
        if self._folder is None:
            return
        begun_earlier = self._listing
        async with self._turn_to_list:
            if self._listing is None or self._listing is begun_earlier:
                self._listing = asyncio.ensure_future(asyncio.to_thread(self._folder.names))
            self.names = dict.fromkeys([*self._fixed, *await asyncio.shield(self._listing)])

    async def find(self, name: str) -> Adapter:
        """The adapter as it is at this moment. It is checked once for each version of its files."""
        return self._fixed.get(name) or await asyncio.to_thread(self._find_in_folder, name)

    def path_of(self, name: str) -> str:
        fixed = self._fixed.get(name)
        return fixed.path if fixed else str(Path(self._config.lora_dir or "", name))

    async def change(self, change: AdapterChange) -> None:
        if change.name in self._fixed:
            raise invalid("lora_name", "is in lora_modules, which only the config can change")
        try:
            await asyncio.to_thread(self._change_folder, change)
        except OSError as error:
            raise ApiError(f"lora_dir cannot be changed: {error.strerror}.") from None

    def _find_in_folder(self, name: str) -> Adapter:
        if self._folder is None or (adapter := self._folder.find(name)) is None:
            raise unknown_model(name)
        if problem := self._problem_of(adapter):
            raise invalid("model", f"the adapter `{name}` cannot be served: {problem}")
        return adapter

    def _change_folder(self, change: AdapterChange) -> None:
        assert self._folder is not None
        present = self._folder.find(change.name)
        if change.path is None:
            if present is None:
                raise ApiError(f"There is no adapter `{change.name}`.", "lora_name", 404)
            self._folder.remove(change.name)
            return
        target = self._folder.confine(change.path)
        if present and present.path != str(target) and not change.replaces:
            raise invalid("lora_name", "is in use; set load_inplace to replace that adapter")
        if problem := self._find_problem(Adapter(change.name, str(target))):
            raise invalid("lora_path", f"the adapter cannot be served: {problem}")
        self._folder.add(change.name, target)

    def _find_problem(self, adapter: Adapter) -> str | None:
        try:
            PeftAdapter(self._config, adapter.path, self._shapes)
        except (StartupError, OSError) as error:
            return str(error)
        return None
