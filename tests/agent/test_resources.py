"""What a node offers. A script stands in for nvidia-smi, so no GPU is needed."""

import os

import psutil
import pytest

from towpath.agent.resources import Resources, discover, usable_cpus, usable_memory
from towpath.config.settings import AgentSettings

THREE = r"printf '0, GPU-aaa-1\n1, GPU-bbb-2\n2, GPU-ccc-3\n'"


@pytest.mark.parametrize(
    ("script", "visible", "gpus"),
    [
        (None, None, []),
        (None, "0", []),
        ("echo NVIDIA-SMI has failed; exit 9", None, []),
        ("echo No devices were found", None, []),
        (THREE, None, ["0", "1", "2"]),
        (THREE, "2, 0", ["2", "0"]),
        (THREE, "GPU-bbb,MIG-ddd", ["GPU-bbb", "MIG-ddd"]),
        (THREE, "1,7,2", ["1"]),
        (THREE, "", []),
        (THREE, "-1", []),
    ],
)
def test_gpus_are_those_that_the_agent_could_use(tmp_path, monkeypatch, script, visible, gpus):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    assert discover(AgentSettings()).gpus == gpus


def test_settings_win():
    settings = AgentSettings(gpus=["3", "1", "3"], cpus=0, memory="2GiB")
    assert discover(settings) == Resources(["3", "1"], 0, 2**31)
    assert discover(AgentSettings(gpus=["none"])).gpus == []


def test_tightest_cgroup_limit_counts(tmp_path):
    groups = [tmp_path / name for name in ("own", "parent", "root")]
    for group, cpu, memory in zip(groups, ("max", "50000"), ("max", "4096"), strict=False):
        group.mkdir()
        (group / "cpu.max").write_text(f"{cpu} 100000\n")
        (group / "memory.max").write_text(f"{memory}\n")
    assert (usable_cpus(groups), usable_memory(groups)) == (0.5, 4096)
    assert usable_cpus(groups[:1]) == len(os.sched_getaffinity(0))
    assert usable_memory(groups[:1]) == psutil.virtual_memory().total
