"""Run the largest batches before the first step, so that an out-of-memory error is immediate."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback, Trainer

from recipe.data.corpus import Split
from recipe.errors import RecipeError
from recipe.training.config import TrainConfig
from recipe.training.datamodule import SpeechData


def find_largest_batches(split: Split, batches: list[list[int]]) -> list[list[int]]:
    """Return the batches with the most padded audio, attention scores and joint cells."""
    sizes = (split.seconds, split.seconds**2, split.cells)
    largest = [
        max(filter(None, batches), key=lambda batch: len(batch) * size[batch].max(), default=[])
        for size in sizes
        if size.any()
    ]
    return [batch for index, batch in enumerate(largest) if batch not in largest[:index]]


class MemoryCheck(Callback):
    def __init__(self, data: SpeechData) -> None:
        self.data = data

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        split = module.corpus.train
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        for indices in find_largest_batches(split, self.data.train_sampler.list_longest_batches()):
            batch = self.data.get_dataset(split)[indices]
            # Without rows, the check neither splices nor fills the feature cache.
            rows = batch.rows if module.finetuning.cache else []
            batch = batch._replace(audio=batch.audio.to(module.device), rows=rows)
            with trainer.precision_plugin.train_step_context():
                losses = module.compute_losses(batch)
            torch.autograd.grad(losses.sum(), weights, allow_unused=True)


@contextmanager
def translate_memory_errors(config: TrainConfig, train: Split) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (exhausted or "can't allocate memory" in str(error)):
            raise
        data = config.data
        settings = [f"data.batch_seconds={data.batch_seconds:g}"]
        if train.cells.any():
            settings.append(f"data.batch_cells={data.batch_cells}")
        if train.seconds.max() > data.batch_seconds:
            settings.append(f"data.max_clip_seconds={data.max_clip_seconds:g}")
        if config.gradinit:
            settings.append(f"init.batch_share={config.init.batch_share:g}")
        option = "" if config.activation_checkpointing else ", or set activation_checkpointing=true"
        raise RecipeError(
            f"out of memory: lower {' or '.join(settings)}{option}. "
            "Raising trainer.accumulate_grad_batches keeps a step's size."
        ) from None
