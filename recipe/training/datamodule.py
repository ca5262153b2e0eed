"""Loaders for Lightning."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from typing import Any

import torch
from lightning import LightningDataModule

from recipe.data.batches import Batch, BatchDataset
from recipe.data.corpus import Corpus, DataConfig, Split
from recipe.data.mixing import WeightedSampler
from recipe.data.sampler import BucketSampler
from recipe.errors import RecipeError
from recipe.runtime.system_resources import count_cores_per_rank
from recipe.runtime.transfer import copy_on_stream
from recipe.training.loader import BatchLoader

# A split this small (under 500 MB at 16 kHz) is decoded once and kept, and needs no workers.
IN_MEMORY_SECONDS = 2 * 3600
MAX_WORKERS = 16
SLOT_MARGIN = 1.1  # clips may be slightly longer than their stated durations


class Stream:
    """Hides a loader's length: training is one endless stream, so a count of batches locates it."""

    def __init__(self, loader: Iterable[Batch], on_wait: Callable[[float], None]) -> None:
        self.loader, self.on_wait = loader, on_wait

    def __iter__(self) -> Iterator[Batch]:
        # Lazy: Lightning calls `iter` once as a check, and workers would prefetch batches away.
        requested_at = time.monotonic()
        for batch in self.loader:
            self.on_wait(time.monotonic() - requested_at)
            yield batch
            requested_at = time.monotonic()


def fits_in_memory(split: Split) -> bool:
    return bool(split.seconds.sum() <= IN_MEMORY_SECONDS)


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class SpeechData(LightningDataModule):
    def __init__(self, corpus: Corpus, config: DataConfig, sample_rate: int, seed: int) -> None:
        super().__init__()
        if (config.workers or 0) < 0:
            raise RecipeError(f"data.workers must be 0 or more, not {config.workers}")
        self.corpus, self.config, self.sample_rate, self.seed = corpus, config, sample_rate, seed
        self.first_step = self.first_batch = 0  # where this process resumes the run
        self.on_wait: Callable[[float], None] = lambda seconds: None  # for each training batch
        self._batches: dict[str, BatchDataset] = {}

    def _get_sampler_options(self) -> dict[str, Any]:
        assert self.trainer is not None
        return {
            "max_seconds": self.config.batch_seconds,
            "max_cells": self.config.batch_cells,
            "seed": self.seed,
            "rank": self.trainer.global_rank,
            "world_size": self.trainer.world_size,
        }

    @cached_property
    def train_sampler(self) -> BucketSampler:
        return self.create_train_sampler(**self._get_sampler_options())

    def create_train_sampler(self, **options: Any) -> BucketSampler:
        """`options` are those of `BucketSampler`."""
        train = self.corpus.train
        if self.corpus.weights:
            return WeightedSampler(train, self.corpus.weights, **options)
        return BucketSampler(train.seconds, train.cells, **options)

    def get_dataset(self, split: Split) -> BatchDataset:
        if split.name not in self._batches:
            self._batches[split.name] = BatchDataset(
                split,
                self.corpus.tokenizer,
                self.sample_rate,
                max_seconds=self.config.max_clip_seconds if split.name == "train" else math.inf,
                keep_audio=fits_in_memory(split) and not self.config.workers,
            )
        return self._batches[split.name]

    def get_worker_count(self, split: Split) -> int:
        assert self.trainer is not None
        if self.config.workers is not None:
            return self.config.workers
        spare_cores = count_cores_per_rank(self.trainer.num_devices) - 1
        return 0 if fits_in_memory(split) else max(min(spare_cores, MAX_WORKERS), 1)

    def create_loader(self, split: Split, index_lists: Iterable[list[int]]) -> BatchLoader:
        assert self.trainer is not None
        longest = split.seconds.max()
        batch_seconds = min(max(self.config.batch_seconds, longest), len(split) * longest)
        return BatchLoader(
            self.get_dataset(split),
            index_lists,
            worker_count=self.get_worker_count(split),
            slot_samples=math.ceil(SLOT_MARGIN * batch_seconds * self.sample_rate),
            pin_memory=self.trainer.strategy.root_device.type == "cuda",
        )

    def create_single_pass_loader(self, split: Split | None) -> BatchLoader | list[Batch]:
        """Return a loader of each clip once, shared among the ranks."""
        if split is None:
            return []
        sampler = BucketSampler(split.seconds, split.cells, **self._get_sampler_options())
        return self.create_loader(split, sampler.list_batches_longest_first())

    def train_dataloader(self) -> Stream:
        loader = self.create_loader(self.corpus.train, self.train_sampler.stream(self.first_batch))
        return Stream(loader, self.on_wait)

    def val_dataloader(self) -> BatchLoader | list[Batch]:
        return self.create_single_pass_loader(self.corpus.dev)

    def test_dataloader(self) -> BatchLoader | list[Batch]:
        return self.create_single_pass_loader(self.corpus.test)

    def state_dict(self) -> dict[str, Any]:
        """Return the stream's position, for `find_resume`."""
        assert self.trainer is not None
        read = (self.trainer.global_step - self.first_step) * self.trainer.accumulate_grad_batches
        return {"position": self.first_batch + read, "epoch": len(self.train_sampler)}

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, dataloader_idx: int
    ) -> Batch:
        # Only the audio moves: the losses check targets and lengths without waiting for the GPU.
        if device.type == "cuda":
            return batch._replace(audio=copy_on_stream(batch.audio, _get_copy_stream(device)))
        return batch._replace(audio=batch.audio.to(device))
