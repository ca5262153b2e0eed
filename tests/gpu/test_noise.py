"""Waveform augmentation on a GPU. tests/gpu/test_training.py runs it in the captured step."""

import pytest
import torch

from recipe.model.config import NoiseConfig
from recipe.model.masking import build_length_mask
from recipe.model.waveform_augment import NoiseBank, WaveformAugment

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def distort_without_synchronising(config):
    torch.manual_seed(0)
    lengths, device = torch.randint(1000, 200_000, (32,)), torch.device("cuda")
    audio = torch.randn(32, 200_000, device=device) * build_length_mask(lengths, 200_000, device)
    augment = WaveformAugment(config, 16_000)
    augment.noise_bank = NoiseBank(torch.randn(4, 160_000, device=device), torch.arange(4) < 2)
    augment.impulse_responses = torch.randn(4, 16_000, device=device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            return audio, augment(audio, lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_all_distortions_are_reproducible_and_keep_the_padding():
    config = NoiseConfig(0.8, 0.5, 0.5, 0.5, 0.5, 0.5)
    audio, actual = distort_without_synchronising(config)
    torch.testing.assert_close(actual, distort_without_synchronising(config)[1], rtol=0, atol=0)
    assert actual.audio.isfinite().all() and not actual.audio[audio == 0].any()
    assert torch.equal((actual.audio != audio).any(1).cpu(), actual.is_distorted)


def test_noise_has_the_requested_snr():
    audio, actual = distort_without_synchronising(NoiseConfig(1, 0, 1, 0, 0, 0, 15, 15))
    snr_db = 20 * (audio.norm(dim=1) / (actual.audio - audio).norm(dim=1)).log10()
    assert snr_db.tolist() == pytest.approx([15] * 32, abs=0.01)
