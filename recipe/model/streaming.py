"""One step of a streaming model: a chunk of audio and the caches, to frames and the new caches.

It runs the layers of training, and equals one pass of them under a chunk mask.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe.errors import RecipeError
from recipe.model.attention import build_relative_tables, build_rotary_tables, rotate
from recipe.model.conformer import Conformer
from recipe.model.features import CausalLogMel
from recipe.model.masking import build_length_mask
from recipe.model.recognizer import Recognizer
from recipe.ops.chunked import CachedLayout

DEFAULT_CHUNK_MS, MAX_CHUNK_MS = 640, 60_000


class Caches(NamedTuple):
    """What a step needs of earlier audio. All zeros at the start of a recording."""

    samples: Tensor
    amplitudes: Tensor
    features: Tensor  # (B, subsampling, mels): those of the last encoder frame
    mask: Tensor  # (B, left context): false before the start
    keys: Tensor  # (B, layers, left context, heads, head_dim)
    values: Tensor
    convolution_inputs: Tensor  # (B, layers, kernel_size - 1, dim)


class StreamingStep(nn.Module):
    """`chunk_ms` is rounded to whole encoder frames."""

    def __init__(self, model: Recognizer, chunk_ms: float | None = None) -> None:
        super().__init__()
        if not isinstance(model.features, CausalLogMel):
            raise RecipeError(
                "this model cannot stream: it was not trained with encoder.streaming=true"
            )
        if not isinstance(model.encoder, Conformer):
            raise RecipeError("this model cannot stream: its encoder._target_ is not a Conformer")
        chunk_ms = DEFAULT_CHUNK_MS if chunk_ms is None else chunk_ms
        frame_samples = model.config.features.hop * model.config.encoder.subsampling
        frame_ms = 1000 * frame_samples / model.config.features.sample_rate
        if not math.floor(frame_ms) <= chunk_ms <= MAX_CHUNK_MS:
            raise RecipeError(
                f"chunk_ms must be from {frame_ms:.0f} (one frame) to {MAX_CHUNK_MS}, "
                f"got {chunk_ms:g}"
            )
        self.model, self.features, self.encoder = model, model.features, model.encoder
        self.chunk_frames = round(chunk_ms / frame_ms)
        self.chunk_samples = self.chunk_frames * frame_samples

    def create_caches(self, batch_size: int) -> Caches:
        config = self.encoder.config
        samples, amplitudes = self.features.create_history(batch_size)
        shape = batch_size, config.layers, config.left_context_frames, config.heads
        return Caches(
            samples,
            amplitudes,
            samples.new_zeros(batch_size, config.subsampling, self.features.config.mels),
            samples.new_zeros(batch_size, config.left_context_frames, dtype=torch.bool),
            samples.new_zeros(*shape, self.encoder.head_dim),
            samples.new_zeros(*shape, self.encoder.head_dim),
            samples.new_zeros(batch_size, config.layers, config.kernel_size - 1, config.dim),
        )

    def _apply_blocks(self, x: Tensor, mask: Tensor, caches: Caches) -> tuple[Tensor, ...]:
        """Return the output, and the caches of keys, values and convolution inputs.

        Positions count from the current chunk, so their precision is the same after any duration.
        """
        config, head_dim = self.encoder.config, self.encoder.head_dim
        positions = torch.arange(mask.shape[1], device=x.device)
        if config.positions == "relative":
            tables = build_relative_tables(positions, config.dim, x.dtype)
        else:
            tables = build_rotary_tables(positions[: self.chunk_frames], head_dim, x.dtype)
        block_caches = caches.keys, caches.values, caches.convolution_inputs
        outputs = []
        for index, block in enumerate(self.encoder.blocks):
            layout = CachedLayout(mask, *(cache[:, index] for cache in block_caches))
            x = block(x, layout, tables)
            outputs.append((layout.keys, layout.values, layout.convolution_inputs))
        keys, values, inputs = (torch.stack(parts, 1) for parts in zip(*outputs, strict=True))
        if config.positions == "rotary":
            shift = positions[:1] - self.chunk_frames
            keys = rotate(keys, build_rotary_tables(shift, head_dim, x.dtype))
        return x, keys, values, inputs

    def forward(
        self, audio: Tensor, lengths: Tensor, caches: Caches
    ) -> tuple[Tensor, Tensor, Caches]:
        """Map (B, chunk_samples) to `Head.compute_frame_outputs`, their counts and the new caches.

        A recording ends with one zero-padded chunk, whose length is below `chunk_samples` or 0.
        """
        factor = self.encoder.config.subsampling
        features, samples, amplitudes = self.features.extend(
            audio, caches.samples, caches.amplitudes
        )
        feature_counts = self.features.config.count_frames(lengths)
        feature_mask = build_length_mask(feature_counts, features.shape[1], audio.device)
        features = features * feature_mask[..., None]
        # The strided convolutions read back into the previous encoder frame, and no further.
        x = self.encoder.subsampling(
            torch.cat([caches.features, features], 1),
            torch.cat([caches.mask[:, -1:].expand(-1, factor), feature_mask], 1),
        )[:, 1:]
        mask = torch.cat([caches.mask, feature_mask[:, ::factor]], 1)
        x, *block_caches = self._apply_blocks(x, mask, caches)
        counts = self.model.config.count_encoder_frames(lengths).clamp(max=self.chunk_frames)
        return (
            self.model.head.compute_frame_outputs(x),
            counts,
            Caches(
                samples,
                amplitudes,
                features[:, -factor:],
                mask[:, self.chunk_frames :],
                *block_caches,
            ),
        )

    def encode_chunk(self, samples: Tensor, caches: Caches) -> tuple[Tensor, Caches]:
        """As `forward`, for one recording's next chunk, without a batch axis or padding."""
        audio = F.pad(samples, (0, self.chunk_samples - len(samples)))[None]
        frames, counts, caches = self(audio, torch.tensor([len(samples)]), caches)
        return frames[0, : int(counts)], caches
