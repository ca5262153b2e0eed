"""Input shapes of the loss benchmarks."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

LIBRISPEECH_SHAPES = Path(__file__).parents[2] / "shared/data/librispeech_shapes/shapes.tsv"
Range = tuple[int, int]


def draw_librispeech_shapes(rng: np.random.Generator, batch_size: int) -> np.ndarray:
    """Return (frames, tokens) rows: 40 ms frames and 500 subwords, as in train-clean-100."""
    if LIBRISPEECH_SHAPES.exists():
        return rng.choice(np.loadtxt(LIBRISPEECH_SHAPES, int, skiprows=1), batch_size)
    frame_counts = 440 - rng.exponential(120, batch_size).clip(max=400)
    token_counts = frame_counts * rng.normal(0.22, 0.03, batch_size)
    return np.stack([frame_counts, token_counts], 1).astype(int)


def adjust_lengths(
    rng: np.random.Generator, lengths: np.ndarray, ranges: tuple[Range, Range], cell_count: int
) -> None:
    """Change the (frames, tokens) rows of `lengths`, within `ranges`, to `cell_count` cells."""
    lengths[0], lengths[1] = np.transpose(ranges)  # these two rows keep the ranges' ends
    while excess := int(lengths[:, 0] @ (lengths[:, 1] + 1)) - cell_count:
        row, column = rng.integers(2, len(lengths)), rng.integers(2)
        lengths[row, column] = np.clip(lengths[row, column] - np.sign(excess), *ranges[column])


@dataclass(frozen=True)
class Workload:
    loss: str  # ctc, rnnt or joint
    name: str
    batch_size: int
    class_count: int
    frame_range: Range | None = None  # None: LibriSpeech's lengths
    token_range: Range = (0, 0)
    hidden_size: int = 0
    dtype: torch.dtype = torch.float32
    dropout: float = 0.0
    # Other implementations' published (ms, peak GiB) on one H100, by name.
    published_results: dict[str, tuple[float, float]] = field(default_factory=dict)
    cell_count: int | None = None  # the exact number of valid cells

    def reduce_batch(self) -> "Workload":
        """Return a version with two utterances."""
        return replace(self, batch_size=2, cell_count=None)

    def shrink(self) -> "Workload":
        """Return a tiny version for smoke tests, to which no published result applies."""
        return replace(
            self.reduce_batch(),
            class_count=20,
            frame_range=(8, 12),
            token_range=(1, 3),
            hidden_size=16,
            published_results={},
        )

    def make_inputs(self, device: str) -> tuple[list[Tensor], list[Tensor]]:
        """Return the inputs, and (targets, frame counts, token counts) as int32 on the CPU.

        The blank is class 0.
        """
        rng = np.random.default_rng(0)
        torch.manual_seed(0)
        if self.frame_range is None:
            frame_counts, token_counts = draw_librispeech_shapes(rng, self.batch_size).T
        else:
            frame_counts, token_counts = (
                rng.integers(a, b + 1, self.batch_size)
                for a, b in (self.frame_range, self.token_range)
            )
            if self.cell_count:
                lengths = np.stack([frame_counts, token_counts], 1)
                adjust_lengths(rng, lengths, (self.frame_range, self.token_range), self.cell_count)
                frame_counts, token_counts = lengths.T
        b = self.batch_size
        t = int(frame_counts.max())
        u = int(token_counts.max())
        v = self.class_count
        h = self.hidden_size
        with torch.device(device):
            if self.loss == "ctc":
                inputs = [torch.randn(t, b, v).log_softmax(2)]
            elif self.loss == "rnnt":
                inputs = [torch.randn(b, t, u + 1, v)]
            else:
                inputs = [torch.randn(b, t, h), torch.randn(b, u + 1, h)]
                inputs += torch.nn.Linear(h, v).parameters()
        integers = rng.integers(1, v, (b, u)), frame_counts, token_counts
        return (
            [x.detach().to(self.dtype).requires_grad_() for x in inputs],
            [torch.tensor(x, dtype=torch.int32) for x in integers],
        )


CTC = [
    Workload("ctc", "characters", 32, 32, (300, 440), (130, 240)),
    Workload("ctc", "LibriSpeech", 32, 32),
    Workload("ctc", "LibriSpeech", 32, 500),
    Workload("ctc", "long", 4, 32, (3000, 4000), (1100, 1600)),
    Workload("ctc", "short", 16, 32, (80, 110), (15, 30)),
    Workload("ctc", "large vocabulary", 32, 5000),
    Workload("ctc", "tiny", 2, 32, (40, 50), (5, 10)),
]
RNNT = [
    Workload("rnnt", "LibriSpeech", 8, 500),
    Workload("rnnt", "characters", 8, 32, (300, 440), (130, 240)),
    Workload("rnnt", "tiny", 2, 32, (40, 50), (5, 10)),
]
JOINT = [
    Workload("joint", "LibriSpeech", 8, 500, hidden_size=512),
    Workload("joint", "short", 16, 128, (60, 100), (5, 20), hidden_size=96),
]
# The shapes and results of a published comparison: github.com/MahmoudAshraf97/flash-rnnt-paper,
# results/h100-20261013/comparison.csv. They are too large for the dense baseline.
PUBLISHED_IMPLEMENTATIONS = ("Flash RNN-T", "Apex", "NeMo Numba")
PUBLISHED_JOINT = [
    Workload(
        "joint",
        name,
        128,
        1024,
        frame_range,
        token_range,
        640,
        torch.float16,
        0.1,
        dict(zip(PUBLISHED_IMPLEMENTATIONS, results, strict=True)),
        cell_count,
    )
    for name, frame_range, token_range, cell_count, results in [
        ("short", (47, 69), (29, 50), 282_687, [(5.0, 1.4), (4.8, 3.3), (13.4, 3.2)]),
        ("medium", (227, 244), (40, 96), 2_300_131, [(29.5, 5.5), (36.6, 26.0), (87.0, 21.0)]),
        (
            "long",
            (851, 885),
            (325, 458),
            41_122_726,
            [(488.0, 24.0), (658.0, 61.0), (1427.0, 23.0)],
        ),
    ]
]
