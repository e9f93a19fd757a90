"""Draft heads make a plain reference's drafts, and change no output."""

import json
import shutil
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import LlamaConfig

from engine.config import StartupError
from engine.execution.outputs.pending import PendingResult
from engine.execution.startup.preflight import fetch_and_check_weights
from harness.engine.driving import capture_on, config_for, generate, start
from harness.models.adapters import save_adapter
from harness.models.heads import Eagle3, Mtp
from harness.models.text import TINY, Reference
from harness.models.vision import chat, noise
from tests.engine.sharding.threads import sharded
from tests.engine.test_images import greedy, job_for
from tests.engine.test_speculation import (
    CRAMPED,
    FEW,
    JOBS,
    PROMPTS,
    TOKEN_BYTES,
    _no_timings,  # noqa: F401
    accepted,
    answers,
    drafting,
)
from tests.families import save_family

# Those that the EAGLE-3 heads can draft.
TOKENS = torch.tensor(sorted({*range(0, 211, 3), *FEW["allowed_token_ids"].tolist()}))
MTP = ["qwen3_5", "qwen3_5_moe_text", "qwen3_next", "glm4_moe", "deepseek_v3"]
# The served family, whether the head is in the format of `speculators`, and the head's options.
EAGLE3 = {
    "paper": ("llama", False, {}),
    "specforge": ("gpt_oss", False, {"layer_ids": [1, 2, 3], "num_key_value_heads": 6}),
    "speculators": ("qwen3", True, {"layer_ids": [0, 1, 4], "norm_before_residual": True}),
}


class Served(NamedTuple):
    reference: Reference
    head: Eagle3 | Mtp
    speculation: dict

    def start(self, **settings):
        return drafting(self.reference.name, self.speculation, **settings)


def save_with_head(folder, kind, layers=6):
    if kind in MTP:
        head = Mtp((reference := save_family(folder, kind)).model).shaken()
        head.add_to(folder)
        fields = {"method": "qwen3_next_mtp" if kind == "qwen3_next" else "mtp"}
    else:
        family, as_speculators, options = EAGLE3[kind]
        windows = ["sliding_attention", "full_attention"] * 3 if family == "gpt_oss" else None
        reference = save_family(
            folder, family, num_hidden_layers=layers, **{"layer_types": windows} if windows else {}
        )
        head = Eagle3(reference.model.config, TOKENS, **options).shaken()
        fields = {"method": "eagle3", "model": head.save(folder / "head", as_speculators)}
    return Served(reference, head, fields | {"num_speculative_tokens": 3, "adaptive": False})


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    saved = {}

    def of_kind(kind):
        if kind not in saved:
            saved[kind] = save_with_head(tmp_path_factory.mktemp(kind), kind)
        return saved[kind]

    return of_kind


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    """A step is then never over by the time that the next is planned."""
    monkeypatch.setattr(PendingResult, "ready", lambda _: False)


def assert_drafts_equal(served, engine, job, allowed=None, **inputs):
    """Returns the job's output. `inputs` are what the reference needs to see its images."""
    scheduler, commit, seen = engine.scheduler, engine.scheduler.commit, []

    def noting(step, result):
        running = scheduler.running
        for one in step.drafts:
            if running.admission_id[one.slot] == one.admission_id:
                known = running.tokens[one.slot, : running.num_tokens[one.slot]].tolist()
                seen.append((known, result.draft_token_ids[one.tokens].tolist()))
        return commit(step, result)

    with patch.object(scheduler, "commit", noting):
        [output] = generate(engine, [job | {"allowed_token_ids": allowed and np.array(allowed)}])
    assert len(seen) > 1
    for known, draft in seen:
        assert draft == served.head.draft(
            served.reference.model, known, len(draft), allowed, **inputs
        )
    return output


def assert_drafts_equal_the_references(served, engine):
    """The second job finds its prompt in the prefix cache, and some of its drafts are right."""
    for max_tokens, allowed in ((6, None), (20, FEW["allowed_token_ids"].tolist())):
        assert_drafts_equal(
            served, engine, {"prompt": PROMPTS[4], "max_tokens": max_tokens}, allowed
        )
    assert engine.snapshot.stats()["prefix_cache_hits"] > 0


@pytest.mark.parametrize("kind", [*MTP, *EAGLE3])
@pytest.mark.usefixtures("_as_on_a_gpu")
def test_drafts_equal_a_plain_references(served, kind):
    engine = served(kind).start(max_num_batched_tokens=13)
    assert_drafts_equal_the_references(served(kind), engine)


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text", "nemotron_h"])
def test_eagle3_reads_layers_of_other_kinds_too(tmp_path, family):
    reference = save_family(tmp_path, family)
    if family == "nemotron_h":  # The plain head listens to this module, for MTP's sake.
        reference.model.get_decoder().rotary_emb = torch.nn.Identity()
    head = Eagle3(LlamaConfig(**TINY), TOKENS, layer_ids=[0, 1, 1]).shaken()
    fields = {"method": "eagle3", "model": head.save(tmp_path / "head", True), "adaptive": False}
    one = Served(reference, head, fields | {"num_speculative_tokens": 3})
    assert_drafts_equal_the_references(one, one.start())


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "speculators"])
@pytest.mark.usefixtures("_as_on_a_gpu")
def test_they_do_on_two_ranks_too(served, kind):
    one = served(kind)
    with sharded(one.reference.name, 2, speculative_config=one.speculation) as engine:
        assert_drafts_equal_the_references(one, engine)


@pytest.mark.parametrize("kind", ["qwen3_5", "specforge"])
@pytest.mark.usefixtures("_as_on_a_gpu")
def test_a_crowd_is_unchanged_and_the_engine_runs_ahead(served, kind, monkeypatch):
    without = answers(start(served(kind).reference.name, token_bytes=TOKEN_BYTES), JOBS)
    engine = served(kind).start(**CRAMPED)
    capture_on(engine.executor.runner)
    submit, ahead = engine.executor.runner.launch_forward, []

    def noting(plan):
        ahead.append(plan.drafts and any(step.drafts for step, _ in engine._in_flight))
        return submit(plan)

    monkeypatch.setattr(engine.executor.runner, "launch_forward", noting)
    assert answers(engine, JOBS) == without
    assert accepted(engine) > 20
    assert sum(map(bool, ahead)) > len(ahead) / 3
    assert engine.snapshot.stats()["preemptions"] > 0

    # Masks are now late, so rows are fed again.
    monkeypatch.setattr("engine.constraints.states._GRACE_S", 0.0)
    monkeypatch.setattr("engine.constraints.states._STALL_S", 0.0)
    assert answers(engine, JOBS[5:7]) == {key: without[key] for key in (50, 60)}


@pytest.mark.usefixtures("_as_on_a_gpu")
def test_a_head_drafts_after_an_image_with_its_positions(tiny_vision_models, tmp_path):
    reference, messages = tiny_vision_models("qwen3_5"), chat([noise(50, 40), "What is it?"])
    shutil.copytree(reference.name, tmp_path, dirs_exist_ok=True)
    (head := Mtp(reference.model).shaken()).add_to(tmp_path)
    served = Served(reference, head, {"method": "mtp", "adaptive": False})
    job, vision = job_for(reference, messages, 12)
    engine = start(tmp_path, vision, speculative_config=served.speculation)
    output = assert_drafts_equal(served, engine, job, **reference.inputs(messages)[1])
    assert output == greedy(reference, messages, 12)


def test_the_next_turn_finds_a_state_that_a_draft_has_saved(served):
    engine, reference = served("qwen3_5").start(), served("qwen3_5").reference
    [output] = generate(engine, [{"prompt": PROMPTS[4], "max_tokens": 30} | FEW])
    again = [*PROMPTS[4], *output, 9, 9]
    assert generate(engine, [{"prompt": again, "max_tokens": 9}]) == [reference.greedy(again, 9)]
    assert engine.snapshot.stats()["prefix_cache_hits"] == (33 + 29) // 8 * 8


def test_the_heads_cache_comes_back_from_host_memory(served):
    engine = served("paper").start(**CRAMPED)
    for prompt in (PROMPTS[4], *([first] * 100 for first in (5, 6))):
        generate(engine, [{"prompt": prompt, "max_tokens": 1}])
    assert_drafts_equal_the_references(served("paper"), engine)
    assert engine.scheduler.lifecycle.hits_by_tier["host"] == 32


@pytest.mark.parametrize("kind", ["glm4_moe", "paper"])
def test_an_adapter_is_unchanged(served, kind, tmp_path):
    tuned = save_adapter(served(kind).reference, tmp_path, target_modules=["q_proj", "v_proj"])
    engine = served(kind).start(enable_lora=True)
    job = {"prompt": PROMPTS[3], "max_tokens": 20, "adapter": tuned.adapter}
    assert generate(engine, [job]) == [tuned.greedy(PROMPTS[3], 20)]
    assert engine.snapshot.stats()["drafts"] > 10


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (
            {"vocab_size": 300},
            "it is for 300 tokens and a hidden size of 96, and the model has 211",
        ),
        ({"num_hidden_layers": 2}, "num_hidden_layers is not supported: 2"),
        ({"norm_before_fc": True}, "norm_before_fc is not supported"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 7]}, "layers .1, 2, 7., and the model has 6"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2]}, "fc.weight has shape .96, 288."),
        ({"draft_vocab_size": 5}, "lm_head.weight has shape"),
        ({"speculators_model_type": "dflash"}, "method is not supported: 'dflash'"),
    ],
)
def test_an_eagle3_head_that_does_not_fit_is_refused_before_any_engine_starts(
    served, tmp_path, changes, named
):
    one = served("paper")
    one.head.save(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    speculation = one.speculation | {"model": str(tmp_path)}
    with pytest.raises(StartupError, match=f"the EAGLE-3 head .*{named}"):
        fetch_and_check_weights(
            config_for(one.reference.name, speculative_config=speculation), None
        )


def test_other_mistakes_are_refused_by_name(served, tmp_path):
    llama, eagle3 = served("paper").reference.name, served("paper").speculation
    without_mtp = save_family(tmp_path, "glm4_moe").name
    for model, speculation, settings, named in [
        (
            served("speculators").speculation["model"],
            None,
            {},
            "it is a draft head. Serve its model",
        ),
        (llama, {"method": "mtp"}, {}, "the method mtp is for .*, and this is a llama"),
        (without_mtp, {"method": "mtp"}, {}, r"needs tensors named model.layers.2.\*"),
        (llama, eagle3 | {"method": "draft_model"}, {}, "so set the method to eagle3"),
        (llama, eagle3 | {"model": llama}, {}, "not that of an EAGLE-3 head"),
        (llama, eagle3, {"model_impl": "transformers"}, "needs a model of a native family"),
        (llama, eagle3 | {"draft_tensor_parallel_size": 2}, {}, "parallel_size must be 1"),
    ]:
        config = config_for(model, speculative_config=speculation, **settings)
        with pytest.raises(StartupError, match=named):
            fetch_and_check_weights(config, None)
