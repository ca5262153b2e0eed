"""Compare the CPU time of training with and without waveform augmentation.

OMP_NUM_THREADS=1 python -m benchmarks.noise_cost [train.py's overrides, such as data=an4]

One run turns the augmentation on and off at alternate steps, so both see the same machine load.
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from typing import Any
from unittest import mock

from benchmarks.measure import describe_hardware, print_table
from recipe.cli.train import main as train_command
from recipe.training.module import SpeechModule

WARM_UP_EPOCH_COUNT, MEASURED_EPOCH_COUNT = 2, 6  # the warm-up fills the caches


def measure_step_seconds(overrides: list[str]) -> dict[bool, list[float]]:
    """Return each step's CPU time, by whether it was augmented."""
    seconds: dict[bool, list[float]] = defaultdict(list)
    state: dict[str, Any] = {}

    def start_step(module: Any, *_: Any) -> None:
        augment = state.setdefault("augment", module.model.waveform_augment)
        module.model.waveform_augment = augment if module.global_step % 2 else None
        epoch = module.global_step // len(module.trainer.datamodule.train_sampler)
        state.update(epoch=epoch, start=time.process_time())

    def end_step(module: SpeechModule, *_: Any) -> None:
        if state["epoch"] >= WARM_UP_EPOCH_COUNT:
            is_augmented = module.model.waveform_augment is not None
            seconds[is_augmented].append(time.process_time() - state["start"])

    with tempfile.TemporaryDirectory() as directory:
        arguments = [*overrides, f"output_dir={directory}", "data.test=null", "logger=none"]
        arguments += [f"trainer.max_epochs={WARM_UP_EPOCH_COUNT + MEASURED_EPOCH_COUNT}"]
        arguments += ["trainer.accelerator=cpu", "trainer.enable_progress_bar=false"]
        with (
            mock.patch.object(sys, "argv", ["train.py", *arguments]),
            mock.patch.object(SpeechModule, "on_train_batch_start", start_step),
            mock.patch.object(SpeechModule, "on_train_batch_end", end_step),
        ):
            train_command()
    return seconds


if __name__ == "__main__":
    step_seconds = measure_step_seconds(sys.argv[1:])
    clean, noisy = (1000 * statistics.mean(step_seconds[key]) for key in (False, True))
    print(describe_hardware("cpu"))
    print_table([{"Step ms": clean, "With noise": noisy, "Slower by %": 100 * (noisy / clean - 1)}])
