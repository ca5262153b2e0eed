from itertools import islice

import numpy as np
import pytest

from recipe.data import mixing
from recipe.data.mixing import WeightedSampler, describe_sets
from recipe.data.split import Split
from recipe.errors import RecipeError
from tests.data.helpers import compose_config

LIMITS = {"max_seconds": 60, "max_cells": 100_000}


def create_split(*set_sizes):
    """Each set has shorter clips than the one before."""
    rng = np.random.default_rng(0)
    seconds = np.concatenate([rng.uniform(1, 16 / (i + 1), n) for i, n in enumerate(set_sizes)])
    cells = (25 * seconds * seconds * rng.uniform(1, 6, len(seconds))).astype(np.int32)
    names, ends = list("abc"[: len(set_sizes)]), np.cumsum(set_sizes).tolist()
    rows = np.arange(len(seconds))
    return Split("train", None, rows, seconds, cells, set_names=names, set_ends=ends)


@pytest.mark.parametrize("world_size", [1, 4])
@pytest.mark.parametrize("weights", [[1, 1, 2], [0.9, 0, 0.1], [1, 30, 1]])
def test_sets_get_their_part_of_the_audio_in_bounded_batches(monkeypatch, weights, world_size):
    monkeypatch.setattr(mixing, "ROWS_PER_WINDOW", 100)
    split = create_split(3000, 40, 500)
    samplers = [
        WeightedSampler(split, weights, **LIMITS, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    epochs = [sampler.epoch(index) for sampler in samplers for index in (0, 1)]
    assert {len(epoch) for epoch in epochs} == {len(samplers[0])}
    batches = [batch for epoch in epochs for batch in epoch if len(batch)]
    clips = np.concatenate(batches)
    seconds = np.bincount(split.get_set_indices(clips), split.seconds[clips]) / 2
    assert seconds == pytest.approx(
        np.divide(weights, sum(weights)) * split.seconds.sum(), rel=0.01
    )
    padded_seconds = [len(batch) * split.seconds[batch].max() for batch in batches]
    assert max(padded_seconds) <= 60 and split.seconds[clips].sum() > 0.9 * sum(padded_seconds)
    assert max(len(batch) * split.cells[batch].max() for batch in batches) <= 100_000
    longest = max(split.seconds[batch].sum() for batch in samplers[0].list_longest_batches())
    assert max(split.seconds[batch].sum() for batch in batches) <= longest + 1e-9


def test_clips_of_a_set_are_drawn_equally_often():
    split = create_split(1000, 100)
    sampler = WeightedSampler(split, [1, 4], **LIMITS, seed=3)  # 0.21 and 15.3 passes per epoch
    counts = np.bincount(np.concatenate([b for index in range(5) for b in sampler.epoch(index)]))
    assert set(counts[:1000]) == {1, 2} and np.ptp(counts[1000:]) <= 1


def test_weighted_stream_depends_only_on_seed_and_position():
    def list_batches(seed, position):
        sampler = WeightedSampler(create_split(50, 10), [1, 1], **LIMITS, seed=seed)
        return list(islice(sampler.stream(position), 60 - position))

    assert list_batches(1, 0)[23:] == list_batches(1, 23)
    assert list_batches(1, 0) != list_batches(2, 0)


def test_summary_gives_hours_and_sampled_fractions():
    split = create_split(3, 1)
    split.seconds[:] = 3600
    assert list(describe_sets(split, None)) == [
        "a: 3 utterances, 3.00 hours, 75.0% of the sampled audio",
        "b: 1 utterances, 1.00 hours, 25.0% of the sampled audio",
    ]
    assert list(describe_sets(split, [1, 1]))[1].endswith(
        "1.00 hours, 50.0% of the sampled audio (2.00 passes per epoch)"
    )
    with pytest.raises(RecipeError, match="b has weight 1, but no usable clip"):
        WeightedSampler(split.select("train", split.rows < 3), [1, 1], **LIMITS)


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")], [1, float("inf")]])
def test_invalid_weights_are_rejected(tmp_path, weights):
    with pytest.raises(RecipeError, match=r"data\.weights must"):
        compose_config(tmp_path, train=["a", "b"], weights=weights)
