"""The schema of the training options. Their defaults are in `conf/`."""

import math
from dataclasses import dataclass, field
from typing import Any

from recipe.data.config import DataConfig
from recipe.errors import RecipeError
from recipe.evaluation.results import ReportConfig
from recipe.model.config import ModelConfig, NoiseConfig
from recipe.text.normalization import TextConfig
from recipe.text.tokenizer import TokenizerConfig
from recipe.training.callbacks.gradinit import InitConfig
from recipe.training.optim import OptimConfig


@dataclass
class FinetuneConfig:
    checkpoint: str | None
    vocabulary: str
    freeze_encoder: bool
    layers: int | None = None
    lora_rank: int = 0

    def __post_init__(self) -> None:
        if self.vocabulary not in ("extend", "keep", "replace"):
            raise RecipeError(
                f"finetune.vocabulary must be extend, keep or replace, got {self.vocabulary!r}"
            )
        for name in ("layers", "lora_rank"):
            if (getattr(self, name) or 0) < 0:
                raise RecipeError(f"finetune.{name} must be 0 or more, got {getattr(self, name)}")
        if self.lora_rank and (self.freeze_encoder or self.layers == 0):
            raise RecipeError("finetune.lora_rank needs a trained block, but the encoder is frozen")
        freezes_weights = self.freeze_encoder or self.layers is not None or self.lora_rank
        if not self.checkpoint and (freezes_weights or self.vocabulary != "keep"):
            raise RecipeError("the finetune options need finetune.checkpoint=FILE")


@dataclass
class SpliceConfig:
    share: float
    below_hours: float

    def __post_init__(self) -> None:
        if not 0 <= self.share <= 1:
            raise RecipeError(f"splice.share must be in [0, 1], got {self.share}")


@dataclass
class TrainConfig(ModelConfig):
    seed: int
    output_dir: str | None
    checkpoint_minutes: float
    gradinit: bool | None
    compile: bool | None
    average_share: float
    finetune: FinetuneConfig
    report: ReportConfig
    tokenizer: TokenizerConfig
    data: DataConfig
    optim: OptimConfig
    init: InitConfig
    splice: SpliceConfig
    trainer: dict[str, Any]
    logger: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)
    text: TextConfig = field(default_factory=TextConfig)
    activation_checkpointing: bool = False
    noise: NoiseConfig = field(default_factory=NoiseConfig)
    character_ctc_weight: float | None = 0.0

    def __post_init__(self) -> None:
        for name in ("seed", "checkpoint_minutes"):
            if not getattr(self, name) >= 0:
                raise RecipeError(f"{name} must be 0 or more, got {getattr(self, name)}")
        if not 0 <= (weight := self.character_ctc_weight or 0) < math.inf:
            raise RecipeError(f"character_ctc_weight must be 0 or more, got {weight}")
        if not 0 <= self.average_share <= 1:
            raise RecipeError(f"average_share must be in [0, 1], got {self.average_share}")

    @property
    def model(self) -> ModelConfig:
        return ModelConfig(self.features, self.augment, self.encoder, self.loss)
