from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from recipe.errors import RecipeError
from recipe.model import synthetic_noise, waveform_augment
from recipe.model.config import NoiseConfig
from recipe.model.waveform_augment import NoiseBank, WaveformAugment, convolve_rows
from tests.model.helpers import build_small_model, make_small_batch

SAMPLE_RATE, CPU = 16_000, torch.device("cpu")
DISTORTIONS = ("reverberation", "additive", "band_limit", "mu_law", "noise_only")


def build_augment(sample_rate=SAMPLE_RATE, **options):
    torch.manual_seed(0)
    config = NoiseConfig(1.0, **dict.fromkeys(DISTORTIONS, 0.0))
    return WaveformAugment(replace(config, **options), sample_rate)


def make_audio(*lengths):
    return pad_sequence([0.1 * torch.randn(n) for n in lengths], True), torch.tensor(lengths)


def compute_band_power(rows, low_hz, high_hz):
    hz = torch.fft.rfftfreq(rows.shape[1], 1 / SAMPLE_RATE)
    return torch.fft.rfft(rows).abs().square()[:, (low_hz <= hz) & (hz < high_hz)].mean(1)


def test_snr_is_measured_inside_each_length():
    augment = build_augment(additive=1, min_snr_db=17, max_snr_db=17)
    audio, lengths = make_audio(70_000, 900)
    noise = augment(audio, lengths).audio - audio
    snr_db = 20 * (audio.norm(dim=1) / noise.norm(dim=1)).log10()
    assert snr_db.tolist() == pytest.approx([17, 17], abs=0.01)
    assert noise[0, -1000:].std() > 0.1 * noise[0].std()


@pytest.mark.parametrize("name", DISTORTIONS)
@pytest.mark.parametrize("sample_rate", [4000, 44_100])
def test_distortion_keeps_padding_silence_and_its_input(name, sample_rate):
    augment = build_augment(sample_rate, **{name: 1})
    audio, lengths = make_audio(3000, 1000, 1, 2000)
    audio[3] = 0
    original = audio.clone()
    distorted, is_distorted, is_noise_only = augment(audio, lengths)
    assert torch.equal(audio, original) and not torch.equal(distorted[:2], audio[:2])
    assert distorted.isfinite().all() and not distorted[1, 1000:].any()
    assert distorted[3].abs().max() < 1e-9
    assert is_distorted.all() and is_noise_only.tolist() == [name == "noise_only"] * 4


def test_only_the_share_of_rows_is_distorted():
    augment = build_augment(share=0.3, mu_law=1)
    audio, lengths = make_audio(*[50] * 1000)
    distorted, is_distorted, _ = augment(audio, lengths)
    assert torch.equal((distorted != audio).any(1), is_distorted)
    assert is_distorted.float().mean() == pytest.approx(0.3, abs=0.05)


def test_convolution_equals_numpy():
    audio, filters = torch.randn(1, 1000), torch.randn(1, 129)
    expected = np.convolve(audio[0], filters[0], "same")
    np.testing.assert_allclose(convolve_rows(audio, filters, 64)[0], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["reverberation", "band_limit"])
def test_filters_do_not_delay_the_speech(name):
    augment, audio = build_augment(**{name: 1}), torch.zeros(8, 4000)
    audio[:, 500] = 1
    distorted = augment(audio, torch.full((8,), 4000)).audio
    assert distorted.argmax(1).tolist() == [500] * 8


def test_band_limit_keeps_the_telephone_band_and_removes_high_frequencies():
    filters = synthetic_noise.generate_band_filters(20, SAMPLE_RATE, CPU)
    filters = torch.nn.functional.pad(filters, (0, 1000))
    assert compute_band_power(filters, 700, 3000).tolist() == pytest.approx([1] * 20, abs=0.01)
    assert compute_band_power(filters, 6200, 8000).max() < 1e-6


def test_mu_law_has_256_levels_at_any_gain():
    augment, (audio, lengths) = build_augment(mu_law=1), make_audio(20_000)
    distorted = augment(1e-3 * audio, lengths).audio / 1e-3
    assert 150 < len(distorted.unique()) <= 256
    assert (distorted - audio).norm() < 0.02 * audio.norm()


def test_generated_noise_has_many_colours_and_some_hum():
    torch.manual_seed(0)
    noise = synthetic_noise.generate_noise(64, SAMPLE_RATE, CPU)
    tilts = compute_band_power(noise, 200, 400) / compute_band_power(noise, 4000, 8000)
    assert tilts.min() < 0.3 and tilts.max() > 100
    peaks = torch.maximum(*(compute_band_power(noise, hz - 0.5, hz + 0.5) for hz in (100, 120)))
    assert 3 <= (peaks > 30 * compute_band_power(noise, 105, 115)).sum() <= 20


def test_recordings_are_used_but_speech_never_has_an_empty_transcript(monkeypatch):
    monkeypatch.setattr(waveform_augment, "RECORDED_PROBABILITY", 1)
    augment = build_augment(additive=1)
    signs = torch.tensor([[1.0], [-1.0]]).expand(2, 300)
    augment.noise_bank = NoiseBank(signs, is_speech_free=torch.tensor([True, False]))
    audio, lengths = make_audio(*[1000] * 20)
    added = augment(audio, lengths).audio - audio
    assert set(added.sign().mean(1).tolist()) == {-1, 1}
    augment.config = replace(augment.config, noise_only=1)
    assert (augment(audio, lengths).audio > 0).all()


def test_noise_only_rows_are_not_spliced_and_have_the_loss_of_an_empty_transcript():
    model = build_small_model()
    model.waveform_augment = build_augment(8000, noise_only=1)
    model.splice_fraction, model.word_boundaries = 1.0, {0: [(1, 10, 14)], 2: [(1, 8, 9)]}
    head_inputs = []
    model.head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs))
    assert model(*make_small_batch(), [0, 1, 2]).isfinite().all()
    model.eval()(*make_small_batch())
    assert [inputs[3].tolist() for inputs in head_inputs] == [[0, 0, 0], [3, 0, 2]]


@pytest.mark.parametrize("streaming", [False, True])
def test_feature_cache_neither_stores_nor_hides_the_noise(streaming):
    model = build_small_model(streaming=streaming)
    model.waveform_augment = build_augment(8000, share=0.5, additive=1)

    def compute_losses():
        torch.manual_seed(1)
        return torch.cat([model(*make_small_batch(), [0, 1, 2]) for _ in range(4)])

    expected = compute_losses()
    model.features.feature_cache = {}
    torch.testing.assert_close(compute_losses(), expected)
    assert model.features.feature_cache


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share": 1.5}, "noise.share must be in"),
        ({"mu_law": float("nan")}, "noise.mu_law must be in"),
        ({"min_snr_db": 50}, "must not exceed noise.max_snr_db"),
        ({"recordings": "musan"}, "noise.recordings is unused"),
    ],
)
def test_invalid_option_is_named(options, message):
    with pytest.raises(RecipeError, match=message):
        NoiseConfig(**options)
