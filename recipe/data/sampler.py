"""Choose which utterances share a batch."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, count

import numpy as np

# A bucket's longest clip is at most this much longer than its shortest, which bounds padding.
MAX_BUCKET_DURATION_RATIO = 1.12
# That ratio is exceeded rather than form a bucket of one batch, identical in every epoch.
MIN_BATCHES_PER_BUCKET = 2
# Each epoch sorts a bucket by duration times a random factor of up to this. A small corpus has
# too few clips of each duration to be as strict, at the cost of more padding.
JITTER, SMALL_CORPUS_JITTER, SMALL_CORPUS_SIZE = 1.15, 3.0, 500


def sort_longest_first(seconds: np.ndarray) -> np.ndarray:
    """Return `np.argsort(-seconds, kind="stable")` for positive values, several times faster."""
    # Sorting (float32 key, index) pairs is vectorised. The exact sort then has little to move.
    pairs = np.empty((len(seconds), 2), "<u4")
    pairs[:, 0], pairs[:, 1] = (
        np.arange(len(seconds), dtype="<u4"),
        ~seconds.astype("<f4").view("<u4"),
    )
    pairs.view("<u8").ravel().sort()
    order = pairs[:, 0].astype(np.int32)
    del pairs
    return order[np.argsort(-seconds[order], kind="stable")]


class BucketSampler:
    """Batches of similar duration, bounded by padded seconds and by padded joint cells.

    An epoch depends on the seed and its number alone, and always has the same length. Each
    global batch is sharded among the ranks, so all of them take the same number of steps; in
    the last bucket a rank's shard can be empty.
    """

    def __init__(
        self,
        seconds: np.ndarray,
        cells: np.ndarray,
        *,
        max_seconds: float,
        max_cells: int,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.seconds, self.seed, self.rank, self.world_size = seconds, seed, rank, world_size
        self.jitter = SMALL_CORPUS_JITTER if len(seconds) < SMALL_CORPUS_SIZE else JITTER
        self.buckets: list[tuple[np.ndarray, int]] = []
        order = sort_longest_first(seconds)
        start = 0
        while start < len(order):
            longest = seconds[order[start]]
            similar_end = bisect_right(
                order, -longest / MAX_BUCKET_DURATION_RATIO, key=lambda index: -seconds[index]
            )
            batch_size = max(int(max_seconds / longest), 1)
            # The longest clip and the longest transcript of a batch need not be one utterance's.
            candidates = order[
                start : similar_end + (MIN_BATCHES_PER_BUCKET + 1) * batch_size * world_size
            ]
            max_clip_cells = (cells[candidates] / seconds[candidates]).max() * longest
            batch_size = (
                max(min(batch_size, int(max_cells // max(max_clip_cells, 1))), 1) * world_size
            )
            end = (
                start
                + max((similar_end - start) // batch_size, MIN_BATCHES_PER_BUCKET) * batch_size
            )
            if len(order) - end < batch_size:
                end = len(order)
            self.buckets.append((order[start:end], batch_size))
            start = end

    def _count_bucket_batches(self) -> list[int]:
        return [-(-len(members) // batch_size) for members, batch_size in self.buckets]

    def __len__(self) -> int:
        return sum(self._count_bucket_batches())

    def _select_clips(self, members: np.ndarray, shift: int = 0) -> np.ndarray:
        """Return the clip of each bucket member. `WeightedSampler` varies it with `shift`."""
        return members

    def _shard_batch(self, batch: np.ndarray) -> list[int]:
        return batch[self.rank :: self.world_size].tolist()

    def list_batches_longest_first(self) -> list[list[int]]:
        return [
            self._shard_batch(self._select_clips(members[start : start + batch_size]))
            for members, batch_size in self.buckets
            for start in range(0, len(members), batch_size)
        ]

    def list_longest_batches(self) -> list[list[int]]:
        """Return, for each bucket, the longest batch that any rank can get in any epoch."""
        return [
            self._select_clips(members[: batch_size // self.world_size]).tolist()
            for members, batch_size in self.buckets
        ]

    def iterate_global_batches(
        self, epoch_index: int, skipped_count: int = 0
    ) -> Iterator[np.ndarray]:
        """Yield an epoch's batches before they are sharded among the ranks."""
        rng = np.random.default_rng([self.seed, epoch_index])
        buckets = []
        for members, batch_size in self.buckets:
            keys = self.seconds[members] * self.jitter ** rng.random(len(members))
            buckets.append((members[np.argsort(-keys)], batch_size))
        first_indices = [0, *accumulate(self._count_bucket_batches())]
        rng.shuffle(order := np.arange(len(self), dtype=np.int32))
        for index in map(int, order[skipped_count:]):
            bucket_index = bisect_right(first_indices, index) - 1
            members, batch_size = buckets[bucket_index]
            start = (index - first_indices[bucket_index]) * batch_size
            yield self._select_clips(members[start : start + batch_size], self.seed + epoch_index)

    def epoch(self, epoch_index: int) -> list[list[int]]:
        return list(map(self._shard_batch, self.iterate_global_batches(epoch_index)))

    def stream(self, position: int) -> Iterator[list[int]]:
        """Yield one epoch after another indefinitely, skipping the first `position` batches."""
        first, skipped_count = divmod(position, len(self))
        for epoch_index in count(first):
            yield from map(
                self._shard_batch, self.iterate_global_batches(epoch_index, skipped_count)
            )
            skipped_count = 0
