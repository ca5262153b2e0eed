"""Training-time distortion of waveforms: the room, the background noise and the channel.

The host draws which rows get each distortion, so that the device processes only those rows and
no device value is read. No distortion changes a row's length or delays its words.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.functional import mu_law_decoding, mu_law_encoding

from recipe.model import synthetic_noise
from recipe.model.config import NoiseConfig
from recipe.model.masking import build_length_mask
from recipe.runtime.transfer import copy_to_device

RECORDED_PROBABILITY = 0.75  # that a recording is used instead of a generated signal
MU_LAW_LEVELS = 256
MIN_NORM = 1e-10  # a silent row stays silent


class NoiseBank(NamedTuple):
    excerpts: Tensor  # (N, samples), on the model's device
    is_speech_free: Tensor  # (N,), on the CPU: whether it may have an empty transcript


class DistortedBatch(NamedTuple):
    audio: Tensor
    is_distorted: Tensor  # (B,), on the CPU, as is `is_noise_only`
    is_noise_only: Tensor


def convolve_rows(audio: Tensor, filters: Tensor, delay: int = 0) -> Tensor:
    """Filter each row, and remove `delay` samples. FFT sizes are few, since each needs a plan."""
    sample_count = audio.shape[1]
    min_size = sample_count + filters.shape[1]
    size = min_size + -min_size % (1 << max(min_size.bit_length() - 3, 0))
    spectrum = torch.fft.rfft(audio, size) * torch.fft.rfft(filters, size)
    return torch.fft.irfft(spectrum, size)[:, delay : delay + sample_count]


def repeat_to_length(periods: Tensor, sample_count: int) -> Tensor:
    """Repeat or truncate the last dimension."""
    return periods[..., :sample_count].tile(-(-sample_count // periods.shape[-1]))[
        ..., :sample_count
    ]


def match_energy(rows: Tensor, reference: Tensor) -> Tensor:
    """Scale each row to the energy of its row in `reference`."""
    norms = rows.norm(dim=1, keepdim=True).clamp(min=MIN_NORM)
    return rows * (reference.norm(dim=1, keepdim=True) / norms)


def _update_rows(batch: Tensor, is_selected: Tensor, transform: Callable[[Tensor], Tensor]) -> None:
    """Replace the rows that the CPU mask selects by `transform(their indices on the device)`."""
    if is_selected.any():
        indices = copy_to_device(is_selected.nonzero()[:, 0], batch.device)
        batch.index_copy_(0, indices, transform(indices))


def _draw_recordings(recordings: Tensor, indices: Tensor, row_count: int) -> Tensor:
    """Return `row_count` of the rows that the CPU tensor `indices` lists."""
    drawn = indices[torch.randint(len(indices), (row_count,))]
    return recordings[copy_to_device(drawn, recordings.device)]


class WaveformAugment:
    """It has no weights, and checkpoints do not store it."""

    def __init__(self, config: NoiseConfig, sample_rate: int) -> None:
        self.config, self.sample_rate = config, sample_rate
        # The user's recordings. A training callback replaces them periodically.
        self.noise_bank: NoiseBank | None = None
        self.impulse_responses: Tensor | None = None  # (N, samples), with the direct path first

    def __call__(self, audio: Tensor, lengths: Tensor) -> DistortedBatch:
        """`audio` is (B, samples), and zero beyond `lengths`, as is the result."""
        config, batch_size = self.config, len(audio)
        is_drawn = torch.rand(batch_size) < config.share
        is_distorted = torch.zeros_like(is_drawn)
        audio = audio.clone()

        def apply(distort: Callable[[Tensor, Tensor], Tensor], probability: float) -> Tensor:
            is_selected = is_drawn & (torch.rand(batch_size) < probability)

            def distort_rows(rows: Tensor) -> Tensor:
                mask = build_length_mask(lengths[is_selected], audio.shape[1], audio.device)
                return distort(audio.index_select(0, rows), mask)

            _update_rows(audio, is_selected, distort_rows)
            is_distorted.logical_or_(is_selected)
            return is_selected

        apply(self._reverberate, config.reverberation)
        apply(self._add_noise, config.additive)
        is_noise_only = apply(self._replace_with_noise, config.noise_only)
        apply(self._limit_band, config.band_limit)
        apply(self._quantize, config.mu_law)
        return DistortedBatch(audio, is_distorted, is_noise_only)

    def _reverberate(self, audio: Tensor, mask: Tensor) -> Tensor:
        row_count, recorded = len(audio), self.impulse_responses
        responses = synthetic_noise.generate_impulse_responses(
            row_count, self.sample_rate, audio.device
        )
        if recorded is not None:
            responses = F.pad(responses, (0, recorded.shape[1] - responses.shape[1]))
            _update_rows(
                responses,
                torch.rand(row_count) < RECORDED_PROBABILITY,
                lambda rows: _draw_recordings(recorded, torch.arange(len(recorded)), len(rows)),
            )
        return match_energy(convolve_rows(audio, responses).where(mask, 0), audio)

    def _draw_noise(self, audio: Tensor, mask: Tensor, *, allows_speech: bool) -> Tensor:
        """Return noise with each row's energy."""
        (row_count, sample_count), bank = audio.shape, self.noise_bank
        noise = synthetic_noise.generate_noise(row_count, self.sample_rate, audio.device)
        noise = repeat_to_length(noise, sample_count)
        if bank is not None:
            allowed = (bank.is_speech_free | allows_speech).nonzero()[:, 0]

            def draw_excerpts(rows: Tensor) -> Tensor:
                excerpts = _draw_recordings(bank.excerpts, allowed, len(rows))
                offset = int(torch.randint(excerpts.shape[1], ()))
                return repeat_to_length(excerpts.roll(offset, 1), sample_count)

            probability = RECORDED_PROBABILITY if len(allowed) else 0
            _update_rows(noise, torch.rand(row_count) < probability, draw_excerpts)
        return match_energy(noise.where(mask, 0), audio)

    def _add_noise(self, audio: Tensor, mask: Tensor) -> Tensor:
        bounds = self.config.min_snr_db, self.config.max_snr_db
        snr_db = synthetic_noise.draw_uniform(bounds, len(audio), audio.device)
        noise = self._draw_noise(audio, mask, allows_speech=True)
        return audio.addcmul(noise, synthetic_noise.convert_db_to_amplitude(-snr_db))

    def _replace_with_noise(self, audio: Tensor, mask: Tensor) -> Tensor:
        return self._draw_noise(audio, mask, allows_speech=False)

    def _limit_band(self, audio: Tensor, mask: Tensor) -> Tensor:
        filters = synthetic_noise.generate_band_filters(len(audio), self.sample_rate, audio.device)
        return convolve_rows(audio, filters, synthetic_noise.FILTER_RADIUS).where(mask, 0)

    def _quantize(self, audio: Tensor, mask: Tensor) -> Tensor:
        peaks = audio.abs().amax(1, keepdim=True).clamp(min=MIN_NORM)
        codes = mu_law_encoding(audio / peaks, MU_LAW_LEVELS)
        return (mu_law_decoding(codes, MU_LAW_LEVELS) * peaks).where(mask, 0)
