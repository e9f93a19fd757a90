"""The CPU's kernel language, its cache, and the code that it makes for CPUs other than this."""

import platform
import re
from functools import partial

import pytest
import torch
from llvmlite import binding as llvm

from engine.kernels.cpu import launcher as launching
from engine.kernels.cpu import threads
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.cpu.compiler import machine_code
from engine.kernels.cpu.compiler.functions import exp2
from engine.kernels.cpu.compiler.target import host_target, target_for
from engine.kernels.cpu.compiler.values import spans
from engine.kernels.cpu.launcher import Grid, Kernel, Launcher
from engine.kernels.cpu.products.endings import Gate, Store
from harness.engine.driving import start
from harness.models.shapes import save_config
from tests.engine.kernels.conftest import CPU_TARGETS


def _apply(task, source, output, *, length, exponential):
    for span in spans(length):
        output[span] = exp2(source[span]) if exponential else source[span]


def apply(source, dtype, exponential=False):
    output, constants = torch.empty(len(source), dtype=dtype), {"exponential": exponential}
    launcher = Launcher(host_target(), 1)
    launcher.launch(Kernel(_apply), Grid(1), source, output, length=len(source), **constants)
    return output


def test_exp2_is_as_exact_as_it_says():
    x = torch.linspace(-125, 126, 100_003)
    assert (apply(x, torch.float32, exponential=True) / x.double().exp2() - 1).abs().max() < 3e-7
    ends = apply(torch.tensor([-torch.inf, -127, 0, torch.nan]), torch.float32, exponential=True)
    assert ends[:3].tolist() == [0, 0, 1]
    assert ends[3].isnan()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_floats_are_rounded_and_read_as_torch_does(dtype):
    torch.manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (20_001,), dtype=torch.int32)
    bits[::2] &= ~0x7FFF  # Many of these are ties.
    x = torch.cat([bits.view(torch.float32), torch.tensor([torch.inf, -torch.inf])])
    exactly = {"atol": 0, "rtol": 0, "equal_nan": True}
    torch.testing.assert_close(apply(x, dtype), x.to(dtype), **exactly)
    torch.testing.assert_close(apply(x.to(dtype), torch.float32), x.to(dtype).float(), **exactly)


def test_a_python_branch_on_a_run_time_value_is_an_error():
    def branching(task):
        if task.column > 0:
            pass

    with pytest.raises(TypeError, match="use `when` or `where`"):
        Launcher(host_target(), 1).launch(Kernel(branching), Grid(1))


def test_machine_code_is_compiled_once_and_again_if_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(machine_code, "CACHE_FOLDER", tmp_path / "kernels")
    compilations = []

    def load_in_a_new_process():
        monkeypatch.setattr(machine_code, "_addresses", {})
        machine = machine_code.target_machine(host_target())
        linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        monkeypatch.setattr(machine_code, "_linker", lambda: linker)
        assert machine_code.load_function("nothing", 0, compilations.append, host_target())
        return len(compilations)

    assert [load_in_a_new_process(), load_in_a_new_process()] == [1, 1]
    [file] = machine_code.CACHE_FOLDER.iterdir()
    file.write_bytes(file.read_bytes()[:100])
    assert [load_in_a_new_process(), load_in_a_new_process()] == [2, 2]
    monkeypatch.setattr(machine_code, "CACHE_FOLDER", file / "cannot be made")
    assert load_in_a_new_process() == 3


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM is set up for this CPU's kind")
@pytest.mark.parametrize(
    ("quantization", "instruction"), [(None, "vdpbf16ps"), ("int8", "vpdpbusd")]
)
def test_an_engine_compiles_for_avx512_and_multiplies_in_its_dot_products(
    tmp_path, monkeypatch, quantization, instruction
):
    """It needs no such CPU. The kernels that run are those of the same shapes for this one."""
    extensions = {f"avx512{name}" for name in ("f", "bw", "dq", "vl", "bf16", "vnni")}
    zen4, assembly = target_for("znver4", CPU_TARGETS["avx2"].features | extensions), {}
    compiled = launching._compiled

    def compile_for_both(kernel, kinds, constants, target):
        if (key := (kernel.function.__name__, kinds, constants)) not in assembly:
            body = partial(launching.write_task, kernel, kinds, dict(constants))
            module = machine_code.optimized_module("task", threads.TASK_ARGUMENTS, body, zen4)
            assembly[key] = machine_code.target_machine(zen4).emit_assembly(module)
        return compiled(kernel, kinds, constants, target)

    def dots_by_loop(code, instruction):
        blocks = re.split(r"\n\.LBB|\n\tj", code)
        # What follows the last step of a chunk of integers does write its sums out.
        loops = [body for body in blocks if instruction in body and "vcvtdq2ps" not in body]
        assert not any(re.search(r"mm\d+, -?\d*\(%r[sb]p\)", one) for one in loops), "a sum spills"
        return sorted(body.count(instruction) for body in loops)

    monkeypatch.setattr(launching, "_compiled", compile_for_both)
    wide = CpuKernels(torch.bfloat16, target=CPU_TARGETS["wide"])
    monkeypatch.setattr("engine.execution.startup.runner.first_kernels", lambda *_: wide)
    model = save_config("one-layer", tmp_path, vocab_size=256, architectures=["LlamaForCausalLM"])
    start(model, dtype="bfloat16", block_size=16, load_format="dummy", quantization=quantization)

    products = {
        type(dict(constants)["ending"]): code
        for (name, _, constants), code in assembly.items()
        if name == "_multiply" and dict(constants)["kind"] == quantization
    }
    assert products.keys() >= {Store, Gate}
    for code in products.values():
        assert dots_by_loop(code, instruction) == [4, 8, 12, 16, 20, 24]
    [attention] = (code for (name, *_), code in assembly.items() if name == "_attend")
    assert dots_by_loop(attention, "vdpbf16ps")[-1] == 24
    assert all("%zmm" in code for (name, *_), code in assembly.items() if name != "_copy_pages")
