"""Models for the tests, and transformers' answers for them."""

import json
from functools import cached_property, wraps
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from harness.models.answers import model_fingerprint, remembered

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVABLE_VOCABULARY = 4096
TINY = {
    "vocab_size": 211,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
}


def _exact_log_softmax(logits, dim):
    """In float32, torch's sum drops a real vocabulary's tail, and is off by 2e-5 for each token."""
    return logits.double().log_softmax(dim).float()


def _kept_on_disk(method):
    # This file is part of the question, since it holds the options that transformers is given.
    asking = Path(__file__).read_bytes(), method.__name__

    @wraps(method)
    def answer(self, *inputs, **options):
        question = asking, self.identity, inputs, options
        return remembered(question, lambda: method(self, *inputs, **options))

    return answer


class Reference:
    """Answers are kept by the model's files, so a test must not change what `model` computes."""

    auto_class = AutoModelForCausalLM

    def __init__(self, name, attention=None):
        self.name = str(name)
        options = {"dtype": torch.float32, "attn_implementation": attention}
        self.model = self.auto_class.from_pretrained(name, **options).eval()
        self.identity = model_fingerprint(self.name), self.auto_class.__name__, attention

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.name)

    @torch.inference_mode()
    def logits(self, token_ids, **inputs):
        return self.model(torch.tensor([list(token_ids)]), **inputs).logits[0]

    @_kept_on_disk
    def greedy(self, prompt, max_tokens, **options):
        """Runs through EOS unless `eos_token_id` is given."""
        ids = torch.tensor([list(prompt)])
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=max_tokens,
            pad_token_id=0,
            **{"eos_token_id": None} | options,
        )
        return output[0, len(prompt) :].tolist()

    @_kept_on_disk
    @patch("torch.nn.functional.log_softmax", _exact_log_softmax)
    def beams(self, prompt, width, max_tokens, eos=(), **options):
        """Each beam's tokens and score, best first."""
        ids = torch.tensor([list(prompt)])
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            num_beams=width,
            num_return_sequences=width,
            max_new_tokens=max_tokens,
            eos_token_id=list(eos) or None,
            pad_token_id=0,
            return_dict_in_generate=True,
            output_scores=True,
            **options,
        )
        lengths = (output.beam_indices >= 0).sum(dim=1)
        rows = zip(
            output.sequences[:, len(prompt) :], lengths, output.sequences_scores, strict=True
        )
        return [(tuple(row[:length].tolist()), float(score)) for row, length, score in rows]


def save_shaken(model, folder):
    """In several shards. Norms, biases and what starts at zero become random, so they matter."""
    with torch.no_grad():
        trained = "correction", "layer_scalar"
        buffers = (one for name, one in model.named_buffers() if any(map(name.count, trained)))
        for parameter in (*model.parameters(), *buffers):
            if parameter.ndim == 1 or not parameter.any():
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="200KB")


def save_tiny(folder, family, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **TINY | changes)
    save_shaken(AutoModelForCausalLM.from_config(config), folder)
    # transformers' fused attention leaves logit soft-capping out.
    return Reference(folder, "eager" if changes.get("attn_logit_softcapping") else None)


def save_servable(folder):
    """Random weights behind the start of a real tokenizer, so that two cores can run several."""
    size = SERVABLE_VOCABULARY
    reference = save_tiny(folder, "llama", vocab_size=size, max_position_embeddings=16384)
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    bpe = tokenizer["model"]
    kept = bpe["vocab"] = {text: token for text, token in bpe["vocab"].items() if token < size}
    bpe["merges"] = [pair for pair in bpe["merges"] if {*pair, "".join(pair)} <= kept.keys()]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return reference
