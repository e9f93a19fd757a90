"""Granite 4, Nemotron-H and Qwen3-Next, in the forms that `test_families.py` does not have."""

import pytest

from engine.config import StartupError
from harness.engine.beams import assert_same_beams, scored, search
from harness.engine.driving import assert_every_row_equals, random_prompts, start
from tests.families import save_family
from tests.packing import edit_config

JOBS = [{"prompt": one, "max_tokens": 4} for one in random_prompts([40, 3])]
FORMS = {
    "Granite without experts": (
        "granitemoehybrid",
        {"num_local_experts": 0, "num_experts_per_tok": 0, "tie_word_embeddings": True}
        | {"mamba_n_groups": 2, "mamba_conv_bias": False, "mamba_proj_bias": True}
        | {"time_step_limit": [0.5, 1.5]},
    ),
    "Granite without Mamba": (
        "granitemoehybrid",
        {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"},
    ),
    "Nemotron without experts": (
        "nemotron_h",
        {"hybrid_override_pattern": "M-M*-", "tie_word_embeddings": True},
    ),
    "Nemotron without a latent": (
        "nemotron_h",
        {"moe_latent_size": None, "mlp_bias": False, "use_bias": False},
    ),
}


@pytest.mark.parametrize(("name", "changes"), FORMS.values(), ids=FORMS)
def test_a_form_equals_transformers(tmp_path, name, changes):
    reference = save_family(tmp_path, name, **changes)
    assert_every_row_equals(reference, start(tmp_path, max_num_batched_tokens=17), JOBS)


def test_a_step_limit_beyond_float32_is_no_limit(tmp_path):
    """Nemotron 3 Ultra's config has this one."""
    reference = save_family(tmp_path, "nemotron_h")
    edit_config(tmp_path, time_step_limit=[0.0, 1e308])
    assert_every_row_equals(reference, start(tmp_path), JOBS)


@pytest.mark.parametrize("name", ["granitemoehybrid", "nemotron_h", "qwen3_next"])
def test_beams_equal_transformers_and_a_second_search_resumes_from_a_state(tiny_family, name):
    reference, job = tiny_family(name), {"prompt": JOBS[0]["prompt"], "width": 3, "max_tokens": 6}
    engine = start(reference.name)
    for _ in range(2):
        [beams] = search(engine, [job])
        assert_same_beams(scored(beams), reference.beams(**job))
    assert engine.snapshot.stats()["prefix_cache_hits"] == 32


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hybrid_override_pattern": "M-"}, "layer_types has no layer of attention"),
        ({"mlp_hidden_act": "gelu"}, "mlp_hidden_act"),
        ({"mamba_hidden_act": "relu"}, "mamba_hidden_act"),
        ({"sliding_window": 8}, "sliding_window"),
    ],
)
def test_what_the_layers_lack_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        start(save_family(tmp_path, "nemotron_h", **changes).name)
