"""The variables are those of Slurm 22.05. torch's count of GPUs is replaced."""

import os

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from recipe.errors import RecipeError
from recipe.training import trainer as trainer_module
from recipe.training.launch import detect_launcher_topology
from tests.training.runner import read_metrics


def build_variables(**variables):
    variables = {"JOB_ID": 7, "STEP_NODELIST": "gpu[1-2]", "STEP_NUM_NODES": 2} | variables
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


def build_last_task_trainer(monkeypatch, visible_count, gpus_on_node=4, **options):
    layout = {"STEP_NUM_TASKS": 8, "STEP_TASKS_PER_NODE": "4(x2)", "GPUS_ON_NODE": gpus_on_node}
    monkeypatch.setattr(os, "environ", build_variables(PROCID=7, LOCALID=3, NODEID=1, **layout))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible_count)
    monkeypatch.setattr(trainer_module, "has_fast_bfloat16", lambda _: False)
    monkeypatch.setattr(trainer_module, "limit_threads", lambda _: None)
    checked_devices = []
    monkeypatch.setattr(
        trainer_module, "check_gpu_kernels", lambda device, _: checked_devices.append(device)
    )
    trainer = trainer_module.build_trainer(options, detect_launcher_topology())
    assert checked_devices == [trainer.strategy.root_device]
    return trainer


@pytest.mark.parametrize("options", [{}, {"devices": 4, "num_nodes": 2, "accelerator": "gpu"}])
@pytest.mark.parametrize(("visible_count", "expected_index"), [(1, 0), (2, 1), (4, 3)])
def test_task_uses_its_own_gpu(monkeypatch, options, visible_count, expected_index):
    trainer = build_last_task_trainer(monkeypatch, visible_count, **options)
    assert trainer.strategy.root_device == torch.device("cuda", expected_index)
    assert (trainer.global_rank, trainer.local_rank, trainer.world_size) == (7, 3, 8)
    assert trainer.num_devices == 4
    assert ("NCCL_P2P_DISABLE" in os.environ) == (visible_count < 4)


def test_tasks_that_share_a_gpu_are_rejected(monkeypatch):
    with pytest.raises(RecipeError, match=r"4 ranks on this node.*visible GPUs is 1"):
        build_last_task_trainer(monkeypatch, 1, gpus_on_node=1)


def test_nodes_with_different_task_counts_train(runner):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    processes = []
    for rank, (node_index, local_rank) in enumerate([(0, 0), (1, 0), (0, 1)]):  # cyclic
        variables = build_variables(
            STEP_NUM_TASKS=3,
            STEP_TASKS_PER_NODE="2,1",
            PROCID=rank,
            NODEID=node_index,
            LOCALID=local_rank,
        )
        processes.append(runner.start("run", "trainer.max_steps=2", variables=variables | address))
    for process in processes:
        runner.wait_for_exit(process)
    assert read_metrics(runner.root / "run")["steps"] == 2
