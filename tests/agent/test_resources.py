"""The CPUs and memory that a node offers."""

import os

import psutil

from towpath.agent.resources import Resources, discover, usable_cpus, usable_memory
from towpath.config.settings import AgentSettings


def test_settings_win():
    assert discover(AgentSettings(cpus=0, memory="2GiB")) == Resources(0, 2**31)


def test_tightest_cgroup_limit_counts(tmp_path):
    groups = [tmp_path / name for name in ("own", "parent", "root")]
    for group, cpu, memory in zip(groups, ("max", "50000"), ("max", "4096"), strict=False):
        group.mkdir()
        (group / "cpu.max").write_text(f"{cpu} 100000\n")
        (group / "memory.max").write_text(f"{memory}\n")
    assert (usable_cpus(groups), usable_memory(groups)) == (0.5, 4096)
    assert usable_cpus(groups[:1]) == len(os.sched_getaffinity(0))
    assert usable_memory(groups[:1]) == psutil.virtual_memory().total
