"""Compiles, without running it, every kernel that the engine launches for real model shapes.

Prints one line of JSON per kernel. It is a program of its own because Triton chooses between
compiling and interpreting when it is imported.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from engine.execution.runner import Runner
from engine.kernels.gpu.backend import TritonKernels
from engine.layers.context import Scope
from engine.models.families import FAMILIES
from engine.step.limits import Limits

# Heads, KV heads, head size, vocabulary, window and Q/K norms.
SHAPES = {
    "smollm2": (9, 3, 64, 49152, 0, False),
    "llama3-8b": (32, 8, 128, 128256, 0, False),
    "qwen3-windowed": (28, 4, 128, 151936, 4096, True),
    "gemma-capped": (8, 4, 256, 49152, 4096, False),
}


class AsInTransformers(TritonKernels.attention):
    """As Gemma's class calls it: with a soft cap, and with heads that it has rotated itself."""

    def rotate_and_store(self, heads, _, norms, cache):
        return super().rotate_and_store(heads, None, norms, cache)

    def attend(self, queries, cache, spec):
        return super().attend(queries, cache, replace(spec, softcap=50.0))


def rehearse(shape, dtype):
    heads, kv_heads, head_dim, vocabulary, window, qk_norm = SHAPES[shape]
    config = AutoConfig.for_model(
        "qwen3" if qk_norm else "mistral",
        vocab_size=vocabulary,
        hidden_size=heads * head_dim,
        intermediate_size=1536,
        num_hidden_layers=1,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        sliding_window=window or None,
        **{"use_sliding_window": True, "max_window_layers": 0} if qk_norm else {},
    )
    family = FAMILIES[config.model_type](config)
    assert family.window(0) == window
    kernels = TritonKernels(torch.device("cpu"), dtype)
    if shape == "gemma-capped":
        kernels.attention = AsInTransformers
    # Nothing runs, so only shapes matter, and ids must not be taken from uninitialised memory.
    kernels.pack = lambda weight, _: SimpleNamespace(
        multiply=lambda x: x.new_empty(len(x), len(weight)),
        rows=lambda ids: torch.empty(len(ids), weight.shape[1], dtype=dtype),
    )
    kernels.sample = lambda *args: TritonKernels.sample(*args).zero_()
    no_weights = SimpleNamespace(read=lambda _, shape: torch.zeros((), dtype=dtype).expand(shape))
    model = family.load(Scope(no_weights, kernels), 8192, tied_embeddings=True)
    limits = Limits(max_model_len=8192, max_sequences=256, max_step_tokens=512, block_size=16)
    runner = Runner(model, None, kernels, limits)
    runner.rehearse(decodes=1, prefill_tokens=32, samples=1, beams=1)
    runner.rehearse(decodes=256, prefill_tokens=0, samples=256)
    warm = len(compiled)
    for decodes, prefill_tokens in [(3, 7), (16, 0), (33, 200), (0, 1), (255, 1)]:
        runner.rehearse(decodes, prefill_tokens, samples=decodes + 1, beams=decodes % 5)
    assert len(compiled) == warm, "a step's shape caused a compilation after the warm-up"


compiled = {}
launch = JITFunction.run


def compile_only(self, *args, warmup, **kwargs):
    kernel = launch(self, *args, warmup=True, **kwargs)
    compiled[kernel.hash] = kernel


if __name__ == "__main__":
    capability, *cases = sys.argv[1:]
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    JITFunction.run = compile_only
    for case in cases:
        shape, dtype = case.split(":")
        rehearse(shape, getattr(torch, dtype))
    for kernel in compiled.values():
        facts = {"name": kernel.name, "cubin": len(kernel.asm["cubin"])}
        print(json.dumps(facts | {"shared": kernel.metadata.shared}))
