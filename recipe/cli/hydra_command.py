"""Run a command under Hydra, with one-line errors and a validated config."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from recipe.cli.brace_ranges import adapt_brace_ranges
from recipe.cli.console import translate_command_errors
from recipe.errors import RecipeError

# By path: `import conf` could find another package of that name in the working directory.
CONFIG_DIRECTORY = Path(__file__).parents[2] / "conf"
QUIET_CONFIG = "quiet_hydra.yaml"
Schema = TypeVar("Schema")


def validate_config(values: Any, schema: type[Schema]) -> Schema:
    """Build `schema`. OmegaConf rejects an unknown key or a value of the wrong type."""
    OmegaConf.resolve(values)
    return cast(Schema, OmegaConf.to_object(OmegaConf.merge(schema, values)))


def _format_error(error: Exception) -> str:
    if isinstance(error, OmegaConfBaseException):
        return f"option {error.full_key}: {str(error).splitlines()[0]}"
    if unknown := re.match(r"Could not override '(.*)'\.", str(error)):
        return f"no such option: {unknown[1]} (--help lists them)"
    return (str(error) or str(error.__cause__)).split("Config search path")[0]


@contextmanager
def _translate_hydra_errors() -> Iterator[None]:
    with translate_command_errors():
        try:
            yield
        except (HydraException, OmegaConfBaseException) as error:
            raise RecipeError(_format_error(error)) from None


def _list_value_overrides(key: str, value: Any) -> list[str]:
    if not isinstance(value, dict):
        return [f"++{key}={'null' if value is None else value}"]
    return [item for name in value for item in _list_value_overrides(f"{key}.{name}", value[name])]


def _list_quiet_overrides() -> list[str]:
    """Return QUIET_CONFIG as overrides, for a primary config that does not include it."""
    config = yaml.safe_load((CONFIG_DIRECTORY / QUIET_CONFIG).read_text())
    choices = (choice for entry in config["defaults"] for choice in entry.items())
    overrides = [f"{group.removeprefix('override /')}={name}" for group, name in choices]
    return overrides + _list_value_overrides("hydra", config["hydra"])


def _adapt_config_path(arguments: list[str]) -> list[str]:
    """Resolve `--config-path` from the working directory. Hydra would start from this package."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-path", "-cp")
    options, others = parser.parse_known_args(arguments)
    if options.config_path is None or "://" in options.config_path:
        return arguments
    directory = Path(options.config_path).expanduser().absolute()
    # Hydra accepts overrides only as one contiguous group.
    is_override = ["=" in argument and not argument.startswith("-") for argument in others]
    index = [*is_override, True].index(True)
    quiet = () if (directory / QUIET_CONFIG).exists() else _list_quiet_overrides()
    return [f"--config-path={directory}", *others[:index], *quiet, *others[index:]]


def run_hydra_command(config_name: str, run: Callable[[DictConfig], None]) -> None:
    def run_task(values: DictConfig) -> None:
        with _translate_hydra_errors():  # before Hydra adds lines of its own
            run(values)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them
    sys.argv[1:] = _adapt_config_path(adapt_brace_ranges(sys.argv[1:]))
    with _translate_hydra_errors():
        hydra.main(str(CONFIG_DIRECTORY), config_name, version_base="1.3")(run_task)()
