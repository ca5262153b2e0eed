"""Read the layout of a Slurm job step from the variables that srun sets."""

import os
import re


def is_step_task() -> bool:
    """Return whether srun started this process, or one of its ancestors."""
    return "SLURM_STEP_NUM_TASKS" in os.environ


def count_tasks_on_node() -> int:
    """Return the number of the step's tasks on this node: 1 without srun."""
    env = os.environ
    if "SLURM_STEP_TASKS_PER_NODE" not in env:
        return int(env.get("SLURM_STEP_NUM_TASKS", 1)) // int(env.get("SLURM_STEP_NUM_NODES", 1))
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # "4(x2),3"
    task_counts = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
    return task_counts[int(env.get("SLURM_NODEID", 0))]


def count_cores_per_task() -> int | None:
    """Return the CPUs allocated to this task or batch script, or None outside Slurm."""
    per_task, on_node = map(os.environ.get, ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"))
    # A batch script has the CPUs of all the tasks on its node.
    if on_node and not (per_task and is_step_task()):
        return max(int(on_node) // count_tasks_on_node(), 1)
    return int(per_task) if per_task else None


def has_gpu_for_each_task() -> bool:
    """Return whether this node's tasks have a GPU each, even if a task cannot see them all."""
    is_bound = any(name in os.environ for name in ("SLURM_GPUS_PER_TASK", "SLURMD_TRES_BIND"))
    gpu_count = os.environ.get("SLURM_GPUS_ON_NODE")
    return is_bound or gpu_count is None or int(gpu_count) >= count_tasks_on_node()
