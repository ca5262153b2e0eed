"""The entry point of all three losses into autograd.

An ordinary eager call is one autograd node that runs `losses.operators`' functions directly, since
operator dispatch takes longer than a small loss. A small CTC call on the CPU bypasses those too.
Tracing, transforms and second derivatives run the functions through `losses.derivatives`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, from_numpy, is_grad_enabled, nn
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from losses import derivatives, operators
from losses.arguments import Integers
from losses.derivatives import is_legacy_batched
from losses.kernels.cpu import small_ctc
from losses.operators import run_with_scorer
from losses.registry import exclude_from_compiler
from losses.targets import build_metadata
from losses.types import LatticeMetadata, Options

PLAIN_TENSOR_TYPES = Tensor, nn.Parameter


def _needs_operators(tensor: Tensor) -> bool:
    """Return whether a transform, a mode or a subclass intercepts the operations on `tensor`."""
    return (
        type(tensor) not in PLAIN_TENSOR_TYPES
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack() > 0
    )


def _needs_gradient_operator(grad_output: Tensor) -> bool:
    return is_grad_enabled() or _needs_operators(grad_output) or is_legacy_batched(grad_output)


class EagerLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, metadata: LatticeMetadata, options: Options, *inputs: Tensor) -> Tensor:
        loss, saved_tensors = run_with_scorer(
            operators.compute_loss, inputs, metadata, options, True
        )
        ctx.arguments = metadata, options
        ctx.save_for_backward(*inputs, *saved_tensors)
        return loss

    @staticmethod
    @exclude_from_compiler
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        (metadata, options), tensors = ctx.arguments, ctx.saved_tensors
        needs_input_grad = ctx.needs_input_grad[2:]
        inputs, saved_tensors = tensors[: len(needs_input_grad)], tensors[len(needs_input_grad) :]
        gradients: Sequence[Tensor]
        if _needs_gradient_operator(grad_output):
            saved_tensors = from_numpy(metadata.array), *saved_tensors
            gradients = derivatives.Gradient.apply_grouped(
                options, list(needs_input_grad), inputs, saved_tensors, [grad_output]
            )
        else:
            arguments = saved_tensors, grad_output, needs_input_grad
            gradients = run_with_scorer(
                operators.compute_gradients, inputs, metadata, options, *arguments
            )
        if len(gradients) < len(inputs):
            gradients = derivatives.expand_by_mask(needs_input_grad, gradients)
        return None, None, *gradients


class SmallCtcLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, options: Options, arrays: Any) -> Tensor:
        tables, loss, occupancy, log_normalizers = arrays
        ctx.arguments = tables, options
        if options.normalize:
            ctx.save_for_backward(log_probs, from_numpy(occupancy), from_numpy(log_normalizers[0]))
        else:
            ctx.save_for_backward(log_probs, from_numpy(occupancy))
        return from_numpy(loss)

    @staticmethod
    @exclude_from_compiler
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        (tables, options), (log_probs, *saved_tensors) = ctx.arguments, ctx.saved_tensors
        gradient = None
        if not _needs_gradient_operator(grad_output):
            gradient = small_ctc.compute_gradient(log_probs, tables, grad_output, *saved_tensors)
        if gradient is None:
            (gradient,) = derivatives.Gradient.apply_grouped(
                options, [True], [log_probs], [from_numpy(tables), *saved_tensors], [grad_output]
            )
        return gradient, None, None


def compute_lattice_loss(inputs: list[Tensor], labels: list[Integers], options: Options) -> Tensor:
    """Return the loss. `losses.targets` describes `labels`."""
    x, is_traced_by_compiler = inputs[0], is_compiling()
    # A meta tensor and a lazy zero tensor have no address.
    if not (is_traced_by_compiler or _needs_operators(x) or _is_tracing()) and x.data_ptr():
        needs_grad = is_grad_enabled() and _any_requires_grad(*inputs)
        is_cpu_ctc = x.is_cpu and options.lattice == "ctc"
        if is_cpu_ctc and (arrays := small_ctc.compute_loss(x, labels, options, needs_grad)):
            return SmallCtcLoss.apply(x, options, arrays) if needs_grad else from_numpy(arrays[1])
        metadata = build_metadata(inputs, labels, options)
        if needs_grad:
            return EagerLoss.apply(metadata, options, *inputs)
        return run_with_scorer(operators.compute_loss, inputs, metadata, options, False)[0]
    tensors = [x if isinstance(x, Tensor) else torch.tensor(x, device="cpu") for x in labels]
    save_for_backward = is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if not is_traced_by_compiler:
        # In each of these cases, `requires_grad` does not show whether a derivative is needed.
        transform = torch._C._functorch.peek_interpreter_stack()
        if transform is not None and transform.key().name != "Functionalize":
            return derivatives.Loss.apply_grouped(options, True, inputs, tensors)[0]
        save_for_backward |= forward_ad._current_level >= 0 or _is_tracing()
    return operators.loss_operator(inputs, tensors, save_for_backward, *options)[0]
