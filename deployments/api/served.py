"""One model, as an ingress replica serves it."""

from deployments.api.adapters import Adapters
from deployments.api.images import ImageLoader
from deployments.api.keys import Key
from deployments.api.reading.tasks import ModelSetup, ModelStatus
from deployments.config import Config
from deployments.transport.dispatcher import Dispatcher


class ServedModel:
    def __init__(self, setup: ModelSetup, dispatcher: Dispatcher) -> None:
        self._setup, self.card = setup, setup.card
        self.dispatcher = dispatcher
        self.adapters = Adapters(setup.config, setup.card)
        self.images = ImageLoader(setup.config, setup.family) if setup.family else None

    @property
    def config(self) -> Config:
        return self.dispatcher.config

    def status_for(self, key: Key) -> ModelStatus:
        adapters = self.adapters.names
        return ModelStatus(
            self.dispatcher.capacity,
            not self.dispatcher.has_capacity(key.team),
            adapters if key.models is None else [name for name in key.models if name in adapters],
            not key.may_use(*self.config.model_names),
        )

    @property
    def max_model_len(self) -> int:
        return self._setup.context(self.dispatcher.capacity)

    def reconfigure(self, config: Config) -> None:
        self.dispatcher.config = config
        if self.images:
            self.images.config = config
