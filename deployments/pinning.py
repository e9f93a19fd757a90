"""Fixes which files a model's name stands for, once, when the app is built.

Replicas start at any time. After a push or an overwrite, a new one would load other weights.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from deployments.config import Config
from deployments.log import log
from engine.config import StartupError
from engine.models.checkpoints.files import MissingFile, model_file
from engine.models.peft import CONFIG_FILE

_TOKENIZER_FILES = "tokenizer_config.json", "tokenizer.json", "tekken.json", "config.json"
_WEIGHTS = "*model*.safetensors", "pytorch_model*.bin"
_SETTINGS = ("config.json", "*_config.json", "*.index.json", "chat_template.*")
# Of sentence-transformers, whose modules are in numbered folders.
_MODULES = "modules.json", "[0-9]_*/*"
_VOCABULARY = ("tokenizer.*", "*tokens*.json", "tekken.json", "vocab.*", "merges.txt")
# Reading all the weights would take minutes, and training changes them throughout.
_SAMPLES, _SAMPLE_BYTES = 256, 4096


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


def folder_digests(config: Config) -> dict[str, str]:
    """By path, for the files of a model or tokenizer that is a folder, and so has no commit."""
    return {str(file): _digest(file) for file in sorted(_files_of(config))}


def refuse_changed_files(digests: Mapping[str, str]) -> None:
    """A node needs only some of the files, and whatever needs a missing one says so itself."""
    for path, digest in digests.items():
        if Path(path).is_file() and _digest(Path(path)) != digest:
            raise StartupError(
                f"{path} has changed since the app was built, and would not match the other "
                "replicas; put it back, or start the app again"
            )


def _files_of(config: Config) -> Iterator[Path]:
    for folder in map(Path, {config.model, config.tokenizer or config.model}):
        for pattern in (*_WEIGHTS, *_SETTINGS, *_MODULES, *_VOCABULARY):
            yield from filter(Path.is_file, folder.glob(pattern))


def _digest(file: Path) -> str:
    size = file.stat().st_size
    with file.open("rb", buffering=0) as data:
        if size <= _SAMPLES * _SAMPLE_BYTES or not any(map(file.match, _WEIGHTS)):
            return hashlib.file_digest(data, "sha256").hexdigest()
        digest = hashlib.sha256(size.to_bytes(8))
        for sample in range(_SAMPLES):
            data.seek(sample * (size - _SAMPLE_BYTES) // (_SAMPLES - 1))
            digest.update(data.read(_SAMPLE_BYTES))
        return digest.hexdigest()
