"""A streaming model's layouts: whole utterances under a chunk mask, or one chunk after a cache.

A frame attends to its own chunk and to a fixed number of frames before it, and the convolution
reads no later frame. So the look-ahead ends with the chunk, whatever the number of blocks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from recipe.ops.padded import PaddedLayout, compute_attention, convolve_depthwise


def build_chunk_mask(mask: Tensor, chunk_frames: Tensor, left_context_frames: int) -> Tensor:
    """Return the (B, 1, T, T) attention mask for a (B, T) `mask` and each row's chunk size."""
    positions = torch.arange(mask.shape[1], device=mask.device)
    sizes = chunk_frames[:, None, None]
    starts = positions[:, None] // sizes * sizes
    is_visible = (positions >= starts - left_context_frames) & (positions < starts + sizes)
    # Padding may attend to padding, so that no row of the softmax is empty.
    return (is_visible & (mask[:, None] | ~mask[:, :, None]))[:, None]


class ChunkedLayout(NamedTuple):
    """Describes (B, T, ...) frames. Its methods are `PaddedLayout`'s."""

    mask: Tensor  # (B, T): false for padding
    attention_mask: Tensor  # (B, 1, T, T), or (B, 1, 1, T) for full attention

    def compute_positions(self) -> Tensor:
        return PaddedLayout(self.mask).compute_positions()

    def attend(self, query_key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        query, key = query_key.unbind(2)
        return compute_attention(query, key, value, self.attention_mask, bias)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """A centred convolution of the input, delayed by half the kernel, is causal."""
        delay = weight.shape[2] // 2
        layout = PaddedLayout(F.pad(self.mask, (delay, 0)))
        return layout.convolve(F.pad(x, (0, 0, delay, 0)), weight, bias)[:, : x.shape[1]]


@dataclass
class CachedLayout:
    """Describes one block's (B, C, ...) chunk. Its methods also advance the caches past it."""

    mask: Tensor  # (B, left context + C): false before the recording's start and after its end
    keys: Tensor  # (B, left context, heads, head_dim)
    values: Tensor
    convolution_inputs: Tensor  # (B, kernel_size - 1, dim)

    def attend(self, query_key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        query, key = query_key.unbind(2)
        key, value = torch.cat([self.keys, key], 1), torch.cat([self.values, value], 1)
        self.keys, self.values = key[:, query.shape[1] :], value[:, query.shape[1] :]
        return compute_attention(query, key, value, self.mask[:, None, None], bias)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        inputs = torch.cat([self.convolution_inputs, x], 1)
        self.convolution_inputs = inputs[:, x.shape[1] :]
        return convolve_depthwise(inputs, weight, bias, is_padded=False)
