"""CTC and RNN-T losses with exact second derivatives, on Numba (CPU) and Triton (CUDA) kernels."""

from losses.alignment import Alignment
from losses.ctc import CTCLoss, ctc_align, ctc_loss
from losses.jit import ensure_triton_cache
from losses.joint import joint_rnnt_align, joint_rnnt_loss
from losses.rnnt import RNNTLoss, rnnt_align, rnnt_loss

__all__ = [
    "Alignment",
    "CTCLoss",
    "RNNTLoss",
    "ctc_align",
    "ctc_loss",
    "joint_rnnt_align",
    "joint_rnnt_loss",
    "rnnt_align",
    "rnnt_loss",
]

ensure_triton_cache()
