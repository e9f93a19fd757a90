"""API keys. Each ingress replica checks them, so they hold on its own port too."""

import hashlib
import hmac

from pydantic import SecretStr

from deployments.api.errors import ApiError


class Keys:
    def __init__(self, keys: list[SecretStr]) -> None:
        # Digests have one length, so a comparison's time tells nothing of a key's.
        self._digests = [hashlib.sha256(key.get_secret_value().encode()).digest() for key in keys]

    def check(self, authorization: str) -> None:
        if not self._digests:
            return
        scheme, _, key = authorization.partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        matches = sum(hmac.compare_digest(digest, known) for known in self._digests)
        if scheme.lower() != "bearer" or not matches:
            error = ApiError("Send a valid API key as: Authorization: Bearer KEY", status=401)
            error.headers["WWW-Authenticate"] = "Bearer"
            raise error
