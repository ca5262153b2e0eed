"""Autograd functions around the operators, for second derivatives, forward mode and `vmap`.

The derivatives of each function apply the others. `torch.autograd.Function` tracks only tensors
passed as separate arguments, so each takes its tensor lists flattened, preceded by a `CallSpec`
that splits them again.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from losses import operators
from losses.registry import LIBRARY
from losses.types import Options

Tensors = Sequence[Tensor]
# Whether a tensor is batched by `is_grads_batched` or `vectorize`, which predate `torch.func.vmap`.
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor


@dataclass
class CallSpec:
    """The non-tensor arguments of a call, and the lengths of its flattened tensor lists."""

    options: Options
    group_lengths: list[int]
    # One flag for each input. For `Loss`, a single flag: whether to save tensors for backward.
    needs_input_grad: Any

    def split(self, flat_tensors: Iterable[Any]) -> list[list[Any]]:
        items = iter(flat_tensors)
        return [list(islice(items, length)) for length in self.group_lengths]


class _LatticeFunction(torch.autograd.Function):
    @classmethod
    def apply_grouped(
        cls, options: Sequence[Any], needs_input_grad: Any, *groups: Tensors
    ) -> tuple[Tensor, ...]:
        """Flatten the tensor lists `groups` and apply the function."""
        spec = CallSpec(Options(*options), [len(group) for group in groups], needs_input_grad)
        return cls._apply_to_legacy_batch(spec, [tensor for group in groups for tensor in group])

    @classmethod
    def _apply_to_legacy_batch(cls, spec: CallSpec, tensors: Tensors, level: int = 1) -> Any:
        """Apply the function to `tensors`, which may be batched at `level` or above."""
        if not any(map(is_legacy_batched, tensors)):
            return cls.apply(spec, *tensors)
        # A tensor that is not batched at `level` gets a batch size of 0.
        batches = [torch._remove_batch_dim(x, level, 0, 0) for x in tensors]
        slices = (
            [batch[index] if len(batch) else x for x, batch in zip(tensors, batches, strict=True)]
            for index in range(max(map(len, batches)))
        )
        results = [cls._apply_to_legacy_batch(spec, x, level + 1) for x in slices]
        if not results:
            return cls._apply_to_legacy_batch(spec, tensors, level + 1)
        return tuple(torch._add_batch_dim(x, 0, level) for x in _stack_outputs(results))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.spec = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @classmethod
    def vmap(cls, info: Any, in_dims: Any, spec: CallSpec, *flat_tensors: Tensor) -> Any:
        """Apply the function to each slice, as torch does for its own CTC loss."""
        slices = (
            [x] * info.batch_size if dimension is None else x.unbind(dimension)
            for x, dimension in zip(flat_tensors, in_dims[1:], strict=True)
        )
        results = [cls.apply(spec, *tensors) for tensors in zip(*slices, strict=True)]
        return _stack_outputs(results), (0,) * len(results[0])

    @staticmethod
    def jvp(ctx: Any, *flat_tangents: Any) -> Any:
        raise NotImplementedError(
            "the CTC and RNN-T losses do not support forward mode over forward mode: "
            "use torch.func.hessian, or jacfwd over jacrev"
        )


def _stack_outputs(results: Sequence[Tensors]) -> tuple[Tensor, ...]:
    return tuple(torch.stack(values) for values in zip(*results, strict=True))


def _call_below_autograd(operator: Any, spec: CallSpec, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments, spec.needs_input_grad, *spec.options)


def expand_by_mask(mask: Iterable[bool], values: Iterable[Any]) -> list[Any]:
    """Return a list with `values` at the indices where `mask` is true, and None elsewhere."""
    items = iter(values)
    return [next(items) if is_set else None for is_set in mask]


def _materialize(inputs: Tensors, tangents: Iterable[Tensor | None]) -> list[Tensor]:
    """Return `tangents`, with zeros in the shape of the input for each None."""
    pairs = zip(inputs, tangents, strict=True)
    return [torch.zeros_like(x) if tangent is None else tangent for x, tangent in pairs]


def _add_pairwise(first: Tensors, second: Tensors) -> list[Tensor]:
    return [a + b for a, b in zip(first, second, strict=True)]


def _check_gradient_is_exact(options: Options) -> None:
    if options.clamp > 0 or options.fastemit_lambda:
        raise NotImplementedError(
            "the RNN-T loss has no second derivative and no forward-mode derivative with "
            f"clamp={options.clamp} and fastemit_lambda={options.fastemit_lambda}: a positive "
            "value of either gives a gradient that is not the derivative of any loss"
        )


class Loss(_LatticeFunction):
    """Maps (inputs, labels) to the loss and the saved tensors."""

    @staticmethod
    def forward(spec: CallSpec, *flat_tensors: Tensor) -> tuple[Tensor, ...]:
        loss, saved_tensors = _call_below_autograd(
            operators.loss_operator, spec, *spec.split(flat_tensors)
        )
        return loss, *saved_tensors

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        (spec, *flat_tensors), (loss, *saved_tensors) = inputs, output
        ctx.mark_non_differentiable(*saved_tensors)
        ctx.loss_shape = loss.shape
        loss_inputs, _ = spec.split(flat_tensors)
        saved_spec = CallSpec(spec.options, [len(loss_inputs), len(saved_tensors)], None)
        _LatticeFunction.setup_context(ctx, (saved_spec, *loss_inputs, *saved_tensors), output)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *_: Any) -> Any:
        inputs, saved_tensors = ctx.spec.split(ctx.saved_tensors)
        if grad_output is None:
            grad_output = saved_tensors[1].new_zeros(ctx.loss_shape)
        needs_input_grad = list(ctx.needs_input_grad[1 : 1 + len(inputs)])
        gradients = Gradient.apply_grouped(
            ctx.spec.options, needs_input_grad, inputs, saved_tensors, [grad_output]
        )
        label_count = len(ctx.needs_input_grad) - len(inputs) - 1
        return None, *expand_by_mask(needs_input_grad, gradients), *[None] * label_count

    @staticmethod
    def jvp(ctx: Any, *flat_tangents: Any) -> Any:
        _check_gradient_is_exact(ctx.spec.options)
        inputs, saved_tensors = ctx.spec.split(ctx.saved_tensors)
        tangents = _materialize(inputs, flat_tangents[1 : 1 + len(inputs)])
        (loss_tangent,) = LossTangent.apply_grouped(
            ctx.spec.options, [False] * len(inputs), inputs, saved_tensors, tangents
        )
        return loss_tangent, *[None] * len(saved_tensors)


class LossTangent(_LatticeFunction):
    """Maps (inputs, saved tensors, tangents) to the loss's directional derivative."""

    @staticmethod
    def forward(spec: CallSpec, *flat_tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, saved_tensors, tangents = spec.split(flat_tensors)
        unused_grad_output = inputs[0].new_empty(0)
        return _call_below_autograd(
            operators.hvp_operator, spec, inputs, saved_tensors, unused_grad_output, tangents
        )[:1]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> Any:
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        inputs, saved_tensors, tangents = ctx.spec.split(ctx.saved_tensors)
        needs_input_grad, _, needs_tangent_grad = ctx.spec.split(ctx.needs_input_grad[1:])
        arguments = inputs, saved_tensors, [grad_output]
        hvps: Tensors = []
        gradients: Tensors = []
        if any(needs_input_grad):
            hvps = _apply_hvp(ctx.spec.options, needs_input_grad, *arguments, tangents)[1:]
        if any(needs_tangent_grad):
            gradients = Gradient.apply_grouped(ctx.spec.options, needs_tangent_grad, *arguments)
        return (
            None,
            *expand_by_mask(needs_input_grad, hvps),
            *[None] * len(saved_tensors),
            *expand_by_mask(needs_tangent_grad, gradients),
        )


class Gradient(_LatticeFunction):
    """Maps (inputs, saved tensors, [grad_output]) to the gradients that are needed."""

    @staticmethod
    def forward(spec: CallSpec, *flat_tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, saved_tensors, (grad_output,) = spec.split(flat_tensors)
        return tuple(
            _call_below_autograd(
                operators.gradient_operator, spec, inputs, saved_tensors, grad_output
            )
        )

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> Any:
        _check_gradient_is_exact(ctx.spec.options)
        inputs, saved_tensors, grad_output = ctx.spec.split(ctx.saved_tensors)
        needs_input_grad = list(ctx.needs_input_grad[1 : 1 + len(inputs)])
        tangents = _materialize(inputs, expand_by_mask(ctx.spec.needs_input_grad, grad_outputs))
        loss_tangent, *hvps = _apply_hvp(
            ctx.spec.options, needs_input_grad, inputs, saved_tensors, grad_output, tangents
        )
        hvps = expand_by_mask(needs_input_grad, hvps)
        return None, *hvps, *[None] * len(saved_tensors), loss_tangent

    @staticmethod
    def jvp(ctx: Any, *flat_tangents: Any) -> Any:
        _check_gradient_is_exact(ctx.spec.options)
        inputs, saved_tensors, grad_output = ctx.spec.split(ctx.saved_tensors)
        tangents, _, (grad_output_tangent,) = ctx.spec.split(flat_tangents[1:])
        arguments = ctx.spec.options, ctx.spec.needs_input_grad, inputs, saved_tensors
        results = _apply_hvp(*arguments, grad_output, _materialize(inputs, tangents))[1:]
        if grad_output_tangent is not None:
            results = _add_pairwise(
                results, Gradient.apply_grouped(*arguments, [grad_output_tangent])
            )
        return tuple(results)


class HessianVectorProduct(_LatticeFunction):
    """Maps (inputs, saved tensors, [grad_output], tangents) to the loss's tangent and the HVPs.

    It is differentiable only with respect to the tangents, which `functional.hvp` requires.
    """

    @staticmethod
    def forward(spec: CallSpec, *flat_tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, saved_tensors, (grad_output,), tangents = spec.split(flat_tensors)
        loss_tangent, hvps = _call_below_autograd(
            operators.hvp_operator, spec, inputs, saved_tensors, grad_output, tangents
        )
        return loss_tangent, *hvps

    @staticmethod
    def backward(ctx: Any, grad_loss_tangent: Tensor | None, *grad_outputs: Tensor | None) -> Any:
        inputs, saved_tensors, grad_output, _ = ctx.spec.split(ctx.saved_tensors)
        arguments = ctx.spec.options, [True] * len(inputs), inputs, saved_tensors
        tangents = _materialize(inputs, expand_by_mask(ctx.spec.needs_input_grad, grad_outputs))
        results = _apply_hvp(*arguments, grad_output, tangents)[1:]
        if grad_loss_tangent is not None:
            results = _add_pairwise(
                results, Gradient.apply_grouped(*arguments, [grad_loss_tangent])
            )
        return *[None] * (len(ctx.needs_input_grad) - len(inputs)), *results


class NoThirdDerivative(torch.autograd.Function):
    """The identity, with derivatives that raise. Only a third derivative reaches them."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise NotImplementedError("the CTC and RNN-T losses have no third derivative")

    jvp = backward


def _apply_hvp(options: Sequence[Any], needs_input_grad: list[bool], *groups: Tensors) -> Tensors:
    """Apply `HessianVectorProduct`, so that differentiating it in the loss's inputs raises."""
    inputs, saved_tensors, grad_output, tangents = groups
    inputs, grad_output = ([NoThirdDerivative.apply(x) for x in xs] for xs in (inputs, grad_output))
    return HessianVectorProduct.apply_grouped(
        options, needs_input_grad, inputs, saved_tensors, grad_output, tangents
    )


def _dispatch_loss(inputs: Tensors, labels: Tensors, save_for_backward: bool, *options: Any) -> Any:
    loss, *saved_tensors = Loss.apply_grouped(options, save_for_backward, inputs, labels)
    return loss, saved_tensors


def _dispatch_gradients(*arguments: Any) -> Any:
    inputs, saved_tensors, grad_output, needs_input_grad, *options = arguments
    return list(
        Gradient.apply_grouped(options, needs_input_grad, inputs, saved_tensors, [grad_output])
    )


def _dispatch_hvp(*arguments: Any) -> Any:
    inputs, saved_tensors, grad_output, tangents, needs_input_grad, *options = arguments
    loss_tangent, *hvps = _apply_hvp(
        options, needs_input_grad, inputs, saved_tensors, [grad_output], tangents
    )
    return loss_tangent, hvps


# Make the operators differentiable when they are called directly, as under torch.compile.
LIBRARY.impl("compute_loss", _dispatch_loss, "Autograd")
LIBRARY.impl("compute_gradients", _dispatch_gradients, "Autograd")
LIBRARY.impl("compute_hvp", _dispatch_hvp, "Autograd")
