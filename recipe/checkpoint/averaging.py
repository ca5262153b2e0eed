"""Average the weights of several checkpoints."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from recipe.checkpoint.format import build_model_metadata, load_model
from recipe.errors import RecipeError
from recipe.runtime.log import logger

MIN_SIMILARITY = 0.1  # the cosine similarity of matrices from different seeds is about 0


def average_checkpoints(paths: Iterable[Path]) -> dict[str, Any]:
    """Return a checkpoint of the mean weights. Only one of the inputs is in memory at a time."""
    weight_sums: dict[str, Tensor] = {}
    attributions: dict[str, None] = {}  # an ordered set
    for count, path in enumerate(paths, 1):
        loaded = load_model(path)
        metadata = build_model_metadata(loaded.model.config, loaded.tokenizer)
        if count == 1:
            first_path, expected = path, metadata
        for key in ("tokenizer", "normalization", "model_config"):
            if metadata[key] != expected[key]:
                raise RecipeError(
                    f"{path} and {first_path} differ in their {key.replace('_', ' ')}"
                )
        weights = loaded.model.state_dict()
        largest_name = max(weights, key=lambda name: weights[name].numel() * ("encoder" in name))
        pair = (
            weights[largest_name].flatten(),
            weight_sums.get(largest_name, weights[largest_name]).flatten(),
        )
        if F.cosine_similarity(*pair, dim=0) < MIN_SIMILARITY:
            logger.warning(
                f"{path} seems unrelated to {first_path}: the cosine similarity of {largest_name} "
                f"is below {MIN_SIMILARITY}"
            )
        for name, weight in weights.items():
            weight_sums[name] = weight.double() + weight_sums.get(name, 0)
        attributions[loaded.attribution or ""] = None
    averaged_weights = {
        f"model.{name}": (weight_sums[name] / count).to(weights[name].dtype) for name in weight_sums
    }
    return expected | {
        "clip_seconds": loaded.clip_seconds,
        "attribution": "\n".join(filter(None, attributions)) or None,
        "state_dict": averaged_weights,
    }
