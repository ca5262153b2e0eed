"""The Conformer encoder (Gulati et al., arXiv 2005.08100).

Every normalisation is per frame, and attention and convolution never read padding, so an
utterance's output does not depend on the rest of its batch, in training or in evaluation.
"""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config
from torch.utils.checkpoint import checkpoint

from recipe.errors import RecipeError
from recipe.model.attention import (
    PositionTables,
    RelativeSelfAttention,
    SelfAttention,
    build_relative_tables,
    build_rotary_tables,
)
from recipe.model.config import EncoderConfig
from recipe.model.layers import Linear
from recipe.model.masking import build_length_mask
from recipe.model.subsampling import Subsampling, count_subsampled_frames
from recipe.ops import Layout, UtteranceLayout
from recipe.ops.chunked import ChunkedLayout, build_chunk_mask
from recipe.ops.packed import count_packed_frames, pack_features, supports_packing, unpack_frames
from recipe.ops.padded import PaddedLayout
from recipe.runtime.transfer import copy_to_device

PACKED_FRAME_MULTIPLE = 512  # cuDNN builds a plan for each new shape of the subsampling's input
# A streaming model trains each row with full attention, or at a chunk size up to this many
# feature frames.
FULL_ATTENTION_PROBABILITY, MAX_TRAINING_CHUNK_FRAMES = 0.25, 128


def build_feed_forward(dim: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(dim), Linear(dim, hidden), nn.SiLU(), Linear(hidden, dim))


class Convolution(nn.Module):
    def __init__(self, dim: int, kernel_size: int, has_depthwise_norm: bool) -> None:
        super().__init__()
        if kernel_size % 2 == 0:
            raise RecipeError(f"encoder.kernel_size must be odd, not {kernel_size}")
        self.norm = nn.LayerNorm(dim)
        self.expand = Linear(dim, 2 * dim)
        self.depthwise = nn.Conv2d(dim, dim, (kernel_size, 1), groups=dim)
        self.depthwise_norm = nn.LayerNorm(dim) if has_depthwise_norm else nn.Identity()
        self.output = Linear(dim, dim)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        x = F.glu(self.expand(self.norm(x)))
        x = layout.convolve(x, self.depthwise.weight, cast(Tensor, self.depthwise.bias))
        return self.output(F.silu(self.depthwise_norm(x)))


class ResidualDropout(nn.Dropout):
    probability: Tensor

    def __init__(self, p: float) -> None:
        super().__init__(p)
        # Compiled code reads `p` from this tensor, so a captured graph can run without dropout.
        self.register_buffer("probability", torch.tensor(float(p)), persistent=False)

    def forward(self, x: Tensor, branch: Tensor, weight: float = 1.0) -> Tensor:  # type: ignore[override]
        """Return `x + weight * dropout(branch)`."""
        if self.training and self.p and torch.compiler.is_compiling():
            keep_mask = torch.rand_like(x) >= self.probability
            return x + branch * keep_mask * (weight / (1 - self.probability))
        if not (self.training and self.p and x.is_cpu):
            return x.add(super().forward(branch), alpha=weight)
        # torch's CPU dropout draws a double per value. One draw here serves four values.
        draws = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        keep_mask = draws.view(torch.int16)[: x.numel()] >= int((self.p - 0.5) * 2**16)
        return x.addcmul(branch, keep_mask.view_as(x).to(x.dtype), value=weight / (1 - self.p))


class Block(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.feed_forward_in = build_feed_forward(config.dim, config.feed_forward_dim)
        attention_class = RelativeSelfAttention if config.positions == "relative" else SelfAttention
        self.attention = attention_class(config.dim, config.heads)
        self.convolution = Convolution(config.dim, config.kernel_size, config.depthwise_norm)
        self.feed_forward_out = build_feed_forward(config.dim, config.feed_forward_dim)
        self.norm = nn.LayerNorm(config.dim)
        self.add = ResidualDropout(config.dropout)

    def forward(self, x: Tensor, layout: Layout, tables: PositionTables) -> Tensor:
        x = self.add(x, self.feed_forward_in(x), 0.5)
        x = self.add(x, self.attention(x, layout, tables))
        x = self.add(x, self.convolution(x, layout))
        x = self.add(x, self.feed_forward_out(x), 0.5)
        return self.norm(x)


class Conformer(nn.Module):
    def __init__(self, mels: int, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.subsampling = Subsampling(
            mels,
            config.subsampling_channels,
            config.dim,
            config.subsampling,
            is_separable=config.separable_subsampling,
            has_norm=config.subsampling_norm,
        )
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.allows_packing = config.positions == "rotary" and not config.streaming
        self.chunk_frames: int | None = None  # of a streaming model in evaluation; None: unlimited
        self._train_block: Callable[..., Tensor] = Block.__call__

    @property
    def head_dim(self) -> int:
        return self.config.dim // self.config.heads

    def compile_padded_blocks(self) -> None:
        """Train padded batches through one compiled graph, for every block and every shape."""
        shape_config.use_duck_shape = False  # or sizes that match by chance are tied together
        self._train_block = torch.compile(Block.forward, dynamic=True, fullgraph=True)

    def enable_activation_checkpointing(self) -> None:
        """Store only each block's input in training, and recompute the rest for its gradient."""
        self._train_block = partial(checkpoint, self._train_block, use_reentrant=False)

    def _draw_chunk_frames(self, batch_size: int, frame_count: int) -> Tensor:
        limit = MAX_TRAINING_CHUNK_FRAMES // self.config.subsampling
        sizes = torch.randint(1, limit + 1, (batch_size,))
        return sizes.masked_fill(torch.rand(batch_size) < FULL_ATTENTION_PROBABILITY, frame_count)

    def _build_padded_layout(self, mask: Tensor) -> UtteranceLayout:
        if not self.config.streaming:
            return PaddedLayout(mask)
        if self.training:
            sizes = self._draw_chunk_frames(*mask.shape)
        elif self.chunk_frames:
            sizes = torch.tensor([self.chunk_frames])
        else:
            return ChunkedLayout(mask, mask[:, None, None])
        sizes = copy_to_device(sizes, mask.device)
        return ChunkedLayout(mask, build_chunk_mask(mask, sizes, self.config.left_context_frames))

    def _apply_blocks(
        self,
        x: Tensor,
        layout: UtteranceLayout,
        indices: slice,
        apply_block: Callable[..., Tensor] | None,
    ) -> Tensor:
        apply_block = apply_block or (self._train_block if self.training else Block.__call__)
        if self.config.positions == "relative":
            tables = build_relative_tables(layout.compute_positions(), self.config.dim, x.dtype)
        else:
            tables = build_rotary_tables(layout.compute_positions(), self.head_dim, x.dtype)
        for block in list(self.blocks)[indices]:
            x = apply_block(block, x, layout, tables)
        return x

    def encode_frames(
        self,
        features: Tensor,
        mask: Tensor,
        layout: UtteranceLayout,
        subsample: Callable[..., Tensor] = Subsampling.__call__,
        apply_block: Callable[..., Tensor] | None = None,
        block_count: int | None = None,
    ) -> Tensor:
        """Run the layers in any layout. The two functions may be compiled versions."""
        x = subsample(self.subsampling, features, mask)
        return self._apply_blocks(x, layout, slice(block_count), apply_block)

    def apply_upper_blocks(self, x: Tensor, frame_counts: Tensor, first_block: int) -> Tensor:
        """Complete the output of `forward(..., block_count=first_block)`."""
        layout = self._build_padded_layout(build_length_mask(frame_counts, x.shape[1], x.device))
        return self._apply_blocks(x, layout, slice(first_block, None), None)

    def forward(
        self, features: Tensor, lengths: Tensor, block_count: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Map (B, T, mels), zero beyond `lengths`, to (B, T / subsampling, dim) and its lengths.

        With `block_count`, return the output of that many blocks.
        """
        factor = self.config.subsampling
        frame_counts = count_subsampled_frames(lengths, factor)
        if self.allows_packing and supports_packing(features, self.head_dim):
            frame_budget = count_packed_frames(frame_counts)
            frame_budget += -frame_budget % PACKED_FRAME_MULTIPLE
            batch = pack_features(features, lengths, factor, frame_budget)
            packed = self.encode_frames(*batch, block_count=block_count)
            return unpack_frames(packed, frame_counts), frame_counts
        mask = build_length_mask(lengths, features.shape[1], features.device)
        layout = self._build_padded_layout(mask[:, ::factor].contiguous())
        return self.encode_frames(features, mask, layout, block_count=block_count), frame_counts
