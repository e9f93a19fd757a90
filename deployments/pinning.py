"""Fixes which commit each name on the hub stands for, once, when the app is built.

Replicas start at any time. After a push, a new one would load other weights.
"""

import contextlib
from pathlib import Path

from deployments.config import Config
from deployments.log import log
from engine.models.checkpoints.files import MissingFile, model_file
from engine.models.peft import CONFIG_FILE

_TOKENIZER_FILES = "tokenizer_config.json", "tokenizer.json", "tekken.json", "config.json"


def pinned(config: Config) -> Config:
    """Every revision of the hub becomes a commit."""

    def commit(name: str, revision: str | None, *files: str) -> str | None:
        if Path(name).is_dir() or Path(name).is_absolute():
            if revision:
                log.warning("The revision %r has no effect, as %s is a folder.", revision, name)
            return None
        location = config.model_copy(update={"model": name, "revision": revision})
        for file in files[:-1]:
            with contextlib.suppress(MissingFile):
                return model_file(location, file).parent.name
        # The hub's cache keeps each commit's files in a folder of that name.
        return model_file(location, files[-1]).parent.name

    changes: dict[str, object] = {"revision": commit(config.model, config.revision, "config.json")}
    if config.tokenizer or config.tokenizer_revision:
        source = config.tokenizer or config.model
        changes["tokenizer_revision"] = commit(source, config.tokenizer_revision, *_TOKENIZER_FILES)
    if (draft := config.speculative_config) and draft.model:
        revision = commit(draft.model, draft.revision, "config.json")
        changes["speculative_config"] = draft.model_copy(update={"revision": revision})
    changes["lora_modules"] = [
        one.model_copy(update={"revision": commit(one.path, one.revision, CONFIG_FILE)})
        for one in config.lora_modules
    ]
    return config.model_copy(update=changes)
