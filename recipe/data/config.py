"""The options under `data`. conf/data/files.yaml has their defaults."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recipe.data.readers.utterance import Columns, LegacyColumns
from recipe.errors import RecipeError


@dataclass
class DataConfig:
    preset: str
    synthetic_demo: bool
    root: str | None
    train: Any  # a path, a split name of the preset, or a list of either
    dev: Any
    test: Any
    columns: Columns
    dev_share: float
    max_clip_seconds: float
    max_skipped_share: float
    batch_seconds: float
    batch_cells: int
    workers: int | None
    epochs: int | None
    cache_dir: str
    weights: list[float] | None = None
    url: str | None = None  # for the librispeech and an4 presets
    name: str | None = None  # `name`, `subset` and `revision` are for the hub preset
    subset: str | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        for option in ("max_clip_seconds", "batch_seconds", "batch_cells", "epochs"):
            if (value := getattr(self, option)) is not None and not value > 0:
                raise RecipeError(f"data.{option} must be above 0, got {value}")
        if not 0 <= self.dev_share < 1:
            raise RecipeError(f"data.dev_share must be in [0, 1), got {self.dev_share}")
        if not 0 <= self.max_skipped_share <= 1:
            raise RecipeError(
                f"data.max_skipped_share must be in [0, 1], got {self.max_skipped_share}"
            )
        if self.weights is not None:
            self._check_weights(self.weights)

    def _check_weights(self, weights: list[float]) -> None:
        if len(weights) != (entry_count := len(self.list_entries("train"))):
            raise RecipeError(
                f"data.weights must have one value for each entry of data.train ({entry_count}), "
                f"got {weights}"
            )
        if not (all(weight >= 0 for weight in weights) and 0 < sum(weights) < math.inf):
            raise RecipeError(
                f"data.weights must be finite, 0 or more, and not all 0, got {weights}"
            )

    def list_entries(self, split: str) -> list[str]:
        value = getattr(self, split) or []
        return list(map(str, value if isinstance(value, list) else [value]))

    def with_legacy_columns(self) -> "DataConfig":
        return replace(self, columns=LegacyColumns(**vars(self.columns)))

    @property
    def cache_directory(self) -> Path:
        return Path(self.cache_dir).expanduser().absolute()

    @property
    def root_directory(self) -> Path:
        """The base directory of relative split paths."""
        return Path(self.root or "").expanduser().resolve()
