"""Count the arithmetic and memory traffic of a loss and its gradient, and their lower bounds.

The counts assume that a kernel transfers each value that it uses once, with no cache hits.
"""

from unittest.mock import patch

import torch

from benchmarks.losses import Row, make_loss, run_step
from benchmarks.workloads import Workload
from losses.joint_types import OCCUPANCY_PRUNE_THRESHOLD
from losses.kernels import cpu

# Per cell: the scores, alpha, beta and the occupancy, each written and read back.
LATTICE_BYTES = {"ctc": 72, "rnnt": 128, "joint": 128}
LATTICE_FLOPS = 30  # per cell, counting an exp or a log as one operation
SOFTMAX_FLOPS = 4  # per logit and pass


def measure_occupied_fraction(workload: Workload) -> float:
    """Return the fraction of cells that the gradient recomputes, measured on two utterances."""
    inputs, batch = workload.reduce_batch().make_inputs("cpu")
    # The CPU computes half inputs in float32, but the count is for a GPU.
    threshold = {torch.float32: OCCUPANCY_PRUNE_THRESHOLD[workload.dtype]}
    with patch.dict(OCCUPANCY_PRUNE_THRESHOLD, threshold):
        with patch.object(cpu, "split_cells", wraps=cpu.split_cells) as split_cells:
            run_step(make_loss(workload, batch), inputs)
        valid_count, occupied_count = (
            sum(map(len, cpu.split_cells(*call.args))) for call in split_cells.call_args_list
        )
    return occupied_count / valid_count


def count_work(workload: Workload) -> Row:
    inputs, (_, frame_counts, token_counts) = workload.make_inputs("cpu")
    cell_count = int(frame_counts.long() @ (token_counts.long() + 1))
    element_size = workload.dtype.itemsize
    class_count = workload.class_count
    hidden_size = workload.hidden_size
    gradient_bytes = sum(x.nbytes for x in inputs)
    if workload.loss == "ctc":  # only the blank's and the labels' scores are read
        read_bytes = element_size * int(
            frame_counts.long() @ (token_counts.long() + 1).clamp(max=class_count)
        )
        flops = min_flops = float(LATTICE_FLOPS * cell_count)
        extra_bytes = 0.0
    elif workload.loss == "rnnt":  # the backward pass reads the logits again
        read_bytes = element_size * class_count * cell_count
        min_flops = cell_count * (LATTICE_FLOPS + SOFTMAX_FLOPS * class_count)
        flops, extra_bytes = min_flops + cell_count * SOFTMAX_FLOPS * class_count, read_bytes
    else:  # one matrix product per cell, and three more per occupied cell
        read_bytes, occupied_fraction = gradient_bytes, measure_occupied_fraction(workload)
        min_flops = 2 * hidden_size * class_count * cell_count
        flops = min_flops * (1 + 3 * occupied_fraction)
        extra_bytes = (
            element_size
            * cell_count
            * (2 * hidden_size + occupied_fraction * (5 * hidden_size + 3 * class_count))
        )
    total_bytes = (
        read_bytes + gradient_bytes + extra_bytes + LATTICE_BYTES[workload.loss] * cell_count
    )
    return {
        "GFLOP": flops / 1e9,
        "Min GFLOP": min_flops / 1e9,
        "MB": total_bytes / 1e6,
        "Min MB": (read_bytes + gradient_bytes) / 1e6,
    }
