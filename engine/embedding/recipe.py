"""How a checkpoint turns a text into a vector or into logits, as its files say."""

from dataclasses import dataclass, replace
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from engine.config import EngineConfig, StartupError
from engine.embedding.heads import (
    AnswerTokens,
    Dense,
    answer_tokens,
    classifier_head,
    named_answer_tokens,
)
from engine.messages import Classifier
from engine.models.checkpoints.config import read_config_fields
from engine.models.checkpoints.files import read_json
from engine.models.info import attends_both_ways, longest_contexts, read_config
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
# sentence_bert_config.json can give these to transformers' loaders. Only a few change no vector.
_LOADING_OPTIONS = ["model_args", "tokenizer_args", "config_args"]
_LOADING_OPTIONS += ["model_kwargs", "processor_kwargs", "config_kwargs"]
_HARMLESS_OPTIONS = "trust_remote_code", "add_pooling_layer", "attn_implementation", "dtype"
# These count a text's positions from just after the id of their padding token.
POSITIONS_AFTER_PADDING = "roberta", "xlm-roberta", "camembert", "mpnet"
_CLASSIFIER = "ForSequenceClassification"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    # transformers' config.
    source: Any
    max_model_len: int
    # What goes ahead of every text, and whether the text is put in lower case.
    prefix: str
    lowercases: bool
    # Each mode makes one vector of an input's hidden states. They are joined, go through the head,
    # and may then be scaled to length 1. With no mode, transformers' class gives the logits.
    modes: tuple[str, ...]
    head: tuple[Dense | AnswerTokens, ...]
    normalizes: bool
    # If set, only so many of a finished vector's numbers are kept.
    most_dimensions: int | None
    # The lengths that its vectors were trained to be cut to. None is any length.
    shorter_dimensions: tuple[int, ...] | None
    classifier: Classifier | None = None
    # As in transformers, a decoder that classifies passes over this token at an input's end.
    final_padding: int | None = None

    @property
    def dimensions(self) -> int:
        pooled = len(self.modes) * self.source.get_text_config().hidden_size
        whole = self.head[-1].outputs if self.head else pooled or self.source.num_labels
        return min(whole, self.most_dimensions or whole)


def gives_embeddings(config: EngineConfig) -> bool:
    """Or scores, which are vectors too."""
    if config.convert in ("embed", "classify"):
        if config.runner == "generate":
            raise StartupError(f"convert is {config.convert}, but runner is generate")
        return True
    if config.runner == "generate" or (config.runner, config.convert) == ("pooling", "auto"):
        return config.runner == "pooling"
    name = _architecture(read_config_fields(config).get("architectures"))
    if name.endswith(("Model", "ForMaskedLM", _CLASSIFIER)) and "Head" not in name:
        return True
    if config.convert == "none":
        if config.runner == "pooling":
            raise StartupError(f"convert is none, but {name} gives embeddings only if converted")
        return False
    try:
        return bool(read_json(config, "modules.json", required=False, kind=list))
    except StartupError:  # A model that generates must start from the cache while the hub is down.
        return False


def read_recipe(config: EngineConfig) -> Recipe:
    if config.tensor_parallel_size > 1:
        raise StartupError("an embedding model takes no tensor_parallel_size; add engine_replicas")
    source = read_config(config)
    if own_class(source) and config.trust_remote_code:
        # That class may come with a config class of its own.
        source = read_config(config.model_copy(update={"model_impl": "transformers"}))
    else:
        _refuse_another_class(source)
    refuse_unless("is_encoder_decoder", getattr(source, "is_encoder_decoder", False), (False,))
    try:
        return _read_files(config, source)
    except (LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"cannot read the sentence-transformers files: {error!r}") from error


def own_class(source: Any) -> str:
    """The class in the checkpoint's own code that gives its states or logits, if it has one."""
    classes = getattr(source, "auto_map", None) or {}
    is_classifier = _architecture(source.architectures).endswith(_CLASSIFIER)
    return (is_classifier and classes.get(f"AutoModel{_CLASSIFIER}")) or classes.get(
        "AutoModel", ""
    )


def _is_decoder(source: Any) -> bool:
    # BERT and its kin can have either head.
    return (
        source.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and source.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    ) or _architecture(source.architectures).endswith(("ForCausalLM", "LMHeadModel"))


def _refuse_another_class(source: Any) -> None:
    """A decoder's weights fit transformers' class even if they were trained to attend both ways."""
    own, name = own_class(source), _architecture(source.architectures)
    if own and (_is_decoder(source) or not hasattr(transformers, own.rpartition(".")[2])):
        raise StartupError(f"the model has its own class, {own}; set trust_remote_code to run it")
    is_unknown = name and not hasattr(transformers, name)
    if is_unknown and _is_decoder(source) and not hasattr(source.get_text_config(), "is_causal"):
        raise StartupError(
            f"transformers has no class {name}, so how the model attends is unknown; "
            "set is_causal in hf_overrides, to false if it attends both ways"
        )


def _read_files(config: EngineConfig, source: Any) -> Recipe:
    modules = read_json(config, "modules.json", required=False, kind=list)
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    dense_folders = [one["path"] for one in modules if one["type"].endswith(".Dense")]
    is_causal = _is_decoder(source) and not attends_both_ways(source)
    pooling: dict[str, Any] = {"pooling_mode": "lasttoken" if is_causal else "mean"}
    text: dict[str, Any] = {}
    whole: dict[str, Any] = {}
    if modules:
        refuse_unless("path of the first module", modules[0]["path"], ("",))
        text = read_json(config, "sentence_bert_config.json", required=False)
        whole = read_json(config, "config_sentence_transformers.json", required=False)
    classifies = _classifies(config, source, kinds, whole)
    usual = ["Transformer", "Pooling", *["Dense"] * len(dense_folders)]
    others = [usual[:1], [usual[0], "LogitScore"]] if classifies else [[*usual, "Normalize"]]
    refuse_unless("list of modules in modules.json", kinds, ([], usual, *others))
    if "Pooling" in kinds:
        pooling = read_json(config, f"{modules[1]['path']}/config.json")
    _refuse_unknown_options(text, classifies)
    prefix = whole["prompts"][name] if (name := whole.get("default_prompt_name")) else ""
    if prefix:
        refuse_unless("include_prompt", pooling.get("include_prompt"), (None, True))

    options = _read_pooler_config(config)
    chosen = _POOLING_TYPES.get(options.get("pooling_type", ""))
    recipe = Recipe(
        source=source,
        max_model_len=_max_model_len(config, source, text.get("max_seq_length")),
        prefix=prefix,
        lowercases=bool(text.get("do_lower_case")),
        modes=(chosen,) if chosen else _modes_of(pooling),
        head=tuple(_read_dense(config, folder) for folder in dense_folders),
        normalizes=options.get("normalize", not modules or "Normalize" in kinds),
        most_dimensions=whole.get("truncate_dim"),
        shorter_dimensions=_shorter_dimensions(source),
    )
    if not classifies:
        return recipe
    if not recipe.head:
        recipe = _with_head(config, recipe, modules, is_causal)
    refuse_unless("pooling_type", chosen, (None, *recipe.modes))
    classifier = _read_classifier(config, recipe, whole, activates=options.get("normalize", True))
    return replace(recipe, normalizes=False, classifier=classifier)


def _classifies(config: EngineConfig, source: Any, kinds: list[str], whole: dict[str, Any]) -> bool:
    if config.convert in ("embed", "classify"):
        return config.convert == "classify"
    has_head = _architecture(source.architectures).endswith(_CLASSIFIER)
    return whole.get("model_type") == "CrossEncoder" or (has_head and "Pooling" not in kinds)


def _refuse_unknown_options(text: dict[str, Any], classifies: bool) -> None:
    """`text` is sentence_bert_config.json."""
    tasks = ("sequence-classification", "text-generation") if classifies else ()
    refuse_unless(
        "transformer_task", text.get("transformer_task"), (None, "feature-extraction", *tasks)
    )
    refuse_unless("processing_kwargs", text.get("processing_kwargs"), (None, {}))
    for group in _LOADING_OPTIONS:
        for option in text.get(group) or ():
            refuse_unless(f"option in {group}", option, _HARMLESS_OPTIONS)
    # With "message", texts go through the chat template, as only the pairs of a classifier do here.
    for modality in text.get("modality_config") or ():
        refuse_unless("modality_config", modality, ("text", "message") if classifies else ("text",))


def _with_head(config: EngineConfig, recipe: Recipe, modules: list[Any], is_causal: bool) -> Recipe:
    """For a classifier whose head is among the model's own tensors."""
    source, name = recipe.source, _architecture(recipe.source.architectures)
    answers = None
    if modules and modules[-1]["type"].endswith(".LogitScore"):
        fields = read_json(config, f"{modules[-1]['path']}/config.json")
        tokens = [fields.get("false_token_id"), fields["true_token_id"]]
        answers = answer_tokens(
            source, [one for one in tokens if one is not None], None not in tokens
        )
    elif is_causal and (hasattr(source, "classifier_from_token") or not name.endswith(_CLASSIFIER)):
        answers = named_answer_tokens(config, source)
    if answers:
        return replace(recipe, modes=("lasttoken",), head=(answers,))
    if not name.endswith(_CLASSIFIER):
        raise StartupError(f"{name or 'the model'} has no head that classifies")
    if own_class(source) or not (head := classifier_head(source, is_causal)):
        return replace(recipe, modes=())
    if not is_causal:
        return replace(recipe, modes=("cls",), head=head)
    padding = source.get_text_config().pad_token_id
    return replace(recipe, modes=("lasttoken",), head=head, final_padding=padding)


def _read_classifier(
    config: EngineConfig, recipe: Recipe, whole: dict[str, Any], activates: bool
) -> Classifier:
    source, count = recipe.source, recipe.dimensions
    names = source.id2label if source.num_labels == count else {}
    labels = tuple(str(names.get(number, f"LABEL_{number}")) for number in range(count))
    # sentence-transformers has kept the class of its activation in three places. An override wins.
    named = (
        config.hf_overrides.get("sentence_transformers", {}).get("activation_fn")
        or whole.get("activation_fn")
        or (getattr(source, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(source, "sbert_ce_default_activation_function", None)
        or ""
    ).rpartition(".")[2]
    refuse_unless("activation_fn", named, ("", "Identity", "Sigmoid", "Softmax"))
    if not activates or (count == 1 and named == "Identity"):
        return Classifier(labels, "identity")
    if named == "Sigmoid" or source.problem_type == "multi_label_classification":
        return Classifier(labels, "sigmoid")
    if source.problem_type == "regression":
        return Classifier(labels, "identity")
    return Classifier(labels, "softmax" if count > 1 else "sigmoid")


def _shorter_dimensions(source: Any) -> tuple[int, ...] | None:
    """The two fields are vLLM's."""
    if (listed := getattr(source, "matryoshka_dimensions", None)) is None:
        return None if getattr(source, "is_matryoshka", False) else ()
    if not (isinstance(listed, list) and all(isinstance(size, int) for size in listed)):
        raise StartupError(f"matryoshka_dimensions must be a list of integers: {listed!r:.100}")
    return tuple(listed)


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
    return Dense("linear", *sizes, fields.get("bias", True), activation, folder)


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
