"""The loss, its gradient and its Hessian-vector product (HVP), as functions and torch operators.

The loss is a weighted sum of each utterance's -log Z, over a lattice of arc scores. The gradient of
log Z with respect to those scores is the arc occupancy. A scorer maps `inputs` (logits, or the
joint's four tensors) to arc scores, and backpropagates arc weights to `inputs`.

The operators wrap the functions for tracing and transforms. Their first saved tensor is the
metadata's buffer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from losses import kernels
from losses.joint_scorer import JointScorer
from losses.reduction import compute_grad_log_z, reduce_log_z
from losses.registry import define_operator, exclude_from_compiler
from losses.scorers import LogitScorer
from losses.targets import build_metadata, get_lattice_shape, get_table_sizes, load_metadata
from losses.types import LatticeMetadata, Options, get_accumulation_dtype, get_table_offsets

Tensors = Sequence[Tensor]
_OPTIONS_SCHEMA = (
    "str lattice, bool normalize, SymInt blank, str reduction, bool zero_infinity, str activation, "
    "float dropout, float clamp, float fastemit_lambda"
)


def _get_scorer_class(inputs: Tensors) -> type[LogitScorer] | type[JointScorer]:
    return LogitScorer if len(inputs) == 1 else JointScorer


@exclude_from_compiler
def run_with_scorer(
    function: Callable[..., Any],
    inputs: Tensors,
    metadata: LatticeMetadata,
    options: Options,
    *arguments: Any,
) -> Any:
    """Return `function(scorer, *arguments)`, with the inputs' GPU current and autocast disabled."""
    first_input, scorer_class = inputs[0], _get_scorer_class(inputs)
    scorer = scorer_class(kernels.get_backend(first_input), inputs, metadata, options)
    if first_input.is_cpu and scorer_class is LogitScorer:  # neither setting affects this case
        return function(scorer, *arguments)
    with torch.cuda.device_of(first_input), torch._C._DisableAutocast():
        return function(scorer, *arguments)


def compute_loss(scorer: Any, save_for_backward: bool) -> tuple[Tensor, list[Tensor]]:
    """Return the loss and, if `save_for_backward`, the tensors that its derivatives need."""
    log_z, occupancy, saved_tensors = scorer.run_forward_backward(save_for_backward)
    if save_for_backward and scorer.options.fastemit_lambda:
        occupancy[..., 1] *= 1 + scorer.options.fastemit_lambda
    loss = reduce_log_z(log_z, scorer.metadata, scorer.options)
    return loss, [occupancy, *saved_tensors] if save_for_backward else []


def compute_gradients(
    scorer: Any, saved_tensors: Tensors, grad_output: Tensor, needs_input_grad: Sequence[bool]
) -> list[Tensor]:
    """Return the gradient of sum(grad_output * loss) for each input that needs one."""
    occupancy, *scorer_tensors = saved_tensors
    grad_log_z = compute_grad_log_z(grad_output, scorer.metadata)
    return scorer.compute_gradients(scorer_tensors, occupancy, grad_log_z, needs_input_grad)


def compute_hvp(
    scorer: Any,
    saved_tensors: Tensors,
    grad_output: Tensor,
    tangents: Tensors,
    needs_input_grad: list[bool],
) -> tuple[Tensor, list[Tensor]]:
    """Return the derivatives of the loss and of the gradients in the direction `tangents`."""
    occupancy, *scorer_tensors = saved_tensors
    log_z_tangent, occupancy_tangent, hessian_terms = scorer.compute_jvp(
        tangents, scorer_tensors, occupancy, any(needs_input_grad)
    )
    hvps = []
    if any(needs_input_grad):
        grad_log_z = compute_grad_log_z(grad_output, scorer.metadata)
        hvps = scorer.compute_hvp(
            scorer_tensors, occupancy_tangent, grad_log_z, needs_input_grad, tangents, hessian_terms
        )
    return reduce_log_z(log_z_tangent, scorer.metadata, scorer.options), hvps


def _run_loss_operator(
    inputs: Tensors, labels: Tensors, save_for_backward: bool, *option_values: Any
) -> tuple[Tensor, list[Tensor]]:
    options = Options(*option_values)
    metadata = build_metadata(inputs, labels, options)
    loss, saved_tensors = run_with_scorer(
        compute_loss, inputs, metadata, options, save_for_backward
    )
    return loss, [torch.from_numpy(metadata.array), *saved_tensors] if save_for_backward else []


def _run_gradient_operator(
    inputs: Tensors,
    saved_tensors: Tensors,
    grad_output: Tensor,
    needs_input_grad: list[bool],
    *option_values: Any,
) -> list[Tensor]:
    metadata, options = load_metadata(saved_tensors[0], inputs[0]), Options(*option_values)
    arguments = saved_tensors[1:], grad_output, needs_input_grad
    return run_with_scorer(compute_gradients, inputs, metadata, options, *arguments)


def _run_hvp_operator(
    inputs: Tensors,
    saved_tensors: Tensors,
    grad_output: Tensor,
    tangents: Tensors,
    needs_input_grad: list[bool],
    *option_values: Any,
) -> tuple[Tensor, list[Tensor]]:
    metadata, options = load_metadata(saved_tensors[0], inputs[0]), Options(*option_values)
    arguments = saved_tensors[1:], grad_output, tangents, needs_input_grad
    return run_with_scorer(compute_hvp, inputs, metadata, options, *arguments)


def _create_fake_loss(inputs: Tensors, options: Options) -> Tensor:
    shape = get_lattice_shape(inputs)[:1] if options.reduction == "none" else ()
    return inputs[0].new_empty(shape, dtype=get_accumulation_dtype(inputs[0]))


def _run_fake_loss_operator(
    inputs: Tensors, labels: Tensors, save_for_backward: bool, *option_values: Any
) -> tuple[Tensor, list[Tensor]]:
    options, shape = Options(*option_values), get_lattice_shape(inputs)
    sizes = get_table_sizes(shape, labels[0].shape, options, torch.sym_min)
    loss, arc_shape = _create_fake_loss(inputs, options), (*shape[:3], sizes[2])
    saved_tensors = [
        torch.empty(get_table_offsets(sizes)[-1], dtype=torch.int64, device="cpu"),
        loss.new_empty(arc_shape),
        *_get_scorer_class(inputs).create_fake_saved_tensors(inputs[0], arc_shape, options),
    ]
    return loss, saved_tensors if save_for_backward else []


def _create_fake_gradients(inputs: Tensors, needs_input_grad: list[bool]) -> list[Tensor]:
    scorer = _get_scorer_class(inputs)
    return [
        torch.empty_like(scorer.ensure_layout(x))
        for x, is_needed in zip(inputs, needs_input_grad, strict=True)
        if is_needed
    ]


def _run_fake_gradient_operator(inputs: Tensors, *arguments: Any) -> list[Tensor]:
    _, _, needs_input_grad, *_ = arguments
    return _create_fake_gradients(inputs, needs_input_grad)


def _run_fake_hvp_operator(inputs: Tensors, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
    _, _, _, needs_input_grad, *option_values = arguments
    loss_tangent = _create_fake_loss(inputs, Options(*option_values))
    return loss_tangent, _create_fake_gradients(inputs, needs_input_grad)


loss_operator = define_operator(
    _run_loss_operator,
    "compute_loss(Tensor[] inputs, Tensor[] labels, bool save_for_backward, "
    f"{_OPTIONS_SCHEMA}) -> (Tensor, Tensor[])",
    _run_fake_loss_operator,
)
gradient_operator = define_operator(
    _run_gradient_operator,
    "compute_gradients(Tensor[] inputs, Tensor[] saved_tensors, Tensor grad_output, "
    f"bool[] needs_input_grad, {_OPTIONS_SCHEMA}) -> Tensor[]",
    _run_fake_gradient_operator,
)
hvp_operator = define_operator(
    _run_hvp_operator,
    "compute_hvp(Tensor[] inputs, Tensor[] saved_tensors, Tensor grad_output, Tensor[] tangents, "
    f"bool[] needs_input_grad, {_OPTIONS_SCHEMA}) -> (Tensor, Tensor[])",
    _run_fake_hvp_operator,
)
