"""API keys. Each ingress replica checks them, so they hold on its own port too."""

import hashlib
import hmac
from collections.abc import Mapping
from itertools import product

from pydantic import SecretStr

from deployments.api.errors import ApiError


class Keys:
    def __init__(self, keys: list[SecretStr]) -> None:
        # Digests have one length, so a comparison's time tells nothing of a key's.
        self._digests = [hashlib.sha256(key.get_secret_value().encode()).digest() for key in keys]

    def check(self, headers: Mapping[str, str]) -> bytes:
        """Returns what tells the client's key from the others, and is empty if there are none.

        OpenAI's clients send a bearer token, and Anthropic's send `x-api-key`.
        """
        if not self._digests:
            return b""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        digests = [hashlib.sha256(key.strip().encode("latin-1")).digest() for key in offered]
        known = [pair[0] for pair in product(digests, self._digests) if hmac.compare_digest(*pair)]
        if not known:
            advice = "Send a valid API key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            error = ApiError(advice, status=401)
            error.headers["WWW-Authenticate"] = "Bearer"
            raise error
        return known[0]
