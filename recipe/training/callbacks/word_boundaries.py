"""Periodically align the training set, so that steps can splice it at word boundaries."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from lightning import Callback, Trainer

from recipe.data.batches import Batch
from recipe.model.splice import WordBoundaries, find_word_boundaries
from recipe.runtime.distributed import gather_from_ranks
from recipe.runtime.modes import preserve_training_modes
from recipe.training.datamodule import SpeechData

FIRST_EPOCH = 3
STEP_GROWTH_FACTOR = 1.7  # alignments converge, so the passes become rarer
MIN_SCORE_PER_TOKEN = -1.0  # a lower score marks an unreliable alignment


class WordBoundaryAligner(Callback):
    def __init__(self, data: SpeechData, module: Any) -> None:
        self.data, self.module = data, module
        self.last_aligned_step = 0

    @property
    def state_key(self) -> str:
        return "WordGaps"  # the key in checkpoints

    def state_dict(self) -> dict[str, Any]:
        return {"aligned_at": self.last_aligned_step, "gaps": self.module.model.word_boundaries}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_aligned_step, self.module.model.word_boundaries = (
            state_dict["aligned_at"],
            state_dict["gaps"],
        )

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        data, step = self.data, trainer.global_step
        first_step = math.ceil(
            FIRST_EPOCH * len(data.train_sampler) / trainer.accumulate_grad_batches
        )
        if step < max(first_step, STEP_GROWTH_FACTOR * self.last_aligned_step):
            return
        autocast = trainer.precision_plugin.forward_context()
        with preserve_training_modes(module), torch.no_grad(), autocast:
            module.eval()
            loader = data.create_single_pass_loader(module.corpus.train)
            boundaries = [item for batch in loader for item in self._align_batch(batch)]
        self.last_aligned_step, module.model.word_boundaries = (
            step,
            dict(gather_from_ranks(boundaries)),
        )

    def _align_batch(self, batch: Batch) -> Iterator[tuple[int, WordBoundaries]]:
        model, pieces = self.module.model, self.module.corpus.tokenizer.pieces
        audio = batch.audio.to(self.module.device)
        encoded = model.encoder(
            *model.features.get_cached_features(audio, batch.lengths, batch.rows)
        )
        alignment = model.head.align(*encoded, batch.targets, batch.target_lengths)
        starts, ends = (model.config.encoder.subsampling * frames for frames in alignment[:2])
        columns = batch.targets, batch.target_lengths, starts, ends, alignment.total
        for row, tokens, count, *frames, total in zip(
            batch.rows, *(column.tolist() for column in columns), strict=False
        ):
            if count and total > MIN_SCORE_PER_TOKEN * (count + 1):
                yield (
                    row,
                    find_word_boundaries([pieces[token] for token in tokens[:count]], *frames),
                )
