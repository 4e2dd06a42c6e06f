"""Cores and memory, as read from made-up /proc and /sys trees."""

import os

import pytest

from shardserve.settings import available_cores, memory_limit
from support import write_file

V2 = "30 24 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 24 0:27 {0} /sys/fs/cgroup/cpu,cpuacct rw shared:5 - cgroup cgroup rw,cpu,cpuacct\n"
    "32 24 0:28 {0} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
)
NO_LIMIT = 9223372036854771712
LAYOUTS = {
    "systemd": (
        "0::/system.slice/a.service",
        V2.format("/"),
        {
            "system.slice/cpu.max": "250000 100000",
            "system.slice/memory.max": 9000,
            "system.slice/a.service/cpu.max": "max 100000",
            "system.slice/a.service/memory.max": "max",
            "system.slice/a.service/memory.high": 5000,
            "system.slice/other.service/memory.max": 1,
        },
    ),
    "container": ("0::/", V2.format("/"), {"cpu.max": "300000 100000", "memory.max": 5000}),
    "no mounts listed": ("", "", {"cpu.max": "300000 100000", "memory.max": 5000}),
    "slurm on v1": (
        "4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/other\n1:name=systemd:/x\n0::/x",
        V1.format("/"),
        {
            "memory/slurm/job_7/memory.limit_in_bytes": 5000,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": NO_LIMIT,
            "memory/other/memory.limit_in_bytes": 1,
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/other/cpu.cfs_quota_us": 150000,
            "cpu,cpuacct/other/cpu.cfs_period_us": 50000,
        },
    ),
    "a mount of part of the tree": (
        "4:memory:/a\\x2db/job\n3:cpu,cpuacct:/a\\x2db",
        V1.format("/a\\134x2db"),
        {
            "memory/job/memory.limit_in_bytes": 5000,
            "cpu,cpuacct/cpu.cfs_quota_us": 300000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(("mask", "cores"), [(range(64), 3), ({5, 9}, 2)])
def test_the_least_limit_applies(tmp_path, monkeypatch, name, mask, cores):
    groups, mounts, files = LAYOUTS[name]
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: mask, raising=False)
    write_file(tmp_path / "proc/self/cgroup", groups.encode())
    write_file(tmp_path / "proc/self/mountinfo", mounts.encode())
    for path, value in files.items():
        write_file(tmp_path / "sys/fs/cgroup" / path, f"{value}\n".encode())
    assert (available_cores(tmp_path), memory_limit(tmp_path)) == (cores, 5000)


def test_without_cgroups_the_machine_is_the_limit(tmp_path):
    assert memory_limit(tmp_path) == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
