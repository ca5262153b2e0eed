"""Connectionist temporal classification (Graves et al., 2006)."""

from torch import Tensor, nn

from losses.alignment import Alignment, find_best_paths
from losses.arguments import Integers, check_float_tensor, check_reduction
from losses.autograd import compute_lattice_loss
from losses.types import Options


def _prepare_inputs(log_probs: Tensor) -> list[Tensor]:
    log_probs = log_probs[:, None] if log_probs.ndim == 2 else log_probs
    check_float_tensor("log_probs", log_probs, "T", "B", "V")
    return [log_probs]


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Integers,
    target_lengths: Integers,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    fused_log_softmax: bool = False,
) -> Tensor:
    """Return the negative log of the total probability of all paths that collapse to the target.

    A drop-in replacement for `torch.nn.functional.ctc_loss`. The gradient is the true derivative
    with respect to `log_probs`, and is itself differentiable. Padding is ignored.

    Args:
        log_probs: (T, B, V), or (T, V) for one utterance. They need not be normalised.
        targets: (B, U) padded, or all targets concatenated.
        reduction: "none", "sum", or "mean": the batch mean of loss / max(target length, 1).
        zero_infinity: return 0 instead of inf for a target that has no valid alignment.
        fused_log_softmax: treat `log_probs` as logits, and normalise them in the kernel.
    """
    options = Options(
        "ctc", bool(fused_log_softmax), blank, check_reduction(reduction), bool(zero_infinity)
    )
    labels = [targets, input_lengths, target_lengths]
    loss = compute_lattice_loss(_prepare_inputs(log_probs), labels, options)
    return loss[0] if reduction == "none" and log_probs.ndim == 2 else loss


def ctc_align(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Integers,
    target_lengths: Integers,
    blank: int = 0,
    *,
    fused_log_softmax: bool = False,
) -> Alignment:
    """Return each target's best path. The arguments are those of `ctc_loss`."""
    labels = [targets, input_lengths, target_lengths]
    options = Options("ctc", bool(fused_log_softmax), blank)
    alignment = find_best_paths(_prepare_inputs(log_probs), labels, options)
    return Alignment(*(field[0] for field in alignment)) if log_probs.ndim == 2 else alignment


class CTCLoss(nn.Module):
    """`ctc_loss` as a module. Replaces `torch.nn.CTCLoss`."""

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        fused_log_softmax: bool = False,
    ) -> None:
        super().__init__()
        self.blank, self.reduction = blank, reduction
        self.zero_infinity, self.fused_log_softmax = zero_infinity, fused_log_softmax

    def forward(
        self, log_probs: Tensor, targets: Tensor, input_lengths: Integers, target_lengths: Integers
    ) -> Tensor:
        batch = log_probs, targets, input_lengths, target_lengths
        options = self.blank, self.reduction, self.zero_infinity
        return ctc_loss(*batch, *options, fused_log_softmax=self.fused_log_softmax)
