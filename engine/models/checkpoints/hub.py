"""Files from the Hugging Face hub. One that it lacks is told apart from one that it cannot give."""

import contextlib
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    _CACHED_NO_EXIST,
    get_cached_repo_tree,
    hf_hub_download,
    is_offline_mode,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)

from engine.config import EngineConfig
from engine.progress import Progress
from engine.sizes import gib


def download(config: EngineConfig, name: str) -> Path | None:
    """None if the repository has no such file. Any other failure is raised as it comes."""
    # Asked first, because the hub's client retries for half a minute when it has no network.
    if (exists := _exists_by_the_cache(config, name)) is False:
        return None
    progress: Any = partial(_download_progress, name)
    try:
        return Path(hf_hub_download(config.model, name, tqdm_class=progress, **config.hub_location))
    except RemoteEntryNotFoundError:
        pass
    except LocalEntryNotFoundError as error:
        # Offline by choice, the cache stands for the repository, as a folder would.
        if is_offline_mode() and not exists:
            return None
        # A mirror answers with a bare 404, which the client reports as it does an outage.
        cause = error.__cause__
        if not (isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404):
            raise
    _remember_absence(config, name)
    return None


def cached(config: EngineConfig, name: str) -> Path | None:
    found = try_to_load_from_cache(config.model, name, **config.cache_location)
    return Path(found) if isinstance(found, str) else None


def _download_progress(file: str, /, **options: Any) -> Progress:
    size = f" ({gib(total)})" if (total := options.get("total")) else ""
    # The client may open a second bar, for putting the downloaded chunks together.
    is_second = bool(options.get("position"))
    return Progress(**options | {"desc": f"Downloading {file}{size}", "disable": is_second})


def _exists_by_the_cache(config: EngineConfig, name: str) -> bool | None:
    """Whether the cached commit has the file, or None if the cache cannot tell."""
    # This file comes first, and fetching it is what moves the cache on to a newer commit.
    if name == "config.json":
        return None
    if (found := try_to_load_from_cache(config.model, name, **config.cache_location)) is not None:
        return found is not _CACHED_NO_EXIST
    try:
        listing = get_cached_repo_tree(config.model, **config.cache_location)
    except CachedRepoTreeNotFoundError:
        return None
    return any(file.path == name for file in listing)


def _remember_absence(config: EngineConfig, name: str) -> None:
    """For a later start without a network. The client does so too, but not behind a mirror."""
    if neighbour := cached(config, "config.json"):
        snapshot = neighbour.parent
        marker = snapshot.parent.parent / ".no_exist" / snapshot.name / name
        with contextlib.suppress(OSError):  # the cache may be read-only
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
