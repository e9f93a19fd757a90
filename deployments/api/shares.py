"""The shares of each model's versions: the config's, or an admin's if those are newer.

An admin's order goes to the other ingress replicas through the ledger. Each of them reports it
back, so it outlives any one of these processes. It holds only under the config that it was given
under, and a replica that gets another config cancels it with a newer order.
"""

import time
from collections.abc import Mapping, Sequence

from deployments.api.served import ServedModel
from deployments.config.models import all_shares
from deployments.log import log
from deployments.metrics.ledger import ShareOrder
from deployments.metrics.reporter import Reporter
from preprocess.errors import RequestError, invalid


class Shares:
    def __init__(self, models: Sequence[ServedModel], reporter: Reporter) -> None:
        self._versions = {model.card.name: model.versions for model in models}
        self._reporter, self._orders = reporter, reporter.share_orders
        self._newest_at = 0.0
        self._has_new_config = False
        reporter.listeners.append(lambda answer: self._hear(answer.share_orders))

    async def change(self, name: str, given: Mapping[str, float]) -> dict[str, float]:
        """Returns once the other ingress replicas have them too."""
        versions = self._versions[name]
        try:
            shares = all_shares([one.version for one in versions], given) if given else {}
        except ValueError as error:
            raise invalid("shares", str(error)) from None
        if not await self._catch_up():
            raise RequestError("The shares cannot be changed now. Try again shortly.", status=503)
        self._give_order(name, shares)
        await self._reporter.trade_orders({name: self._orders[name]})
        shares = {one.version: one.share for one in versions}
        log.info("The shares of %s are now %s.", name, shares)
        return shares

    async def follow_config(self) -> None:
        """Call before the first request, and whenever the config has changed."""
        self._has_new_config = True
        self._apply()
        if any(len(versions) > 1 for versions in self._versions.values()):
            await self._catch_up()

    async def _catch_up(self) -> bool:
        if (orders := await self._reporter.trade_orders({})) is not None:
            self._hear(orders)
        return orders is not None

    def _hear(self, orders: Mapping[str, ShareOrder]) -> None:
        for name, order in orders.items():
            self._newest_at = max(self._newest_at, order.given_at)
            if order.config == self._config_of(name):
                self._obey(name, order.unless_older_than(self._orders.get(name)))
            elif self._has_new_config:
                self._give_order(name, {})
        self._has_new_config = False

    def _give_order(self, name: str, shares: dict[str, float]) -> None:
        # Another node's clock may be ahead.
        self._newest_at = max(time.time(), self._newest_at + 0.001)
        self._obey(name, ShareOrder(self._newest_at, self._config_of(name), shares))

    def _obey(self, name: str, order: ShareOrder) -> None:
        if order != self._orders.get(name):
            self._orders[name] = order
            self._apply()
            self._reporter.report_now()

    def _config_of(self, name: str) -> dict[str, tuple[str, float | None]]:
        versions = self._versions.get(name, ())
        return {one.version: (one.card.model_id, one.config.traffic_share) for one in versions}

    def _apply(self) -> None:
        for name, versions in self._versions.items():
            order = self._orders.get(name)
            ordered = order.shares if order and order.config == self._config_of(name) else {}
            for one in versions:
                one.ordered_share = ordered.get(one.version)
