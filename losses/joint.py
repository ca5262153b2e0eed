"""The RNN-T loss fused with its joint network."""

import functools

import torch
from torch import Tensor

from losses.alignment import Alignment, find_best_paths
from losses.arguments import Integers, check_fastemit_lambda, check_float_tensor, check_reduction
from losses.autograd import compute_lattice_loss
from losses.types import Options


def _prepare_inputs(
    encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor | None, activation: str
) -> list[Tensor]:
    """Validate the joint's input tensors, and cast them to a common dtype."""
    if activation not in ("tanh", "relu"):
        raise ValueError(f"activation must be 'tanh' or 'relu', not {activation!r}")
    check_float_tensor("encoded", encoded, "B", "T", "H")
    check_float_tensor("predicted", predicted, "B", "U + 1", "H")
    check_float_tensor("weight", weight, "V", "H")
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    check_float_tensor("bias", bias, "V")
    batch_size, _, hidden_size = encoded.shape
    for name, tensor, shape in (
        ("predicted", predicted, (batch_size, predicted.shape[1], hidden_size)),
        ("weight", weight, (len(weight), hidden_size)),
        ("bias", bias, (len(weight),)),
    ):
        if tensor.shape != shape:
            raise ValueError(f"{name} must have the shape {shape}, not {tuple(tensor.shape)}")
        if tensor.device != encoded.device:
            raise ValueError(f"{name} is on {tensor.device}, but encoded is on {encoded.device}")
    tensors = [encoded, predicted, weight, bias]
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    if encoded.is_cuda and torch.is_autocast_enabled("cuda") and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cuda")
    return [x if x.dtype == dtype else x.to(dtype) for x in tensors]


def joint_rnnt_loss(
    encoded: Tensor,
    predicted: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    encoded_lengths: Integers,
    target_lengths: Integers,
    *,
    blank: int = -1,
    activation: str = "tanh",
    dropout: float = 0.0,
    reduction: str = "mean",
    fastemit_lambda: float = 0.0,
) -> Tensor:
    """`rnnt_loss` of `linear(dropout(act(encoded[:, :, None] + predicted[:, None])), ...)`.

    The hidden layer and the logits are computed in tiles and never fully materialised. Padding
    cells are skipped.

    Args:
        encoded: (B, T, H).
        predicted: (B, U + 1, H).
        weight: (V, H).
        bias: (V,) or None.
        activation: "tanh" or "relu".
        dropout: always applied, so pass 0 to evaluate. Its seed comes from torch's CPU generator.
    """
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, not {dropout}")
    inputs = _prepare_inputs(encoded, predicted, weight, bias, activation)
    labels = [targets, encoded_lengths, target_lengths]
    if dropout:
        labels.append(torch.randint(2**31 - 1, (), device="cpu"))
    options = Options(
        "rnnt",
        True,
        blank,
        check_reduction(reduction),
        activation=activation,
        dropout=float(dropout),
        fastemit_lambda=check_fastemit_lambda(fastemit_lambda),
    )
    return compute_lattice_loss(inputs, labels, options)


def joint_rnnt_align(
    encoded: Tensor,
    predicted: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    encoded_lengths: Integers,
    target_lengths: Integers,
    *,
    blank: int = -1,
    activation: str = "tanh",
) -> Alignment:
    """Return each target's best path. The arguments are those of `joint_rnnt_loss`."""
    inputs = _prepare_inputs(encoded, predicted, weight, bias, activation)
    options = Options("rnnt", True, blank, activation=activation)
    return find_best_paths(inputs, [targets, encoded_lengths, target_lengths], options)
