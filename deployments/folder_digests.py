"""Tells whether a model's folder still has the files that it had when the app was built.

An engine's replica imports this, and must not load torch, which only its actors need.
"""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from deployments.config import Config
from engine.config import StartupError

_WEIGHTS = "*.safetensors", "*model*.bin"
_SETTINGS = ("config.json", "*_config.json", "*.index.json", "chat_template.*")
# sentence-transformers keeps its modules in numbered folders.
_MODULES = "modules.json", "[0-9]_*/*"
_VOCABULARY = (
    "tokenizer.*",
    "*tokens*.json",
    "tekken.json",
    "tiktoken.model",
    "vocab.*",
    "merges.txt",
)
# Reading all the weights would take minutes, and training changes them throughout.
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def folder_digests(config: Config) -> dict[str, str]:
    """A model or tokenizer in a folder has no commit, so each of its files gets a digest."""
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
