"""Weights in `.bin` files, and files that are damaged or do not belong together."""

import json
import os
import shutil

import pytest
import torch

from engine.config import StartupError
from harness.engine.driving import generate, start

JOB = {"prompt": [5, 6, 7], "max_tokens": 6}
BOTH_PATHS = pytest.mark.parametrize("model_impl", ["native", "transformers"])


def save_pickled(reference, folder, shards=1, **options):
    reference.model.config.save_pretrained(folder)
    tensors = reference.model.state_dict()
    files = (
        [f"pytorch_model-{at}.bin" for at in range(shards)] if shards > 1 else ["pytorch_model.bin"]
    )
    weight_map = {name: files[at % shards] for at, name in enumerate(tensors)}
    for file in files:
        own = {name: one for name, one in tensors.items() if weight_map[name] == file}
        torch.save(own, folder / file, **options)
    if shards > 1:
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    return folder / files[0]


@BOTH_PATHS
@pytest.mark.parametrize(
    "layout", [{}, {"shards": 3}, {"_use_new_zipfile_serialization": False}], ids=str
)
def test_bin_files_give_the_same_tokens(tiny_llama, tmp_path, layout, model_impl):
    save_pickled(tiny_llama, tmp_path, **layout)
    assert generate(start(tmp_path, model_impl=model_impl), [JOB]) == [tiny_llama.greedy(**JOB)]
    with pytest.raises(StartupError, match=r"has no model\.safetensors"):
        start(tmp_path, model_impl=model_impl, load_format="safetensors")


@BOTH_PATHS
def test_a_pickle_runs_no_code(tiny_llama, tmp_path, model_impl):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": MakesAFolder()}, save_pickled(tiny_llama, tmp_path))
    with pytest.raises(StartupError, match=r"pytorch_model\.bin: .*holds more than tensors"):
        start(tmp_path, model_impl=model_impl)
    assert not (tmp_path / "ran").exists()


@BOTH_PATHS
@pytest.mark.parametrize("kind", ["safetensors", "bin"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-100],
        lambda _: b"",
        lambda _: b"version https://git-lfs.github.com/spec/v1",
    ],
    ids=["truncated", "empty", "a git-lfs pointer"],
)
def test_a_damaged_file_gives_one_line_that_names_it(
    tiny_llama, tmp_path, kind, damage, model_impl
):
    if kind == "bin":
        file = save_pickled(tiny_llama, tmp_path, shards=2)
    else:
        shutil.copytree(tiny_llama.name, tmp_path, dirs_exist_ok=True)
        file = max(tmp_path.glob("*.safetensors"))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(StartupError, match=f"^cannot read the weights in {file.name}: [^\n]+$"):
        start(tmp_path, model_impl=model_impl)


@BOTH_PATHS
def test_a_file_of_another_model_is_named(tiny_llama, tmp_path, model_impl):
    shutil.copytree(tiny_llama.name, tmp_path, dirs_exist_ok=True)
    named = r"_proj.weight has shape \[\d+, \d+\] in model-\d+-of-\d+.safetensors, but config.json"
    with pytest.raises(StartupError, match=named):
        start(tmp_path, model_impl=model_impl, hf_overrides={"intermediate_size": 64})
