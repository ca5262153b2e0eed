"""Arc scores from a joint network that is evaluated in tiles."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from losses import buffers
from losses.joint_types import DROPOUT_LEVELS, Tile
from losses.scorers import Scorer, Tensors
from losses.types import JointInputs, Options, SoftmaxHessianTerms, get_accumulation_dtype

# In float16, `grad_log_z` is rescaled to this maximum, so that `grad_logits` does not underflow.
FLOAT16_MAX_GRADIENT = 1024
# With a larger weight the maximum is lower, so that the hidden layer's gradient does not overflow.
FLOAT16_MAX_WEIGHT = 16


class JointScorer(Scorer):
    """Computes arc scores from the joint network. `LogitScorer` documents the public methods."""

    @staticmethod
    def create_fake_saved_tensors(
        like: Tensor, arc_shape: tuple[int, ...], options: Options
    ) -> Tensors:
        dtype = JointScorer._get_score_dtype(like)
        return [like.new_empty(arc_shape, dtype=dtype), like.new_empty(arc_shape[:3], dtype=dtype)]

    @staticmethod
    def _get_score_dtype(like: Tensor) -> torch.dtype:
        return torch.float32 if like.dtype.itemsize == 2 else torch.float64

    def _cast_inputs(self, tensors: Tensors, *, second_order: bool = False) -> JointInputs:
        first_input = self.inputs[0]
        # Tangents have arbitrary magnitude, so second-order passes avoid half precision.
        allows_half = self.backend.SUPPORTS_HALF_MATMUL and not second_order
        dtype = first_input.dtype if allows_half else get_accumulation_dtype(first_input)
        return JointInputs(*(x.to(dtype).contiguous() for x in tensors))

    def _allocate_scores(self) -> tuple[Tensor, Tensor]:
        encoded, predicted = self.inputs[:2]
        cell_shape, dtype = (*encoded.shape[:2], predicted.shape[1]), self._get_score_dtype(encoded)
        scores = buffers.zeros(encoded, (*cell_shape, 2), dtype)
        return scores, buffers.zeros(encoded, cell_shape, dtype)

    def _iterate_tiles(self, joint: JointInputs, occupancy: Tensor | None) -> Iterator[Tile]:
        """Yield the valid cells or, with `occupancy`, those that contribute to a derivative."""
        activation = (
            self.options.activation == "relu",
            round(self.options.dropout * DROPOUT_LEVELS),
            self.metadata.dropout_seed,
        )
        for cells in self.backend.split_cells(joint, self.metadata, occupancy):
            yield Tile(joint, self.metadata.arc_classes, cells, *activation)

    def compute_scores(self) -> Tensor:
        return self._compute_scores_and_normalizers()[0]

    def run_forward_backward(self, needs_occupancy: bool) -> tuple[Tensor, Tensor, Tensors]:
        saved_tensors = self._compute_scores_and_normalizers()
        log_z, occupancy = self.backend.run_rnnt_forward_backward(
            saved_tensors[0], None, self.metadata, self.dtype, needs_occupancy
        )
        return log_z, occupancy, saved_tensors

    def _compute_scores_and_normalizers(self) -> Tensors:
        scores, log_normalizers = self._allocate_scores()
        for tile in self._iterate_tiles(self._cast_inputs(self.inputs), None):
            self.backend.project_and_gather(
                tile, self.backend.compute_hidden(tile), None, scores, log_normalizers
            )
        return [scores, log_normalizers]

    def compute_jvp(
        self, tangents: Tensors, saved_tensors: Tensors, occupancy: Tensor, needs_occupancy: bool
    ) -> tuple[Tensor, Tensor, SoftmaxHessianTerms]:
        joint, joint_tangent = (
            self._cast_inputs(x, second_order=True) for x in (self.inputs, tangents)
        )
        score_tangents, means = self._allocate_scores()
        for tile in self._iterate_tiles(joint, occupancy):
            tile_tangents = joint_tangent, self.backend.compute_hidden(tile, joint_tangent)
            self.backend.project_and_gather(
                tile, self.backend.compute_hidden(tile), tile_tangents, score_tangents, means
            )
        log_z, occupancy_tangent = self.backend.run_rnnt_forward_backward(
            saved_tensors[0], score_tangents, self.metadata, self.dtype, needs_occupancy
        )
        return log_z, occupancy_tangent, SoftmaxHessianTerms(occupancy, means)

    def compute_gradients(
        self, saved_tensors: Tensors, arc_weights: Tensor, grad_log_z: Tensor, needs_input_grad: Any
    ) -> Tensors:
        backend, joint, inverse_scale = self.backend, self._cast_inputs(self.inputs), None
        if joint.weight.dtype == torch.float16 and len(grad_log_z):
            inverse_scale = self._compute_inverse_scale(grad_log_z, joint.weight)
            grad_log_z = grad_log_z / inverse_scale
        accumulators = self._allocate_accumulators(joint, needs_input_grad)
        for tile in self._iterate_tiles(joint, arc_weights):
            hidden = backend.compute_hidden(tile)
            (grad_logits,) = backend.project_and_scatter(
                tile, hidden, None, arc_weights, saved_tensors[1], grad_log_z, None, accumulators[3]
            )
            self._accumulate_gradients(accumulators, tile, grad_logits, hidden, joint.weight)
            del hidden, grad_logits  # the next tile reuses their memory
        return self._reduce_accumulators(accumulators, inverse_scale)

    def _compute_inverse_scale(self, grad_log_z: Tensor, weight: Tensor) -> Tensor:
        """Return the divisor that brings `grad_log_z` into the range of float16."""
        max_gradient = torch.linalg.vector_norm(grad_log_z.nan_to_num(0, 0, 0), math.inf)
        if weight.numel():
            max_weight = torch.linalg.vector_norm(weight, math.inf)
            max_gradient = max_gradient * max_weight.clamp(min=FLOAT16_MAX_WEIGHT)
        limit = FLOAT16_MAX_GRADIENT * FLOAT16_MAX_WEIGHT / (1 + self.options.fastemit_lambda)
        return (max_gradient / limit).clamp(min=torch.finfo(grad_log_z.dtype).tiny)

    def compute_hvp(
        self,
        saved_tensors: Tensors,
        occupancy_tangent: Tensor,
        grad_log_z: Tensor,
        needs_input_grad: Any,
        tangents: Tensors,
        hessian_terms: SoftmaxHessianTerms,
    ) -> Tensors:
        backend = self.backend
        joint, joint_tangent = (
            self._cast_inputs(x, second_order=True) for x in (self.inputs, tangents)
        )
        accumulators = self._allocate_accumulators(joint, needs_input_grad)
        for tile in self._iterate_tiles(joint, hessian_terms.occupancy):
            hidden = backend.compute_hidden(tile)
            hidden_tangent = backend.compute_hidden(tile, joint_tangent)
            grad_logits_tangent, grad_logits = backend.project_and_scatter(
                tile,
                hidden,
                (joint_tangent, hidden_tangent),
                occupancy_tangent,
                saved_tensors[1],
                grad_log_z,
                hessian_terms,
                accumulators[3],
            )
            # Product rule: one term each for the tangents of `grad_logits`, the hidden layer, the
            # weight and the activation's derivative.
            self._accumulate_gradients(
                accumulators, tile, grad_logits_tangent, hidden, joint.weight
            )
            self._accumulate_gradients(
                accumulators, tile, grad_logits, hidden_tangent, joint_tangent.weight
            )
            if any(needs_input_grad[:2]) and not tile.is_relu:
                backend.accumulate_input_grads(
                    accumulators[0], accumulators[1], tile, grad_logits, joint.weight, joint_tangent
                )
            del hidden, hidden_tangent, grad_logits, grad_logits_tangent
        return self._reduce_accumulators(accumulators, None)

    def _allocate_accumulators(
        self, joint: JointInputs, needs_input_grad: list[bool]
    ) -> list[Tensor | None]:
        """Return zeros for each required gradient. Dimension 0 indexes partial sums."""
        split_counts = 1, 1, *self.backend.get_split_counts(joint)
        return [
            buffers.zeros(x, (split_count, *x.shape), get_accumulation_dtype(x))
            if is_needed
            else None
            for x, split_count, is_needed in zip(joint, split_counts, needs_input_grad, strict=True)
        ]

    def _accumulate_gradients(
        self,
        accumulators: list[Tensor | None],
        tile: Tile,
        grad_logits: Tensor,
        hidden: Tensor,
        weight: Tensor,
    ) -> None:
        if accumulators[0] is not None or accumulators[1] is not None:
            self.backend.accumulate_input_grads(
                accumulators[0], accumulators[1], tile, grad_logits, weight, None
            )
        if accumulators[2] is not None:
            self.backend.accumulate_weight_grad(accumulators[2], tile, grad_logits, hidden)

    def _reduce_accumulators(
        self, accumulators: list[Tensor | None], inverse_scale: Tensor | None
    ) -> Tensors:
        """Add the partial sums, undo the float16 scaling, and cast to the inputs' dtype."""
        gradients = [x.sum(0) if len(x) > 1 else x[0] for x in accumulators if x is not None]
        dtype = self.inputs[0].dtype
        if inverse_scale is None:
            return [x.to(dtype) for x in gradients]
        return [
            torch.mul(x, inverse_scale, out=torch.empty_like(x, dtype=dtype)) for x in gradients
        ]
