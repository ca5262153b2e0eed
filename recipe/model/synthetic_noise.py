"""Generate random noise and impulse responses on any device. Each function returns (B, samples)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

NOISE_PERIOD_SAMPLES = 1 << 14
MIN_NOISE_HZ = 50  # the spectrum is flat below, or inaudible rumble would take all the power
SPECTRAL_EXPONENTS = -1.0, 2.0  # power falls as frequency**-exponent: 0 is white, 2 is brown
MAX_RIPPLE_DB, RIPPLE_POINT_COUNT = 10.0, 12
HUM_PROBABILITY, HUM_HARMONIC_COUNT, HUM_TO_NOISE_DB = 0.15, 12, (0.0, 20.0)
MODULATION_PROBABILITY, MAX_MODULATION_DB, MODULATION_POINT_COUNT = 0.3, 12.0, 6

IMPULSE_RESPONSE_SECONDS = 0.5
RT60_SECONDS, DIRECT_TO_REVERBERANT_DB = (0.1, 0.7), (-3.0, 12.0)

FILTER_RADIUS = 64  # samples
LOW_CUTOFF_HZ, MIN_HIGH_CUTOFF_HZ = (0.0, 300.0), 3400.0


def draw_uniform(bounds: tuple[float, float], row_count: int, device: torch.device) -> Tensor:
    """Return a (row_count, 1) column."""
    return torch.empty(row_count, 1, device=device).uniform_(*bounds)


def convert_db_to_amplitude(decibels: Tensor) -> Tensor:
    return (decibels * (math.log(10) / 20)).exp()


def normalize_energy(rows: Tensor) -> Tensor:
    return F.normalize(rows, dim=1)


def _draw_gain_curves(max_db: Tensor, point_count: int, size: int) -> Tensor:
    """Interpolate random gains within +-`max_db[b]`. A curve ends at its first gain."""
    points = max_db * torch.empty(len(max_db), point_count, device=max_db.device).uniform_(-1, 1)
    gains = convert_db_to_amplitude(torch.cat([points, points[:, :1]], 1))
    return F.interpolate(gains[:, None], size, mode="linear", align_corners=True)[:, 0]


def _add_hum(amplitudes: Tensor, bin_hz: float) -> Tensor:
    """Add the harmonics of 50 or 60 Hz to some rows of unit-energy spectra."""
    row_count, device = len(amplitudes), amplitudes.device
    mains_hz = 50 + 10 * torch.randint(2, (row_count, 1), device=device)
    harmonics = torch.arange(1, HUM_HARMONIC_COUNT + 1, device=device)
    bins = (mains_hz * harmonics / bin_hz).round().long().clamp(max=amplitudes.shape[1] - 1)
    peaks = normalize_energy(torch.rand(bins.shape, device=device) / harmonics)
    peaks *= convert_db_to_amplitude(draw_uniform(HUM_TO_NOISE_DB, row_count, device))
    peaks *= draw_uniform((0, 1), row_count, device) < HUM_PROBABILITY
    return amplitudes.scatter_add(1, bins, peaks)


def generate_noise(row_count: int, sample_rate: int, device: torch.device) -> Tensor:
    """Return one period of coloured noise. Some rows have mains hum, or a varying level."""
    bin_count, bin_hz = NOISE_PERIOD_SAMPLES // 2 + 1, sample_rate / NOISE_PERIOD_SAMPLES
    log_hz = (torch.arange(bin_count, device=device) * bin_hz).clamp(min=MIN_NOISE_HZ).log()
    amplitudes = (log_hz * draw_uniform(SPECTRAL_EXPONENTS, row_count, device) / -2).exp()
    ripple_db = draw_uniform((0, MAX_RIPPLE_DB), row_count, device)
    amplitudes *= _draw_gain_curves(ripple_db, RIPPLE_POINT_COUNT, bin_count)
    amplitudes = _add_hum(normalize_energy(amplitudes), bin_hz)
    spectrum = torch.randn(row_count, bin_count, 2, device=device) * amplitudes[..., None]
    noise = torch.fft.irfft(torch.view_as_complex(spectrum), norm="ortho")
    modulation_db = draw_uniform((0, MAX_MODULATION_DB), row_count, device)
    modulation_db *= draw_uniform((0, 1), row_count, device) < MODULATION_PROBABILITY
    return noise * _draw_gain_curves(modulation_db, MODULATION_POINT_COUNT, NOISE_PERIOD_SAMPLES)


def generate_impulse_responses(row_count: int, sample_rate: int, device: torch.device) -> Tensor:
    """Return a direct path at sample 0, then exponentially decaying noise, with unit energy."""
    seconds = torch.arange(round(IMPULSE_RESPONSE_SECONDS * sample_rate), device=device)
    decay_db = -60 * seconds / sample_rate / draw_uniform(RT60_SECONDS, row_count, device)
    responses = normalize_energy(torch.randn_like(decay_db) * convert_db_to_amplitude(decay_db))
    direct_db = draw_uniform(DIRECT_TO_REVERBERANT_DB, row_count, device)
    responses[:, :1] = convert_db_to_amplitude(direct_db)
    return normalize_energy(responses)


def generate_band_filters(row_count: int, sample_rate: int, device: torch.device) -> Tensor:
    """Return windowed-sinc band-pass filters, which delay a signal by FILTER_RADIUS samples.

    The narrowest is the telephone band.
    """
    offsets = torch.arange(-FILTER_RADIUS, FILTER_RADIUS + 1, device=device)
    nyquist_hz = sample_rate / 2

    def draw_low_pass(bounds_hz: tuple[float, float]) -> Tensor:
        cutoff = draw_uniform(bounds_hz, row_count, device) / nyquist_hz
        return cutoff * torch.sinc(cutoff * offsets)

    min_high_hz = min(MIN_HIGH_CUTOFF_HZ, nyquist_hz)
    filters = draw_low_pass((min_high_hz, (min_high_hz + nyquist_hz) / 2))
    filters -= draw_low_pass(LOW_CUTOFF_HZ)
    return filters * torch.blackman_window(len(offsets), periodic=False, device=device)
