"""Which device the engine runs on, and in which dtype."""

import logging
import os
import shutil
import subprocess

import torch

from engine.config import EngineConfig, StartupError
from engine.kernels.cpu.compiler.target import host_target
from engine.kernels.quantized import Encoding
from engine.models.checkpoints.files import one_line

_log = logging.getLogger("rayloom")

_DRIVER_TIMEOUT_S = 30
# Their activations pass float16's largest number.
_OVERFLOW_IN_FLOAT16 = frozenset({"gemma2", "gemma3", "gemma3_text", "glm4"})


def listed_gpus() -> list[str]:
    """Each GPU that NVIDIA's driver lists, with its version, or else the driver's complaint."""
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=_DRIVER_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return ["nvidia-smi does not answer"]
    if answer.returncode:
        return ["nvidia-smi says: " + " ".join(f"{answer.stdout} {answer.stderr}".split())]
    return [line.replace(", ", ", driver ") for line in answer.stdout.splitlines()]


def why_no_gpu() -> str:
    """The reason that `torch.cuda.is_available()` is false, since torch itself gives none."""
    gpus = listed_gpus()
    finding = f"cannot use the GPU ({gpus[0]})" if gpus else "finds no GPU"
    cause = "it is a build for CPUs only"
    if torch.version.cuda:
        cause = f"it is built for CUDA {torch.version.cuda}"
        try:
            torch.cuda.init()
        except RuntimeError as error:
            cause += f", and says: {one_line(error)}"
    return f"torch {torch.__version__} {finding}: {cause}"


def choose_device(config: EngineConfig) -> torch.device:
    if config.device == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if config.device == "cuda":
        raise StartupError(f"device is cuda, but {why_no_gpu()}")
    if listed_gpus():
        _log.warning(
            "Running on the CPU, because %s. Set device to cpu if you mean to.", why_no_gpu()
        )
    return torch.device("cpu")


def describe_device(device: torch.device, ranks: int = 1) -> str:
    threads = torch.get_num_threads()
    kind = f"{threads} thread{'s' * (threads != 1)}"
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
    return f"{device.type}, {kind}" + f", for each of {ranks} ranks" * (ranks > 1)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def choose_dtype(
    config: EngineConfig, device: torch.device, model_type: str, encoding: Encoding | None = None
) -> torch.dtype:
    """`encoding` is that of a quantized checkpoint."""
    overflows = model_type in _OVERFLOW_IN_FLOAT16
    if config.dtype == "float16" and overflows:
        _log.warning("A %s model overflows in float16. Use bfloat16 or float32.", model_type)
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if device.type == "cpu":
        target, kind = host_target(), encoding.kind if encoding else config.quantization
        has_integers = kind in ("int4", "int8")
        is_faster = target.bfloat16_dot or (has_integers and target.multiplies_bytes)
        return torch.bfloat16 if is_faster else torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32 if overflows else torch.float16
