"""The interface that the packages `losses.kernels.cpu` and `losses.kernels.triton` implement."""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from losses.joint_types import JointTangents, Tile
from losses.types import JointInputs, LatticeMetadata, SoftmaxHessianTerms


class Backend(Protocol):
    """The kernel launchers of one device type. `losses.types` defines the dimensions."""

    # Whether the joint's matrix products accept float16 and bfloat16 inputs.
    SUPPORTS_HALF_MATMUL: bool

    def gather_arc_scores(
        self,
        logits: Tensor,
        logits_tangent: Tensor | None,
        metadata: LatticeMetadata,
        normalize: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the arc scores (N, B, T, G, J) and log normalisers (N, B, T, G) in float64.

        N is 1, or 2 with `logits_tangent`: index 1 then holds their tangents. The normalisers are
        valid only if `normalize`.
        """

    def scatter_arc_gradients(
        self,
        logits: Tensor,
        logits_tangent: Tensor | None,
        arc_classes: Tensor,
        arc_weights: Tensor,
        log_normalizers: Tensor | None,
        grad_log_z: Tensor,
        clamp: float,
        hessian_terms: SoftmaxHessianTerms | None,
    ) -> Tensor:
        """Return the gradient of sum(grad_log_z[b] * arc_weights * scores) for `logits`.

        With `logits_tangent` and `hessian_terms`, `arc_weights` is the occupancy's tangent and the
        result is the gradient's tangent. Without `log_normalizers` there is no softmax.
        """

    def run_rnnt_forward_backward(
        self,
        scores: Tensor,
        score_tangents: Tensor | None,
        metadata: LatticeMetadata,
        dtype: torch.dtype,
        needs_occupancy: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return log Z, (B,), and the occupancy, (B, T, G, J), in `dtype`.

        With `score_tangents`, return their tangents. The occupancy is empty unless
        `needs_occupancy`.
        """

    def run_ctc_forward_backward(
        self,
        logits: Tensor,
        logits_tangent: Tensor | None,
        metadata: LatticeMetadata,
        normalize: bool,
        needs_occupancy: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return log Z and the occupancy as for RNN-T, and the log normalisers if `normalize`."""

    def get_split_counts(self, joint: JointInputs) -> tuple[int, int]:
        """Return the numbers of partial sums in `grad_weight` and in `grad_bias`."""

    def split_cells(
        self, joint: JointInputs, metadata: LatticeMetadata, occupancy: Tensor | None
    ) -> Iterator[Any]:
        """Yield each tile's `cells`. One is valid until the next is requested.

        They cover the valid cells or, with `occupancy`, at least those above the prune threshold.
        """

    def compute_hidden(self, tile: Tile, joint_tangent: JointInputs | None = None) -> Tensor:
        """Return the tile's hidden layer, (cells, H), or its tangent for `joint_tangent`."""

    def project_and_gather(
        self,
        tile: Tile,
        hidden: Tensor,
        tangents: JointTangents,
        scores: Tensor,
        log_normalizers: Tensor,
    ) -> None:
        """Write the tile's `scores` and `log_normalizers`, or their tangents for `tangents`."""

    def project_and_scatter(
        self,
        tile: Tile,
        hidden: Tensor,
        tangents: JointTangents,
        arc_weights: Tensor,
        log_normalizers: Tensor,
        grad_log_z: Tensor,
        hessian_terms: SoftmaxHessianTerms | None,
        grad_bias: Tensor | None,
    ) -> list[Tensor]:
        """Return [grad_logits] for the tile, or with `tangents` [its tangent, grad_logits].

        Add the column sums of the first to the partial sums in `grad_bias`.
        """

    def accumulate_input_grads(
        self,
        grad_encoded: Tensor | None,
        grad_predicted: Tensor | None,
        tile: Tile,
        grad_logits: Tensor,
        weight: Tensor,
        joint_tangent: JointInputs | None,
    ) -> None:
        """Backpropagate `grad_logits` through `weight` and the activation, and add the result.

        With `joint_tangent`, the activation's derivative is replaced by that derivative's tangent.
        """

    def accumulate_weight_grad(
        self, grad_weight: Tensor, tile: Tile, grad_logits: Tensor, hidden: Tensor
    ) -> None:
        """Add `grad_logits.T @ hidden` to the partial sums in `grad_weight`."""
