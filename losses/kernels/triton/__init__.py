"""The Triton implementation of `losses.kernels.backend.Backend`."""

from losses.kernels.triton.joint import (
    SUPPORTS_HALF_MATMUL,
    accumulate_input_grads,
    accumulate_weight_grad,
    compute_hidden,
    get_split_counts,
    project_and_gather,
    project_and_scatter,
    split_cells,
)
from losses.kernels.triton.launch import (
    gather_arc_scores,
    run_ctc_forward_backward,
    run_rnnt_forward_backward,
    scatter_arc_gradients,
)

__all__ = [
    "SUPPORTS_HALF_MATMUL",
    "accumulate_input_grads",
    "accumulate_weight_grad",
    "compute_hidden",
    "gather_arc_scores",
    "get_split_counts",
    "project_and_gather",
    "project_and_scatter",
    "run_ctc_forward_backward",
    "run_rnnt_forward_backward",
    "scatter_arc_gradients",
    "split_cells",
]
