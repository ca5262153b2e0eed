"""The base of the sources of arc scores, and the source that reads a tensor of logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from losses.kernels.backend import Backend
from losses.types import (
    LatticeMetadata,
    Options,
    SoftmaxHessianTerms,
)

Tensors = list[Tensor]


class Scorer:
    def __init__(
        self,
        backend: Backend,
        inputs: Sequence[Tensor],
        metadata: LatticeMetadata,
        options: Options,
    ) -> None:
        self.backend = backend
        self.metadata, self.options = metadata, options
        self.dtype = metadata.dtype
        self.inputs = list(map(self.ensure_layout, inputs))

    @staticmethod
    def ensure_layout(x: Tensor) -> Tensor:
        return x.contiguous()


class LogitScorer(Scorer):
    """Reads arc scores from one tensor of logits."""

    @staticmethod
    def ensure_layout(x: Tensor) -> Tensor:
        return x if x.stride()[-1] == 1 else x.contiguous()

    @staticmethod
    def create_fake_saved_tensors(
        like: Tensor, arc_shape: tuple[int, ...], options: Options
    ) -> Tensors:
        return [like.new_empty(arc_shape[:3], dtype=torch.float64)] if options.normalize else []

    def compute_scores(self) -> Tensor:
        return self.backend.gather_arc_scores(
            self.inputs[0], None, self.metadata, self.options.normalize
        )[0][0]

    def _run_lattice(
        self, logits_tangent: Tensor | None, needs_occupancy: bool
    ) -> tuple[Tensor, Tensor, Tensors]:
        metadata, normalize = self.metadata, self.options.normalize
        if self.options.lattice == "ctc":
            log_z, occupancy, log_normalizers = self.backend.run_ctc_forward_backward(
                self.inputs[0], logits_tangent, metadata, normalize, needs_occupancy
            )
        else:
            scores, log_normalizers = self.backend.gather_arc_scores(
                self.inputs[0], logits_tangent, metadata, normalize
            )
            score_tangents = None if logits_tangent is None else scores[1]
            log_z, occupancy = self.backend.run_rnnt_forward_backward(
                scores[0], score_tangents, metadata, self.dtype, needs_occupancy
            )
        if not normalize:
            return log_z, occupancy, []
        assert log_normalizers is not None
        return log_z, occupancy, [log_normalizers[-1]]

    def run_forward_backward(self, needs_occupancy: bool) -> tuple[Tensor, Tensor, Tensors]:
        """Return log Z, the occupancy and the tensors to save.

        The occupancy is empty unless `needs_occupancy`.
        """
        return self._run_lattice(None, needs_occupancy)

    def compute_jvp(
        self, tangents: Tensors, saved_tensors: Tensors, occupancy: Tensor, needs_occupancy: bool
    ) -> tuple[Tensor, Tensor, SoftmaxHessianTerms | None]:
        """Return the tangents of log Z and of the occupancy, and the softmax terms."""
        log_z, occupancy_tangent, means = self._run_lattice(
            self.ensure_layout(tangents[0]), needs_occupancy
        )
        return log_z, occupancy_tangent, SoftmaxHessianTerms(occupancy, *means) if means else None

    def compute_gradients(
        self, saved_tensors: Tensors, arc_weights: Tensor, grad_log_z: Tensor, needs_input_grad: Any
    ) -> Tensors:
        """Return the gradient of sum(grad_log_z[b] * arc_weights * scores)."""
        return [self._scatter_gradients(saved_tensors, arc_weights, grad_log_z, None, None)]

    def compute_hvp(
        self,
        saved_tensors: Tensors,
        occupancy_tangent: Tensor,
        grad_log_z: Tensor,
        needs_input_grad: Any,
        tangents: Tensors,
        hessian_terms: SoftmaxHessianTerms,
    ) -> Tensors:
        """Return the derivative of `compute_gradients` in the direction `tangents`."""
        if not saved_tensors:  # without a softmax, the scores are linear in the logits
            return self.compute_gradients(
                saved_tensors, occupancy_tangent, grad_log_z, needs_input_grad
            )
        return [
            self._scatter_gradients(
                saved_tensors,
                occupancy_tangent,
                grad_log_z,
                self.ensure_layout(tangents[0]),
                hessian_terms,
            )
        ]

    def _scatter_gradients(
        self,
        saved_tensors: Tensors,
        arc_weights: Tensor,
        grad_log_z: Tensor,
        logits_tangent: Tensor | None,
        hessian_terms: SoftmaxHessianTerms | None,
    ) -> Tensor:
        log_normalizers = saved_tensors[0] if saved_tensors else None
        arc_classes = self.metadata.arc_classes
        clamp = self.options.clamp
        return self.backend.scatter_arc_gradients(
            self.inputs[0],
            logits_tangent,
            arc_classes,
            arc_weights,
            log_normalizers,
            grad_log_z,
            clamp,
            hessian_terms,
        )
