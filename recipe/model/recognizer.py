"""The whole model: features, augmentation, encoder and head."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from torch import Tensor, nn

from recipe.heads import build_head
from recipe.heads.character_ctc import CharacterCTC
from recipe.model.augment import Augment
from recipe.model.config import ModelConfig
from recipe.model.conformer import Conformer
from recipe.model.features import CausalLogMel, LogMel
from recipe.model.splice import Examples, WordBoundaries, splice
from recipe.model.waveform_augment import WaveformAugment
from recipe.runtime.precision import inference_autocast
from recipe.runtime.registry import resolve_target

Item = TypeVar("Item")


class StaticEncoder(Protocol):
    """Runs the encoder in a training step, at one fixed shape."""

    def get_max_feature_frames(self, batch_size: int) -> int:
        """Return the total of feature frames that fits in a batch of `batch_size` rows."""

    def __call__(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]: ...


def _mask_items(items: Sequence[Item], mask: Tensor) -> list[Item | None]:
    """Replace an item by None where `mask` is true. `items` has one for each row, or is empty."""
    return [None if masked else item for item, masked in zip(items, mask.tolist(), strict=False)]


class Recognizer(nn.Module):
    """Audio is (B, samples) on the model's device. Lengths and targets stay on the CPU."""

    def __init__(self, config: ModelConfig, vocabulary_size: int) -> None:
        super().__init__()
        self.config = config
        self.features = (CausalLogMel if config.encoder.streaming else LogMel)(config.features)
        self.augment = Augment(config.augment)
        target = config.encoder._target_
        encoder_class = (
            resolve_target("encoder._target_", target, nn.Module) if target else Conformer
        )
        self.encoder = encoder_class(config.features.mels, config.encoder)
        self.head = build_head(config.loss, config.encoder.dim, vocabulary_size)
        self.character_ctc: CharacterCTC | None = None
        self.waveform_augment: WaveformAugment | None = None
        self.splice_fraction = 0.0
        self.word_boundaries: dict[int, WordBoundaries] = {}  # by training clip
        self.static_encoder: StaticEncoder | None = None

    def encode(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return self.encoder(*self.augment(*self.features(audio, lengths)))

    def forward(
        self,
        audio: Tensor,
        lengths: Tensor,
        targets: Tensor,
        target_lengths: Tensor,
        clips: Sequence[int] = (),
    ) -> Tensor:
        """Return each utterance's loss. `clips` names the rows, if they are training clips."""
        cache_keys: Sequence[int | None] = clips
        boundaries = [self.word_boundaries.get(clip) for clip in clips]
        if self.waveform_augment and self.training:
            audio, is_distorted, is_noise_only = self.waveform_augment(audio, lengths)
            target_lengths = target_lengths.masked_fill(is_noise_only, 0)
            cache_keys = _mask_items(clips, is_distorted)
            boundaries = _mask_items(boundaries, is_noise_only)
        features, lengths = self.features.get_cached_features(audio, lengths, cache_keys)
        features, lengths, targets, target_lengths = splice(
            Examples(features, lengths, targets, target_lengths), boundaries, self.splice_fraction
        )
        if self.static_encoder is None:
            encoded, lengths = self.encoder(*self.augment(features, lengths))
        else:
            max_frames = self.static_encoder.get_max_feature_frames(len(lengths))
            encoded, lengths = self.static_encoder(*self.augment(features, lengths, max_frames))
        return self.compute_losses(encoded, lengths, targets, target_lengths)

    def compute_losses(
        self, encoded: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor
    ) -> Tensor:
        """Return each utterance's loss, including the auxiliary loss on characters."""
        losses = self.head(encoded, lengths, targets, target_lengths)
        if self.character_ctc:
            losses = losses + self.character_ctc(encoded, lengths, targets, target_lengths)
        return losses

    def recognize(self, audio: Tensor, lengths: Tensor) -> list[list[int]]:
        with inference_autocast(audio.device):
            encoded = self.encode(audio, lengths)
        return self.head.search(*encoded)
