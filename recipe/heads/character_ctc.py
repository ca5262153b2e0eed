"""An auxiliary CTC loss on the characters of the targets, for training only.

In a small corpus a word or subword token has few examples, and CTC emits it on a single frame.
Characters are shared between words and cover more frames, so the encoder learns sooner.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from recipe.heads.ctc import CTCHead

PADDING = -1


class CharacterCTC(nn.Module):
    """`spellings` has the text of each token. The loss is multiplied by `loss_weight`."""

    def __init__(self, dim: int, spellings: Sequence[str], loss_weight: float) -> None:
        super().__init__()
        alphabet = sorted(set("".join(spellings)))
        ids = {character: index for index, character in enumerate(alphabet)}
        rows = [torch.tensor([ids[c] for c in text], dtype=torch.long) for text in spellings]
        # Not a buffer: it stays on the CPU, like the targets.
        self.character_ids = pad_sequence(rows, batch_first=True, padding_value=PADDING)
        self.loss_weight = loss_weight
        self.head = CTCHead(dim, len(alphabet))

    def forward(
        self, encoded: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor
    ) -> Tensor:
        """Return each utterance's loss, which is 0 if its characters do not fit its frames."""
        characters = self.character_ids[targets]
        is_token = torch.arange(targets.shape[1]) < target_lengths[:, None]
        mask = (characters != PADDING) & is_token[..., None]
        return self.loss_weight * self.head(encoded, lengths, characters[mask], mask.sum((1, 2)))
