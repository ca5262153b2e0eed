"""Write `last.ckpt` and `best.ckpt`."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer

from recipe.training.callbacks.loop_control import is_last_step, is_validation_due
from recipe.training.callbacks.step_metrics import StepMetrics
from recipe.training.checkpoint_io import BEST, LAST


class LastCheckpoint(Callback):
    """Saves periodically, before each validation, and when training ends.

    It follows the stateful callbacks, so that it saves them once they have seen the step.
    """

    def __init__(
        self, directory: Path, minutes: float, run_signature: dict[str, Any], metrics: StepMetrics
    ) -> None:
        self.path, self.interval_seconds = directory / LAST, 60 * minutes
        self.run_signature, self.metrics = run_signature, metrics
        self.saved_at_seconds = -math.inf  # the first step saves, so a disk error shows at once

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["run"], checkpoint["corpus"] = self.run_signature, asdict(module.corpus.state)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if not trainer.global_step and is_validation_due(trainer, module):
            trainer.save_checkpoint(self.path, weights_only=False)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if module.is_accumulating:
            return
        is_overdue = module.stats.seconds - self.saved_at_seconds >= self.interval_seconds
        if is_overdue or is_last_step(trainer, module) or is_validation_due(trainer, module):
            self.metrics.read_pending(trainer, module)
            self.saved_at_seconds = module.stats.seconds
            trainer.save_checkpoint(self.path, weights_only=False)


class BestCheckpoint(Callback):
    """Saves the weights after each validation that is no worse than the best one."""

    def __init__(self, directory: Path, best_wer: float | None) -> None:
        self.path = directory / BEST
        self.best_wer = math.inf if best_wer is None else best_wer

    def save(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self.path, weights_only=True)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if module.stats.dev_wer <= self.best_wer and not trainer.sanity_checking:
            self.best_wer = module.stats.dev_wer
            self.save(trainer)
