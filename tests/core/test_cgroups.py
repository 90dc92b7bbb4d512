"""Limits of control groups, read from folders that are laid out like the kernel's."""

import os
from pathlib import Path

import pytest

from polymp.distributed.environment import usable_cores
from polymp.models import memory
from polymp.support import cgroups

UNLIMITED = 9223372036854771712  # as version 1 spells it


@pytest.fixture
def process(tmp_path):
    """Writes a /proc/self with these groups and (root, folder, type, options) mounts."""

    def write(groups, mounts, files):
        top = tmp_path / "my groups"
        for name, text in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{text}\n")
        escaped = str(top).replace(" ", r"\040")
        lines = ["27 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"] + [
            f"40 27 0:36 {root} {escaped}/{folder} rw,nosuid shared:9 - {kind} cgroup {options}"
            for root, folder, kind, options in mounts
        ]
        (tmp_path / "mountinfo").write_text("\n".join(lines) + "\n")
        (tmp_path / "cgroup").write_text("\n".join(groups) + "\n")
        return tmp_path

    return write


def limits(process):
    return cgroups.cpu_limit(process), cgroups.memory_limit(process)


def test_the_lowest_limit_above_a_task_counts(process):
    files = {
        "v2/slurm/cpu.max": "800000 100000",
        "v2/slurm/job_7/cpu.max": "250000 100000",
        "v2/slurm/job_7/memory.max": 3000,
        "v2/slurm/job_7/step_0/memory.max": 5000,
        "v2/slurm/job_7/step_0/task_1/cpu.max": "max 100000",
        "v2/slurm/job_7/step_0/task_1/memory.max": "max",
        "v2/slurm/job_8/memory.max": 10,
    }
    mounts = [("/", "v2", "cgroup2", "rw")]
    assert limits(process(["0::/slurm/job_7/step_0/task_1"], mounts, files)) == (2.5, 3000)


def test_version_1_has_a_tree_for_each_controller(process):
    groups = ["5:cpuset:/other", "4:memory:/job/step", "3:cpu,cpuacct:/user/me", "0::/"]
    mounts = [
        ("/", "cpuset", "cgroup", "rw,cpuset"),
        ("/", "memory", "cgroup", "rw,memory"),
        ("/", "cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
        ("/", "unified", "cgroup2", "rw"),
    ]
    files = {
        "memory/job/memory.limit_in_bytes": 4000,
        "memory/job/step/memory.limit_in_bytes": UNLIMITED,
        "cpu,cpuacct/user/cpu.cfs_quota_us": 150000,
        "cpu,cpuacct/user/cpu.cfs_period_us": 50000,
        "cpu,cpuacct/user/me/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/user/me/cpu.cfs_period_us": 100000,
    }
    assert limits(process(groups, mounts, files)) == (3, 4000)


@pytest.mark.parametrize("own", ["/docker/abc", "/docker/abc/inner", "/", "/../elsewhere"])
def test_a_container_mounts_only_its_own_group(process, own):
    files = {
        "memory/memory.limit_in_bytes": 9000,
        "memory/memory.stat": "cache 1\nhierarchical_memory_limit 7000\nhierarchical_memsw_limit 2",
    }
    mounts = [("/docker/abc", "memory", "cgroup", "rw,memory")]
    assert limits(process([f"4:memory:{own}"], mounts, files)) == (None, 7000)


def test_a_system_without_groups_has_no_limit(tmp_path):
    assert limits(tmp_path) == (None, None)


def test_this_process_is_found_in_its_real_group():
    folders = cgroups._groups(Path("/proc/self"), "memory")
    if not folders:
        pytest.skip("No control group is mounted.")
    members = [(folder / "cgroup.procs").read_text().split() for folder in folders]
    assert any(str(os.getpid()) in each for each in members)


def test_the_limits_reach_the_thread_count_and_the_memory_check(monkeypatch):
    monkeypatch.setattr(cgroups, "cpu_limit", lambda: 0.5)
    monkeypatch.setattr(cgroups, "memory_limit", lambda: 2**20)
    assert (usable_cores(), memory._machine_memory()) == (1, 2**20)
