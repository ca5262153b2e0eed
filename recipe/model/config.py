"""The model's options, as configs give them and checkpoints store them.

A field that older checkpoints lack has a default, which gives their behaviour.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from recipe.errors import RecipeError
from recipe.model.subsampling import count_subsampled_frames

ENCODER_SIZES = (
    "dim",
    "layers",
    "heads",
    "feed_forward_dim",
    "kernel_size",
    "subsampling",
    "subsampling_channels",
    "left_context_frames",
)
MAX_SNR_DB = 100
DEFAULT_NOISE_SHARE = 0.5  # as in conf/noise/default.yaml. A config without `noise` has 0.


@dataclass
class FeatureConfig:
    sample_rate: int
    mels: int
    window_ms: float
    hop_ms: float
    front_end: str = "standard"

    def __post_init__(self) -> None:
        if self.front_end not in ("standard", "nemo"):
            raise RecipeError(
                f"features.front_end must be standard or nemo, got {self.front_end!r}"
            )
        for name in ("sample_rate", "mels", "window_ms", "hop_ms"):
            if not (value := getattr(self, name)) > 0:
                raise RecipeError(f"features.{name} must be positive, got {value}")
        if self.hop < 1 or self.hop_ms > self.window_ms:
            raise RecipeError(
                f"features.hop_ms must be from one sample to features.window_ms "
                f"({self.window_ms}), got {self.hop_ms}"
            )

    @property
    def hop(self) -> int:
        return round(self.sample_rate * self.hop_ms / 1000)

    def count_frames(self, samples: Tensor) -> Tensor:
        if self.front_end == "nemo":  # it discards the last frame
            return (samples // self.hop).clamp(min=1)
        return samples // self.hop + 1


@dataclass
class AugmentConfig:
    time_stretch: float
    frequency_warp: float
    frequency_masks: int
    frequency_mask_mels: int
    time_masks_per_100_frames: float
    time_mask_frames: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            limit = 1 if name in ("time_stretch", "frequency_warp") else math.inf
            if not 0 <= value < limit:
                raise RecipeError(f"augment.{name} must be in [0, {limit}), got {value}")


@dataclass
class NoiseConfig:
    """Waveform augmentation. It belongs to a run, not to its model: see conf/noise/default.yaml."""

    share: float = 0.0
    reverberation: float = 0.05
    additive: float = 0.9
    band_limit: float = 0.03
    mu_law: float = 0.03
    noise_only: float = 0.01
    min_snr_db: float = 15.0
    max_snr_db: float = 30.0
    recordings: Any = None  # a directory, or a list of them
    impulse_responses: Any = None

    def __post_init__(self) -> None:
        for name in ("share", "reverberation", "additive", "band_limit", "mu_law", "noise_only"):
            if not 0 <= (value := getattr(self, name)) <= 1:
                raise RecipeError(f"noise.{name} must be in [0, 1], got {value}")
        if not -MAX_SNR_DB <= self.min_snr_db <= self.max_snr_db <= MAX_SNR_DB:
            raise RecipeError(
                f"noise.min_snr_db ({self.min_snr_db}) must not exceed noise.max_snr_db "
                f"({self.max_snr_db}), and both must be in [-{MAX_SNR_DB}, {MAX_SNR_DB}]"
            )
        for name in ("recordings", "impulse_responses"):
            if self.list_directories(name) and not self.share:
                raise RecipeError(f"noise.{name} is unused with noise.share=0")

    def list_directories(self, option: str) -> list[str]:
        value = getattr(self, option)
        values = value if isinstance(value, list | tuple) else [value]
        return [str(name) for name in values if name not in (None, "")]


@dataclass
class EncoderConfig:
    dim: int
    layers: int
    heads: int
    feed_forward_dim: int
    kernel_size: int
    subsampling: int
    subsampling_channels: int
    dropout: float
    _target_: str | None = None  # the user's encoder class; None: the Conformer
    options: dict[str, Any] = field(default_factory=dict)  # for that class
    positions: str = "rotary"
    separable_subsampling: bool = False
    subsampling_norm: bool = True
    depthwise_norm: bool = True
    streaming: bool = False
    left_context_frames: int = 64

    def __post_init__(self) -> None:
        if self.positions not in ("rotary", "relative"):
            raise RecipeError(
                f"encoder.positions must be rotary or relative, got {self.positions!r}"
            )
        for name in ENCODER_SIZES:
            minimum = 2 if name == "subsampling_channels" else 1
            if (value := getattr(self, name)) < minimum:
                raise RecipeError(f"encoder.{name} must be at least {minimum}, got {value}")
        if not 0 <= self.dropout < 1:
            raise RecipeError(f"encoder.dropout must be in [0, 1), got {self.dropout}")


@dataclass
class ModelConfig:
    features: FeatureConfig
    augment: AugmentConfig
    encoder: EncoderConfig
    loss: dict[str, Any]

    def count_encoder_frames(self, samples: Tensor) -> Tensor:
        return count_subsampled_frames(
            self.features.count_frames(samples), self.encoder.subsampling
        )
