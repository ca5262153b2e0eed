"""Choose a run's output directory, and lock it."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from recipe.errors import RecipeError
from recipe.evaluation.results import METRICS, REPORT, UTTERANCES
from recipe.model.config import DEFAULT_NOISE_SHARE
from recipe.training.callbacks.gradinit import GRADINIT_PLOT, GRADINIT_RESULT
from recipe.training.callbacks.skipped_utterances import SKIPPED
from recipe.training.config import TrainConfig
from recipe.training.resume import flatten_options, list_added_option_defaults

OUTPUTS = Path("outputs")
CONFIG = "config.yaml"


def create_output_directory() -> Path:
    name = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    for attempt in count(1):
        directory = OUTPUTS / (name if attempt == 1 else f"{name}_{attempt}")
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    return directory


def _hash_options(config: TrainConfig, report_audio: bool) -> str:
    """Tell apart several runs in one Slurm job. The result must be the same in every release."""
    options = flatten_options(config) | {
        "compile": bool(config.compile),
        "report.audio": report_audio,
    }
    defaults = list_added_option_defaults(config) | {"character_ctc_weight": None}
    if config.noise.share or not config.finetune.checkpoint:  # conf/pretrained.yaml sets 0
        defaults["noise.share"] = DEFAULT_NOISE_SHARE
    hashed = [
        (name, value)
        for name, value in options.items()
        if not name.startswith(("trainer.", "data."))
        and not (name in defaults and value == defaults[name])
    ]
    return hashlib.sha1(repr(hashed).encode()).hexdigest()[:6]


def find_output_directory(config: TrainConfig) -> Path | None:
    """Return the directory that the options or the Slurm job name, without creating it."""
    sweep_job = os.environ.get("RECIPE_SWEEP_JOB", "")  # set by conf/quiet_hydra.yaml
    if config.output_dir:
        return Path(config.output_dir).expanduser() / sweep_job
    if "SLURM_JOB_ID" not in os.environ:
        return None
    # A requeued job keeps its id. Version 0.1.0 hashed report.audio, which was true by default.
    prefix = f"slurm-{os.environ['SLURM_JOB_ID']}"
    directory, default_directory = (
        OUTPUTS / f"{prefix}-{_hash_options(config, report_audio)}" / sweep_job
        for report_audio in (config.report.audio, True)
    )
    return directory if directory.exists() else default_directory


def list_result_files(config: TrainConfig) -> list[str]:
    """Return the names of the files that the run may replace, other than its checkpoints."""
    names = [CONFIG, METRICS, REPORT, SKIPPED, UTTERANCES]
    return [*names, GRADINIT_RESULT, GRADINIT_PLOT] if config.gradinit else names


@contextmanager
def lock_directory(directory: Path) -> Iterator[Path]:
    """Hold a POSIX lock, which ends with this process. Forked workers would inherit a `flock`."""
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / ".lock").open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise RecipeError(f"another run is writing to {directory}") from None
        yield directory
