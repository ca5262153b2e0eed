from itertools import islice

import numpy as np
import pytest

from recipe.data.sampler import BucketSampler, sort_longest_first


def generate_lengths(size, seed=0):
    rng = np.random.default_rng(seed)
    frame_counts = rng.integers(25, 400, size)
    return frame_counts, (frame_counts * rng.uniform(0.05, 0.4, size)).astype(int) + 1


def create_sampler(frame_counts, token_counts, max_seconds=60, max_cells=200_000, **options):
    limits = {"max_seconds": max_seconds, "max_cells": max_cells}
    return BucketSampler(frame_counts / 25, frame_counts * token_counts, **limits, **options)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("size", [1, 2, 17, 300, 3000])
def test_epoch_has_each_clip_once_in_bounded_batches(size, world_size):
    frame_counts, token_counts = generate_lengths(size, seed=size)
    samplers = [
        create_sampler(frame_counts, token_counts, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    for epoch_index in range(3):
        epochs = [sampler.epoch(epoch_index) for sampler in samplers]
        assert {len(epoch) for epoch in epochs} == {len(samplers[0])}
        batches = [batch for epoch in epochs for batch in epoch if len(batch)]
        assert sorted(np.concatenate(batches)) == list(range(size))
        for batch in batches:
            padded = len(batch) * frame_counts[batch].max()
            assert padded <= 60 * 25 and padded * token_counts[batch].max() <= 200_000
    assert sorted(
        i for sampler in samplers for b in sampler.list_batches_longest_first() for i in b
    ) == [*range(size)]


def test_clip_over_the_limits_gets_its_own_batch():
    epoch = create_sampler(*generate_lengths(9), max_seconds=0.5, max_cells=1).epoch(0)
    assert [len(batch) for batch in epoch] == [1] * 9


def test_stream_depends_only_on_seed_and_position():
    def list_batches(seed, position):
        return list(
            islice(create_sampler(*generate_lengths(50), seed=seed).stream(position), 60 - position)
        )

    assert list_batches(1, 0)[23:] == list_batches(1, 23)
    assert list_batches(1, 0) != list_batches(2, 0)


@pytest.mark.parametrize("size", [16, 60, 1000])
def test_batch_composition_varies_between_epochs(size):
    sampler = create_sampler(*generate_lengths(size), max_cells=10**9)
    batches = {
        frozenset(batch) for epoch_index in range(10) for batch in sampler.epoch(epoch_index)
    }
    assert len(batches) > 3 * len(sampler)


def test_padding_is_small():
    frame_counts, token_counts = generate_lengths(20_000)
    epoch = create_sampler(frame_counts, token_counts, max_seconds=600, max_cells=10**9).epoch(0)
    assert (
        frame_counts.sum() / sum(len(batch) * frame_counts[batch].max() for batch in epoch) > 0.92
    )


def test_batch_order_is_that_of_earlier_versions():
    """A stored run resumes by its position in this stream."""
    seconds = np.random.default_rng(0).uniform(1, 16, 40)
    options = {"max_seconds": 20, "max_cells": 1, "seed": 1, "rank": 1, "world_size": 2}
    batches = list(islice(BucketSampler(seconds, 0 * seconds, **options).stream(10), 6))
    assert batches == [[2], [38], [4], [13], [11], [23]]


def test_sort_is_stable_and_exact_beyond_float32():
    rng = np.random.default_rng(0)
    seconds = rng.integers(1, 40, 5000) / 3 + rng.integers(0, 3, 5000) * 1e-12
    assert sort_longest_first(seconds).tolist() == np.argsort(-seconds, kind="stable").tolist()


def test_256_ranks_get_equal_steps_and_similar_audio():
    frame_counts, token_counts = generate_lengths(30_000)
    sampler, rank_frames = create_sampler(frame_counts, token_counts, 30, world_size=256), []
    for rank in range(256):
        sampler.rank = rank
        rank_frames.append([frame_counts[batch].sum() for batch in sampler.epoch(0)])
    totals = np.sum(rank_frames, axis=1)  # raises unless all have the same number of steps
    assert totals.sum() == frame_counts.sum() and totals.max() < 1.05 * totals.min()
