"""Freeze the encoder's lower blocks, and reuse their output when it cannot change."""

from typing import cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from recipe.data.batches import Batch
from recipe.errors import RecipeError
from recipe.model.conformer import Conformer
from recipe.model.lora import add_lora_adapters
from recipe.model.recognizer import Recognizer
from recipe.training.config import FinetuneConfig

MAX_CACHE_BYTES = 4 << 30  # 23 hours of audio, for Parakeet


def freeze_layers(model: Recognizer, config: FinetuneConfig) -> int:
    """Apply the `finetune` options. Return the count of entirely frozen Conformer blocks.

    Nothing below the first trained block then needs a gradient, so the backward pass stops there.
    """
    encoder = model.encoder
    if config.freeze_encoder:
        encoder.requires_grad_(False).eval()
        return len(encoder.blocks) if isinstance(encoder, Conformer) else 0
    if config.layers is None and not config.lora_rank:
        return 0
    if not isinstance(encoder, Conformer):
        raise RecipeError("finetune.layers and finetune.lora_rank need the built-in encoder")
    block_count = len(encoder.blocks)
    frozen_count = 0 if config.layers is None else max(block_count - config.layers, 0)
    for module in (encoder.subsampling, encoder.blocks[:frozen_count]):
        module.requires_grad_(False).eval()
    if config.lora_rank:
        add_lora_adapters(encoder.blocks[frozen_count:], config.lora_rank)
    return frozen_count


def has_constant_inputs(model: Recognizer) -> bool:
    """Test whether a clip's features and attention mask are the same in every epoch."""
    if model.waveform_augment or model.splice_fraction or model.config.encoder.streaming:
        return False
    augment = model.config.augment
    has_masks = augment.frequency_masks or augment.time_masks_per_100_frames
    return not (augment.time_stretch or augment.frequency_warp or has_masks)


class FrozenBlockCache:
    """Computes each clip's first `block_count` blocks once, up to MAX_CACHE_BYTES of output."""

    def __init__(self, model: Recognizer, block_count: int) -> None:
        self.model, self.block_count = model, block_count
        self.outputs: dict[tuple[str, int], Tensor] = {}  # by split and row
        self.byte_count = 0

    @torch.no_grad()
    def _compute_outputs(self, audio: Tensor, lengths: Tensor) -> list[Tensor]:
        features = self.model.features(audio[:, : lengths.max()], lengths)
        padded, frame_counts = self.model.encoder(*features, self.block_count)
        return [row[:count].clone() for row, count in zip(padded, frame_counts, strict=True)]

    def encode(self, split_name: str, batch: Batch) -> tuple[Tensor, Tensor]:
        """Equals `model.encode(batch.audio, batch.lengths)`."""
        keys = [(split_name, row) for row in batch.rows or [-1]]  # -1: the silent placeholder
        outputs = {key: self.outputs[key] for key in keys if key in self.outputs}
        if missing := [index for index, key in enumerate(keys) if key not in outputs]:
            computed = self._compute_outputs(batch.audio[missing], batch.lengths[missing])
            for index, output in zip(missing, computed, strict=True):
                outputs[keys[index]] = output
                if self.byte_count + output.nbytes <= MAX_CACHE_BYTES:
                    self.outputs[keys[index]] = output
                    self.byte_count += output.nbytes
        rows = [outputs[key] for key in keys]
        frame_counts = torch.tensor([len(row) for row in rows])
        padded = pad_sequence(rows, batch_first=True)
        encoder = cast(Conformer, self.model.encoder)
        return encoder.apply_upper_blocks(padded, frame_counts, self.block_count), frame_counts
