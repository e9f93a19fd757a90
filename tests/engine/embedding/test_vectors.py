"""Embeddings against sentence-transformers, on tiny random models."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.config import EngineConfig, StartupError
from engine.core import Engine
from engine.embedding import encoders, packing
from engine.embedding.packing import PackedInputs
from engine.embedding.recipe import gives_embeddings, read_recipe
from engine.messages import Abort, Embed
from harness.models.embedding import save_embedder, sentence_transformer, texts_of, write_json
from harness.models.text import save_tiny
from tests.packing import edit_config

MEAN = {"pooling_mode_mean_tokens": True}
TEXTS = [*texts_of(24, 30), "", "a [PAD] in the text", *["the same length"] * 3]


def embed_message(inputs, request_id=1, **fields):
    return Embed(
        id=request_id,
        indices=np.arange(len(inputs)),
        lengths=np.array(list(map(len, inputs))),
        token_ids=np.concatenate(inputs, dtype=np.int32),
        **{"destination": 0} | fields,
    )


def start(name, **settings):
    return Engine.start(EngineConfig(model=name, **{"runner": "pooling"} | settings))


def vectors_of(name, inputs, **settings):
    settings = {"dtype": "float32", "max_num_batched_tokens": 200} | settings
    engine, found = start(name, **settings), {}
    engine.receive(embed_message(inputs))
    while not engine.idle:
        for batch in engine.step().values():
            found |= dict(zip(batch.indices.tolist(), batch.vectors, strict=True))
    return np.stack([found[index] for index in range(len(inputs))])


def assert_equals_the_library(name, tolerance=1e-4, **settings):
    model = sentence_transformer(name)
    inputs = model.tokenizer(TEXTS, truncation=True).input_ids
    # One at a time, since not every class sees through padding as it should.
    expected = model.encode(TEXTS, batch_size=1)
    np.testing.assert_allclose(vectors_of(name, inputs, **settings), expected, atol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "changes", "is_native"),
    [
        ("bert", {}, True),
        ("xlm-roberta", {"hidden_act": "gelu_new"}, True),
        ("qwen3", {"head_dim": 16}, True),
        ("mistral", {"sliding_window": 7}, True),
        ("mpnet", {"pad_token_id": 1}, False),
        ("gemma3_text", {"head_dim": 16, "use_bidirectional_attention": True}, False),
    ],
)
def test_each_kind_of_model(tmp_path, monkeypatch, family, changes, is_native):
    name = save_embedder(tmp_path, family, MEAN, **changes)
    if is_native:
        monkeypatch.setattr(encoders, "ModelClass", None)
        # A CPU pads as a GPU does here. It runs without padding in the other tests.
        monkeypatch.setitem(packing._SHORTEST_SHARE, "cpu", packing._SHORTEST_SHARE["cuda"])
    assert_equals_the_library(name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "pooling",
    [
        {"pooling_mode": ["lasttoken", "weightedmean", "mean_sqrt_len_tokens"]},
        {f"pooling_mode_{one}": True for one in ("mean_tokens", "max_tokens", "cls_token")},
    ],
)
def test_each_pooling_mode_in_new_files_and_old(tmp_path, pooling):
    assert_equals_the_library(save_embedder(tmp_path, "bert", pooling, modules=()))


def test_dense_layers_follow_the_pooling(tmp_path):
    name = save_embedder(tmp_path, "bert", MEAN, ("Dense", "Dense", "Normalize"))
    layers = {"2_Dense": (48, 20, "activation.Tanh"), "3_Dense": (20, 9, "linear.Identity")}
    for folder, (inputs, outputs, activation) in layers.items():
        fields = {"in_features": inputs, "out_features": outputs, "bias": outputs == 20}
        fields["activation_function"] = f"torch.nn.modules.{activation}"
        write_json(tmp_path / folder / "config.json", fields)
        linear = torch.nn.Linear(inputs, outputs, fields["bias"])
        save_file(linear.state_dict(prefix="linear."), tmp_path / folder / "model.safetensors")
    assert read_recipe(EngineConfig(model=name)).dimensions == 9
    write_json(tmp_path / "config_sentence_transformers.json", {"truncate_dim": 7})
    assert read_recipe(EngineConfig(model=name)).dimensions == 7
    assert_equals_the_library(name)


def test_a_checkpoint_with_a_head_and_tensorflows_names(tmp_path):
    name, inputs = save_embedder(tmp_path), [[5, 6, 7], [8]]
    expected, tensors = vectors_of(name, inputs), {}
    for file in tmp_path.glob("model*.safetensors*"):
        tensors |= load_file(file) if file.suffix == ".safetensors" else {}
        file.unlink()
    renamed = {
        "bert." + key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): one
        for key, one in tensors.items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(vectors_of(name, inputs), expected)


def test_a_model_that_generates_gives_its_last_hidden_state_if_asked_to(tiny_llama):
    assert not gives_embeddings(EngineConfig(model=tiny_llama.name))
    inputs = [[5, 6, 7, 8], [9, 10]]
    states = states_of(tiny_llama.model.model, inputs)
    last = torch.nn.functional.normalize(torch.stack([one[-1] for one in states]))
    for impl in ("native", "transformers"):
        found = vectors_of(tiny_llama.name, inputs, runner="pooling", model_impl=impl)
        np.testing.assert_allclose(found, last, atol=1e-5)
    assert np.sum(vectors_of(tiny_llama.name, inputs, quantization="int8") * found, 1).min() > 0.99
    found = vectors_of(
        tiny_llama.name, inputs, pooler_config={"pooling_type": "MEAN", "normalize": False}
    )
    np.testing.assert_allclose(found, [one.mean(0) for one in states], atol=1e-4)


def states_of(model, inputs, **options):
    with torch.inference_mode():
        return [model(torch.tensor([one]), **options)[0][0] for one in inputs]


def mean_of_both_ways(model, inputs):
    """An explicit mask of zeros hides nothing, whatever the config says."""
    masks = [torch.zeros(1, 1, len(one), len(one)) for one in inputs]
    pairs = zip(inputs, masks, strict=True)
    means = [states_of(model, [one], attention_mask=mask)[0].mean(0) for one, mask in pairs]
    return torch.nn.functional.normalize(torch.stack(means))


INPUTS = [[5, 6, 7, 8, 9], [10, 11, 12, 13], [14]]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("field", [{"is_causal": False}, {"use_bidirectional_attention": True}])
def test_a_decoder_attends_both_ways_if_its_config_says_so(tmp_path, family, field):
    model = save_tiny(tmp_path, family, attn_logit_softcapping=None).model.model
    edit_config(tmp_path, **field)
    found = vectors_of(str(tmp_path), INPUTS, runner="pooling")
    np.testing.assert_allclose(found, mean_of_both_ways(model, INPUTS), atol=1e-4)


def test_a_class_that_cannot_attend_both_ways_is_refused(tmp_path):
    save_tiny(tmp_path, "openai-gpt", is_causal=False)
    with pytest.raises(StartupError, match="both ways, which OpenAIGPTModel cannot"):
        vectors_of(str(tmp_path), INPUTS)


OWN_CLASS = """
import transformers

class OwnModel(transformers.LlamaModel):
    def forward(self, **inputs):
        return super().forward(**inputs, is_causal=False)
"""


def test_a_class_of_the_checkpoints_own_runs_or_is_refused(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "own"))
    name = str(shutil.copytree(tiny_llama.name, tmp_path / "model"))
    Path(name, "own.py").write_text(OWN_CLASS)
    edit_config(Path(name), auto_map={"AutoModel": "own.OwnModel"})
    with pytest.raises(StartupError, match=r"own\.OwnModel.*set trust_remote_code"):
        vectors_of(name, INPUTS)
    expected = mean_of_both_ways(tiny_llama.model.model, INPUTS)
    for settings in (
        {"hf_overrides": {"auto_map": {}, "is_causal": False}},
        {"trust_remote_code": True, "pooler_config": {"pooling_type": "MEAN"}},
    ):
        np.testing.assert_allclose(vectors_of(name, INPUTS, **settings), expected, atol=1e-4)
    edit_config(Path(name), auto_map={}, architectures=["LlamaBiModel"])
    with pytest.raises(StartupError, match=r"LlamaBiModel.*is_causal"):
        vectors_of(name, INPUTS)


def test_a_decoder_without_a_head_or_pooling_files_gives_its_last_token(tiny_llama, tmp_path):
    deepcopy(tiny_llama.model.model).save_pretrained(tmp_path)  # Saving changes its config.
    last = torch.stack([one[-1] for one in states_of(tiny_llama.model.model, INPUTS)])
    expected = torch.nn.functional.normalize(last)
    np.testing.assert_allclose(vectors_of(str(tmp_path), INPUTS), expected, atol=1e-5)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("bert"), "bert", MEAN)


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_gpus_step_mixes_no_devices_and_waits_for_nothing(tmp_path, monkeypatch, family):
    """The meta device has no values, so it raises where a GPU would make the host wait."""
    config = EngineConfig(
        model=save_embedder(tmp_path, family, MEAN), dtype="bfloat16", gpu_kernels="torch"
    )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**36, 2**36))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    recipe, device = read_recipe(config), torch.device("meta")
    encoder = encoders.load_encoder(config, recipe, device).encoder
    inputs = PackedInputs([np.zeros(length, np.int32) for length in (9, 8, 3)], device)
    vectors = encoder(inputs)
    assert (vectors.shape, vectors.dtype, vectors.device) == ((3, 48), torch.float32, device)


def test_requests_share_steps_by_turns_and_priority_and_an_abort_ends_one(bert):
    engine = start(bert, max_num_batched_tokens=12)
    engine.receive(embed_message([[5] * 3] * 100, 100))
    engine.receive(embed_message([[5] * 3], 2, destination=7))
    engine.receive(embed_message([[5] * 20], 3, priority=-1))
    engine.receive(embed_message([[5] * 3] * 100, 400, destination=8))

    def step():
        while not (batches := engine.step()):
            pass
        return {key: batch.request_ids.tolist() for key, batch in batches.items()}

    assert engine.snapshot.demand == 4
    assert [step(), step()] == [{0: [3]}, {0: [100, 100], 7: [2], 8: [400]}]
    engine.receive(Abort([*range(100, 200), 3]))
    assert (engine.snapshot.num_waiting, step()) == (99, {8: [400] * 4})
    assert engine.snapshot.demand == 1
    engine.abort_destination(8)
    assert (engine.idle, engine.snapshot.demand, engine.scheduler.waiting.num_tokens) == (
        True,
        0,
        0,
    )


@pytest.mark.parametrize(
    ("file", "change", "settings", "words"),
    [
        ("modules.json", [{"type": "x.Router", "path": ""}], {}, "modules.json .*Router"),
        ("modules.json", [5], {}, "cannot read the sentence-transformers files"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, {}, "pooling_mode .*median"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, {}, "transformer_task"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, {}, "modality_config"),
        ("sentence_bert_config.json", {"config_args": {"hidden_act": "relu"}}, {}, "hidden_act"),
        (None, None, {"max_model_len": 257}, "over the model's 256"),
        (None, None, {"tensor_parallel_size": 2}, "no tensor_parallel_size"),
        (None, None, {"pooler_config": {"softmax": True}}, "pooler_config .*softmax"),
        (None, None, {"hf_overrides": {"matryoshka_dimensions": 8}}, "matryoshka_dimensions"),
        (None, None, {"quantization": "int8"}, "quantized weights need a native decoder"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(bert, tmp_path, file, change, settings, words):
    folder = shutil.copytree(bert, tmp_path / "model")
    if file:
        Path(folder, file).write_text(json.dumps(change))
    with pytest.raises(StartupError, match=words):
        start(str(folder), **settings)
