from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from torch import Tensor, nn

from losses import Alignment
from recipe.search.types import Hypothesis, Search, SearchOptions

if TYPE_CHECKING:  # imported on use: greedy search need not wait for Numba to load
    from recipe.search.beam import BeamModel


class Head(nn.Module, ABC):
    """Turns encoded frames into a loss or into tokens. The blank follows the last token id."""

    has_label_context = False  # whether a token's score depends on the tokens before it

    @abstractmethod
    def forward(
        self, encoded: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor
    ) -> Tensor:
        """Return each utterance's loss."""

    @abstractmethod
    def search(self, encoded: Tensor, lengths: Tensor) -> list[list[int]]:
        """Return each utterance's tokens, by greedy search."""

    @abstractmethod
    def start_greedy_search(self) -> Search:
        """Return a resumable equivalent of `search`, for one utterance."""

    @abstractmethod
    def create_beam_model(self) -> "BeamModel":
        """Return the compiled search over `compute_frame_outputs`, with its weights."""

    def start_search(self, options: SearchOptions) -> Search:
        """Return a search over one utterance that accepts `compute_frame_outputs` in parts."""
        if options.beam == 1:
            return self.start_greedy_search()
        from recipe.search.beam import BeamSearch

        return BeamSearch(self.create_beam_model(), options)

    def list_hypotheses(
        self, encoded: Tensor, lengths: Tensor, options: SearchOptions
    ) -> list[list[Hypothesis]]:
        """Return up to `options.nbest` hypotheses for each utterance, best first."""
        if options.beam == 1:
            return [[Hypothesis(tokens, 0.0)] for tokens in self.search(encoded, lengths)]
        from recipe.search.beam import search_batch

        frames = self.compute_frame_outputs(encoded)
        return search_batch(self.create_beam_model(), frames, lengths, options)

    @abstractmethod
    def align(
        self, encoded: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor
    ) -> Alignment:
        """Return the frames of each target token on the best path."""

    @abstractmethod
    def compute_frame_outputs(self, encoded: Tensor) -> Tensor:
        """Do the part of the search's work that depends on no token."""

    def get_ctc_head(self) -> "Head | None":
        """Return the head whose frame outputs are CTC log-probabilities, if there is one."""
        return None

    def get_exported_step(self) -> tuple[nn.Module, tuple[Tensor, Tensor]] | None:
        """Return the part that does depend on tokens, if any, with example inputs."""
        return None

    @abstractmethod
    def get_transferable_weights(self) -> dict[str, tuple[Tensor, bool]]:
        """Name the weights alike in all heads, and say which of them have a row per class."""

    @staticmethod
    @abstractmethod
    def count_min_frames(tokens: Tensor, repeats: Tensor) -> Tensor:
        """Return the frames that targets need, given their tokens and adjacent repeats."""

    @staticmethod
    @abstractmethod
    def count_joint_cells(frames: Tensor, tokens: Tensor) -> Tensor:
        """Return how many (frame, token) pairs pass through a network, to bound batches by."""
