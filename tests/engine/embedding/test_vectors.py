"""The embedding engine against sentence-transformers, on tiny random models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.config import EngineConfig, StartupError
from engine.embedding import encoders, packing
from engine.embedding.core import EmbeddingEngine
from engine.embedding.packing import PackedInputs
from engine.embedding.pooler import Pooler
from engine.embedding.recipe import gives_embeddings, read_recipe
from engine.messages import Abort, Embed
from harness.models.embedding import save_embedder, sentence_transformer, texts_of, write_json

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


def vectors_of(name, inputs, **settings):
    settings = {"dtype": "float32", "max_num_batched_tokens": 200} | settings
    engine, found = EmbeddingEngine(EngineConfig(model=name, **settings)), {}
    engine.receive(embed_message(inputs))
    while not engine.idle:
        [batch] = engine.step().values()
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
    with torch.inference_mode():
        states = [tiny_llama.model.model(torch.tensor([one]))[0][0] for one in inputs]
    last = torch.nn.functional.normalize(torch.stack([one[-1] for one in states]))
    for impl in ("native", "transformers"):
        found = vectors_of(tiny_llama.name, inputs, runner="pooling", model_impl=impl)
        np.testing.assert_allclose(found, last, atol=1e-5)
    assert np.sum(vectors_of(tiny_llama.name, inputs, quantization="int8") * found, 1).min() > 0.99
    found = vectors_of(
        tiny_llama.name, inputs, pooler_config={"pooling_type": "MEAN", "normalize": False}
    )
    np.testing.assert_allclose(found, [one.mean(0) for one in states], atol=1e-4)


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
    vectors = Pooler(config, recipe, device)(encoder(inputs), inputs)
    assert (vectors.shape, vectors.dtype, vectors.device) == ((3, 48), torch.float32, device)


def test_requests_share_steps_by_turns_and_priority_and_an_abort_ends_one(bert):
    engine = EmbeddingEngine(EngineConfig(model=bert, max_num_batched_tokens=12))
    engine.receive(embed_message([[5] * 3] * 100, 1))
    engine.receive(embed_message([[5] * 3], 2, destination=7))
    engine.receive(embed_message([[5] * 20], 3, priority=-1))
    engine.receive(embed_message([[5] * 3] * 100, 4, destination=8))

    def step():
        return {key: batch.request_ids.tolist() for key, batch in engine.step().items()}

    assert engine.snapshot.demand == 4
    assert [step(), step()] == [{0: [3]}, {0: [1, 1], 7: [2], 8: [4]}]
    engine.receive(Abort([1, 3]))
    assert (engine.snapshot.num_waiting, step()) == (99, {8: [4] * 4})
    assert engine.snapshot.demand == 1
    engine.abort_destination(8)
    assert (engine.idle, engine.snapshot.demand, engine._queue.num_tokens) == (True, 0, 0)


@pytest.mark.parametrize(
    ("file", "change", "settings", "words"),
    [
        ("modules.json", [{"type": "x.Router", "path": ""}], {}, "modules.json .*Router"),
        ("modules.json", [5], {}, "cannot read the sentence-transformers files"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, {}, "pooling_mode .*median"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, {}, "transformer_task"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, {}, "modality_config"),
        (None, None, {"max_model_len": 257}, "over the model's 256"),
        (None, None, {"tensor_parallel_size": 2}, "no tensor_parallel_size"),
        (None, None, {"pooler_config": {"softmax": True}}, "pooler_config .*softmax"),
        (None, None, {"quantization": "int8"}, "quantized weights need a native decoder"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(bert, tmp_path, file, change, settings, words):
    folder = shutil.copytree(bert, tmp_path / "model")
    if file:
        Path(folder, file).write_text(json.dumps(change))
    with pytest.raises(StartupError, match=words):
        EmbeddingEngine(EngineConfig(model=str(folder), **settings))
