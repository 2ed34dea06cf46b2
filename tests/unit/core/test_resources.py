"""Memory limits and CPU quotas, read from mock cgroup trees."""

import math
import os
import resource

import psutil
import pytest

from bayescli.core import resources
from bayescli.parallel.threads import get_core_count, set_core_count

VERSION_2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
VERSION_1_MOUNTS = """\
25 1 8:1 / / rw - ext4 /dev/sda1 rw
31 25 0:27 {root} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
32 25 0:28 {root} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
33 25 0:29 {root} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset
34 25 0:30 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"""
VERSION_1_UNLIMITED = 9223372036854771712

# Each case has /proc/self/cgroup, /proc/self/mountinfo, the files under /sys/fs/cgroup, the expected memory limit in
# bytes, and the expected CPU quota in cores.
CGROUP_CASES = {
    "no cgroups": ("", "", {}, math.inf, math.inf),
    "version 2, unlimited": (
        "0::/",
        VERSION_2_MOUNT,
        {"memory.max": "max", "cpu.max": "max 100000"},
        math.inf,
        math.inf,
    ),
    "version 2 container": ("0::/", VERSION_2_MOUNT, {"memory.max": 10**9, "cpu.max": "150000 100000"}, 1e9, 1.5),
    "version 2 under Slurm": (
        "0::/slurm/job_7/step_0",
        VERSION_2_MOUNT,
        {
            "slurm/memory.max": 8 * 10**9,
            "slurm/job_7/memory.high": 2 * 10**9,
            "slurm/job_7/cpu.max": "300000 100000",
            "slurm/job_7/step_0/memory.max": "max",
            "slurm/job_7/step_0/cpu.max": "max 100000",
            "slurm/job_8/memory.max": 1000,
        },
        2e9,
        3,
    ),
    "version 1 under Slurm": (
        "4:memory:/slurm/job_7/step_0\n3:cpuset:/other\n2:cpu,cpuacct:/slurm/job_7\n0::/",
        VERSION_1_MOUNTS.format(root="/"),
        {
            "memory/memory.limit_in_bytes": VERSION_1_UNLIMITED,
            "memory/slurm/job_7/memory.limit_in_bytes": 3 * 10**9,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": VERSION_1_UNLIMITED,
            "cpu,cpuacct/slurm/cpu.cfs_quota_us": 100000,
            "cpu,cpuacct/slurm/cpu.cfs_period_us": 50000,
            "cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/slurm/job_7/cpu.cfs_period_us": 100000,
        },
        3e9,
        2,
    ),
    "version 1 container": (
        "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
        VERSION_1_MOUNTS.format(root="/docker/abc"),
        {
            "memory/memory.limit_in_bytes": 5 * 10**8,
            "cpu,cpuacct/cpu.cfs_quota_us": 50000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
        5e8,
        0.5,
    ),
}


@pytest.mark.parametrize("name", CGROUP_CASES)
def test_smallest_limit_of_the_cgroup_and_its_ancestors_applies(tmp_path, monkeypatch, name):
    cgroup, mountinfo, cgroup_files, expected_bytes, expected_quota = CGROUP_CASES[name]
    files = {"proc/self/cgroup": cgroup, "proc/self/mountinfo": mountinfo}
    files |= {f"sys/fs/cgroup/{path}": text for path, text in cgroup_files.items()}
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "ROOT_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", {})
    set_core_count(None)
    resources.limit_blas_threads()
    expected_cores = math.ceil(min(expected_quota, 64))
    assert resources.get_memory_limit() == min(expected_bytes, psutil.virtual_memory().total)
    assert get_core_count() == expected_cores
    assert int(os.environ.get("OPENBLAS_NUM_THREADS", 64)) == expected_cores


def test_cpu_affinity_limits_the_cores(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    assert resources.get_cpu_count() == 1


def test_address_space_limit_excludes_mapped_memory(monkeypatch):
    soft_limits = {resource.RLIMIT_AS: psutil.Process().memory_info().vms + 3e8}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (soft_limits.get(kind, resource.RLIM_INFINITY), None))
    assert resources.get_memory_limit() - resources.get_resident_memory() == pytest.approx(3e8, rel=0.05)
