"""The padded layout: one utterance in each row. It runs anywhere and is twice differentiable."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, bias: Tensor | None
) -> Tensor:
    """Frames are (B, T, heads, head_dim). `mask` and `bias` are (B, heads, queries, keys)."""
    if value.is_cpu and value.dtype == torch.bfloat16:  # its backward pass takes 5x as long
        with torch.autocast("cpu", enabled=False):
            return compute_attention(query.float(), key.float(), value.float(), mask, bias)
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    if bias is not None:
        mask = bias.to(value.dtype).where(mask, -math.inf)
    return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)


class PaddedLayout(NamedTuple):
    """Describes (B, T, ...) frames."""

    mask: Tensor  # (B, T): false for padding

    def compute_positions(self) -> Tensor:
        """Return each frame's index in its utterance."""
        return torch.arange(self.mask.shape[1], device=self.mask.device)

    def attend(self, query_key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        """Map (B, T, 2, heads, head_dim) and (B, T, heads, head_dim) to the latter shape.

        `bias`, of shape (B, heads, T, T), is added to the scaled scores.
        """
        query, key = query_key.unbind(2)
        return compute_attention(query, key, value, self.mask[:, None, None], bias)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Convolve each channel of (B, T, C) along time, with a (C, 1, kernel_size, 1) weight."""
        x = x * self.mask[..., None].to(x.dtype)
        if torch.compiler.is_compiling():  # Inductor compiles a convolution anew for each length
            taps, frame_count = weight.flatten(1).unbind(1), x.shape[1]
            x = F.pad(x, (0, 0, len(taps) // 2, len(taps) // 2))
            return sum((x[:, i : i + frame_count] * tap for i, tap in enumerate(taps)), bias)
        if torch.is_autocast_enabled(x.device.type):
            return convolve_depthwise(x, weight, bias)
        return _Convolve.apply(x, weight) + bias


def _as_image(x: Tensor) -> Tensor:
    # A 2-D convolution reads (B, T, C) in place, as channels last; a 1-D one would transpose.
    return x[:, :, None].permute(0, 3, 1, 2)


def convolve_depthwise(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, is_padded: bool = True
) -> Tensor:
    padding = weight.shape[2] // 2 * is_padded, 0
    y = F.conv2d(_as_image(x), weight, bias, padding=padding, groups=len(weight))
    return y.permute(0, 2, 3, 1).squeeze(2)


class _Convolve(torch.autograd.Function):
    """torch's own second derivative of a grouped convolution loops over the channels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return convolve_depthwise(x, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return _Convolve.apply(grad_output, weight.flip(2)), _Correlate.apply(
            x, grad_output, weight.shape
        )


class _Correlate(torch.autograd.Function):
    """The gradient of `_Convolve` in its weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, grad_output: Tensor, shape: torch.Size) -> Tensor:
        ctx.save_for_backward(x, grad_output)
        options = {"padding": (shape[2] // 2, 0), "groups": shape[0]}
        return conv2d_weight(_as_image(x), shape, _as_image(grad_output), **options)

    @staticmethod
    def backward(ctx: Any, weight_tangent: Tensor) -> tuple[Tensor, Tensor, None]:
        x, grad_output = ctx.saved_tensors
        return (
            _Convolve.apply(grad_output, weight_tangent.flip(2)),
            _Convolve.apply(x, weight_tangent),
            None,
        )
