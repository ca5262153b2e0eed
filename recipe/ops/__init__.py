"""The encoder's frame layouts, and the operators that differ between them."""

from recipe.ops.chunked import CachedLayout, ChunkedLayout
from recipe.ops.packed import PackedLayout
from recipe.ops.padded import PaddedLayout

UtteranceLayout = PackedLayout | PaddedLayout | ChunkedLayout
Layout = UtteranceLayout | CachedLayout
