"""A hybrid's prefill at one length and at ten times that: python -m perf.hybrids

The models are small and random, and mix their kinds of layer as the real ones do. Their few layers
of full attention take time that grows with the square of the length, so it is shown apart.
"""

import argparse
import tempfile
import time
from unittest.mock import patch

from transformers import AutoConfig

from engine.layers.attention import SelfAttention
from harness.engine.driving import generate, random_prompts, start

_SIZES = {"hidden_size": 768, "intermediate_size": 2048, "vocab_size": 4096, "head_dim": 64}
_SIZES |= {"num_attention_heads": 12, "num_key_value_heads": 4, "dtype": "bfloat16"}
_GRANITE = {"num_local_experts": 0, "shared_intermediate_size": 2048, "mamba_n_heads": 24}
_GRANITE |= {"layer_types": ["linear_attention"] * 9 + ["full_attention"], "mamba_d_state": 128}
_QWEN = {"num_experts": 16, "num_experts_per_tok": 4, "num_hidden_layers": 4}
_QWEN |= {"linear_num_key_heads": 6, "linear_num_value_heads": 12}
MODELS = {
    "granitemoehybrid": _GRANITE | {"num_hidden_layers": 10},
    "nemotron_h": {"hybrid_override_pattern": "M-M-M*-M-M-M-", "mamba_num_heads": 24},
    "qwen3_next": _QWEN,
}


def prefill_seconds(engine, tokens: int, seed: int) -> tuple[float, float]:
    """In all, and in the layers of full attention."""
    attend, in_attention = SelfAttention.__call__, []

    def timed(*arguments):
        started = time.perf_counter()
        output = attend(*arguments)
        in_attention.append(time.perf_counter() - started)
        return output

    [prompt] = random_prompts([tokens], _SIZES["vocab_size"], seed=seed)
    with patch.object(SelfAttention, "__call__", timed):
        started = time.perf_counter()
        generate(engine, [{"prompt": prompt, "max_tokens": 1}])
        return time.perf_counter() - started, sum(in_attention)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1000, help="the shorter length")
    short = parser.parse_args().tokens
    long = 10 * short
    for family, fields in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            config = AutoConfig.for_model(
                family, max_position_embeddings=2 * long, **_SIZES | fields
            )
            config.save_pretrained(folder)
            # A replayed pass would not show its layers.
            settings = {"load_format": "dummy", "enforce_eager": True, "max_num_seqs": 4}
            settings |= {"max_num_beams": 1, "max_num_batched_tokens": 512}
            engine = start(folder, num_gpu_blocks_override=long // 2, **settings)
        few, few_attending = min(prefill_seconds(engine, short, seed) for seed in range(3))
        many, many_attending = prefill_seconds(engine, long, seed=3)
        print(
            f"{family}: {short} tokens take {few:.2f} s and {long} take {many:.2f} s, "
            f"{many / few:.1f} times as long. Without full attention, "
            f"{(many - many_attending) / (few - few_attending):.1f} times",
            flush=True,
        )


if __name__ == "__main__":
    main()
