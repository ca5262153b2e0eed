"""Strided convolutions that turn 10 ms feature frames into 40 or 80 ms encoder frames."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe.errors import RecipeError
from recipe.model.layers import Linear


def count_subsampled_frames(lengths: Tensor, factor: int) -> Tensor:
    return (lengths + factor - 1) // factor


def _build_stage(inputs: int, outputs: int, is_separable: bool) -> nn.Module:
    if not is_separable:
        return nn.Conv2d(inputs, outputs, kernel_size=3, stride=2, padding=1)
    return nn.Sequential(
        nn.Conv2d(inputs, inputs, kernel_size=3, stride=2, padding=1, groups=inputs),
        nn.Conv2d(inputs, outputs, kernel_size=1),
    )


class Subsampling(nn.Module):
    def __init__(
        self, mels: int, channels: int, dim: int, factor: int, *, is_separable: bool, has_norm: bool
    ) -> None:
        super().__init__()
        if factor not in (4, 8):
            raise RecipeError(f"encoder.subsampling must be 4 or 8, not {factor}")
        # The first stage has the most positions, so a dense second stage reads fewer channels.
        widths = [1, channels if is_separable else channels // 2] + [channels] * (factor // 4)
        self.stages = nn.ModuleList(
            _build_stage(inputs, outputs, is_separable and index > 0)
            for index, (inputs, outputs) in enumerate(pairwise(widths))
        )
        self.project = Linear(channels * -(-mels // factor), dim)
        self.norm = nn.LayerNorm(dim) if has_norm else nn.Identity()

    def forward(self, features: Tensor, mask: Tensor) -> Tensor:
        """Map (B, T, mels), zero where the (B, T) `mask` is false, to (B, T / factor, dim)."""
        x = features.contiguous()[..., None].permute(0, 3, 1, 2)  # channels last: the fast layout
        for index, stage in enumerate(self.stages):
            if index:
                x = x * mask[:, None, :: 2**index, None].to(x.dtype)
            x = F.relu(stage(x).contiguous(memory_format=torch.channels_last), inplace=True)
        return self.norm(self.project(x.permute(0, 2, 3, 1).flatten(2)))
