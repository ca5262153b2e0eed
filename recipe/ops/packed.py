"""The packed layout: utterances back to back in one row of `frame_budget` encoder frames.

One filler frame follows each utterance, which gives the strided convolutions their zero padding.
More filler completes the budget. Each filler frame is a segment of its own, and is never unpacked.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recipe.ops.packed_operators import attend_packed, convolve_packed
from recipe.runtime.transfer import copy_to_device

MAX_HEAD_DIM = 256
MIN_COMPUTE_CAPABILITY = (8, 0)  # older GPUs have too little shared memory


class PackedLayout(NamedTuple):
    """Describes (1, N, ...) frames. Its methods are `PaddedLayout`'s, without attention bias."""

    starts: Tensor  # (N,) int32: the first frame of each frame's segment
    ends: Tensor  # (N,) int32: one past the last

    def compute_positions(self) -> Tensor:
        return torch.arange(len(self.starts), device=self.starts.device) - self.starts

    def attend(self, query_key: Tensor, value: Tensor) -> Tensor:
        return attend_packed(query_key.squeeze(0), value.squeeze(0), *self)[0][None]

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        taps = weight.flatten(1).T.to(x.dtype).contiguous()
        return convolve_packed(x.squeeze(0), taps, *self)[None] + bias


class PackedBatch(NamedTuple):
    features: Tensor  # (1, N * subsampling, mels)
    mask: Tensor  # (1, N * subsampling): false for filler
    layout: PackedLayout


def has_packed_kernels(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= MIN_COMPUTE_CAPABILITY
    return device.type == "meta"  # which traces the GPU's step


def supports_packing(features: Tensor, head_dim: int) -> bool:
    """The packed kernels are fused attention, which has no second derivative.

    So `sdpa_kernel(SDPBackend.MATH)` turns them off, as it does torch's own.
    """
    has_kernel = has_packed_kernels(features.device) and features.dtype != torch.float64
    return has_kernel and head_dim <= MAX_HEAD_DIM and torch.backends.cuda.flash_sdp_enabled()


def count_packed_frames(frame_counts: Tensor) -> int:
    return int(frame_counts.sum()) + len(frame_counts)


def _build_frame_table(lengths: np.ndarray, factor: int, frame_budget: int) -> np.ndarray:
    """Return each packed frame's segment start and end, its row, and its valid feature frames."""
    frame_counts = -(-lengths // factor)
    rows = np.arange(len(lengths)).repeat(frame_counts)
    frames = np.arange(len(rows)) + rows
    starts = (np.cumsum(frame_counts + 1) - frame_counts - 1)[rows]
    table = np.zeros((4, frame_budget), np.int32)
    table[:2] = np.arange(frame_budget), np.arange(frame_budget) + 1
    remaining = lengths[rows] - (frames - starts) * factor
    table[:, frames] = starts, starts + frame_counts[rows], rows, remaining
    return table


def pack_features(features: Tensor, lengths: Tensor, factor: int, frame_budget: int) -> PackedBatch:
    """Pack (B, T, mels) features, for an encoder that subsamples them by `factor`."""
    table = torch.from_numpy(_build_frame_table(lengths.numpy(), factor, frame_budget))
    starts, ends, rows, remaining = copy_to_device(table, features.device)
    layout, offsets = PackedLayout(starts, ends), torch.arange(factor, device=features.device)
    mask = offsets < remaining[:, None]
    times = (layout.compute_positions()[:, None] * factor + offsets) * mask
    packed = features[rows[:, None], times].where(mask[..., None], 0)
    return PackedBatch(packed.flatten(0, 1)[None], mask.flatten()[None], layout)


def unpack_frames(packed: Tensor, frame_counts: Tensor) -> Tensor:
    """Map (1, N, dim) to (B, T, dim). The padding holds arbitrary finite frames."""
    starts = copy_to_device((frame_counts + 1).cumsum(0) - frame_counts - 1, packed.device)
    indices = starts[:, None] + torch.arange(int(frame_counts.max()), device=packed.device)
    frames = packed.squeeze(0).index_select(0, indices.flatten() % packed.shape[1])
    return frames.unflatten(0, indices.shape)
