"""Checkpoints of real sizes, in files that have headers and no values."""

import json
import math
import re
from itertools import accumulate, groupby
from unittest.mock import patch

from engine.models.checkpoints.weights import HeadersOnly
from engine.models.info import read_info
from engine.models.loading import Loader
from harness.engine.driving import config_for


def spelt_out(pattern):
    """As a shell expands `{a,b}`. `{3}` is the numbers below 3."""
    if not (found := re.search(r"\{(.*?)\}", pattern)):
        return [pattern]
    words = range(int(found[1])) if found[1].isdigit() else found[1].split(",")
    before, after = pattern[: found.start()], pattern[found.end() :]
    return [name for word in words for name in spelt_out(f"{before}{word}{after}")]


def under(prefix, tensors):
    return {f"{prefix}.{name}": shape for name, shape in tensors.items()}


def linear(name, outputs, inputs):
    return {f"{name}.weight": [outputs, inputs], f"{name}.bias": [outputs]}


def attention(hidden, queries, keys, suffix="weight"):
    shapes = {"q": [queries, hidden], "{k,v}": [keys, hidden], "o": [hidden, queries]}
    return {f"{name}_proj.{suffix}": shape for name, shape in shapes.items()}


def mlp(hidden, width, suffix="weight"):
    return {f"{{gate,up}}_proj.{suffix}": [width, hidden], f"down_proj.{suffix}": [hidden, width]}


def decoder(vocabulary, hidden, layers, of_layers):
    tensors = {"embed_tokens.weight": [vocabulary, hidden], "norm.weight": [hidden]}
    norms = {"{input,post_attention}_layernorm.weight": [hidden]}
    return tensors | under(f"layers.{{{layers}}}", norms | of_layers)


def sizes(hidden, width, layers, heads, kv_heads, **others):
    fields = {"hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": layers}
    return fields | {"num_attention_heads": heads, "num_key_value_heads": kv_heads} | others


def shapes_of(tensors):
    return {name: shape for pattern, shape in tensors.items() for name in spelt_out(pattern)}


def save_hollow(folder, model_type, config, shapes):
    """The files are sparse, so they take no room on the disk. Each is small enough to be mapped."""
    (folder / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
    ends = accumulate(map(math.prod, shapes.values()))
    files = {name: f"{end >> 30}.safetensors" for name, end in zip(shapes, ends, strict=True)}
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for shard, names in groupby(files, files.get):
        header, end = {}, 0
        for name in names:
            start, end = end, end + 2 * math.prod(shapes[name])
            header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / shard).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)
    return config_for(folder, max_model_len=64, model_impl="native")


def names_read(config):
    """The tensors that the native layers take from it."""
    with patch.object(HeadersOnly, "read", autospec=True, side_effect=HeadersOnly.read) as read:
        Loader(config, read_info(config), None).check_checkpoint()
    return {call.args[1] for call in read.call_args_list}
