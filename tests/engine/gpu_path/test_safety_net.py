"""A broken kernel costs speed and nothing else, and `rayloom check` finds it."""

import json
import re
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from deployments import cli  # noqa: E402
from engine.check.floor import Floor, StepShape  # noqa: E402
from engine.config import EngineConfig, StartupError  # noqa: E402
from engine.execution.cpu_graph import CpuGraph  # noqa: E402
from engine.execution.outputs.beams import BeamTable  # noqa: E402
from engine.execution.outputs.verifier import Verifier  # noqa: E402
from engine.execution.startup.observing import observe  # noqa: E402
from engine.kernels.cpu.attention.paged import PagedAttention  # noqa: E402
from engine.kernels.cpu.backend import CpuKernels  # noqa: E402
from engine.kernels.reference.backend import TorchKernels  # noqa: E402
from engine.kernels.reference.verification import kernels_used, verify_kernel  # noqa: E402
from engine.models.loading import WeightBytes  # noqa: E402
from harness.engine.driving import generate, random_prompts, start  # noqa: E402
from harness.models.adapters import save_adapter  # noqa: E402
from harness.models.heads import Eagle3  # noqa: E402
from harness.models.text import SERVABLE_VOCABULARY, save_tiny  # noqa: E402
from tests.families import save_family  # noqa: E402
from tests.packing import pack  # noqa: E402

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="see test_on_a_gpu.py")
JOB = {"prompt": random_prompts([20])[0], "max_tokens": 4}


@triton.jit
def _forgets_the_gate(
    gate_up,
    ups,
    output,
    GATE_STRIDE,
    UP_STRIDE,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOPE,
    CUBIC,
    OFFSET,
    LIMIT,
    INPUTS,
):
    columns = tl.arange(0, BLOCK)
    up = tl.load(ups + tl.program_id(0) * UP_STRIDE + columns, columns < WIDTH)
    tl.store(output + tl.program_id(0) * WIDTH + columns, up, columns < WIDTH)


@triton.jit
def _has_no_legal_shape(memory):
    tl.arange(0, 3)


@pytest.fixture
def two_broken_kernels(like_a_gpu, monkeypatch):
    monkeypatch.setattr("engine.kernels.gpu.layers._gated_activation", _forgets_the_gate)
    broken = lambda memory, *_: _has_no_legal_shape[(1,)](memory)  # noqa: E731
    monkeypatch.setattr("engine.kernels.gpu.attention.copying.copy_blocks", broken)


@pytest.fixture
def short_check(monkeypatch):
    """It leaves out the timed steps, the long contexts and the formats of weights."""
    monkeypatch.setattr("engine.check.steps.TIMED_SHAPES", {"cpu": []})
    monkeypatch.setattr("engine.check.kernels.LONG_CONTEXTS", ())
    monkeypatch.setattr("engine.check.kernels.FORMATS", {})


def run_check(capsys, *arguments):
    command = patch.object(sys, "argv", ["rayloom", "check", *arguments])
    with command, patch("signal.signal"), pytest.raises(SystemExit) as ending:
        cli.main()
    return ending.value.code, capsys.readouterr().out


def test_broken_kernels_are_named_and_replaced(tiny_llama, two_broken_kernels, caplog):
    engine = start(tiny_llama.name, block_size=16)
    assert engine.executor.fallbacks == ("gated_activation", "copy_blocks")
    assert "The kernel gated_activation differs from its reference by" in caplog.text
    assert "The kernel copy_blocks fails with" in caplog.text
    assert generate(engine, [JOB | {"n": 2}]) == [tiny_llama.greedy(**JOB)] * 2


def test_the_kernels_of_experts_states_and_codes_are_tried_and_replaced(
    tiny_family, like_a_gpu, tmp_path, monkeypatch
):
    reference = pack(tiny_family("qwen3_5_moe_text"), tmp_path, "awq")
    # The others are tried in other tests, and the interpreter is slow.
    wanted = {
        "route",
        "mix_experts",
        "convolve",
        "delta_rule",
        "gated_rms_norm",
        "sigmoid_multiply",
    }
    used = lambda workload: [name for name in kernels_used(workload) if name in wanted]  # noqa: E731
    monkeypatch.setattr("engine.execution.startup.kernels.kernels_used", used)
    monkeypatch.setattr("engine.kernels.gpu.recurrence.convolve", lambda x, *_: x)
    monkeypatch.setattr(
        "engine.kernels.gpu.products.tiled.Tiled.multiply",
        lambda self, weight, x, *_: x.new_ones(*x.shape[:-1], weight.shape[-2]),
    )
    engine = start(tmp_path / "packed", max_num_batched_tokens=4)
    assert engine.executor.fallbacks == ("tiled_product", "convolve")
    job = {"prompt": [5, 6, 7], "max_tokens": 2}
    assert generate(engine, [job]) == [reference.greedy(**job)]


@triton.jit
def _inverts_nothing(lower, TILE: tl.constexpr):
    return tl.where(tl.arange(0, TILE)[:, None] == tl.arange(0, TILE)[None, :], 1.0, 0.0)


def test_the_trial_of_the_delta_rule_reaches_its_tiles(tiny_family, like_a_gpu, monkeypatch):
    monkeypatch.setattr("engine.execution.startup.kernels.kernels_used", lambda _: ["delta_rule"])
    monkeypatch.setattr("engine.kernels.gpu.recurrence._invert", _inverts_nothing)
    engine = start(tiny_family("qwen3_5_text").name, dtype="bfloat16", max_num_batched_tokens=4)
    assert engine.executor.fallbacks == ("delta_rule",)


@triton.jit
def _skips_nothing(answers, values, skip, gates):
    return answers * gates * tl.sigmoid(gates.to(tl.float32))


def test_a_wrong_selective_scan_is_replaced(tmp_path, like_a_gpu, monkeypatch):
    used = lambda workload: {"selective_scan"} & set(kernels_used(workload))  # noqa: E731
    monkeypatch.setattr("engine.execution.startup.kernels.kernels_used", used)
    monkeypatch.setattr("engine.kernels.gpu.recurrence._skip_and_gate", _skips_nothing)
    reference = save_family(tmp_path, "nemotron_h", mamba_num_heads=2)
    engine = start(reference.name, max_num_batched_tokens=4)
    assert engine.executor.fallbacks == ("selective_scan",)
    job = {"prompt": [5, 6, 7], "max_tokens": 2}
    assert generate(engine, [job]) == [reference.greedy(**job)]


def test_a_key_forces_either(tiny_llama, like_a_gpu, monkeypatch, caplog):
    monkeypatch.setattr("engine.kernels.gpu.layers._gated_activation", _forgets_the_gate)
    right = [tiny_llama.greedy(**JOB)]
    assert generate(start(tiny_llama.name, gpu_kernels="torch"), [JOB]) == right
    assert not caplog.text
    forced = start(tiny_llama.name, gpu_kernels="triton")
    assert generate(forced, [JOB]) != right
    assert forced.executor.fallbacks == ()
    assert "used all the same" in caplog.text


def test_without_triton_all_kernels_are_replaced(tiny_llama, like_a_gpu, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    engine = start(tiny_llama.name)
    assert len(engine.executor.fallbacks) == 7
    assert caplog.text.count("Triton cannot be loaded") == 1
    assert generate(engine, [JOB]) == [tiny_llama.greedy(**JOB)]
    with pytest.raises(StartupError, match="Triton cannot be loaded"):
        start(tiny_llama.name, gpu_kernels="triton")


def _ignoring(name):
    """Reference kernels that overlook one setting, as a subtly wrong kernel would."""
    kernels = TorchKernels(torch.device("cpu"), torch.float32)
    rotate, attention, sample = kernels.rotate_and_store, kernels.paged_attention, kernels.sample
    if name == "the window":
        kernels.paged_attention = lambda *step: (
            lambda queries, cache, spec, _: attention(*step)(
                queries, cache, type(spec)(scale=spec.scale)
            )
        )
    elif name == "the head norms":
        kernels.rotate_and_store = lambda heads, table, _, cache, **step: rotate(
            heads, table, None, cache, **step
        )
    elif name == "the masks":
        kernels.sample = lambda logits, tables, *rows: sample(
            logits, tables._replace(masks=torch.full_like(tables.masks, -1)), *rows
        )
    elif name == "a NaN":
        kernels.gated_activation = lambda x, _: torch.full_like(x.chunk(2, 1)[0], torch.nan)
    return kernels


@pytest.mark.parametrize(
    ("overlooked", "kernel"),
    [
        ("the window", "paged_attention"),
        ("the head norms", "rotate_and_store"),
        ("the masks", "sample"),
        ("a NaN", "gated_activation"),
    ],
)
def test_the_trials_use_the_models_own_settings(tmp_path, overlooked, kernel):
    windows = {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 2000}
    windows["max_position_embeddings"] = 4096
    runner = start(save_tiny(tmp_path, "qwen3", head_dim=16, **windows).name).executor.runner
    workload, backend = observe(runner.model, runner.kernels, 16), _ignoring(overlooked)
    failed = [
        name for name in kernels_used(workload) if not verify_kernel(name, backend, workload).passed
    ]
    assert failed == [kernel]


def test_check_passes_on_this_cpu_and_writes_a_report(small_model, tmp_path, capsys):
    file, settings = tmp_path / "report.json", tmp_path / "serve.yaml"
    settings.write_text("api-key: sk-secret")
    status, lines = run_check(capsys, small_model.name, f"--config={settings}", f"--report={file}")
    assert (status, lines.splitlines()[-1]) == (0, "No faults.")
    report = json.loads(file.read_text())
    assert (report["finished"], report["faults"]) == (True, [])
    assert report["versions"]["torch"] == torch.__version__
    assert report["settings"].keys() == EngineConfig.model_fields.keys()
    assert "secret" not in file.read_text()
    steps = [f"{rows} decoding at 8 tokens" for rows in (16, 32, 64)] + ["32 beams at 32 tokens"]
    formats = [f"{name} weights" for name in ("fp8", "block fp8", "int8", "int4", "mxfp4", "nvfp4")]
    others = ["processor", "paged_attention", "attention at 32,000 tokens", "steps with graphs"]
    for name in (*steps, *formats, *others):
        assert f"ok    {name} " in lines
        assert report["verdicts"][name]["passed"]
    for name in (*steps, "a prompt of 512 tokens", *(f"{one}, 64 rows" for one in formats)):
        assert min(report["timings_ms"][name][column] for column in ("floor", "without")) > 0
        assert f"\n{name} " in lines


def test_check_finds_faults_that_only_some_sizes_and_formats_have(small_model, capsys, monkeypatch):
    replay, attend, pack = CpuGraph.replay, PagedAttention.attend, CpuKernels.pack
    fork = BeamTable.fork

    def wrong_for_32_sequences(graph, embeddings, layout):
        is_wrong = layout.num_decodes == 32 and not layout.shared_prefixes
        return replay(graph, embeddings, layout).roll(int(is_wrong), 0)

    def wrong_in_a_large_cache(attention, queries, cache, *rest):
        output = attend(attention, queries, cache, *rest)
        return -output if len(cache.keys) > 32_000 // 16 else output

    def without_zeros(kernels, weight, *rest, **options):
        is_quantized = not isinstance(weight, torch.Tensor)
        weight = replace(weight, zeros=None) if is_quantized else weight
        return pack(kernels, weight, *rest, **options)

    def from_the_first_beam(table, plan):
        for slot, beams in table._by_slot.items():
            table._by_slot[slot] = beams._replace(origins=0 * beams.origins)
        return fork(table, plan)

    monkeypatch.setattr(CpuGraph, "replay", wrong_for_32_sequences)
    monkeypatch.setattr(PagedAttention, "attend", wrong_in_a_large_cache)
    monkeypatch.setattr(CpuKernels, "pack", without_zeros)
    monkeypatch.setattr(BeamTable, "fork", from_the_first_beam)
    monkeypatch.setattr("engine.check.kernels._TIMED_BYTES", {"cpu": 2**23})
    flags = "--dtype=float32", "--num-gpu-blocks-override=400", "--max-model-len=500"
    status, lines = run_check(capsys, small_model.name, *flags)
    faults = "attention at 32,000 tokens", "32 decoding at 8 tokens", "32 beams at 32 tokens"
    assert (status, lines.splitlines()[-1]) == (1, f"Faults: {', '.join(faults)}, int4 weights.")
    assert re.search("a prompt of 512 tokens +is left out", lines)


def test_a_report_has_all_that_came_before_a_crash(small_model, tmp_path, capsys, monkeypatch):
    def crash(*_):
        raise KeyError("no such tile")

    monkeypatch.setattr("engine.check.kernels.check_kernels", crash)
    with pytest.raises(KeyError):
        run_check(capsys, small_model.name, "--report", str(file := tmp_path / "r.json"))
    report = json.loads(file.read_text())
    assert (report["finished"], report["faults"]) == (False, ["check"])
    assert report["verdicts"]["start"]["passed"]
    assert "no such tile" in report["verdicts"]["check"]["finding"]


def test_the_floor_of_a_prompt_counts_each_pair_that_attention_multiplies(tiny_family):
    runner = start(tiny_family("qwen2").name).executor.runner
    floor, shape, tokens = Floor(runner, WeightBytes()), runner.model.shape, 300
    floor.bytes_per_s, floor.flops = float("inf"), 1.0
    causal = torch.ones(tokens, tokens).tril()
    # Two of its three layers have a window of 19 tokens.
    pairs = int(causal.sum() + 2 * causal.triu(-18).sum())
    of_matrices = 2 * (tokens * shape.layer_parameters + shape.vocab_size * shape.hidden_size)
    of_attention = 4 * pairs * shape.num_heads * shape.head_dim
    assert floor.of_step(StepShape(tokens, is_prefill=True)) == of_matrices + of_attention


def test_check_tries_the_kernels_of_experts_and_states(small_model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("engine.check.kernels.FORMATS", {})
    save_family(tmp_path, "qwen3_5_moe_text", vocab_size=SERVABLE_VOCABULARY)
    small_model.tokenizer.save_pretrained(tmp_path)
    status, report = run_check(
        capsys, str(tmp_path), "-q", "int8", "--kv-cache-dtype", "fp8", "--enable-lora"
    )
    assert (status, report.splitlines()[-1]) == (0, "No faults.")
    for line in (
        "route",
        "mix_experts",
        "convolve",
        "delta_rule",
        "add_adapters",
        "steps with graphs",
    ):
        assert f"ok    {line} " in report


def test_check_tries_a_draft_head(small_model, short_check, capsys, tmp_path):
    head = Eagle3(small_model.model.config, torch.arange(99), [0, 1, 2]).save(tmp_path / "eagle3")
    status, report = run_check(capsys, small_model.name, "--dtype=float32", "--spec-model", head)
    assert (status, "ok    the draft head" in report) == (0, True)


def test_check_tries_drafts_and_fails_if_wrong_ones_are_kept(
    small_model, short_check, capsys, monkeypatch
):
    flags = small_model.name, "--dtype=float32", "--spec-model", small_model.name
    status, report = run_check(capsys, *flags)
    assert (status, report.splitlines()[-1]) == (0, "No faults.")
    counts = re.findall(r"ok    .*draft.* (\d+) of (\d+) draft tokens were accepted", report)
    [(known_right, known), (draft_right, drafted)] = [map(int, pair) for pair in counts]
    assert (0 < known_right < known, 0 < draft_right == drafted) == (True, True)

    def accept_all(verifier, plan, masks, drafted, drawn, states, verify=Verifier.verify):
        drafted = drawn[plan.drafts.samples - 1] if plan.drafts else None
        return verify(verifier, plan, masks, drafted, drawn, states)

    monkeypatch.setattr(Verifier, "verify", accept_all)
    status, report = run_check(capsys, *flags)
    assert (status, report.splitlines()[-1].startswith("Faults: steps with drafts")) == (1, True)


def test_a_wrong_kernel_for_adapters_is_replaced(tiny_llama, like_a_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.kernels.gpu.adapters.add_adapters", lambda *_: None)
    monkeypatch.setattr("engine.execution.startup.kernels.kernels_used", lambda _: ["add_adapters"])
    tuned, job = save_adapter(tiny_llama, tmp_path), {"prompt": [5, 6, 7], "max_tokens": 6}
    engine = start(tiny_llama.name, enable_lora=True)
    assert engine.executor.fallbacks == ("add_adapters",)
    assert generate(engine, [job | {"adapter": tuned.adapter}]) == [tuned.greedy(**job)]


def test_check_fails_on_a_broken_kernel(
    small_model, short_check, two_broken_kernels, capsys, monkeypatch
):
    # The interpreter would take minutes over the rest.
    monkeypatch.setattr("engine.check.steps._PROMPT_LENGTHS", (3,))
    # It also gets bfloat16 wrong, which is the default on some CPUs.
    status, report = run_check(capsys, small_model.name, "--dtype=float32")
    assert (status, report.splitlines()[-1]) == (1, "Faults: gated_activation, copy_blocks.")
    assert "ok    steps without" in report


def test_check_fails_on_a_broken_graph(small_model, short_check, capsys, monkeypatch):
    replay = CpuGraph.replay
    monkeypatch.setattr(CpuGraph, "replay", lambda *step: replay(*step).roll(1, 0))
    status, report = run_check(capsys, small_model.name)
    assert (status, report.splitlines()[-1]) == (1, "Faults: steps with graphs.")


def test_check_names_what_keeps_it_from_starting(capsys, tmp_path):
    flags = "--device", "cuda", "--max-model-len", "99999", "--report", str(tmp_path / "r.json")
    status, report = run_check(capsys, *flags)
    assert json.loads((tmp_path / "r.json").read_text())["faults"] == ["driver", "start"]
    assert (status, report.splitlines()[-1]) == (1, "Faults: driver, start.")
    assert "finds no GPU" in report
    assert "over the model's 32768" in report
    assert "is not a folder" in run_check(capsys, "/no/such/folder")[0]
    assert "max_num_seqs: Input should be" in run_check(capsys, "--max-num-seqs", "0")[0]
