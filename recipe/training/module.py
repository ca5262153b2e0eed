"""One training step, from a batch to the optimiser. It reads no value from the device."""

import time
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch
from lightning import LightningModule

from recipe.checkpoint.format import build_model_metadata
from recipe.checkpoint.frozen_weights import get_frozen_weights
from recipe.data.batches import Batch
from recipe.data.corpus import Corpus, SkippedUtterance, Split
from recipe.evaluation.results import (
    ScoredUtterance,
    score_row,
    select_logged_rates,
    summarize_scores,
)
from recipe.model.recognizer import Recognizer
from recipe.runtime.distributed import (
    gather_from_ranks,
    sum_numbers_over_ranks,
    sum_tensor_over_ranks,
)
from recipe.scoring import is_mostly_unspaced
from recipe.training.finetuning import Finetuning
from recipe.training.optim import DeviceOptimizer, OptimConfig
from recipe.training.signals import StopRequest
from recipe.training.stats import StepInfo, TrainingLimits, TrainingStats

STEP_COUNTER = "epoch_loop.automatic_optimization.optim_progress"


class SpeechModule(LightningModule):
    def __init__(
        self,
        model: Recognizer,
        corpus: Corpus,
        optim: OptimConfig,
        limits: TrainingLimits,
        seed: int,
        stop_request: StopRequest,
        finetuning: Finetuning | None = None,
    ) -> None:
        super().__init__()
        self.model, self.corpus, self.optim = model, corpus, optim
        self.limits, self.seed = limits, seed
        self.finetuning = finetuning or Finetuning()
        self.stats = TrainingStats()
        self.stop_request = stop_request  # this rank's
        self.is_stop_requested = False  # all ranks agree on it
        self.skipped = set(corpus.skipped)
        self.utterances: dict[str, list[ScoredUtterance]] = {}  # of each split's latest evaluation
        self.last_step: StepInfo | None = None
        self._failures: list[SkippedUtterance] = []
        self._hypotheses: list[tuple[int, str]] = []
        self._reset_step_totals()

    @cached_property
    def _unspaced_splits(self) -> set[str]:
        splits = filter(None, (self.corpus.dev, self.corpus.test))
        return {
            split.name
            for split in splits
            if is_mostly_unspaced(split.get_arrow_column("text").to_pylist())
        }

    def get_metric_name(self, split_name: str) -> str:
        """In text without spaces the WER counts characters, so it is reported as CER."""
        return "CER" if split_name in self._unspaced_splits else "WER"

    @property
    def progress(self) -> float:
        limits = self.limits
        by_steps = (self.global_step + limits.step_offset) / (limits.steps + limits.step_offset)
        return max(by_steps, self.stats.seconds / limits.seconds)

    @property
    def is_accumulating(self) -> bool:
        return self._batch_count > 0

    def configure_optimizers(self) -> DeviceOptimizer:
        max_norm = self.trainer.gradient_clip_val
        return DeviceOptimizer(self.model, self.model.encoder, self.optim, max_norm)

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        """The optimiser clips, once it has normalised the gradient."""

    def on_train_start(self) -> None:
        self._clock = time.monotonic()
        self._reset_step_totals()

    def _reset_step_totals(self) -> None:
        self._loss_sum = torch.zeros((), device=self.device)
        self._batch_count = self._token_count = self._sample_count = 0

    def compute_losses(self, batch: Batch) -> torch.Tensor:
        targets = batch.targets, batch.target_lengths
        if cache := self.finetuning.cache:
            return self.model.compute_losses(*cache.encode("train", batch), *targets)
        return self.model(batch.audio, batch.lengths, *targets, batch.rows)

    def training_step(self, batch: Batch, batch_index: int) -> torch.Tensor:
        """Return the summed loss. The optimiser divides its gradient by the global token count."""
        # Seeded by position, so a resumed run draws the same masks with no stored random state.
        position = (self.seed, self.global_rank, self.global_step, self._batch_count)
        torch.default_generator.manual_seed(hash(position) % 2**32)
        if self.device.type == "cuda":  # `torch.manual_seed` is slow: it visits every back end
            torch.cuda.manual_seed(torch.initial_seed())
        row_count = len(batch.rows)
        loss = self.compute_losses(batch)[:row_count].sum()
        self._loss_sum += loss.detach()
        self._batch_count += 1
        self._token_count += int(batch.target_lengths.sum()) + row_count  # an empty one counts 1
        self._sample_count += int(batch.lengths[:row_count].sum())
        self._failures += [skip for skip in batch.failures if skip not in self.skipped]
        return loss

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        """Sum the step's totals over the ranks, and pass them to the optimiser."""
        sum_tensor_over_ranks(optimizer.flat_gradient)
        sum_tensor_over_ranks(self._loss_sum)
        now = time.monotonic()
        counts = (
            self._token_count,
            self._sample_count,
            len(self._failures),
            self.stop_request.signal_number,
        )
        seconds, token_count, sample_count, failure_count, signal_sum = sum_numbers_over_ranks(
            [now - self._clock, *counts]
        )
        self._clock, self.is_stop_requested = now, signal_sum > 0
        self.stats.seconds += seconds / self.trainer.world_size
        if failure_count:
            self._all_gather_failures()

        half_step = 0.5 / (self.limits.steps + self.limits.step_offset)
        learning_rate = self.optim.get_learning_rate(self.progress + half_step)
        # Lightning has divided the loss by the number of accumulated batches.
        scale = self.trainer.accumulate_grad_batches / token_count if token_count else 0.0
        optimizer.set_step_inputs(learning_rate, scale, self._loss_sum)
        audio_seconds = sample_count / self.model.config.features.sample_rate
        self.last_step = StepInfo(self.global_step, learning_rate, token_count, audio_seconds)
        self._reset_step_totals()

    def _all_gather_failures(self) -> None:
        self.skipped.update(gather_from_ranks(self._failures))
        self._failures = []

    def log_metrics(self, step: int, **metrics: float) -> None:
        """Publish to callbacks through `self.log`, and to loggers at the given `step`."""
        for name, value in metrics.items():  # a number would become a tensor on the GPU
            self.log(name, torch.tensor(value), logger=False, batch_size=1)
        for logger in self.loggers:
            logger.log_metrics(metrics, step)
            logger.save()

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        with torch.autocast(self.device.type, enabled=False):  # as in `asr-evaluate`
            if (cache := self.finetuning.cache) and not self.trainer.testing:
                tokens = self.model.head.search(*cache.encode("dev", batch))
            else:
                tokens = self.model.recognize(batch.audio, batch.lengths)
        texts = map(self.corpus.tokenizer.decode, tokens)
        self._hypotheses += zip(batch.rows, texts, strict=False)
        self._hypotheses += [(skip.row, "") for skip in batch.failures]  # scored as deletions
        self._failures += batch.failures

    test_step = validation_step

    def _score_split(self, split: Split | None) -> float:
        """Score the hypotheses of all ranks, log the error rates, and return the total WER."""
        assert split is not None
        hypotheses, self._hypotheses = sorted(gather_from_ranks(self._hypotheses)), []
        self._all_gather_failures()
        errors = {skip.row: skip.reason for skip in self.skipped if skip.split == split.name}
        normalizer = self.corpus.tokenizer.normalizer
        self.utterances[split.name] = [
            score_row(split, row, normalizer, text, errors.get(row)) for row, text in hypotheses
        ]
        summary = summarize_scores(self.utterances[split.name], intervals=False)
        self.log_metrics(self.global_step, **select_logged_rates(split.name, summary))
        return summary["wer"]

    def on_validation_epoch_end(self) -> None:
        self.stats.dev_wer = self._score_split(self.corpus.dev)
        if not self.global_step:
            self.stats.initial_dev_wer = self.stats.dev_wer

    def on_test_epoch_end(self) -> None:
        self._score_split(self.corpus.test)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        corpus = self.corpus
        checkpoint.update(
            build_model_metadata(self.model.config, corpus.tokenizer, corpus.train.seconds)
        )
        self.finetuning.update_checkpoint(checkpoint)
        checkpoint["tally"] = asdict(self.stats)
        checkpoint["skipped"] = sorted(map(tuple, self.skipped - set(corpus.skipped)))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if frozen_weights := get_frozen_weights(checkpoint):
            frozen_weights.restore_to(checkpoint, self.model.state_dict())
        self.stats = TrainingStats(**checkpoint["tally"])
        self.skipped.update(SkippedUtterance(*fields) for fields in checkpoint["skipped"])
        # Of Lightning's counters only the step is kept: the others assume the old accumulation.
        steps = {STEP_COUNTER: checkpoint["loops"]["fit_loop"][STEP_COUNTER]}
        checkpoint["loops"]["fit_loop"] = self.trainer.fit_loop.state_dict() | steps
