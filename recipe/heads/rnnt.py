from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from losses import Alignment, joint_rnnt_align, joint_rnnt_loss
from recipe.errors import RecipeError
from recipe.heads.base import Head
from recipe.heads.ctc import CTCHead
from recipe.runtime.transfer import copy_to_device
from recipe.search.greedy import RNNTGreedySearch, Transducer, rnnt_greedy
from recipe.search.types import Search

if TYPE_CHECKING:
    from recipe.search.beam import BeamModel


class StatelessPredictor(nn.Module):
    """Predicts from the last few tokens alone (Ghodsi et al., ICASSP 2020)."""

    def __init__(self, class_count: int, dim: int, context: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(class_count, dim)
        self.dropout = nn.Dropout(dropout)
        self.mix = nn.Linear(context * dim, dim)
        self.output = nn.Linear(dim, dim)

    def forward(self, contexts: Tensor) -> Tensor:
        """Map (..., context) token ids to (..., dim)."""
        return self.output(F.relu(self.mix(self.dropout(self.embedding(contexts)).flatten(-2))))

    def compute_token_tables(self) -> Tensor:
        """Return what each token adds to `mix` at each position: (context, class_count, dim)."""
        weights = self.mix.weight.T.unflatten(0, (-1, self.embedding.embedding_dim))
        return self.embedding.weight @ weights + self.mix.bias / len(weights)


class Step(nn.Module):
    """Maps (B, joint_dim) projected frames and (B, context) tokens to log-probabilities."""

    def __init__(self, head: "RNNTHead") -> None:
        super().__init__()
        self.head = head

    def forward(self, frame: Tensor, context: Tensor) -> Tensor:
        return self.head.joint(frame, self.head.predictor(context)).log_softmax(1)


class RNNTHead(Head):
    has_label_context = True

    def __init__(
        self,
        dim: int,
        vocabulary_size: int,
        *,
        joint_dim: int,
        context: int,
        predictor_dropout: float,
        ctc_weight: float,
        max_symbols_per_frame: int,
    ) -> None:
        super().__init__()
        if min(joint_dim, context, max_symbols_per_frame) < 1:
            raise RecipeError("loss.joint_dim, context and max_symbols_per_frame must be positive")
        self.blank = vocabulary_size
        self.context = context
        self.ctc_weight = ctc_weight
        self.max_symbols_per_frame = max_symbols_per_frame
        self.project = nn.Linear(dim, joint_dim)
        self.predictor = StatelessPredictor(
            vocabulary_size + 1, joint_dim, context, predictor_dropout
        )
        self.output = nn.Linear(joint_dim, vocabulary_size + 1)
        self.ctc = CTCHead(dim, vocabulary_size) if ctc_weight else None

    def _build_joint_inputs(
        self, encoded: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        history = F.pad(targets, (self.context, 0), value=self.blank)
        contexts = copy_to_device(history, encoded.device).unfold(1, self.context, 1)
        with torch.autocast("cpu", enabled=False):  # its shapes vary too much for oneDNN
            predicted = self.predictor(contexts)
        return self.project(encoded), predicted, self.output.weight, self.output.bias

    def forward(
        self, encoded: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor
    ) -> Tensor:
        loss = joint_rnnt_loss(
            *self._build_joint_inputs(encoded, targets),
            targets,
            lengths,
            target_lengths,
            blank=self.blank,
            reduction="none",
        )
        if self.ctc is not None:
            loss = loss + self.ctc_weight * self.ctc(encoded, lengths, targets, target_lengths)
        return loss

    def joint(self, projected: Tensor, predicted: Tensor) -> Tensor:
        return self.output(torch.tanh(projected + predicted))

    def _create_transducer(self) -> Transducer:
        return Transducer(
            self.predictor, self.joint, self.blank, self.context, self.max_symbols_per_frame
        )

    def search(self, encoded: Tensor, lengths: Tensor) -> list[list[int]]:
        return rnnt_greedy(self._create_transducer(), self.project(encoded), lengths)

    def start_greedy_search(self) -> Search:
        return RNNTGreedySearch(self._create_transducer())

    def create_beam_model(self) -> "BeamModel":
        from recipe.search.beam import create_rnnt_model

        tables = self.predictor.compute_token_tables()
        return create_rnnt_model(
            tables, self.predictor.output, self.output, self.max_symbols_per_frame
        )

    def align(
        self, encoded: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor
    ) -> Alignment:
        """Use the auxiliary CTC head, which is far cheaper, for the rows that it can align."""
        ctc_alignment = (
            self.ctc.align(encoded, lengths, targets, target_lengths) if self.ctc else None
        )
        if ctc_alignment is not None and ctc_alignment.total.isfinite().all():
            return ctc_alignment
        joint_alignment = joint_rnnt_align(
            *self._build_joint_inputs(encoded, targets),
            targets,
            lengths,
            target_lengths,
            blank=self.blank,
        )
        if ctc_alignment is not None:
            has_ctc_path = ctc_alignment.total.isfinite()
            for field, preferred in zip(joint_alignment, ctc_alignment, strict=True):
                field[has_ctc_path] = preferred[has_ctc_path]
        return joint_alignment

    def compute_frame_outputs(self, encoded: Tensor) -> Tensor:
        return self.project(encoded)

    def get_ctc_head(self) -> Head | None:
        return self.ctc

    def get_exported_step(self) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
        frame = torch.zeros(2, self.output.in_features)
        return Step(self), (frame, torch.full((2, self.context), self.blank))

    def get_transferable_weights(self) -> dict[str, tuple[Tensor, bool]]:
        per_class = ("output.", "predictor.embedding.", "ctc.")
        weights = self.named_parameters()
        return {name: (weight, name.startswith(per_class)) for name, weight in weights}

    @staticmethod
    def count_min_frames(tokens: Tensor, repeats: Tensor) -> Tensor:
        return torch.ones_like(tokens)

    @staticmethod
    def count_joint_cells(frames: Tensor, tokens: Tensor) -> Tensor:
        return frames * (tokens + 1)
