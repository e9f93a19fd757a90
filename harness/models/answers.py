"""Keeps transformers' answers on disk, so that a later run need not work them out again."""

import hashlib
import json
import pickle
import secrets
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

FOLDER = Path(__file__).parents[2] / ".test_cache" / "answers"


def model_fingerprint(name):
    """Changes whenever one of the model's files does."""
    if not Path(name).is_dir():
        # The hub's cache names this folder after the commit.
        return Path(hf_hub_download(name, "config.json")).parent.name
    files = sorted(file for file in Path(name).iterdir() if file.is_file())
    return _digest({file.name: file.read_bytes() for file in files})


def remembered(question, work_out):
    """`question` must hold all that the answer depends on, besides the libraries and the CPU."""
    setting = torch.__version__, transformers.__version__, torch.backends.cpu.get_cpu_capability()
    file = FOLDER / _digest([setting, question])
    if file.exists():
        return pickle.loads(file.read_bytes())
    answer = work_out()
    FOLDER.mkdir(parents=True, exist_ok=True)
    # Renamed into place, because another test process may be reading.
    draft = file.with_suffix(f".{secrets.token_hex(8)}")
    draft.write_bytes(pickle.dumps(answer))
    draft.replace(file)
    return answer


def _digest(value):
    return hashlib.sha256(json.dumps(value, default=_as_json).encode()).hexdigest()


def _as_json(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.shape, value.numpy().tobytes()
    return hashlib.sha256(value if isinstance(value, bytes) else pickle.dumps(value)).hexdigest()
