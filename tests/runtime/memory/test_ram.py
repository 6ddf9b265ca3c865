"""A cgroup's limit on memory, in the layouts that Docker, Kubernetes and SLURM make."""

import platform
from types import SimpleNamespace

import psutil
import pytest

from placement import Plan, fit
from placement.runtime.memory import ram
from placement.runtime.memory.pinning import PinnedMemory

GIB = 1 << 30
NO_LIMIT = 9223372036854771712
V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
    "40 36 0:36 {} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One with 512 GiB, and the given cgroups."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=512 * GIB))
    monkeypatch.setattr(ram, "ROOT", tmp_path)

    def build(own, mounts, limits):
        files = {"proc/self/cgroup": own, "proc/self/mountinfo": mounts}
        files |= {f"sys/fs/cgroup/{name}": f"{value}\n" for name, value in limits.items()}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return build


LIMITED_TO_16 = {
    "docker": ("0::/\n", V2, {"memory.max": 16 * GIB, "memory.high": "max"}),
    "a pod above its container": (
        "0::/pods/mine/cri:containerd:a\n",
        V2,
        {
            "pods/memory.max": 400 * GIB,
            "pods/mine/memory.max": 16 * GIB,
            "pods/mine/cri:containerd:a/memory.max": "max",
            "pods/other/memory.max": GIB,
        },
    ),
    "throttled": ("0::/job\n", V2, {"job/memory.max": 20 * GIB, "job/memory.high": 16 * GIB}),
    "slurm, version 1": (
        "4:memory:/slurm/job_7/step_0\n1:cpu:/\n0::/\n",
        V1.format("/"),
        {
            "memory/memory.limit_in_bytes": NO_LIMIT,
            "memory/slurm/job_7/memory.limit_in_bytes": 16 * GIB,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": NO_LIMIT,
        },
    ),
    "docker, version 1": (
        "4:memory:/my\\x2dslice/a1\n",
        V1.format("/my\\134x2dslice/a1"),
        {"memory/memory.limit_in_bytes": 16 * GIB},
    ),
    "a hidden ancestor": (
        "4:memory:/pod/a1\n",
        V1.format("/pod/a1"),
        {
            "memory/memory.limit_in_bytes": NO_LIMIT,
            "memory/memory.stat": f"rss 4096\nhierarchical_memory_limit {16 * GIB}",
        },
    ),
}


@pytest.mark.parametrize("layout", LIMITED_TO_16.values(), ids=LIMITED_TO_16)
def test_the_tightest_limit_above_the_process_holds(machine, layout):
    machine(*layout)
    assert ram.total_ram() == 16 * GIB


def test_with_no_lower_limit_it_is_the_machines_ram(machine):
    assert ram.total_ram() == 512 * GIB  # There is no /proc.
    machine("0::/job\n", V2, {"job/memory.max": 900 * GIB, "other/memory.max": GIB})
    assert ram.total_ram() == 512 * GIB


def test_fit_and_pinning_go_by_the_limit(machine, monkeypatch):
    machine(*LIMITED_TO_16["docker"])
    monkeypatch.setattr(platform, "release", lambda: "6.8.0")
    given = Plan.load("flux-lora")
    assert fit(given, "12GB") == fit(given, "12GB", "16GB") != fit(given, "12GB", "512GB")
    assert PinnedMemory().limit == 14 * GIB
