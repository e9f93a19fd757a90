"""The layers after pooling: an embedding's dense layers, or a classifier's head."""

from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import linear

from engine.config import EngineConfig, StartupError
from engine.layers.context import Weights
from engine.models.checkpoints.files import model_file
from engine.models.checkpoints.weights import open_weights
from engine.models.formats.tensors import FLOATS
from engine.models.loading import HEADS, TEXT_MODELS
from engine.models.refusals import refuse_unless

# The two layers that each kind of classifier puts on its first token. There is a tanh between.
_ENCODER_HEADS = {"bert": ("bert.pooler.dense", "classifier")} | dict.fromkeys(
    ("roberta", "xlm-roberta", "camembert"), ("classifier.dense", "classifier.out_proj")
)


class Dense(NamedTuple):
    # The module that has its tensors, and the folder within the model's that has their file.
    name: str
    inputs: int
    outputs: int
    bias: bool = True
    # The name of a class in `torch.nn`.
    activation: str = "Identity"
    folder: str = ""

    def load(self, config: EngineConfig, device: torch.device) -> "DenseLayer":
        weights = open_weights(config, device, self.folder)
        weight = _read_floats(weights, f"{self.name}.weight", self.outputs, self.inputs)
        bias = _read_floats(weights, f"{self.name}.bias", self.outputs) if self.bias else None
        return DenseLayer(weight, bias, self.activation, device)


class AnswerTokens(NamedTuple):
    """The head of a model that generates, cut down to the tokens that it may answer with."""

    token_ids: tuple[int, ...]
    # If set, there are two tokens and one output: the second's logit less the first's.
    subtracts: bool
    # The shape of the whole head, and whether the embedding serves where the files have none.
    shape: tuple[int, int]
    is_tied: bool

    @property
    def outputs(self) -> int:
        return len(self.token_ids) - self.subtracts

    def load(self, config: EngineConfig, device: torch.device) -> "DenseLayer":
        weights = open_weights(config, device)
        tables = [*(f"{model}.embed_tokens" for model in TEXT_MODELS), "embed_tokens"]
        name = next(filter(weights.has_module, [*HEADS, *tables * self.is_tied]), HEADS[0])
        refuse_unless("lm_head with a bias", bool(weights.shape_of(f"{name}.bias")), (False,))
        rows = _read_floats(weights, f"{name}.weight", *self.shape)[list(self.token_ids)].float()
        return DenseLayer(rows.diff(dim=0) if self.subtracts else rows, None, "Identity", device)


class DenseLayer:
    """It computes in float32."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: str, device: torch.device
    ) -> None:
        self._weight = weight.to(device, torch.float32, copy=True)
        self._bias = None if bias is None else bias.to(device, torch.float32, copy=True)
        self._activation = getattr(torch.nn, activation)()

    def __call__(self, x: Tensor) -> Tensor:
        return self._activation(linear(x, self._weight, self._bias))


def _read_floats(weights: Weights, name: str, *shape: int) -> Tensor:
    if (tensor := weights.read(name, shape)).dtype not in FLOATS:
        raise StartupError(f"a quantized head is not supported: {name} is in {tensor.dtype}")
    return tensor


def classifier_head(source: Any, is_causal: bool) -> tuple[Dense, ...]:
    """The head of transformers' class. It is empty for a class that must compute its own."""
    size, labels = source.get_text_config().hidden_size, source.num_labels
    if is_causal:
        return (Dense("score", size, labels, bias=False),)
    if names := _ENCODER_HEADS.get(source.model_type):
        return Dense(names[0], size, size, activation="Tanh"), Dense(names[1], size, labels)
    return ()


def answer_tokens(source: Any, token_ids: list[int], subtracts: bool) -> AnswerTokens:
    text = source.get_text_config()
    for name in ("final_logit_softcapping", "logits_scaling", "logit_scale"):
        refuse_unless(f"{name} with answer tokens", getattr(text, name, None), (None, 1))
    if not all(token in range(text.vocab_size) for token in token_ids):
        raise StartupError(f"the answer tokens {token_ids} are not all in the vocabulary")
    is_tied = any(getattr(one, "tie_word_embeddings", False) for one in (source, text))
    return AnswerTokens(tuple(token_ids), subtracts, (text.vocab_size, text.hidden_size), is_tied)


def named_answer_tokens(config: EngineConfig, source: Any) -> AnswerTokens:
    """The three fields are vLLM's. Without them, a model answers yes or no."""
    words = getattr(source, "classifier_from_token", None) or ["no", "yes"]
    method = getattr(source, "method", "from_2_way_softmax")
    refuse_unless("method", method, ("from_2_way_softmax", "no_post_processing"))
    subtracts = method == "from_2_way_softmax"
    if not isinstance(words, list) or (subtracts and len(words) != 2):
        raise StartupError(
            "classifier_from_token must list two tokens, the false one first, "
            "unless method is no_post_processing"
        )
    tokenizer = Tokenizer.from_file(str(model_file(config, "tokenizer.json")))
    token_ids: list[Any] = [tokenizer.token_to_id(str(word)) for word in words]
    if None in token_ids:
        word = words[token_ids.index(None)]
        raise StartupError(f"classifier_from_token: the tokenizer has no token {word!r}")
    return answer_tokens(source, token_ids, subtracts)
