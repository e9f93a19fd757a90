"""A container's limits, in the files that the kernel shows them in."""

from types import SimpleNamespace

import pytest
import torch

from deployments.config.replicas import EngineReplicaConfig
from deployments.engines.rank import _cpu_threads
from engine import container
from engine.execution.startup.memory import free_bytes

GIB = 2**30
V1 = "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n0::/"
V1_MEMORY = {
    "memory/memory.usage_in_bytes": 3 * GIB,
    "memory/memory.stat": f"total_active_file {GIB}",
}
V2_MEMORY = {"memory.current": 3 * GIB, "memory.stat": f"anon 5\ninactive_file {GIB}"}


def v1(quota, limit):
    cpu = {"cpu,cpuacct/cpu.cfs_quota_us": quota, "cpu,cpuacct/cpu.cfs_period_us": 100000}
    return cpu | V1_MEMORY | {"memory/memory.limit_in_bytes": limit}


@pytest.mark.parametrize(
    ("own", "files", "threads", "free_gib"),
    [
        ("0::/", {"cpu.max": "400000 100000", "memory.max": 8 * GIB} | V2_MEMORY, 4, 6),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"} | V2_MEMORY, 62, 100),
        ("0::/pod/a", {"pod/cpu.max": "250000 100000", "pod/a/cpu.max": "max 100000"}, 2, 100),
        ("0::/", {"cpu.max": "50000 100000"}, 1, 100),
        (V1, v1(400000, 8 * GIB), 4, 6),
        (V1, v1(-1, 2**63 - 4096), 62, 100),
    ],
    ids=["v2", "v2 unlimited", "a parent's limit", "half a core", "v1", "v1 unlimited"],
)
def test_a_cpu_engine_keeps_to_its_limits(own, files, threads, free_gib, tmp_path, monkeypatch):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(container, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(container, "_MOUNTS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    assert _cpu_threads(EngineReplicaConfig(model="m")) == threads
    assert free_bytes(torch.device("cpu")) == free_gib * GIB
