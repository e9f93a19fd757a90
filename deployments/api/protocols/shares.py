"""The route that changes the shares of a model's versions."""

from pydantic import BaseModel

from deployments.api.protocols.body import Body, ShareChange


class SharesState(BaseModel):
    model: str
    shares: dict[str, float]


class SharesBody(Body):
    model: str
    # In percent, by version. With none at all, the config's hold again.
    shares: dict[str, float]

    def request(self) -> ShareChange:
        return ShareChange(self.shares)
