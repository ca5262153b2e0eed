"""Log-mel features, normalised per utterance or, for streaming, by the recent level.

`features.front_end=nemo` computes those of NVIDIA's NeMo toolkit, which Parakeet was trained on.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from recipe.errors import RecipeError
from recipe.model.config import FeatureConfig
from recipe.model.masking import build_length_mask

# Keeps digital silence, and the empty bands of upsampled audio, out of the statistics.
DYNAMIC_RANGE = 1e-8
FFT_BATCH_MULTIPLE = 2048  # cuFFT builds a plan for each new number of frames
NEMO_PREEMPHASIS, NEMO_POWER_FLOOR = 0.97, 2**-24
LEVEL_WINDOW_FRAMES = 400
CAUSAL_DYNAMIC_RANGE = 1e-6  # below the level
CAUSAL_MEAN, CAUSAL_DEVIATION = -4.5, 3.5  # typical of log(power / level) in speech


def _normalize_globally(power: Tensor, mask: Tensor) -> Tensor:
    """Take logarithms, subtract each bin's mean, and divide by one deviation for all bins."""
    count = mask.sum(1, keepdim=True)
    floor = (power * mask).amax((1, 2), keepdim=True) * DYNAMIC_RANGE + 1e-20
    features = (power + floor).log() * mask
    features = (features - features.sum(1, keepdim=True) / count) * mask
    variance = features.square().sum(1, keepdim=True).mean(2, keepdim=True) / count
    return features * (variance + 1e-5).rsqrt()


def _normalize_per_bin(power: Tensor, mask: Tensor) -> Tensor:
    """Take logarithms, and give each bin a mean of 0 and a sample deviation of 1."""
    count = mask.sum(1, keepdim=True)
    features = (power + NEMO_POWER_FLOOR).log()
    # Subtracting a frame first makes a constant bin exactly 0. Otherwise the division would
    # amplify the mean's rounding error, which depends on the batch's padding.
    features = (features - features[:, :1]) * mask
    features = (features - features.sum(1, keepdim=True) / count) * mask
    variance = features.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)
    return features / (variance.sqrt() + 1e-5)


class LogMel(nn.Module):
    def __init__(self, config: FeatureConfig) -> None:
        super().__init__()
        self.config = config
        window = round(config.sample_rate * config.window_ms / 1000)
        fft_size = 1 << (window - 1).bit_length()
        self.is_nemo = config.front_end == "nemo"
        make_window = partial(torch.hann_window, periodic=not self.is_nemo)
        # Padding by reflection would differ between a clip in a batch and the clip alone.
        self.spectrum = torchaudio.transforms.Spectrogram(
            fft_size, window, config.hop, window_fn=make_window, power=None, pad_mode="constant"
        )
        self.mel = torchaudio.transforms.MelScale(
            config.mels,
            config.sample_rate,
            n_stft=fft_size // 2 + 1,
            norm="slaney" if self.is_nemo else None,
            mel_scale="slaney" if self.is_nemo else "htk",
        )
        self.feature_cache: dict[int, Tensor] | None = None  # by clip, for a small corpus on CPU

    def get_cached_features(
        self, audio: Tensor, lengths: Tensor, clips: Sequence[int | None]
    ) -> tuple[Tensor, Tensor]:
        """As `forward`, but a row that `clips` names is computed once. None is never cached."""
        if self.feature_cache is None or not clips:
            return self(audio, lengths)
        frame_counts = self.config.count_frames(lengths)
        rows = {}
        for index, (clip, length) in enumerate(zip(clips, lengths, strict=True)):
            if clip is None:
                continue
            if clip not in self.feature_cache:  # alone, so that a resumed run has the same bits
                self.feature_cache[clip] = self(audio[index, None, :length], length[None])[0][0]
            rows[index] = self.feature_cache[clip]
        if uncached := [index for index, clip in enumerate(clips) if clip is None]:
            features = self(audio[uncached], lengths[uncached])[0]
            rows |= {i: row[: frame_counts[i]] for i, row in zip(uncached, features, strict=True)}
        return pad_sequence([rows[index] for index in sorted(rows)], batch_first=True), frame_counts

    def compute_joined_spectrum(self, audio: Tensor) -> Tensor:
        """Equals `self.spectrum(audio)`, but joins the rows into one signal of rounded length."""
        hop, (batch_size, sample_count) = self.config.hop, audio.shape
        row_frames = -(-(sample_count + self.spectrum.n_fft // 2) // hop)
        frame_count = batch_size * row_frames
        joined = audio.new_zeros(hop * (frame_count + -frame_count % FFT_BATCH_MULTIPLE))
        joined[: hop * frame_count].view(batch_size, -1)[:, :sample_count] = audio
        spectrum = self.spectrum(joined)[:, :frame_count].unflatten(1, (batch_size, row_frames))
        return spectrum[..., : sample_count // hop + 1].transpose(0, 1)

    def compute_power(self, audio: Tensor) -> Tensor:
        """Map (B, samples) to (B, T, mels). Frame t is centred on sample t * hop."""
        with torch.autocast(audio.device.type, enabled=False):
            spectrum = self.spectrum(audio) if audio.is_cpu else self.compute_joined_spectrum(audio)
            # Squared by hand: a complex abs() is slow on CPU.
            return self.mel(spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)).mT

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, samples) to (B, T, mels), which is zero beyond each returned length."""
        if self.is_nemo:
            audio = audio - NEMO_PREEMPHASIS * F.pad(audio, (1, 0))[:, :-1]
        audio = audio.where(build_length_mask(lengths, audio.shape[1], audio.device), 0)
        power, lengths = self.compute_power(audio), self.config.count_frames(lengths)
        mask = build_length_mask(lengths, power.shape[1], audio.device)[..., None].to(power.dtype)
        normalize = _normalize_per_bin if self.is_nemo else _normalize_globally
        return normalize(power, mask), lengths


class CausalLogMel(LogMel):
    """Frame t reads no sample from (t + 1) * hop on, and is divided by the recent level.

    The level is the mean amplitude of the last `LEVEL_WINDOW_FRAMES`, weighted by amplitude. So it
    follows the speech, not the pauses, and a recording's gain does not change its features.
    """

    def __init__(self, config: FeatureConfig) -> None:
        if config.front_end != "standard":
            raise RecipeError(
                "encoder.streaming=true needs features.front_end=standard: "
                f"{config.front_end} normalises over the whole utterance"
            )
        super().__init__(config)
        radius = self.spectrum.n_fft // 2
        self.history_frames = -(-radius // config.hop)
        self.history_samples = (self.history_frames - 1) * config.hop + radius

    def create_history(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return the samples and the frame amplitudes that precede a recording: silence."""
        zeros = self.mel.fb.new_zeros
        return zeros(batch_size, self.history_samples), zeros(batch_size, LEVEL_WINDOW_FRAMES - 1)

    def extend(
        self, audio: Tensor, past_samples: Tensor, past_amplitudes: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features of the whole hops of `audio`, and the two updated histories."""
        frame_count = audio.shape[1] // self.config.hop
        audio = torch.cat([past_samples, audio], 1)
        power = self.compute_power(audio).narrow(1, self.history_frames, frame_count)
        # The lowest bands hold a DC offset and mains hum.
        amplitudes = power[..., self.config.mels // 16 :].mean(2).sqrt()
        amplitudes = torch.cat([past_amplitudes, amplitudes], 1)
        moments = torch.stack([amplitudes, amplitudes.square()], 1)
        first, second = F.avg_pool1d(moments, LEVEL_WINDOW_FRAMES, stride=1).unbind(1)
        level = (second / first.clamp(min=1e-20)).square().clamp(min=1e-20)
        features = (power / level[..., None] + CAUSAL_DYNAMIC_RANGE).log()
        return (
            (features - CAUSAL_MEAN) / CAUSAL_DEVIATION,
            audio[:, -self.history_samples :],
            amplitudes[:, frame_count:],
        )

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        audio = audio.where(build_length_mask(lengths, audio.shape[1], audio.device), 0)
        audio = F.pad(audio, (0, self.config.hop))  # completes the last frame
        features = self.extend(audio, *self.create_history(audio.shape[0]))[0]
        lengths = self.config.count_frames(lengths)
        mask = build_length_mask(lengths, features.shape[1], audio.device)
        return features * mask[..., None], lengths
