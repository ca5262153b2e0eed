"""Sample the sets of the training split in the proportions of `data.weights`."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from recipe.data.memory_map import ROWS_PER_WINDOW
from recipe.data.sampler import BucketSampler, sort_longest_first
from recipe.data.split import Split
from recipe.errors import RecipeError


def _list_set_ranges(split: Split) -> list[slice]:
    """Return each set's range of indices in `split`."""
    bounds = np.searchsorted(split.rows, np.array([0, *split.set_ends], split.rows.dtype)).tolist()
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def _count_draws(split: Split, weights: Sequence[float] | None) -> list[int]:
    """Return how many clips an epoch draws from each set. It has the hours of the whole split."""
    parts = [split.seconds[indices] for indices in _list_set_ranges(split)]
    if weights is None:
        return list(map(len, parts))
    for name, part, weight in zip(split.set_names, parts, weights, strict=True):
        if weight and not len(part):
            raise RecipeError(f"data.weights: {name} has weight {weight:g}, but no usable clip")
    total_seconds = split.seconds.sum()
    return [
        max(round(weight / sum(weights) * total_seconds / part.mean()), 1) if weight else 0
        for part, weight in zip(parts, weights, strict=True)
    ]


def describe_sets(split: Split, weights: Sequence[float] | None) -> Iterator[str]:
    """Yield a line for each set: its size, and its part of an epoch."""
    parts = [split.seconds[indices] for indices in _list_set_ranges(split)]
    pass_counts = _count_draws(split, weights) / np.maximum(list(map(len, parts)), 1)
    hours = np.array([part.sum() / 3600 for part in parts])
    fractions = hours * pass_counts / (hours @ pass_counts)
    for index, name in enumerate(split.set_names):
        size = f"{len(parts[index]):,} utterances, {hours[index]:,.2f} hours"
        passes = f" ({pass_counts[index]:,.2f} passes per epoch)" if weights else ""
        yield f"{name}: {size}, {fractions[index]:.1%} of the sampled audio{passes}"


class WeightedSampler(BucketSampler):
    """Buckets draws instead of clips, and resolves each draw to a clip of its set in each epoch.

    A set's draws are evenly spaced over its clips, which are sorted longest first. A draw has the
    size of its first clip, so the limits of a batch hold. Each epoch shifts the draws by one clip,
    which spreads the omissions or the repeats evenly over the clips.
    """

    def __init__(self, split: Split, weights: Sequence[float], **options: Any) -> None:
        ranges, draw_counts = _list_set_ranges(split), _count_draws(split, weights)
        self.order = np.concatenate(
            [sort_longest_first(split.seconds[indices]) + indices.start for indices in ranges]
        )
        self.clip_bounds = np.array([0, *(indices.stop for indices in ranges)])
        self.draw_bounds = np.array([0, *accumulate(draw_counts)])
        seconds, cells = (np.empty(sum(draw_counts), np.float32) for _ in range(2))
        for indices, draws in zip(ranges, pairwise(self.draw_bounds), strict=True):
            if draws[1] > draws[0]:
                window = slice(*draws)
                _measure_draws(split, self.order[indices], seconds[window], cells[window])
        super().__init__(seconds, cells, **options)

    def _select_clips(self, members: np.ndarray, shift: int = 0) -> np.ndarray:
        sets = np.searchsorted(self.draw_bounds, members, "right") - 1
        clip_counts, draw_counts = np.diff(self.clip_bounds)[sets], np.diff(self.draw_bounds)[sets]
        phases = shift % clip_counts * draw_counts % clip_counts
        positions = ((members - self.draw_bounds[sets]) * clip_counts + phases) // draw_counts
        return self.order[self.clip_bounds[sets] + positions]


def _measure_draws(split: Split, clips: np.ndarray, seconds: np.ndarray, cells: np.ndarray) -> None:
    """Fill in `seconds` and `cells` with upper bounds for the clips that each draw can select."""
    for start in range(0, len(seconds), ROWS_PER_WINDOW):
        window = slice(start, min(start + ROWS_PER_WINDOW, len(seconds)))
        bounds = np.arange(window.start, window.stop + 1) * len(clips)
        first, last = bounds[:-1] // len(seconds), (bounds[1:] - 1) // len(seconds)
        covered = clips[first[0] : last[-1] + 1]
        cell_rates = split.cells[covered] / split.seconds[covered]
        max_rates = np.maximum.reduceat(cell_rates, first - first[0])
        seconds[window] = split.seconds[clips[first]]
        cells[window] = np.maximum(max_rates, cell_rates[last - first[0]]) * seconds[window]
