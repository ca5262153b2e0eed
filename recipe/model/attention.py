"""Multi-head self-attention, with rotary or relative positions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe.errors import RecipeError
from recipe.model.layers import Linear
from recipe.ops import Layout
from recipe.ops.packed import PackedLayout

WAVELENGTH_BASE = 10_000.0
PositionTables = tuple[Tensor, ...]  # computed once, for all blocks


def _compute_angles(positions: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    dtype = torch.promote_types(dtype, torch.float32)
    exponents = torch.arange(0, dim, 2, device=positions.device, dtype=dtype) / dim
    return positions[:, None] * WAVELENGTH_BASE**-exponents


def build_rotary_tables(positions: Tensor, head_dim: int, dtype: torch.dtype) -> PositionTables:
    """Return the cosines and signed sines, each (T, 1, 1, head_dim), that rotate each frame."""
    angles = _compute_angles(positions, head_dim, dtype)
    angles = torch.cat([-angles, angles], dim=1)[:, None, None]
    return angles.cos(), angles.sin()


def rotate(x: Tensor, tables: PositionTables) -> Tensor:
    cos, sin = (table.to(x.dtype) for table in tables)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def build_relative_tables(positions: Tensor, dim: int, dtype: torch.dtype) -> PositionTables:
    """Return the (2T, dim) sinusoids of the query-minus-key offsets T, T - 1, ..., 1 - T."""
    offsets = torch.cat([positions.shape[0] - positions, -positions])
    angles = _compute_angles(offsets, dim, dtype)
    return (torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1),)


def _index_scores_by_key(scores: Tensor) -> Tensor:
    """Map (..., Q, 2T) scores by offset to (..., Q, T): key j of query i is column Q - i + j.

    The queries are the last Q of the T frames.
    """
    query_count = scores.shape[-2]
    # Rows that are one element shorter each start one column further left.
    shifted = scores.flatten(-2)[..., query_count:].unflatten(-1, (query_count, -1))
    return shifted[..., : scores.shape[-1] // 2]


class SelfAttention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or dim % (2 * heads):
            raise RecipeError(f"encoder.dim ({dim}) must be a multiple of twice the {heads} heads")
        self.heads = heads
        self.norm = nn.LayerNorm(dim)
        self.query_key = Linear(dim, 2 * dim)
        self.value = Linear(dim, dim)
        self.output = Linear(dim, dim)

    def forward(self, x: Tensor, layout: Layout, tables: PositionTables) -> Tensor:
        x = self.norm(x)
        pair = self.query_key(x).unflatten(2, (2, self.heads, -1))
        value = self.value(x).unflatten(2, (self.heads, -1))
        return self.output(self.attend(pair, value, layout, tables).flatten(2))

    def attend(self, pair: Tensor, value: Tensor, layout: Layout, tables: PositionTables) -> Tensor:
        return layout.attend(rotate(pair, tables), value)


class RelativeSelfAttention(SelfAttention):
    """Transformer-XL's scores (Dai et al., arXiv 1901.02860). The packed layout lacks them.

    score(i, j) = (q_i + content_bias) . k_j + (q_i + position_bias) . position(sinusoid(i - j))
    """

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__(dim, heads)
        self.position = Linear(dim, dim, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(dim))
        self.position_bias = nn.Parameter(torch.zeros(dim))

    def attend(self, pair: Tensor, value: Tensor, layout: Layout, tables: PositionTables) -> Tensor:
        assert not isinstance(layout, PackedLayout)
        head_dim = pair.shape[-1]
        offset_keys = self.position(tables[0]).unflatten(1, (self.heads, -1)) * head_dim**-0.5
        query = pair[:, :, 0] + self.position_bias.view(self.heads, -1).to(pair.dtype)
        scores = torch.einsum("bthd,ohd->bhto", query, offset_keys)
        query_key_bias = F.pad(self.content_bias.view(1, self.heads, -1), (0, 0, 0, 0, 0, 1))
        pair = pair + query_key_bias.to(pair.dtype)
        return layout.attend(pair, value, _index_scores_by_key(scores))
