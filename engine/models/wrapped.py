"""Any transformers decoder, with our paged attention behind its attention interface.

The class sees a step as one sequence with odd positions, no mask and no cache. That is right only
if its tokens meet nowhere but in attention, which a probe checks at start.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface

from engine.config import StartupError
from engine.kernels.interface import AttentionSpec
from engine.kv_cache import KVCacheSpec
from engine.layers.adapters import AdapterStore
from engine.layers.context import ForwardContext
from engine.layers.decoder import DraftHead
from engine.layers.shape import ModelShape
from engine.layers.table_adapters import AdapterSlots
from engine.models.checkpoints.files import one_line
from engine.models.refusals import refuse_unless

_NAME = "rayloom"
_HARMLESS_TENSORS = ("position_ids", "cache_position")
_PROBE_TOKENS = 8


def _call_back(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """transformers hands the arguments of a forward pass down to each layer's attention."""
    return kwargs.pop(_NAME)(_AttentionCall(kwargs, *args)), None


AttentionInterface.register(_NAME, _call_back)


class _AttentionCall(NamedTuple):
    options: dict[str, Any]
    module: Any
    # [1, heads, tokens, head_dim]
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None


class WrappedDecoder:
    adapters: AdapterStore | None = None
    draft_head: DraftHead | None = None
    greedy_head = None

    def __init__(self, model: Any) -> None:
        self._model = model
        self._embedding = model.get_input_embeddings()
        self._decoder = decoder = model.get_decoder()
        decoder.set_attn_implementation(_NAME)
        self._decode = decoder.forward
        try:
            self._probe()
        except StartupError:
            raise
        except Exception as error:  # the class is not ours, and may raise anything
            problem = f"cannot run on paged attention: {one_line(error)}"
            raise StartupError(f"{type(model).__name__} {problem}") from error

    def embed(self, token_ids: Tensor, adapter_slots: AdapterSlots = None) -> Tensor:
        return self._embedding(token_ids)

    def forward(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        layers = enumerate(self._specs)

        def attend(call: _AttentionCall) -> Tensor:
            layer, spec = next(layers)
            attention, cache = context.paged(layer)
            parts = [part[0].transpose(0, 1) for part in (call.query, call.key, call.value)]
            heads = torch.cat(parts, dim=1).contiguous()
            # The class has applied its own norms and rotation.
            queries = attention.rotate_and_store(heads, None, None, cache)
            return attention.attend(queries, cache, spec).to(embeddings.dtype)[None]

        return self._run(embeddings, context.positions, attend).last_hidden_state[0]

    def logits(self, hidden: Tensor, adapter_slots: AdapterSlots = None) -> Tensor:
        return self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]

    def logits_among(self, hidden: Tensor, columns: Tensor, adapter_slots: AdapterSlots) -> Tensor:
        return self.logits(hidden)[:, columns]

    def _run(
        self, embeddings: Tensor, positions: Tensor, attend: Callable[[_AttentionCall], Tensor]
    ) -> Any:
        inputs = {"inputs_embeds": embeddings[None], "position_ids": positions[None]}
        return self._decode(**inputs, use_cache=False, **{_NAME: attend})

    def _probe(self) -> None:
        """Learn each layer's shape and spec, from passes in which a token sees only itself."""
        positions = torch.arange(_PROBE_TOKENS, device=self._model.device)
        tokens = positions + len(self._embedding.weight) // 2
        calls: list[_AttentionCall] = []

        def attend(call: _AttentionCall) -> Tensor:
            calls.append(call)
            group = call.query.shape[1] // call.key.shape[1]
            return call.value.repeat_interleave(group, 1).transpose(1, 2)

        output = self._run(self.embed(tokens), positions, attend)
        self._specs = [self._read_spec(layer, call) for layer, call in enumerate(calls)]
        shapes = sorted({(one.query.shape[1], *one.key.shape[1::2]) for one in calls})
        refuse_unless("mix of attention shapes", shapes, (shapes[:1],))
        backwards = self._run(self.embed(tokens.flip(0)), positions.flip(0), attend)
        pairs = (
            (output.last_hidden_state[0], backwards.last_hidden_state[0]),
            (calls[0].query.transpose(0, 2), calls[len(self._specs)].query.transpose(0, 2)),
        )
        if any((one - other.flip(0)).norm() > 0.03 * one.norm() for one, other in pairs):
            raise StartupError(
                f"{type(self._model).__name__} mixes tokens outside attention, or ignores "
                "position_ids, which is not supported"
            )
        # From here on, calling the model runs only its head, with whatever scaling that has.
        self._decoder.forward = lambda *_, inputs_embeds, **__: type(output)(
            last_hidden_state=inputs_embeds
        )
        hidden = output.last_hidden_state[0]
        num_heads, num_kv_heads, head_dim = shapes[0]
        if head_dim % 2:
            raise StartupError(f"the model's head size is odd, which is not supported: {head_dim}")
        cache = KVCacheSpec(num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim)
        self.shape = ModelShape(
            vocab_size=self.logits(hidden).shape[1],
            hidden_size=hidden.shape[1],
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            caches=tuple(replace(cache, window=spec.window) for spec in self._specs),
            layer_parameters=self._decoder.num_parameters(exclude_embeddings=True),
        )

    def _read_spec(self, layer: int, call: _AttentionCall) -> AttentionSpec:
        options = call.options
        refuse_unless("value head size", call.value.shape[3], (call.key.shape[3],))
        for name, value in (options | {"attention_mask": call.mask}).items():
            if isinstance(value, Tensor) and name not in _HARMLESS_TENSORS:
                raise StartupError(f"the model's attention takes {name}, which is not supported")
        causal = options.get("is_causal", getattr(call.module, "is_causal", True))
        refuse_unless("is_causal", causal, (True, None))
        # Some classes put their window only in the mask, which they do not build for us.
        config = self._decoder.config
        kinds = getattr(config, "layer_types", None)
        slides = not kinds or kinds[layer] == "sliding_attention"
        window = getattr(config, "sliding_window", None) if slides else None
        window = options.get("sliding_window", window)
        return AttentionSpec(
            scale=float(options.get("scaling") or call.key.shape[3] ** -0.5),
            window=window or 0,
            softcap=options.get("softcap") or 0.0,
        )
