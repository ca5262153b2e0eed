"""The `asr-train` command."""

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from recipe.cli.hydra_command import run_hydra_command, validate_config
from recipe.runtime.log import suppress_library_logs


def _train(values: DictConfig) -> None:
    from recipe.cli.unset_options import find_automatic_options, merge_checkpoint_config
    from recipe.training.config import TrainConfig
    from recipe.training.run import run_training

    suppress_library_logs()  # Lightning sets its log level when it is imported
    composition = HydraConfig.get()
    is_pretrained = merge_checkpoint_config(values, composition)
    config = validate_config(values, TrainConfig)
    run_training(config, None if is_pretrained else find_automatic_options(config, composition))


def main() -> None:
    run_hydra_command("train", _train)
