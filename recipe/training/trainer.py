"""Turn the `trainer` options into a Lightning Trainer for one endless stream of batches."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from recipe.errors import RecipeError
from recipe.runtime import slurm
from recipe.runtime.distributed import broadcast_weights
from recipe.runtime.gpu import check_gpu_kernels, select_default_device
from recipe.runtime.precision import has_fast_bfloat16
from recipe.runtime.system_resources import limit_threads
from recipe.training.callbacks.loop_control import NEVER
from recipe.training.checkpoint_io import AtomicCheckpointIO
from recipe.training.launch import ProcessTopology
from recipe.training.limits import SCHEDULE_OPTIONS, is_option_set, parse_max_time

# The recipe applies these itself, and does not pass them to Lightning.
OWN_OPTIONS = {*SCHEDULE_OPTIONS, "callbacks", "enable_progress_bar", "logger", "strategy"}
POSITIVE_OPTIONS = {*SCHEDULE_OPTIONS, "limit_test_batches"} - {"max_time"}
COUNT_OPTIONS = ("accumulate_grad_batches", "log_every_n_steps", "num_nodes")
# Options that conflict with the recipe's loop. Only a false value is accepted.
UNSUPPORTED_OPTIONS = (
    "barebones",
    "default_root_dir",
    "enable_checkpointing",
    "fast_dev_run",
    "min_epochs",
    "min_steps",
    "overfit_batches",
    "plugins",
    "reload_dataloaders_every_n_epochs",
    "use_distributed_sampler",
)
OPTION_CHOICES = {
    "strategy": ["auto", "ddp", "ddp_find_unused_parameters_true"],
    "gradient_clip_algorithm": ["norm"],
}
CPU_OPTION = "trainer.accelerator=cpu"


class LauncherEnvironment(TorchElasticEnvironment):
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Accept nodes with different numbers of ranks, which Slurm may allocate."""


class FlatGradientDDP(DDPStrategy):
    """Leaves the model unwrapped: the module sums one flat gradient over the ranks in each step.

    DistributedDataParallel's per-weight hooks do not fire in a replayed CUDA graph.
    """

    def configure_ddp(self) -> None:
        assert self.model is not None
        broadcast_weights(self.model)


def _check_option(name: str, value: Any) -> None:
    is_number = isinstance(value, int | float)
    if name in POSITIVE_OPTIONS and not (is_number and 0 < value < math.inf):
        raise RecipeError(f"trainer.{name} must be a positive number, got {value!r}")
    if name in COUNT_OPTIONS and not (isinstance(value, int) and value > 0):
        raise RecipeError(f"trainer.{name} must be a positive integer, got {value!r}")
    if name in ("gradient_clip_val", "limit_val_batches") and not (is_number and value >= 0):
        raise RecipeError(f"trainer.{name} must be 0 or more, got {value!r}")
    if name in OPTION_CHOICES and value not in OPTION_CHOICES[name]:
        raise RecipeError(
            f"trainer.{name} must be {' or '.join(OPTION_CHOICES[name])}, got {value!r}"
        )
    if name in ("callbacks", "logger") and not isinstance(value, bool):
        raise RecipeError(f"trainer.{name} is not supported: use the config group, {name}=NAME")
    if name in UNSUPPORTED_OPTIONS and value:
        raise RecipeError(f"trainer.{name} is not supported: the recipe runs its own loop")
    if name == "max_time":
        parse_max_time(value)


def _resolve_accelerator(name: str) -> str:
    default_name = name if name == "cpu" else select_default_device(CPU_OPTION)
    return default_name if name == "auto" else name


def _list_bound_gpus(topology: ProcessTopology) -> list[torch.device] | None:
    """Return each local rank's device if Slurm binds GPUs to tasks, as --gpus-per-task does."""
    visible_count = torch.cuda.device_count()
    if not 0 < visible_count < topology.devices:
        return None
    if slurm.count_tasks_on_node() != topology.devices or not slurm.has_gpu_for_each_task():
        raise RecipeError(
            f"the launcher started {topology.devices} ranks on this node, but the number of "
            f"visible GPUs is {visible_count}: start one rank for each GPU"
        )
    return [torch.device("cuda", rank % visible_count) for rank in range(topology.devices)]


def _configure_ranks(arguments: dict[str, Any], topology: ProcessTopology) -> dict[str, Any]:
    """Return the Trainer's `arguments` for a process that a launcher started."""
    arguments = topology._asdict() | arguments
    is_gpu = arguments["accelerator"] in ("cuda", "gpu")
    if bound_gpus := _list_bound_gpus(topology) if is_gpu else None:
        # NCCL cannot map the memory of a GPU that the task's cgroup hides.
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        if arguments["devices"] == topology.devices:
            arguments["devices"] = 1  # Lightning checks it against the visible GPUs
    if math.prod(topology) > 1:
        arguments["strategy"] = FlatGradientDDP(parallel_devices=bound_gpus)
    return arguments


def _get_default_precision(accelerator: str) -> str:
    on_gpu = accelerator != "cpu" and torch.cuda.is_available()
    return "bf16-mixed" if has_fast_bfloat16("cuda" if on_gpu else "cpu") else "32-true"


@contextmanager
def translate_trainer_errors(*others: type[Exception]) -> Iterator[None]:
    error_types: tuple[type[Exception], ...] = (MisconfigurationException, *others)
    try:
        yield
    except error_types as error:
        raise RecipeError(f"trainer: {error}") from None


def build_trainer(options: dict[str, Any], topology: ProcessTopology | None) -> Trainer:
    """Without a launcher, a Trainer of several devices serves only to count them."""
    for name in options.keys() - signature(Trainer).parameters.keys():
        raise RecipeError(f"no such option: trainer.{name}")
    arguments = {name: value for name, value in options.items() if is_option_set(name, value)}
    for name, value in arguments.items():
        _check_option(name, value)
    arguments = {name: value for name, value in arguments.items() if name not in OWN_OPTIONS}
    arguments["accelerator"] = _resolve_accelerator(arguments.get("accelerator", "auto"))
    defaults: dict[str, Any] = {
        "precision": _get_default_precision(arguments["accelerator"]),
        "plugins": [
            AtomicCheckpointIO(),
            LauncherEnvironment() if topology else LightningEnvironment(),
        ],
        "logger": False,  # until the output directory is known
        "default_root_dir": os.devnull,  # under Slurm, Lightning resumes from what it finds there
        "max_epochs": 1,
        "val_check_interval": NEVER,  # `LoopControl` starts the validations
        "check_val_every_n_epoch": None,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
    }
    if topology:
        arguments = _configure_ranks(arguments, topology)
    with translate_trainer_errors(TypeError, ValueError):
        trainer = Trainer(**defaults | arguments)
    _check_topology(ProcessTopology(trainer.num_devices, trainer.num_nodes), topology)
    if topology or trainer.world_size == 1:  # this process is a rank
        limit_threads(trainer.num_devices)
        if trainer.strategy.root_device.type == "cuda":
            check_gpu_kernels(trainer.strategy.root_device, CPU_OPTION)
    # With several ranks, Lightning broadcasts a SIGTERM flag before every batch and reads it from
    # the GPU, which drains the queue. It has no option or hook that disables this.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    return trainer


def _check_topology(requested: ProcessTopology, topology: ProcessTopology | None) -> None:
    if topology is None and requested.num_nodes > 1:
        raise RecipeError("trainer.num_nodes above 1 needs torchrun or srun to start the ranks")
    if topology and requested != topology:
        raise RecipeError(
            f"trainer.devices={requested.devices} and trainer.num_nodes={requested.num_nodes}, "
            f"but the launcher started {topology.devices} ranks on each of "
            f"{topology.num_nodes} nodes"
        )
