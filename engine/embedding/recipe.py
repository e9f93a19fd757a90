"""How a checkpoint turns a text into a vector, as its sentence-transformers files say."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.config import EngineConfig, StartupError
from engine.models.checkpoints.files import read_json
from engine.models.checkpoints.overrides import read_config_fields
from engine.models.info import longest_contexts, read_config
from engine.models.refusals import refuse_unless

# The switch that older files have for each mode, in the order in which their results are joined.
_MODE_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# vLLM's names, for `pooler_config`.
_POOLING_TYPES = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_RENAMED_OPTIONS = {"seq_pooling_type": "pooling_type", "use_activation": "normalize"}
_ACTIVATIONS = "Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"
# These count a text's positions from just after the id of their padding token.
POSITIONS_AFTER_PADDING = "roberta", "xlm-roberta", "camembert", "mpnet"


class Dense(NamedTuple):
    folder: str
    inputs: int
    outputs: int
    bias: bool
    # The name of a class in `torch.nn`.
    activation: str


@dataclass(frozen=True, kw_only=True)
class Recipe:
    # transformers' config.
    source: Any
    max_model_len: int
    # What goes ahead of every text, and whether the text is put in lower case.
    prefix: str
    lowercases: bool
    # Each mode makes one vector of an input's hidden states. They are joined, go through the dense
    # layers, and may then be scaled to length 1.
    modes: tuple[str, ...]
    dense_layers: tuple[Dense, ...]
    normalizes: bool
    # If set, only so many of a finished vector's numbers are kept.
    most_dimensions: int | None

    @property
    def dimensions(self) -> int:
        pooled = len(self.modes) * self.source.get_text_config().hidden_size
        whole = self.dense_layers[-1].outputs if self.dense_layers else pooled
        return min(whole, self.most_dimensions or whole)


def gives_embeddings(config: EngineConfig) -> bool:
    if config.runner == "generate" or (config.runner, config.convert) == ("pooling", "auto"):
        return config.runner == "pooling"
    name = _architecture(read_config_fields(config).get("architectures"))
    if name.endswith(("Model", "ForMaskedLM")) and "Head" not in name:
        return True
    if config.convert == "none":
        if config.runner == "pooling":
            raise StartupError(f"convert is none, but {name} gives embeddings only if converted")
        return False
    try:
        return bool(read_json(config, "modules.json", required=False))
    except StartupError:  # A model that generates must start from the cache while the hub is down.
        return False


def read_recipe(config: EngineConfig) -> Recipe:
    if config.tensor_parallel_size > 1:
        raise StartupError("an embedding model takes no tensor_parallel_size; add engine_replicas")
    source = read_config(config)
    refuse_unless("is_encoder_decoder", getattr(source, "is_encoder_decoder", False), (False,))
    try:
        return _read_files(config, source)
    except (LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"cannot read the sentence-transformers files: {error!r}") from error


def _read_files(config: EngineConfig, source: Any) -> Recipe:
    modules: Any = read_json(config, "modules.json", required=False)
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    dense_folders = [one["path"] for one in modules if one["type"].endswith(".Dense")]
    usual = ["Transformer", "Pooling", *["Dense"] * len(dense_folders)]
    refuse_unless("list of modules in modules.json", kinds, ([], usual, [*usual, "Normalize"]))

    is_causal = _architecture(source.architectures).endswith(("ForCausalLM", "LMHeadModel"))
    pooling: dict[str, Any] = {"pooling_mode": "lasttoken" if is_causal else "mean"}
    text: dict[str, Any] = {}
    whole: dict[str, Any] = {}
    if modules:
        refuse_unless("path of the first module", modules[0]["path"], ("",))
        pooling = read_json(config, f"{modules[1]['path']}/config.json")
        text = read_json(config, "sentence_bert_config.json", required=False)
        whole = read_json(config, "config_sentence_transformers.json", required=False)
    refuse_unless("transformer_task", text.get("transformer_task"), (None, "feature-extraction"))
    refuse_unless("processing_kwargs", text.get("processing_kwargs"), (None, {}))
    # With "message" among them, each text would go through the chat template.
    refuse_unless("modality_config", list(text.get("modality_config") or ["text"]), (["text"],))
    prefix = whole["prompts"][name] if (name := whole.get("default_prompt_name")) else ""
    if prefix:
        refuse_unless("include_prompt", pooling.get("include_prompt"), (None, True))

    options = _read_pooler_config(config)
    chosen = _POOLING_TYPES.get(options.get("pooling_type", ""))
    return Recipe(
        source=source,
        max_model_len=_max_model_len(config, source, text.get("max_seq_length")),
        prefix=prefix,
        lowercases=bool(text.get("do_lower_case")),
        modes=(chosen,) if chosen else _modes_of(pooling),
        dense_layers=tuple(_read_dense(config, folder) for folder in dense_folders),
        normalizes=options.get("normalize", not modules or "Normalize" in kinds),
        most_dimensions=whole.get("truncate_dim"),
    )


def _architecture(listed: Any) -> str:
    return str(listed[0]) if isinstance(listed, list) and listed else ""


def _read_pooler_config(config: EngineConfig) -> dict[str, Any]:
    options = {_RENAMED_OPTIONS.get(key, key): one for key, one in config.pooler_config.items()}
    allowed = {"pooling_type": tuple(_POOLING_TYPES), "normalize": (True, False)}
    for key, value in options.items():
        refuse_unless("key of pooler_config", key, tuple(allowed))
        refuse_unless(key, value, allowed[key])
    return options


def _modes_of(pooling: dict[str, Any]) -> tuple[str, ...]:
    switched_on = [mode for mode, switch in _MODE_SWITCHES.items() if pooling.get(switch)]
    named = pooling.get("pooling_mode") or switched_on or "mean"
    for mode in (modes := (named,) if isinstance(named, str) else tuple(named)):
        refuse_unless("pooling_mode", mode, tuple(_MODE_SWITCHES))
    return modes


def _read_dense(config: EngineConfig, folder: str) -> Dense:
    fields = read_json(config, f"{folder}/config.json")
    activation = fields.get("activation_function", "Tanh").rpartition(".")[2]
    refuse_unless("activation_function", activation, _ACTIVATIONS)
    refuse_unless("use_residual", fields.get("use_residual"), (None, False))
    sizes = fields["in_features"], fields["out_features"]
    return Dense(folder, *sizes, fields.get("bias", True), activation)


def _max_model_len(config: EngineConfig, source: Any, trained: int | None) -> int:
    """By default the length that it was trained with, which may be less than it has room for."""
    longest, _ = longest_contexts(source.get_text_config())
    if source.model_type in POSITIONS_AFTER_PADDING:
        longest -= source.pad_token_id + 1
    if longest and (config.max_model_len or 0) > longest:
        raise StartupError(f"max_model_len is {config.max_model_len}, over the model's {longest}")
    if config.max_model_len:
        return config.max_model_len
    if not longest:
        raise StartupError("config.json gives no context length; set max_model_len")
    tokenizer = read_json(config, "tokenizer_config.json", required=False)
    return int(min(trained or tokenizer.get("model_max_length") or longest, longest))
