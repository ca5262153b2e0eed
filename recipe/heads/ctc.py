from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from losses import Alignment, ctc_align, ctc_loss
from recipe.heads.base import Head
from recipe.search.greedy import CTCGreedySearch, ctc_greedy
from recipe.search.types import Search

if TYPE_CHECKING:
    from recipe.search.beam import BeamModel


class CTCHead(Head):
    def __init__(self, dim: int, vocabulary_size: int) -> None:
        super().__init__()
        self.blank = vocabulary_size
        self.output = nn.Linear(dim, vocabulary_size + 1)

    def forward(
        self, encoded: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor
    ) -> Tensor:
        return ctc_loss(
            self.output(encoded).transpose(0, 1),
            targets,
            lengths,
            target_lengths,
            blank=self.blank,
            reduction="none",
            zero_infinity=True,  # augmentation can leave a tight clip too short
            fused_log_softmax=True,
        )

    def search(self, encoded: Tensor, lengths: Tensor) -> list[list[int]]:
        return ctc_greedy(self.output(encoded), lengths, self.blank)

    def start_greedy_search(self) -> Search:
        return CTCGreedySearch(self.blank)

    def create_beam_model(self) -> "BeamModel":
        from recipe.search.beam import create_ctc_model

        return create_ctc_model(self.blank)

    def align(
        self, encoded: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor
    ) -> Alignment:
        logits = self.output(encoded).transpose(0, 1)
        return ctc_align(
            logits, targets, lengths, target_lengths, self.blank, fused_log_softmax=True
        )

    def compute_frame_outputs(self, encoded: Tensor) -> Tensor:
        return self.output(encoded).log_softmax(2)

    def get_ctc_head(self) -> Head:
        return self

    def get_transferable_weights(self) -> dict[str, tuple[Tensor, bool]]:
        return {f"ctc.{name}": (weight, True) for name, weight in self.named_parameters()}

    @staticmethod
    def count_min_frames(tokens: Tensor, repeats: Tensor) -> Tensor:
        return tokens + repeats

    @staticmethod
    def count_joint_cells(frames: Tensor, tokens: Tensor) -> Tensor:
        return torch.zeros_like(frames)
