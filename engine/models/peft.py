"""Reads a LoRA adapter as PEFT saves it, and refuses by name what Rayloom cannot apply."""

import hashlib
import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, FiniteFloat, NonNegativeInt, ValidationError
from torch import Tensor

from engine.config import EngineConfig, StartupError
from engine.layers.adapters import (
    EXPERTS_DOWN,
    EXPERTS_GATE_UP,
    EXPERTS_UP,
    MODEL_PREFIX,
    AdapterWeights,
    Factors,
    MatrixShape,
    matrix_name,
    rank_limit,
)
from engine.layers.context import Shape
from engine.layers.table_adapters import EMBEDDING, HEAD, SavedRows, TableWeights
from engine.models.checkpoints.files import MissingFile, model_file
from engine.models.checkpoints.weights import errors_naming, shapes_in
from engine.models.loading import HEADS, TEXT_MODELS

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin"
# Each of these makes an adapter more than a pair of matrices for each module.
_LACKING = (
    *("use_dora", "lora_bias", "layer_replication", "alora_invocation_tokens", "arrow_config"),
    *("use_qalora", "use_bdlora", "kasa_config"),
)
# These ways to start training also change the base model, unless the adapter was converted.
_CHANGING_THE_BASE = "pissa", "olora", "corda", "loftq", "astra", "lora_ga"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OF_ONE_EXPERT = re.compile(r"(layers\.\d+)\.mlp\.experts\.(\d+)\.(\w+)")
# Each module of an expert lies in a stacked matrix, and in one half of that matrix's outputs.
_GATE, _UP, _DOWN = (EXPERTS_GATE_UP, 0), (EXPERTS_GATE_UP, 1), (EXPERTS_DOWN, 0)
_EXPERT_MODULES = {"gate_proj": _GATE, "up_proj": _UP, "down_proj": _DOWN}
_EXPERT_MODULES |= {"w1": _GATE, "w3": _UP, "w2": _DOWN}

_TABLE_MODULES = {f"{model}.{EMBEDDING}": EMBEDDING for model in TEXT_MODELS}
_TABLE_MODULES |= {EMBEDDING: EMBEDDING} | dict.fromkeys(HEADS, HEAD)
_TABLE_TENSOR = re.compile(
    rf"(?:base_model\.model\.)?({'|'.join(map(re.escape, _TABLE_MODULES))})\.(.+)"
)
# A table's A and B.
_FACTORS = {
    EMBEDDING: ("lora_embedding_A", "lora_embedding_B"),
    HEAD: ("lora_A.weight", "lora_B.weight"),
}
_TRAINED_ROWS = "token_adapter.trainable_tokens_delta"
# A table may be saved under several of these names. The first that it has is the one in use.
_COPIES = (
    *("modules_to_save.weight", "weight", "base_layer.weight"),
    *("token_adapter.base_layer.weight", "original_module.weight"),
)


class _Settings(BaseModel):
    """The fields of adapter_config.json that are read.

    The ranks are those of the tensors, so `r` and `rank_pattern` are not needed.
    """

    lora_alpha: FiniteFloat = 8
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] | None = None
    use_rslora: bool | None = False
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None

    def scale_of(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        matching = (
            alpha
            for pattern, alpha in patterns
            if re.fullmatch(rf"(.*\.)?({pattern.pattern})", module)
        )
        return next(matching, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def is_trained_whole(self, module: str) -> bool:
        return module.endswith(tuple(self.modules_to_save or ()))

    def trained_tokens(self, module: str) -> list[int]:
        if not isinstance(indices := self.trainable_token_indices or [], dict):
            return indices
        # A tied head has the tokens of the embedding.
        own = (tokens for name, tokens in indices.items() if module.endswith(name))
        return next(own, None) or next(iter(indices.values()))


class _Pair(NamedTuple):
    """Two tensors of the file, and where they go in a matrix."""

    a: str
    b: str
    rank: int
    scale: float
    # These are set if the pair is for just one expert, and for its gates (0) or its ups (1).
    expert: int | None = None
    half: int = 0


class PeftAdapter:
    """Making one reads only the config and the tensors' shapes, and checks those."""

    def __init__(
        self,
        config: EngineConfig,
        path: str,
        shapes: Mapping[str, MatrixShape],
        revision: str | None = None,
    ) -> None:
        """`path` is a folder or a hub name, and `shapes` is as in the model's `AdapterStore`."""
        # A folder that has gone must not be looked for on the hub.
        if Path(path).is_absolute() and not Path(path).is_dir():
            raise StartupError(f"there is no folder {path!r}")
        location = config.model_copy(update={"model": path, "revision": revision})
        self._config_text = model_file(location, CONFIG_FILE).read_bytes()
        self._settings = _read_settings(self._config_text)
        self._file, self._shapes = _weights_file(location), shapes
        with errors_naming(self._file):
            self._stored = dict(shapes_in(self._file))
        if not self._stored:
            raise StartupError("it has no tensors")
        self._tables = _Tables(config, self._settings, self._stored, shapes[HEAD])
        rest = {name: one for name, one in self._stored.items() if name not in self._tables.tensors}
        self._pairs: dict[str, list[_Pair]] = defaultdict(list)
        for module, tensors in _by_module(rest, self._settings).items():
            name, pair = self._place(module, tensors["A"], tensors["B"])
            limit = config.max_lora_rank
            if pair.rank > (rank_limit(name, limit) if pair.expert is None else limit):
                raise StartupError(f"{module} has rank {pair.rank}, and max_lora_rank is {limit}")
            self._pairs[name].append(pair)

    def digest(self) -> bytes:
        with errors_naming(self._file), self._file.open("rb") as weights:
            return digest_of(self._config_text, weights)

    def read(self, digest: bytes, is_tied: bool) -> AdapterWeights:
        """If the files still have this digest. `is_tied` is of the base's embedding and head."""
        with errors_naming(self._file):
            # The file is not mapped, since overwriting it meanwhile would then end this process.
            data = np.fromfile(self._file, np.uint8).data
            if self._file.suffix == ".safetensors":
                tensors = _tensors_in(data)
            else:
                tensors = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        (found := hashlib.sha256(self._config_text)).update(data)
        shapes = {name: tuple(one.shape) for name, one in tensors.items()}
        if shapes != self._stored or found.digest() != digest:
            raise StartupError("its files have changed since the request came")
        for name in self._tables.tensors:
            if not tensors[name].sum(dtype=torch.float32).isfinite():
                raise StartupError(f"its tensor {name} is not finite")
        return AdapterWeights(
            matrices={name: partial(self._factors, name, tensors) for name in self._pairs},
            tables=self._tables.read(tensors, is_tied),
        )

    def _place(self, module: str, a: str, b: str) -> tuple[str, _Pair]:
        """The matrix that a module's tensors are for."""
        name, expert, half = matrix_name(module), None, 0
        (lines, inputs), (outputs, columns) = self._stored[a], self._stored[b]
        if (found := _OF_ONE_EXPERT.fullmatch(name)) and found[3] in _EXPERT_MODULES:
            matrix, half = _EXPERT_MODULES[found[3]]
            if (matrix, half) == _UP and f"{found[1]}.{EXPERTS_UP}" in self._shapes:
                matrix, half = EXPERTS_UP, 0
            name, expert = f"{found[1]}.{matrix}", int(found[2])
        elif (stack := name.replace(".base_layer", "")).endswith(".experts"):
            # PEFT wraps the module once for each of its parameters, and does not say for which.
            down = self._shapes.get(f"{stack}.down_proj")
            rising = "up_proj" if f"{stack}.up_proj" in self._shapes else "gate_up_proj"
            parameter = "down_proj" if down and down[1:] == (outputs, inputs) else rising
            module = f"{module.replace('.base_layer', '')}.{parameter}"
            name = matrix_name(module)
        model = re.match(MODEL_PREFIX, module)
        in_text_model = model and model[0].removesuffix(".") in ("", *TEXT_MODELS)
        if not in_text_model or (shape := self._shapes.get(name)) is None:
            raise StartupError(
                f"it changes {module}, which is not an attention or MLP matrix of this model's "
                "text, or is not among lora_target_modules"
            )
        stacked = shape.experts if expert is None else 1
        halves = 2 if expert is not None and name.endswith(EXPERTS_GATE_UP) else 1
        wanted = shape.outputs // halves, shape.inputs
        has_ranks = lines == columns and lines > 0 and lines % stacked == 0
        if (outputs, inputs) != wanted or not has_ranks or (expert or 0) >= shape.experts:
            raise StartupError(
                f"it is for a model of another shape: {module} is {wanted[0]} by {wanted[1]} "
                f"here, but its B is {outputs} by {columns}, and its A is {lines} by {inputs}"
            )
        rank = lines // stacked
        return name, _Pair(a, b, rank, self._settings.scale_of(module, rank), expert, half)

    def _factors(self, name: str, tensors: Mapping[str, Tensor]) -> Factors:
        (experts, outputs, inputs), pairs = self._shapes[name], self._pairs[name]
        if (pair := pairs[0]).expert is None:
            # The lines of A go by expert and then by rank, and the columns of B the other way.
            b = tensors[pair.b].float().mul(pair.scale).view(outputs, pair.rank, experts)
            return Factors(tensors[pair.a].reshape(experts, pair.rank, inputs), b.permute(2, 0, 1))
        halves, rank = 1 + name.endswith(EXPERTS_GATE_UP), max(one.rank for one in pairs)
        a = torch.zeros(experts, halves, rank, inputs)
        b = torch.zeros(experts, halves, outputs // halves, halves, rank)
        for one in pairs:
            a[one.expert, one.half, : one.rank] = tensors[one.a]
            b[one.expert, one.half, :, one.half, : one.rank] = tensors[one.b].float() * one.scale
        return Factors(a.flatten(1, 2), b.view(experts, outputs, -1))


def digest_of(config_text: bytes, weights: io.BufferedIOBase) -> bytes:
    return hashlib.file_digest(weights, lambda: hashlib.sha256(config_text)).digest()


def _tensors_in(data: memoryview) -> dict[str, Tensor]:
    """Views of a safetensors file. Its library would copy them, and hold up the steps meanwhile."""
    body = 8 + int.from_bytes(data[:8], "little")
    header, tensors = json.loads(bytes(data[8:body])), {}
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise ValueError(f"{name} is of type {entry['dtype']}")
        start, end = (body + offset for offset in entry["data_offsets"])
        tensors[name] = torch.frombuffer(data[start:end], dtype=dtype).view(entry["shape"])
    return tensors


def _read_settings(config_text: bytes) -> _Settings:
    try:
        fields = json.loads(config_text)
    except ValueError as error:
        raise StartupError(f"cannot read {CONFIG_FILE}: {error}") from error
    if not isinstance(fields, dict):
        raise StartupError(f"{CONFIG_FILE} is not a JSON object")
    refused = [name for name in _LACKING if fields.get(name)]
    for name, usual in (("peft_type", "LORA"), ("bias", "none")):
        if (fields.get(name) or usual) != usual:
            refused.append(name)
    if str(fields.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
        refused.append("init_lora_weights")
    if refused:
        raise StartupError(f"its {refused[0]} is not supported: {fields[refused[0]]!r:.100}")
    try:
        return _Settings.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise StartupError(f"{CONFIG_FILE}: {problem['loc'][0]}: {problem['msg']}") from None


def _weights_file(location: EngineConfig) -> Path:
    usual, older = WEIGHT_FILES
    try:
        return model_file(location, usual)
    except MissingFile as absence:
        try:
            return model_file(location, older)
        except MissingFile:
            raise absence from None


def _by_module(stored: Mapping[str, Shape], settings: _Settings) -> dict[str, dict[str, str]]:
    """The names of each module's A and B."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name, shape in stored.items():
        if not (found := _TENSOR.fullmatch(name)) or len(shape) != 2:
            why = ""
            if any(f"{module}." in name for module in settings.modules_to_save or ()):
                why = ": modules_to_save may have only the embedding and the head"
            raise StartupError(f"its tensor {name:.200} is not supported{why}")
        modules[found[1]][found[2]] = name
    if halved := [module for module, tensors in modules.items() if len(tensors) < 2]:
        raise StartupError(f"it has only one of lora_A and lora_B for {halved[0]}")
    return modules


class _Table(NamedTuple):
    module: str
    # The file's name for each tensor, by its name within the module.
    tensors: dict[str, str]

    @property
    def copy(self) -> str | None:
        return next(filter(None, map(self.tensors.get, _COPIES)), None)


class _Tables:
    """The tensors for the embedding and the head. Making one checks their shapes."""

    def __init__(
        self,
        config: EngineConfig,
        settings: _Settings,
        stored: Mapping[str, Shape],
        base: MatrixShape,
    ) -> None:
        self._settings, self._stored, self._width = settings, stored, base.inputs
        self._tables: dict[str, _Table] = {}
        for name, shape in stored.items():
            if (found := _TABLE_TENSOR.fullmatch(name)) and len(shape) == 2:
                table, part = _TABLE_MODULES[found[1]], found[2].replace(".default", "")
                if part in (*_FACTORS[table], _TRAINED_ROWS, *_COPIES):
                    self._tables.setdefault(table, _Table(found[1], {})).tensors[part] = name
        # The names of the file's tensors that this reads.
        self.tensors = {name for one in self._tables.values() for name in one.tensors.values()}
        lengths = {length for name in self._tables for length in self._check(config, name)}
        self._num_tokens = max(lengths, default=base.outputs)
        if self._num_tokens > base.outputs:
            raise StartupError(
                f"it was trained with a vocabulary of {self._num_tokens} tokens, and the model has "
                f"{base.outputs}. Merge it into the resized model, and serve that"
            )
        if len(lengths) > 1:
            raise StartupError(f"its tensors are for vocabularies of {sorted(lengths)} tokens")
        for module, tensors in self._tables.values():
            if _TRAINED_ROWS in tensors:
                tokens, count = settings.trained_tokens(module), stored[tensors[_TRAINED_ROWS]][0]
                if len(tokens) != count or max(tokens, default=0) >= self._num_tokens:
                    raise StartupError(f"its trainable_token_indices do not fit {module}")

    def read(self, tensors: Mapping[str, Tensor], is_tied: bool) -> dict[str, TableWeights]:
        if not self._tables:
            return {}
        saved = {name: self._saved_rows(name, tensors, is_tied) for name in (EMBEDDING, HEAD)}
        if is_tied and _are_equal(*saved.values()):
            saved[HEAD] = saved[EMBEDDING]
        weights = {}
        for name, rows in saved.items():
            table, factors = self._tables.get(name), None
            if table and _FACTORS[name][0] in table.tensors:
                a, b = (tensors[table.tensors[part]].float() for part in _FACTORS[name])
                b = b * self._settings.scale_of(table.module, len(a))
                factors = (a.T, b) if name == EMBEDDING else (b, a.T)
            weights[name] = TableWeights(self._num_tokens, rows, factors)
        return weights

    def _check(self, config: EngineConfig, name: str) -> list[int]:
        """Returns the size of the vocabulary, once for each tensor that shows it."""
        module, tensors = self._tables[name]
        shapes = {part: self._stored[tensor] for part, tensor in tensors.items()}
        a, b = (shapes.pop(part, None) for part in _FACTORS[name])
        if a and b and a[0] == b[1] > 0:
            if a[0] > config.max_lora_rank:
                limit = config.max_lora_rank
                raise StartupError(f"{module} has rank {a[0]}, and max_lora_rank is {limit}")
            if config.lora_target_modules and name not in config.lora_target_modules:
                raise StartupError(f"it changes {module}, which is not among lora_target_modules")
            shapes["LoRA"] = (a[1], b[0]) if name == EMBEDDING else (b[0], a[1])
        elif a or b:
            raise StartupError(f"it has no matching pair of A and B for {module}")
        for part, (_, width) in shapes.items():
            if width != self._width:
                raise StartupError(
                    f"it is for a model of another shape: {module} is {self._width} wide here, "
                    f"but its {part} is {width} wide"
                )
        return [shape[0] for part, shape in shapes.items() if part != _TRAINED_ROWS]

    def _saved_rows(self, name: str, tensors: Mapping[str, Tensor], is_tied: bool) -> SavedRows:
        """As in PEFT, a tie passes on a copy of the base's table, and the embedding's tokens."""
        own = [self._tables[name]] if name in self._tables else []
        others = [one for other, one in self._tables.items() if is_tied and other != name]
        sharing = [one for one in others if not self._settings.is_trained_whole(one.module)]
        copy = next((tensors[one.copy] for one in (*own, *sharing) if one.copy), None)
        for module, names in own + others if name == HEAD else own:
            if _TRAINED_ROWS in names:
                tokens = torch.tensor(self._settings.trained_tokens(module), dtype=torch.int64)
                return SavedRows(copy, (tokens, tensors[names[_TRAINED_ROWS]]))
        return SavedRows(copy)


def _are_equal(*pair: SavedRows) -> bool:
    parts = ((one.copy, *(one.trained or (None, None))) for one in pair)
    return all(
        one is other or (one is not None and other is not None and torch.equal(one, other))
        for one, other in zip(*parts, strict=True)
    )
