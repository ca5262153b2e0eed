"""Keep a random sample of the user's noise and impulse responses on the model's device.

The seed, rank and step fix the sample, so a resumed run reads the same one. Its size does not
depend on the size of the directories.
"""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from lightning import Callback, Trainer
from torch import Tensor

from recipe.audio.discovery import find_recordings
from recipe.audio.loading import AudioError, Clip, load_audio, measure_seconds
from recipe.errors import RecipeError
from recipe.model.config import NoiseConfig
from recipe.model.synthetic_noise import IMPULSE_RESPONSE_SECONDS
from recipe.model.waveform_augment import NoiseBank, repeat_to_length
from recipe.runtime.log import logger
from recipe.runtime.transfer import copy_to_device

SAMPLE_SIZE, STEPS_PER_SAMPLE = 64, 200
EXCERPT_SECONDS = 10.0
MAX_IMPULSE_RESPONSE_SECONDS = 2 * IMPULSE_RESPONSE_SECONDS
MAX_DIRECT_PATH_SECONDS = 4.0  # from the start of an impulse response's file
DIRECT_PATH_THRESHOLD = 0.25  # of the peak, which may be a later reflection
# OpenSLR 28 (RIRS_NOISES) has both kinds of file. In these directories, a noise's name says so.
MIXED_DIRECTORIES = {"pointsource_noises", "real_rirs_isotropic_noises", "simulated_rirs"}
SPEECH_DIRECTORIES = {"babble", "music", "speech"}  # MUSAN's music has vocals


def _is_other_kind(path: Path, is_noise: bool) -> bool:
    return not MIXED_DIRECTORIES.isdisjoint(path.parts) and ("noise" in path.name) != is_noise


def load_noise_excerpt(path: str, sample_rate: int, rng: random.Random) -> Tensor:
    """Return EXCERPT_SECONDS from a random offset. A shorter file is repeated."""
    max_offset = max(measure_seconds(Clip(path)) - EXCERPT_SECONDS, 0)
    audio = load_audio(Clip(path, rng.uniform(0, max_offset), EXCERPT_SECONDS), sample_rate)
    if not (max_offset or audio.any()):  # a longer file may have sound elsewhere
        raise AudioError("it is silent")
    return repeat_to_length(audio, round(EXCERPT_SECONDS * sample_rate))


def load_impulse_response(path: str, sample_rate: int) -> Tensor:
    """Return the first channel from its direct path on, so that it does not delay the speech."""
    clip = Clip(path, 0.0, MAX_DIRECT_PATH_SECONDS + MAX_IMPULSE_RESPONSE_SECONDS, channel=0)
    audio = load_audio(clip, sample_rate)
    if not audio.any():
        raise AudioError("it is silent")
    start = int((audio.abs() >= DIRECT_PATH_THRESHOLD * audio.abs().max()).nonzero()[0])
    audio = audio[start:]
    return F.pad(audio, (0, round(MAX_IMPULSE_RESPONSE_SECONDS * sample_rate) - len(audio)))


class RecordingFiles:
    """The audio files in the directories that `noise.OPTION` names."""

    def __init__(self, config: NoiseConfig, option: str) -> None:
        self.option, self.paths = f"noise.{option}", []
        self.speech_paths: set[str] = set()
        self.failed_paths: set[str] = set()
        for name in config.list_directories(option):
            directory = Path(name).expanduser().absolute()
            if not directory.is_dir():
                raise RecipeError(f"{self.option}: {name} is not a directory")
            is_noise = option == "recordings"
            paths = [p for p in find_recordings(directory) if not _is_other_kind(Path(p), is_noise)]
            if not paths:
                kind = "noise recordings" if is_noise else "impulse responses"
                raise RecipeError(f"{self.option}: {name} has no {kind}")
            self.paths += paths
            for path in paths:
                parts = Path(path).relative_to(directory.parent).parts
                if not SPEECH_DIRECTORIES.isdisjoint(map(str.lower, parts)):
                    self.speech_paths.add(path)

    def load_sample(
        self, load: Callable[[str], Tensor], rng: random.Random
    ) -> tuple[list[str], Tensor]:
        """Return SAMPLE_SIZE random paths, drawn with replacement, and their stacked audio."""
        candidates, failures = list(self.paths), {}
        paths: list[str] = []
        rows: list[Tensor] = []
        while len(rows) < SAMPLE_SIZE:
            path = candidates[index := rng.randrange(len(candidates))]
            try:
                rows.append(load(path))
                paths.append(path)
            except AudioError as error:
                failures[candidates.pop(index)] = error
                if not candidates:
                    message = f"{self.option} has no usable file: {path}: {error}"
                    raise RecipeError(message) from None
        for path in sorted(failures.keys() - self.failed_paths):
            logger.warning(f"{self.option}: skipped {path}: {failures[path]}")
        self.failed_paths.update(failures)
        return paths, torch.stack(rows)


class NoiseRecordings(Callback):
    """It must precede the callbacks that run the model before the first step."""

    def __init__(self, config: NoiseConfig, sample_rate: int) -> None:
        self.noises = RecordingFiles(config, "recordings")
        self.impulse_responses = RecordingFiles(config, "impulse_responses")
        self.sample_rate = sample_rate
        self.sample_index: int | None = None

    def _update_sample(self, trainer: Trainer, module: Any) -> None:
        sample_index = trainer.global_step // STEPS_PER_SAMPLE
        if sample_index == self.sample_index:
            return
        self.sample_index, augment = sample_index, module.model.waveform_augment
        rng = random.Random(f"{module.seed} {trainer.global_rank} {sample_index}")
        if self.noises.paths:
            paths, excerpts = self.noises.load_sample(
                lambda path: load_noise_excerpt(path, self.sample_rate, rng), rng
            )
            is_speech_free = torch.tensor([path not in self.noises.speech_paths for path in paths])
            augment.noise_bank = NoiseBank(copy_to_device(excerpts, module.device), is_speech_free)
        if self.impulse_responses.paths:
            _, responses = self.impulse_responses.load_sample(
                lambda path: load_impulse_response(path, self.sample_rate), rng
            )
            augment.impulse_responses = copy_to_device(responses, module.device)

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        self._update_sample(trainer, module)

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self._update_sample(trainer, module)
