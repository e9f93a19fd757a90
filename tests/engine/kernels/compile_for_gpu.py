"""Compiles, without running it, every kernel that the engine launches for real model shapes.

Prints one line of JSON per kernel. It is a program of its own because Triton chooses between
compiling and interpreting when it is imported.
"""

import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from engine.execution.runner import Runner
from engine.kernels.gpu.backend import TritonKernels
from engine.models.decoder import Decoder
from engine.models.spec import DecoderSpec
from engine.step.limits import Limits

# Heads, KV heads, head size, vocabulary, window and Q/K norms.
SHAPES = {
    "smollm2": (9, 3, 64, 49152, 0, False),
    "llama3-8b": (32, 8, 128, 128256, 0, False),
    "qwen3-windowed": (28, 4, 128, 151936, 4096, True),
    "gemma-capped": (8, 4, 256, 49152, 4096, False),
}


class CappedAttention(TritonKernels.attention):
    def __call__(self, *arguments):
        return super().__call__(*arguments, scale=0.0625, softcap=50.0)


def rehearse(shape, dtype):
    heads, kv_heads, head_dim, vocabulary, window, qk_norm = SHAPES[shape]
    spec = DecoderSpec(
        vocab_size=vocabulary,
        hidden_size=heads * head_dim,
        intermediate_size=1536,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=1e-5,
        rope={"rope_type": "default", "rope_theta": 1e4},
        windows=(window,),
        tied_embeddings=True,
        qkv_bias=False,
        output_bias=False,
        mlp_bias=False,
        qk_norm=qk_norm,
    )
    kernels = TritonKernels()
    if shape == "gemma-capped":
        kernels.attention = CappedAttention
    # Nothing runs, so only shapes matter, and ids must not be taken from uninitialised memory.
    kernels.linear = lambda weight, *_, **__: lambda x: x.new_empty(len(x), len(weight))
    kernels.sample = lambda *args: TritonKernels.sample(*args).zero_()
    no_weights = SimpleNamespace(fill=lambda *_: None)
    model = Decoder(spec, no_weights, kernels, torch.device("cpu"), dtype)
    limits = Limits(max_model_len=8192, max_sequences=256, max_step_tokens=512, block_size=16)
    runner = Runner(model, None, kernels, limits, torch.device("cpu"), dtype)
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
