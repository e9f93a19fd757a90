"""One model, as an ingress replica serves it."""

from deployments.api.adapters.registry import Adapters
from deployments.api.jobs.images import ImageLoader
from deployments.api.reading.tasks import ModelSetup, Outlook
from deployments.config import Config
from deployments.transport.dispatcher import Dispatcher


class ServedModel:
    def __init__(self, setup: ModelSetup, dispatcher: Dispatcher) -> None:
        self.card = setup.card
        self.dispatcher = dispatcher
        self.adapters = Adapters(setup.config, setup.card)
        self.images = ImageLoader(setup.config, setup.family) if setup.family else None

    @property
    def config(self) -> Config:
        return self.dispatcher.config

    @property
    def outlook(self) -> Outlook:
        return Outlook(
            self.dispatcher.room, not self.dispatcher.has_capacity(), self.adapters.names
        )

    @property
    def max_model_len(self) -> int:
        """The size of the cache is not known until an engine is ready."""
        return min(self.card.max_model_len, (self.dispatcher.room or self.card).max_model_len)

    def reconfigure(self, config: Config) -> None:
        self.dispatcher.config = config
        if self.images:
            self.images.config = config
