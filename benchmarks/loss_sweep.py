"""Time the losses against torch's and torchaudio's on random shapes near a few reference shapes.

Run `python -m benchmarks.loss_sweep`. The first row of each group is its reference shape. The
others vary each size by up to a third, and vary the reduction and the form of the arguments.
"""

import argparse
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor

import losses
from benchmarks.losses import Loss, Row, describe_workload, run_step
from benchmarks.measure import describe_hardware, measure_median_seconds, print_table
from benchmarks.workloads import Workload

REFERENCE_WORKLOADS = [
    Workload("ctc", "tiny", 2, 32, (40, 50), (5, 10)),
    Workload("ctc", "small", 12, 41, (72, 90), (9, 17)),
    Workload("ctc", "subwords", 32, 500, (240, 440), (50, 100)),
    Workload("rnnt", "tiny", 2, 32, (20, 25), (3, 6)),
]
MAX_SIZE_FACTOR = 4 / 3


def vary_workload(workload: Workload, rng: random.Random) -> Workload:
    def scale(*sizes: int) -> Any:
        factor = MAX_SIZE_FACTOR ** rng.uniform(-1, 1)
        return tuple(round(size * factor) for size in sizes)

    assert workload.frame_range is not None
    return replace(
        workload,
        batch_size=scale(workload.batch_size)[0],
        class_count=scale(workload.class_count)[0],
        frame_range=scale(*workload.frame_range),
        token_range=scale(*workload.token_range),
    )


def make_losses(
    loss: str, batch: list[Tensor], reduction: str, form: str, is_fused: bool
) -> tuple[Loss, Loss]:
    """Return this package's loss and the baseline, as functions of the scores."""
    arguments: list[Any] = [x.long() for x in batch] if form == "int64" else list(batch)
    if form == "lists":
        arguments[1:] = (x.tolist() for x in batch[1:])
    options: dict[str, Any] = {"blank": 0, "reduction": reduction}

    def call(function: Loss, labels: list[Any], scores: Tensor, **more_options: Any) -> Tensor:
        value = function(scores, *labels, **options, **more_options)
        return value.sum() if reduction == "none" else value

    if loss == "rnnt":  # torchaudio takes only int32 tensors
        return (
            partial(call, losses.rnnt_loss, arguments, fused_log_softmax=is_fused),
            partial(call, torchaudio.functional.rnnt_loss, batch, fused_log_softmax=is_fused),
        )
    return (
        partial(call, losses.ctc_loss, arguments, fused_log_softmax=is_fused),
        lambda scores: call(F.ctc_loss, arguments, scores.log_softmax(2) if is_fused else scores),
    )


def benchmark_variants(seed: int, variant_count: int, min_seconds: float) -> Iterator[Row]:
    rng = random.Random(seed)
    for reference in REFERENCE_WORKLOADS:
        for index in range(1 + variant_count):
            workload, reduction, form, is_fused = reference, "sum", "int32", reference.loss != "ctc"
            if index:
                workload = vary_workload(reference, rng)
                reduction = rng.choice(["sum", "mean", "none"])
                form, is_fused = rng.choice(["int32", "int64", "lists"]), rng.random() < 0.5
            inputs, batch = workload.make_inputs("cpu")
            functions = make_losses(workload.loss, batch, reduction, form, is_fused)
            calls = [partial(run_step, function, inputs) for function in functions]
            torch.testing.assert_close(*(call()[0] for call in calls), rtol=1e-4, atol=0)
            seconds, baseline_seconds = measure_median_seconds(calls, "cpu", min_seconds)
            yield describe_workload(workload, batch) | {
                "Call": f"{reduction}, {form}" + ", fused" * is_fused,
                "ms": 1000 * seconds,
                "Baseline ms": 1000 * baseline_seconds,
                "Speed-up": baseline_seconds / seconds,
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--variants", type=int, default=8, help="shapes near each reference shape")
    parser.add_argument("--seconds", type=float, default=0.6, help="timing of each call")
    options = parser.parse_args()
    print(f"{describe_hardware('cpu')}; torch {torch.__version__}")
    print_table(benchmark_variants(options.seed, options.variants, options.seconds))
