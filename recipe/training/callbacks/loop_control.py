"""Start validations and end training, both on step boundaries of the endless batch stream."""

import sys
from typing import Any

from lightning import Callback, Trainer

NEVER = sys.maxsize  # as a count of batches between validations


def is_validation_due(trainer: Trainer, module: Any) -> bool:
    step, limits = trainer.global_step, module.limits
    is_due = step % limits.validation_interval == 0 if step else limits.validates_at_start
    return bool(is_due and module.corpus.dev and trainer.limit_val_batches)


def is_last_step(trainer: Trainer, module: Any) -> bool:
    return module.is_stop_requested or module.progress >= 1 or trainer.should_stop


def _end_loop(trainer: Trainer) -> None:
    # Unlike `should_stop`, this starts no validation: the final evaluation runs that one.
    trainer.fit_loop.epoch_loop.max_steps, trainer.should_stop = trainer.global_step, False


class LoopControl(Callback):
    """Must be the last callback.

    `last.ckpt` is written before each validation. A run that resumes from such a step validates
    first, so it makes the same choices as an uninterrupted run.
    """

    def __init__(self) -> None:
        self.is_stop_deferred = False

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, _: Any) -> None:
        trainer.should_stop |= self.is_stop_deferred

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if module.progress >= 1:
            _end_loop(trainer)
        elif is_validation_due(trainer, module):
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        trainer.val_check_batch = NEVER

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if module.is_accumulating:  # a callback's stop takes effect at the end of the step
            self.is_stop_deferred |= trainer.should_stop
            trainer.should_stop = False
        elif is_last_step(trainer, module):
            _end_loop(trainer)
        elif is_validation_due(trainer, module):
            trainer.val_check_batch = 1
