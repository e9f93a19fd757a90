"""Which weights answer a line, as far as the server's list of models tells."""

import json
from hashlib import blake2b
from typing import Any, NamedTuple


class Origin(NamedTuple):
    """What a result says of the model that made it."""

    # The model that its request names, and the one that its answer names. Either may be empty.
    asked: str
    answered: str
    # Empty in a result that was written before results had one.
    mark: str


class Listing:
    def __init__(self, body: Any) -> None:
        """From the answer to `GET /v1/models`."""
        data = body.get("data") if isinstance(body, dict) else None
        listed = (one for one in data if isinstance(one, dict)) if isinstance(data, list) else ()
        self.entries: dict[str, dict[str, Any]] = {str(one.get("id")): one for one in listed}

    def origin_of(self, asked: str, answered: str) -> Origin:
        names = list(self.entries)
        if asked:
            # Some servers have one model, which answers to any name.
            names = [asked] if asked in self.entries else names if len(names) == 1 else []
        else:
            # The first model that can answer does so, which makes those ahead of it count too.
            names = names[: names.index(answered) + 1 if answered in self.entries else 1]
        identities = json.dumps(list(dict.fromkeys(map(self._identity_of, names))))
        return Origin(asked, answered, blake2b(identities.encode(), digest_size=6).hexdigest())

    def still_has(self, origin: Origin) -> bool:
        if origin.mark:
            return self.origin_of(origin.asked, origin.answered) == origin
        # Only Rayloom is known to list each name that it answers to.
        has_all_names = any("fingerprint" in entry for entry in self.entries.values())
        return not has_all_names or (origin.asked or origin.answered) in ("", *self.entries)

    def _identity_of(self, name: str) -> str:
        entry = self.entries[name]
        return str(entry.get("fingerprint") or (name, entry.get("root")))
