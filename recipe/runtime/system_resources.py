"""What this process may use of its node, and how."""

import ctypes
import math
import os
import platform
from pathlib import Path

import torch

from recipe.runtime import slurm

# What `docker run --cpus` and a Kubernetes CPU limit set, in versions 2 and 1 of cgroups.
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
CPU_QUOTA_V1 = [Path(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")]
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h


def _read_cpu_quota() -> int | None:
    texts = [file.read_text() for file in (CPU_QUOTA, *CPU_QUOTA_V1) if file.exists()]
    quota, period, *_ = " ".join(texts).split() or ("max", "")
    return None if quota in ("max", "-1") else math.ceil(int(quota) / int(period))


def _get_affinity(pid: int) -> set[int]:
    has_affinity = hasattr(os, "sched_getaffinity")
    return set(os.sched_getaffinity(pid) if has_affinity else range(os.cpu_count() or 1))


def count_cores_per_rank(ranks_on_node: int) -> int:
    """Return this rank's part of the cores of its Slurm task, container or machine."""
    ranks_per_task = max(ranks_on_node // slurm.count_tasks_on_node(), 1)
    own_cores = shared_cores = _get_affinity(0)
    if "LOCAL_RANK" in os.environ:  # the launcher may have bound each rank to a part of its cores
        shared_cores = own_cores | _get_affinity(os.getppid())
    limits = (len(shared_cores), _read_cpu_quota(), slurm.count_cores_per_task())
    return max(min(min(filter(None, limits)) // ranks_per_task, len(own_cores)), 1)


def limit_threads(ranks_on_node: int) -> None:
    """Limit torch to this rank's cores. By default it ignores quotas and the other ranks."""
    core_count = count_cores_per_rank(ranks_on_node)
    if "OMP_NUM_THREADS" not in os.environ and core_count < torch.get_num_threads():
        torch.set_num_threads(core_count)


def retain_freed_memory() -> None:
    """Otherwise each step or batch returns its pages, and the next one faults them in."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
