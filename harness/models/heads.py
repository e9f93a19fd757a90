"""Draft heads in plain torch, with no cache: to train one, to save one, and to compare with."""

import json
from copy import deepcopy

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import pad
from transformers import LlamaConfig
from transformers.modeling_layers import MtpLayer
from transformers.models.llama import modeling_llama as llama


def _causal(length):
    return torch.full((length, length), -torch.inf).triu(1)[None, None]


class _Head(nn.Module):
    """Row p takes the served model's features at p, and the token at p + 1."""

    @torch.no_grad()
    def draft(self, model, tokens, count, allowed=None, **inputs):
        """The greedy draft that follows these tokens. `inputs` are the model's, for any images."""
        # The tokens that pad it are seen by none of the others, and give the draft's RoPE angles.
        padded, angles = torch.tensor([[*tokens, *[0] * count]]), []
        if (kinds := inputs.get("mm_token_type_ids")) is not None:
            inputs["mm_token_type_ids"] = pad(kinds, (0, padded.shape[1] - kinds.shape[1]))
        with model.get_decoder().rotary_emb.register_forward_hook(
            lambda *call: angles.extend(call[2])
        ):
            states = model(padded, output_hidden_states=True, **inputs).hidden_states
        features, following = self.features(states)[:, : len(tokens) - 1], list(tokens[1:])
        for _ in range(count):
            embeddings = model.get_input_embeddings()(torch.tensor([following]))
            hidden = self(embeddings, features, [one[:, : len(following)] for one in angles])[
                :, -1:
            ]
            scores = self.scores(model, hidden[0, 0])
            following.append(max(allowed or scores, key=scores.get))
            features = torch.cat([features, hidden], dim=1)
        return following[len(tokens) - 1 :]

    def shaken(self):
        """With random weights that are large enough for every one to matter."""
        torch.manual_seed(1)
        for name, one in self.state_dict().items():
            if one.is_floating_point():
                one.normal_(0.7 if "norm" in name else 0, 0.15)
        return self.eval()


class Mtp(_Head):
    """transformers' layer of multi-token prediction, with the model's own kind of block."""

    def __init__(self, model):
        super().__init__()
        text, config = model.get_decoder(), deepcopy(model.config.get_text_config())
        self.index, config._attn_implementation = config.num_hidden_layers, "eager"
        config.num_hidden_layers += 1
        if getattr(config, "layer_types", None):
            config.layer_types = [*config.layer_types, "full_attention"]
        self.layer = MtpLayer(config, type(text.layers[0]), type(text.norm), self.index)
        self.is_qwen = config.model_type.startswith("qwen")

    def features(self, states):
        return states[-1]

    def forward(self, embeddings, features, models_angles):
        mask = _causal(features.shape[1])
        return self.layer(embeddings, features, models_angles, mask, None, None)

    def scores(self, model, hidden):
        return dict(enumerate(model.lm_head(hidden).tolist()))

    def add_to(self, folder):
        """Writes its tensors into a checkpoint, by the names that the published ones have."""
        last = f"model.layers.{self.index}"
        names = {"mtp_block": last, "post_norm": f"{last}.shared_head.norm"}
        names |= {name: f"{last}.{name}" for name in ("enorm", "hnorm", "eh_proj")}
        if self.is_qwen:
            names = {"mtp_block": "mtp.layers.0", "post_norm": "mtp.norm", "eh_proj": "mtp.fc"}
            names |= {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"}
        tensors = {}
        for name, tensor in self.layer.state_dict().items():
            module, _, rest = name.partition(".")
            tensors[f"{names[module]}.{rest}"] = tensor
        save_file(tensors, folder / "mtp.safetensors", {"format": "pt"})
        files = {name: one.name for one in folder.glob("*.safetensors") for name in load_file(one)}
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )


class Eagle3(_Head):
    """Its tensors have the names that the paper's code and SpecForge give them."""

    def __init__(self, target, tokens, layer_ids=None, norm_before_residual=False, **sizes):
        """`tokens` are those that it can draft, in order. `target` is the served model's config."""
        super().__init__()
        names = "vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"
        names += "num_attention_heads", "num_key_value_heads"
        fields = {name: getattr(target, name) for name in names} | sizes
        self.config = config = LlamaConfig(num_hidden_layers=1, **fields)
        config._attn_implementation = "eager"
        self.layer_ids, self.norm_before_residual = layer_ids, norm_before_residual
        width, self.midlayer = config.hidden_size, llama.LlamaDecoderLayer(config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(attention := self.midlayer.self_attn, name).out_features
            setattr(attention, name, nn.Linear(2 * width, outputs, bias=False))
        self.midlayer.hidden_norm, self.norm = llama.LlamaRMSNorm(width), llama.LlamaRMSNorm(width)
        self.fc = nn.Linear(3 * width, width, bias=False)
        self.lm_head = nn.Linear(width, len(tokens), bias=False)
        self.rope = llama.LlamaRotaryEmbedding(config)
        self.register_buffer("d2t", tokens - torch.arange(len(tokens)))
        self.register_buffer("t2d", torch.isin(torch.arange(config.vocab_size), tokens))

    def features(self, states):
        count = len(states) - 1
        chosen = self.layer_ids or (2, count // 2, count - 3)
        return self.fc(torch.cat([states[index] for index in sorted(chosen)], dim=-1))

    def forward(self, embeddings, features, models_angles=None):
        layer, length = self.midlayer, features.shape[1]
        normed = layer.hidden_norm(features)
        both = torch.cat([layer.input_layernorm(embeddings), normed], dim=-1)
        angles = self.rope(features, torch.arange(length)[None])
        hidden = normed if self.norm_before_residual else features
        hidden = hidden + layer.self_attn(both, angles, _causal(length))[0]
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden))

    def logits(self, hidden):
        return self.lm_head(self.norm(hidden))

    def scores(self, model, hidden):
        return dict(
            zip(self.t2d.nonzero()[:, 0].tolist(), self.logits(hidden).tolist(), strict=True)
        )

    def save(self, folder, as_speculators=False):
        layer, tensors = self.config.to_diff_dict(), self.state_dict()
        fields = {"draft_vocab_size": len(self.d2t)}
        if as_speculators:
            tensors = {name.replace("midlayer", "layers.0"): one for name, one in tensors.items()}
            fields |= {
                "architectures": ["Eagle3Speculator"],
                "speculators_model_type": "eagle3",
                "speculators_config": {"algorithm": "eagle3"},
                "transformer_layer_config": layer,
                "norm_before_residual": self.norm_before_residual,
                "eagle_aux_hidden_state_layer_ids": self.layer_ids,
                "target_hidden_size": None,
            }
        else:
            fields |= layer | {"architectures": ["LlamaForCausalLMEagle3"]}
            if self.layer_ids:
                outputs_of = [index - 1 for index in self.layer_ids]
                fields["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": outputs_of}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(fields))
        save_file(tensors, folder / "model.safetensors")
        return str(folder)
