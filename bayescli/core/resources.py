"""The memory and the cores that this process may use, under cgroups, resource limits and CPU affinity.

loky, Dask and psutil read at most one cgroup directory. Slurm and systemd set their limits on an ancestor of the
process's cgroup, so this module reads every level.
"""

import math
import os
import re
import resource
from collections.abc import Iterator
from functools import cache
from pathlib import Path

# The directory that contains proc/ and sys/. Tests replace it with a mock tree.
ROOT_DIRECTORY = Path("/")
_BYTES_PER_KIB = 1024


def get_memory_limit() -> float:
    """Return the bytes that this process may keep resident: the minimum of physical memory and all limits."""
    import psutil

    usage = psutil.Process().memory_info()
    limits = [psutil.virtual_memory().total, read_cgroup_memory_limit(ROOT_DIRECTORY)]
    # These limits also count pages that are mapped but not resident, such as the stacks of threads.
    mapped_bytes = {resource.RLIMIT_AS: usage.vms, resource.RLIMIT_DATA: getattr(usage, "data", usage.rss)}
    for kind, mapped in mapped_bytes.items():
        soft_limit = resource.getrlimit(kind)[0]
        if soft_limit != resource.RLIM_INFINITY:
            limits.append(soft_limit - max(mapped - usage.rss, 0))
    return min(limits)


def get_resident_memory() -> float:
    """Return the resident memory of this process in bytes, which includes the interpreter and the loaded inputs."""
    import psutil

    return psutil.Process().memory_info().rss


def get_peak_memory() -> float:
    """Return the peak resident memory of this process, in bytes."""
    match = re.search(r"VmHWM:\s*(\d+) kB", _read_text(Path("/proc/self/status")))
    # On Linux, `ru_maxrss` starts at the peak of the parent process. On macOS, which has no /proc, it is in bytes.
    return _BYTES_PER_KIB * int(match[1]) if match else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def get_cpu_count() -> int:
    """Return the number of cores that the CPU affinity and any CPU quota allow. A fractional quota is rounded up."""
    return math.ceil(min(os.process_cpu_count() or 1, read_cgroup_cpu_quota(ROOT_DIRECTORY)))


def limit_blas_threads() -> None:
    """Keep BLAS within a CPU quota, which it does not read itself. Call this before NumPy is imported."""
    variables = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    if get_cpu_count() < (os.process_cpu_count() or 1) and not any(name in os.environ for name in variables):
        os.environ.update(dict.fromkeys(variables, str(get_cpu_count())))


@cache
def read_cgroup_memory_limit(root: Path) -> float:
    """Return the smallest memory limit in bytes of this process's cgroup and its ancestors, or `inf`."""
    # Above `memory.high` a process is throttled until it almost stops.
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    texts = [_read_text(directory / name) for directory in _list_cgroup_directories(root, "memory") for name in names]
    return min((int(text) for text in texts if text.isdigit()), default=math.inf)


@cache
def read_cgroup_cpu_quota(root: Path) -> float:
    """Return the smallest CPU quota in cores of this process's cgroup and its ancestors, or `inf`."""
    min_quota = math.inf
    for directory in _list_cgroup_directories(root, "cpu"):
        version_1_fields = [_read_text(directory / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        quota, period = _read_text(directory / "cpu.max").split() or version_1_fields
        # No quota is written as "max" in version 2, and as "-1" in version 1.
        if quota.isdigit():
            min_quota = min(min_quota, int(quota) / int(period))
    return min_quota


def _list_cgroup_directories(root: Path, controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and of its visible ancestors, in cgroup versions 1 and 2."""
    cgroup_paths = {}
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            cgroup_paths["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            cgroup_paths["cgroup"] = Path(path)
    for line in _read_text(root / "proc/self/mountinfo").splitlines():
        mount_fields, _, filesystem_fields = line.partition(" - ")
        filesystem_type, *_, options = filesystem_fields.split()
        if filesystem_type in cgroup_paths and (filesystem_type == "cgroup2" or controller in options.split(",")):
            mounted_path, mount_point = mount_fields.split()[3:5]
            cgroup_path = cgroup_paths[filesystem_type]
            # A container mounts its own cgroup, so the mount point corresponds to `mounted_path` and not to "/".
            parts = cgroup_path.relative_to(mounted_path).parts if cgroup_path.is_relative_to(mounted_path) else ()
            for depth in range(len(parts) + 1):
                yield root.joinpath(mount_point.lstrip("/"), *parts[:depth])


def _read_text(path: Path) -> str:
    """Return the stripped text of a kernel file, or "" where this system has none or hides it."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
