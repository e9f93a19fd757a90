"""Who may call the API, and on what terms: the keys of `api_key` and of `keys_file`.

Each ingress replica checks them, so that they hold on its own port too.
"""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from deployments.config import Config
from deployments.log import log
from engine.config import StartupError
from engine.messages import Team
from preprocess.errors import RequestError

_RELOAD_S = 1.0


def _as_list(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode("latin-1")).hexdigest()


_Name = Annotated[str, Field(pattern=r"^[\w.@-]{1,64}$", coerce_numbers_to_str=True)]
_Digest = Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")]


class Key(BaseModel):
    """An entry of `keys_file`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: _Name
    # With several, one secret can take over from another.
    sha256: Annotated[list[_Digest], BeforeValidator(_as_list), Field(repr=False)]
    models: Annotated[list[str], BeforeValidator(_as_list)] | None = None
    weight: float = Field(default=1, ge=0.001, le=1000)
    requests_per_minute: int | None = Field(default=None, ge=1)
    tokens_per_minute: int | None = Field(default=None, ge=1)
    max_open_requests: int | None = Field(default=None, ge=1)
    cache: _Name | None = None
    is_admin: bool = Field(default=False, alias="admin")

    @field_validator("sha256")
    @classmethod
    def _of_secrets(cls, digests: list[str]) -> list[str]:
        digests = list(map(str.lower, digests))
        if {_digest(""), _digest("\n")}.intersection(digests):
            raise ValueError("is that of an empty key")
        return digests

    @cached_property
    def team(self) -> Team | None:
        return Team(self.name, self.weight) if self.name else None

    @cached_property
    def cache_partition(self) -> bytes:
        """Keys share no cache unasked, or a hit would tell one what the other has sent."""
        owner = f"cache {self.cache}" if self.cache else f"key {self.name}"
        return hashlib.sha256(owner.encode()).digest() if self.name else b""

    def may_use(self, *names: str) -> bool:
        """`names` are those of one model, or of one adapter."""
        return self.models is None or any(name in self.models for name in names)


# Every client of a server that has no keys.
ANYONE = Key.model_construct(name="", sha256=[], is_admin=True)


class Keys:
    def __init__(self, config: Config) -> None:
        self.are_needed = bool(config.api_key or config.keys_file)
        digests = dict.fromkeys(_digest(key.get_secret_value()) for key in config.api_key)
        self._plain = [
            # A place in the list may go to another's secret, and the cache must not go with it.
            Key(name=f"key-{number}", sha256=[digest], admin=True, cache=digest)
            for number, digest in enumerate(digests, 1)
        ]
        self._path = config.keys_file
        self._by_digest = self._parse(self._read()) if self._path else _by_digest(self._plain)

    def check(self, headers: Mapping[str, str]) -> Key:
        """OpenAI's clients send a bearer token, and Anthropic's send `x-api-key`."""
        if not self.are_needed:
            return ANYONE
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for offered in token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""):
            # Only digests are compared, so the time that it takes tells nothing of a secret.
            if key := self._by_digest.get(_digest(offered.strip())):
                return key
        advice = "Send a valid API key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        error = RequestError(advice, status=401)
        error.headers["WWW-Authenticate"] = "Bearer"
        raise error

    async def follow_file(self) -> None:
        """While the file is broken, as in the middle of a write, its last good keys hold."""
        seen, problem = None, ""
        while self._path:
            try:
                if (content := await asyncio.to_thread(self._read)) != seen:
                    seen, before = content, self._by_digest
                    self._by_digest, problem = await asyncio.to_thread(self._parse, content), ""
                    if self._by_digest != before:
                        log.info("The keys have changed, and there are %d.", len(self._by_digest))
            except StartupError as error:
                if problem != (problem := str(error)):
                    log.error("%s. The keys stay as they were.", problem)
            await asyncio.sleep(_RELOAD_S)

    def _read(self) -> bytes:
        try:
            return Path(str(self._path)).read_bytes()
        except OSError as error:
            raise StartupError(f"keys_file cannot be read: {error}") from None

    def _parse(self, content: bytes) -> dict[str, Key]:
        """No message quotes the file, where a secret may stand by mistake."""
        try:
            entries = yaml.safe_load(content)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            where = f", at line {mark.line + 1}" if mark else ""
            raise StartupError(f"keys_file is not valid YAML{where}") from None
        if not isinstance(entries, list):
            raise StartupError("keys_file must be a list of keys, or [] for none")
        keys = self._plain.copy()
        for number, entry in enumerate(entries, 1):
            try:
                keys.append(Key.model_validate(entry))
            except ValidationError as error:
                problem = error.errors()[0]
                field = "".join(f"{part:.24}: " for part in map(str, problem["loc"][:1]))
                raise StartupError(f"keys_file, entry {number}: {field}{problem['msg']}") from None
        return _by_digest(keys)


def _by_digest(keys: list[Key]) -> dict[str, Key]:
    found: dict[str, Key] = {}
    for name, count in Counter(key.name for key in keys).items():
        if count > 1:
            raise StartupError(f"keys_file: two keys have the name {name}")
    for key in keys:
        for digest in key.sha256:
            if (other := found.setdefault(digest, key)) is not key:
                raise StartupError(f"keys_file: {other.name} and {key.name} have the same secret")
    return found
