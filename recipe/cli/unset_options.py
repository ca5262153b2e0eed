"""Options that the user left unset: a checkpoint's when fine-tuning, or a preset's on a GPU."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import hydra
import torch
from omegaconf import DictConfig, OmegaConf

from recipe.checkpoint.format import LoadedModel, load_model
from recipe.cli.hydra_command import CONFIG_DIRECTORY, validate_config
from recipe.errors import RecipeError
from recipe.runtime.registry import register
from recipe.training.automatic_options import PRESET_MIN_HOURS, AutomaticOptions
from recipe.training.config import TrainConfig
from recipe.training.resume import flatten_options

# What `conf/` ships with. Any other choice or value comes from a file of the user's.
DEFAULT_CHOICES = {"features": "default", "augment": "default", "encoder": "tiny", "optim": "muon"}
DEFAULT_VALUES = {
    "data.batch_seconds": 40,
    "data.batch_cells": 2_000_000,
    "data.epochs": None,
    "trainer.accumulate_grad_batches": None,
}


def _list_overridden_keys(composition: Any) -> set[str]:
    return {override.lstrip("+~").partition("=")[0] for override in composition.overrides.task}


def _merge_pretrained_defaults(
    values: DictConfig, overridden_keys: set[str], source: LoadedModel
) -> None:
    """Apply conf/pretrained.yaml to the options that neither the command nor a config file sets."""
    defaults: Any = OmegaConf.load(CONFIG_DIRECTORY / "pretrained.yaml")
    new_head, transducer_from_ctc = defaults.pop("new_head"), defaults.pop("transducer_from_ctc")
    has_ctc_joint = (
        values.loss.get("ctc_weight") and values.loss.get("joint_dim") == values.encoder.dim
    )
    if not source.has_head:
        defaults.merge_with(new_head)
    elif has_ctc_joint and not source.model.head.has_label_context:
        defaults.merge_with(transducer_from_ctc)
    shipped = hydra.compose("train", ["data=files"])
    overridden_groups = overridden_keys - {"data"}  # `data=` selects a corpus, and no schedule
    if any(key.startswith("noise.") for key in overridden_keys):  # the user asks for noise
        overridden_groups.add("noise")
    for group in defaults.keys() - overridden_groups:
        for key, value in defaults[group].items():
            if (
                f"{group}.{key}" not in overridden_keys
                and values[group].get(key) == shipped[group][key]
            ):
                values[group][key] = value


def merge_checkpoint_config(values: DictConfig, composition: Any) -> bool:
    """When fine-tuning, use the source model's options where the user has set none.

    Return whether that model is pretrained, or derives from a pretrained one.
    """
    choices, overridden_keys = composition.runtime.choices, _list_overridden_keys(composition)
    if not values.finetune.checkpoint or "loss" not in choices:  # a saved config is complete
        return False
    register(values.loss.get("_target_"), values.encoder.get("_target_"))
    source = load_model(str(values.finetune.checkpoint), requires_head=False)
    if source.attribution:
        _merge_pretrained_defaults(values, overridden_keys, source)
    if values.finetune.vocabulary != "replace":
        for name in (name for name in overridden_keys if name.startswith("tokenizer")):
            raise RecipeError(f"{name} needs finetune.vocabulary=replace")
    stored = asdict(source.model.config)
    groups = {"features", "encoder"} - overridden_keys
    is_loss_chosen = choices["loss"] != "ctc" or overridden_keys & {"loss", "loss._target_"}
    if stored["loss"]["_target_"] == values.loss._target_ or not is_loss_chosen:
        groups.add("loss")
    for group in groups:
        overridden = {k: v for k, v in values[group].items() if f"{group}.{k}" in overridden_keys}
        values[group] = stored[group] | overridden
    return bool(source.attribution)


def _list_unset_names(config: TrainConfig, choices: Any, overridden_keys: set[str]) -> list[str]:
    options = flatten_options(config)
    groups = {group for group, choice in DEFAULT_CHOICES.items() if choices.get(group) == choice}
    groups -= overridden_keys | ({"features", "encoder"} if config.finetune.checkpoint else set())
    groups -= {"encoder"} if config.encoder._target_ else set()
    names = [name for name in options if name.partition(".")[0] in groups]
    names += [name for name, value in DEFAULT_VALUES.items() if options.get(name, "") == value]
    if "encoder" in groups and config.loss.get("joint_dim") == config.encoder.dim:
        names.append("loss.joint_dim")  # it follows encoder.dim
    return [name for name in names if name not in overridden_keys]


def find_automatic_options(config: TrainConfig, composition: Any) -> AutomaticOptions | None:
    """`composition` is Hydra's own config. An experiment or another root config sets everything."""
    choices = composition.runtime.choices
    if composition.job.config_name != "train" or choices.get("experiment", "") is not None:
        return None
    automatic = AutomaticOptions(
        _list_unset_names(config, choices, _list_overridden_keys(composition))
    )
    if torch.cuda.is_available():
        overrides: Sequence[str] = composition.overrides.task
        for name in PRESET_MIN_HOURS:
            values = hydra.compose("train", [*overrides, f"experiment={name}"])
            automatic.presets[name] = validate_config(values, TrainConfig)
    return automatic
