import os
from unittest import mock

import pytest
import torch

from recipe.runtime import system_resources


@pytest.fixture(autouse=True)
def no_quota(monkeypatch, tmp_path):
    monkeypatch.setattr(system_resources, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(system_resources, "CPU_QUOTA_V1", [tmp_path / "quota", tmp_path / "period"])


def configure_process(monkeypatch, own_core_count, **variables):
    """The parent process may use 64 cores."""

    def get_affinity(pid):
        return range(64 if pid else own_core_count)

    monkeypatch.setattr(os, "sched_getaffinity", get_affinity, raising=False)
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})


FOUR_TASKS = {"STEP_NUM_TASKS": 4, "STEP_TASKS_PER_NODE": 4}
TASK_PER_NODE = {"STEP_NUM_TASKS": 4, "STEP_TASKS_PER_NODE": "1(x4)"}


@pytest.mark.parametrize(
    ("variables", "own_core_count", "expected"),
    [
        (FOUR_TASKS | {"CPUS_PER_TASK": 8, "CPUS_ON_NODE": 32}, 8, 8),  # bound to its cores
        (FOUR_TASKS | {"CPUS_PER_TASK": 8, "CPUS_ON_NODE": 64}, 64, 8),  # not bound
        (FOUR_TASKS | {"CPUS_PER_TASK": 8, "CPUS_ON_NODE": 32}, 2, 2),  # srun did not inherit -c
        (FOUR_TASKS | {"CPUS_ON_NODE": 24}, 6, 6),  # --cpus-per-gpu, bound
        (FOUR_TASKS | {"CPUS_ON_NODE": 24}, 24, 6),
        (TASK_PER_NODE | {"CPUS_PER_TASK": 16, "CPUS_ON_NODE": 16}, 64, 4),  # srun torchrun
        ({"CPUS_PER_TASK": 8, "CPUS_ON_NODE": 32}, 64, 8),  # a batch script without srun
    ],
)
def test_slurm_cores_are_divided_once(monkeypatch, variables, own_core_count, expected):
    variables = {f"SLURM_{name}": value for name, value in variables.items()}
    configure_process(monkeypatch, own_core_count, LOCAL_RANK=0, **variables)
    assert system_resources.count_cores_per_rank(4) == expected


def test_cores_that_a_launcher_bound_are_not_divided_again(monkeypatch):
    configure_process(monkeypatch, 16, LOCAL_RANK=0)
    assert system_resources.count_cores_per_rank(4) == 16
    configure_process(monkeypatch, 16)  # taskset on the command that spawns the ranks
    assert system_resources.count_cores_per_rank(4) == 4


@pytest.mark.parametrize(("quota", "expected"), [(-1, 32), (600_000, 3)])
def test_cgroup_v1_quota_is_divided(monkeypatch, quota, expected):
    configure_process(monkeypatch, 64)
    for file, value in zip(system_resources.CPU_QUOTA_V1, (quota, 100_000), strict=True):
        file.write_text(f"{value}\n")
    assert system_resources.count_cores_per_rank(2) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({"SLURM_CPUS_PER_TASK": 3}, [3]), ({"SLURM_CPUS_PER_TASK": 3, "OMP_NUM_THREADS": 32}, [])],
)
def test_threads_follow_cores_unless_set(monkeypatch, variables, expected):
    configure_process(monkeypatch, 64, **variables)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    with mock.patch.object(torch, "set_num_threads") as set_num_threads:
        system_resources.limit_threads(1)
    assert [call.args[0] for call in set_num_threads.call_args_list] == expected
