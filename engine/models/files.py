"""A model's files, from its folder or from the hub."""

import json
import textwrap
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from engine.config import EngineConfig, StartupError


class MissingFile(StartupError):
    pass


def one_line(error: Exception) -> str:
    return textwrap.shorten(str(error), 240)


def model_file(config: EngineConfig, name: str) -> Path:
    if (folder := Path(config.model)).is_dir():
        if not (folder / name).is_file():
            raise MissingFile(f"the model folder {config.model!r} has no {name}")
        return folder / name
    try:
        return Path(hf_hub_download(config.model, name, revision=config.revision))
    except (EntryNotFoundError, OSError, ValueError) as error:
        kind = MissingFile if isinstance(error, EntryNotFoundError) else StartupError
        raise kind(
            f"model {config.model!r} is not a folder, and the hub did not give its {name}: "
            f"{one_line(error)}"
        ) from error


def read_json(config: EngineConfig, name: str, required: bool = True) -> dict[str, Any]:
    try:
        return json.loads(model_file(config, name).read_bytes())
    except MissingFile:
        if required:
            raise
        return {}
    except ValueError as error:
        raise StartupError(f"cannot read {name}: {error}") from error
