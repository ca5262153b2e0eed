"""What a fine-tuning run keeps of its source model, and how that changes its checkpoints."""

from dataclasses import dataclass
from typing import Any

import torch

from recipe.checkpoint.format import LoadedModel
from recipe.checkpoint.frozen_weights import FrozenWeights, compute_checksum
from recipe.model.lora import merge_lora_weights
from recipe.model.recognizer import Recognizer
from recipe.training.config import FinetuneConfig
from recipe.training.frozen_layers import FrozenBlockCache, freeze_layers, has_constant_inputs

MODIFICATION_NOTICE = "The weights were modified by fine-tuning."


@dataclass
class Finetuning:
    """The defaults are those of a run from scratch."""

    attribution: str | None = None
    min_clip_seconds: float = 0.0
    frozen_weights: FrozenWeights | None = None
    cache: FrozenBlockCache | None = None

    def update_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Make best.ckpt an ordinary model, and leave the frozen weights out of last.ckpt."""
        checkpoint["attribution"] = self.attribution
        checkpoint["clip_seconds"] = max(checkpoint["clip_seconds"], self.min_clip_seconds)
        if "optimizer_states" not in checkpoint:
            checkpoint["state_dict"] = merge_lora_weights(checkpoint["state_dict"])
        elif self.frozen_weights:
            self.frozen_weights.remove_from(checkpoint)


def _reset_output_norm(model: Recognizer) -> None:
    """Its gain suits the discarded head: at TDT's 0.05, a new head would learn very slowly."""
    norm: Any = model.encoder.get_submodule(f"blocks.{model.config.encoder.layers - 1}.norm")
    norm.requires_grad_(True).reset_parameters()


def prepare_finetuning(
    config: FinetuneConfig, model: Recognizer, source: LoadedModel, device: torch.device
) -> Finetuning:
    """Freeze layers of `model`, which has the weights of `source`."""
    finetuning, frozen_block_count = Finetuning(), freeze_layers(model, config)
    if not source.has_head:
        _reset_output_norm(model)
        frozen_block_count = min(frozen_block_count, model.config.encoder.layers - 1)
    if source.attribution:
        notice = source.attribution.removesuffix(f"\n{MODIFICATION_NOTICE}")
        finetuning.attribution = f"{notice}\n{MODIFICATION_NOTICE}"
        finetuning.min_clip_seconds = source.clip_seconds  # it was trained on clips this long
    encoder_weights = model.encoder.named_parameters("encoder")
    if names := [name for name, weight in encoder_weights if not weight.requires_grad]:
        checksum = compute_checksum(model.state_dict(), names)
        finetuning.frozen_weights = FrozenWeights(source.source, names, checksum)
    # A GPU recomputes the blocks: a cache in host memory would make each step wait for a copy.
    if frozen_block_count and device.type == "cpu" and has_constant_inputs(model):
        finetuning.cache = FrozenBlockCache(model, frozen_block_count)
    return finetuning
