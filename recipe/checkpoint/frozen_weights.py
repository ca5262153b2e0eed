"""`last.ckpt` omits frozen weights. It names the model that has them, and their checksum."""

import zlib
from typing import Any, NamedTuple

from torch import Tensor

from recipe.errors import RecipeError

CHECKPOINT_KEY = "frozen_weights"


class FrozenWeights(NamedTuple):
    source: str  # as `load_model` accepts it
    names: list[str]
    checksum: int

    def remove_from(self, checkpoint: dict[str, Any]) -> None:
        for name in self.names:
            del checkpoint["state_dict"][f"model.{name}"]
        checkpoint[CHECKPOINT_KEY] = self._asdict()

    def restore_to(self, checkpoint: dict[str, Any], weights: dict[str, Tensor]) -> None:
        """`weights` is the state dict of the model that `source` names now."""
        is_complete = weights.keys() >= set(self.names)
        if not is_complete or compute_checksum(weights, self.names) != self.checksum:
            raise RecipeError(
                f"the weights of {self.source} have changed since fine-tuning started, and "
                "last.ckpt has no copy of its frozen layers. best.ckpt is complete"
            )
        checkpoint["state_dict"] |= {f"model.{name}": weights[name] for name in self.names}


def get_frozen_weights(checkpoint: dict[str, Any]) -> FrozenWeights | None:
    return FrozenWeights(**checkpoint[CHECKPOINT_KEY]) if CHECKPOINT_KEY in checkpoint else None


def compute_checksum(weights: dict[str, Tensor], names: list[str]) -> int:
    checksum = 0
    for name in names:
        checksum = zlib.crc32(weights[name].cpu().contiguous().numpy().data, checksum)
    return checksum
