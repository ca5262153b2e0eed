"""The RNN transducer loss (Graves, 2012), on a tensor of logits."""

from torch import Tensor, nn

from losses.alignment import Alignment, find_best_paths
from losses.arguments import Integers, check_fastemit_lambda, check_float_tensor, check_reduction
from losses.autograd import compute_lattice_loss
from losses.types import Options

LOGIT_DIMENSIONS = "B", "T", "U + 1", "V"


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Integers,
    target_lengths: Integers,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    *,
    fastemit_lambda: float = 0.0,
) -> Tensor:
    """Return the negative log of the total probability of all paths through the RNN-T lattice.

    A path starts at (0, 0) and ends with a blank at (T - 1, U). A drop-in replacement for
    `torchaudio.functional.rnnt_loss`, with an exact second derivative unless `clamp` or FastEmit
    changes the gradient. Padding is ignored.

    Args:
        logits: (B, T, U + 1, V). At (t, u), the blank increments t and label u increments u.
        targets: (B, U), padded.
        clamp: if positive, bounds each entry of an utterance's gradient, before the chain rule.
        reduction: "none", "sum" or "mean" over the batch.
        fused_log_softmax: false if `logits` are already log-probabilities, or unnormalised scores.
        fastemit_lambda: scales the gradient of label arcs by 1 + lambda (arXiv 2010.11148).
    """
    check_float_tensor("logits", logits, *LOGIT_DIMENSIONS)
    options = Options(
        "rnnt",
        bool(fused_log_softmax),
        blank,
        check_reduction(reduction),
        clamp=float(clamp),
        fastemit_lambda=check_fastemit_lambda(fastemit_lambda),
    )
    return compute_lattice_loss([logits], [targets, logit_lengths, target_lengths], options)


def rnnt_align(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Integers,
    target_lengths: Integers,
    blank: int = -1,
    fused_log_softmax: bool = True,
) -> Alignment:
    """Return each target's best path. The arguments are those of `rnnt_loss`."""
    check_float_tensor("logits", logits, *LOGIT_DIMENSIONS)
    options = Options("rnnt", bool(fused_log_softmax), blank)
    return find_best_paths([logits], [targets, logit_lengths, target_lengths], options)


class RNNTLoss(nn.Module):
    """`rnnt_loss` as a module. Replaces `torchaudio.transforms.RNNTLoss`."""

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
        *,
        fastemit_lambda: float = 0.0,
    ) -> None:
        super().__init__()
        self.blank, self.clamp, self.reduction = blank, clamp, reduction
        self.fused_log_softmax, self.fastemit_lambda = fused_log_softmax, fastemit_lambda

    def forward(
        self, logits: Tensor, targets: Tensor, logit_lengths: Integers, target_lengths: Integers
    ) -> Tensor:
        batch = logits, targets, logit_lengths, target_lengths
        options = self.blank, self.clamp, self.reduction, self.fused_log_softmax
        return rnnt_loss(*batch, *options, fastemit_lambda=self.fastemit_lambda)
