"""Build a `TrainConfig` from `conf/` on a machine that has no Hydra."""

from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, get_type_hints

import yaml

import conf
from recipe.training.config import TrainConfig

CONF = Path(conf.__file__).parent


def _read_file(path: Path) -> dict[str, Any]:
    """Return the file's values, on top of those of the sibling files that it extends."""
    values = yaml.safe_load(path.read_text()) or {}
    bases = [name for name in values.pop("defaults", []) if isinstance(name, str)]
    return (_read_file(path.with_stem(bases[0])) if bases else {}) | values


def _build_dataclass(schema: Any, values: dict[str, Any]) -> Any:
    fields = {}
    for name, kind in get_type_hints(schema).items():
        if is_dataclass(kind):
            fields[name] = _build_dataclass(kind, values[name])
        elif name in values:  # PyYAML reads 1e-3 as a string
            fields[name] = float(values[name]) if kind is float else values[name]
    return schema(**fields)


def build_config(options: dict[str, Any]) -> TrainConfig:
    """`options` are as on the command line: {"loss": "rnnt", "trainer.max_steps": 5}."""
    values = yaml.safe_load((CONF / "train.yaml").read_text())
    experiment: dict[str, Any] = {}
    if "experiment" in options:
        experiment = yaml.safe_load((CONF / f"experiment/{options['experiment']}.yaml").read_text())
    choices: dict[str, str] = {}
    for entry in [*values["defaults"], *experiment.pop("defaults", [])]:
        if isinstance(entry, dict):
            choices |= {key.removeprefix("override /"): name for key, name in entry.items()}
    for group, default in choices.items():
        if group != "experiment":
            path = CONF / group / f"{options.get(group, default)}.yaml"
            values[group] = _read_file(path) | experiment.get(group, {})
    for name, value in options.items():
        group, _, key = name.rpartition(".")
        if name not in choices:
            (values[group] if group else values)[key] = value
    if values["loss"].get("joint_dim") == "${encoder.dim}":
        values["loss"]["joint_dim"] = values["encoder"]["dim"]
    return _build_dataclass(TrainConfig, values)
