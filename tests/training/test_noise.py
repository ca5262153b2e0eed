"""Waveform augmentation in whole runs, and the user's directories of recordings."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch

import recipe
from benchmarks.bare_config import build_config
from recipe.errors import RecipeError
from recipe.model.config import DEFAULT_NOISE_SHARE, NoiseConfig
from recipe.training.callbacks import noise_recordings
from recipe.training.callbacks.noise_recordings import (
    RecordingFiles,
    load_impulse_response,
    load_noise_excerpt,
)
from recipe.training.run_directory import _hash_options
from tests.training.runner import assert_bitwise_equal, load_checkpoint, patch_training_step
from tests.training.test_resume import signal_self

MUSAN = ["noise/free-sound/noise-0.wav", "music/fma/music-0.wav", "speech/us-gov/speech-0.wav"]
OPENSLR_NOISES = [
    "pointsource_noises/noise-free-sound-0000.wav",
    "real_rirs_isotropic_noises/RVB2014_type1_noise_largeroom1_1.wav",
]
OPENSLR_RESPONSES = [
    "real_rirs_isotropic_noises/air_type1_air_binaural_office_0_1.wav",
    "simulated_rirs/smallroom/Room001/Room001-00001.wav",
]


def write_recordings(directory, names):
    for seed, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        samples = np.random.default_rng(seed).uniform(-0.5, 0.5, (2000, 2))
        soundfile.write(directory / name, samples, 8000)
    (directory / "README").write_text("not audio")
    return directory


def list_files(option, directory):
    return RecordingFiles(NoiseConfig(1.0, **{option: directory}), option)


def test_yaml_defaults_equal_the_schema_defaults():
    assert build_config({}).noise == NoiseConfig(DEFAULT_NOISE_SHARE)


def test_openslr_layout_is_split_into_noises_and_impulse_responses(tmp_path):
    root = write_recordings(tmp_path / "RIRS_NOISES", OPENSLR_NOISES + OPENSLR_RESPONSES)
    for option, names in ("recordings", OPENSLR_NOISES), ("impulse_responses", OPENSLR_RESPONSES):
        assert list_files(option, root).paths == [str(root / name) for name in names]


def test_musan_speech_and_music_are_marked(tmp_path):
    root = write_recordings(tmp_path / "speech/musan", MUSAN)
    for directories in root, [root / "noise", root / "music", root / "speech"]:
        files = list_files("recordings", directories)
        assert set(files.paths) - files.speech_paths == {str(root / MUSAN[0])}
        assert len(files.paths) == 3


def test_excerpts_of_a_long_file_have_a_fixed_size_and_random_offsets(tmp_path):
    soundfile.write(tmp_path / "ramp.wav", np.linspace(0, 1, 8000 * 100), 8000)
    rng = random.Random(0)
    excerpts = torch.stack([load_noise_excerpt(tmp_path / "ramp.wav", 8000, rng) for _ in range(9)])
    assert (excerpts[:, -1] - excerpts[:, 0]).tolist() == pytest.approx([0.1] * 9, abs=1e-3)
    assert excerpts[:, 0].std() > 0.1


def test_impulse_response_starts_at_the_direct_path_of_its_first_channel(tmp_path):
    samples = np.zeros((20_000, 2))
    samples[300, 0], samples[500, 0], samples[100, 1] = 0.25, 0.5, 0.9
    soundfile.write(tmp_path / "room.wav", samples, 8000)
    response = load_impulse_response(tmp_path / "room.wav", 8000)
    assert response.shape == (8000,) and response.nonzero()[:, 0].tolist() == [0, 200]


def test_unusable_files_are_reported_once_and_none_usable_is_an_error(tmp_path, capsys):
    root = write_recordings(tmp_path / "noise", ["good.wav"])
    (root / "damaged.wav").write_bytes(b"RIFF")
    soundfile.write(root / "silent.wav", np.zeros(100), 8000)
    files, rng = list_files("recordings", root), random.Random(0)

    def load_paths():
        return files.load_sample(lambda path: load_noise_excerpt(path, 8000, rng), rng)[0]

    assert {*load_paths(), *load_paths()} == {str(root / "good.wav")}
    damaged_warning, silent_warning = capsys.readouterr().err.splitlines()
    assert "damaged.wav" in damaged_warning and "silent.wav: it is silent" in silent_warning
    (root / "good.wav").unlink()
    with pytest.raises(RecipeError, match=r"noise\.recordings has no usable file"):
        load_paths()


def test_missing_or_empty_directory_is_named(tmp_path):
    with pytest.raises(RecipeError, match=r"noise\.recordings: .*absent is not a directory"):
        list_files("recordings", tmp_path / "absent")
    with pytest.raises(RecipeError, match="has no impulse responses"):
        list_files("impulse_responses", write_recordings(tmp_path, OPENSLR_NOISES))


def test_run_with_recordings_resumes_exactly_and_its_model_needs_none(runner, monkeypatch):
    monkeypatch.setattr(noise_recordings, "STEPS_PER_SAMPLE", 2)
    monkeypatch.setattr(noise_recordings, "SAMPLE_SIZE", 3)
    root = write_recordings(runner.root / "sounds", MUSAN + OPENSLR_RESPONSES)
    common = "noise.share=1", "noise.reverberation=1", "trainer.max_steps=5", "logger=none"

    def train(name, directory):
        options = f"noise.recordings=[{directory}]", f"noise.impulse_responses={directory}"
        return runner.run_in_process(name, *common, *options)

    banks = []
    with patch_training_step(lambda m, _: banks.append(m.model.waveform_augment.noise_bank)):
        expected = train("uninterrupted", root)
    assert banks[0] is banks[1] and not torch.equal(banks[1].excerpts, banks[2].excerpts)
    with signal_self(2), pytest.raises(SystemExit):
        train("interrupted", root)
    moved = root.rename(runner.root / "moved")
    assert_bitwise_equal(train("interrupted", moved), expected)
    shutil.rmtree(moved)
    assert recipe.load(expected / "best.ckpt").transcribe([(np.ones(8000), 8000)]) != [None]


def test_run_that_predates_the_noise_options_resumes_without_noise(runner):
    common = "trainer.max_steps=3", "logger=none"
    expected = runner.run_in_process("uninterrupted", *common, "noise.share=0")
    with signal_self(0), pytest.raises(SystemExit):
        runner.run_in_process("old", *common, "noise.share=0")
    checkpoint = load_checkpoint(path := runner.root / "old/last.ckpt")
    checkpoint["run"] = {k: v for k, v in checkpoint["run"].items() if not k.startswith("noise.")}
    torch.save(checkpoint, path)
    with pytest.raises(SystemExit, match=r"noise\.share was 0"):
        runner.run_in_process("old", *common, "noise.share=0.9")
    with signal_self(1), pytest.raises(SystemExit):
        runner.run_in_process("old", *common)
    assert_bitwise_equal(runner.run_in_process("old", *common), expected)


def test_slurm_hash_ignores_only_the_default_noise():
    def compute_hash(config, share):
        return _hash_options(replace(config, noise=NoiseConfig(share)), True)

    config, finetuning = build_config({}), build_config({"finetune.checkpoint": "model"})
    assert len({compute_hash(config, share) for share in (0, DEFAULT_NOISE_SHARE, 1)}) == 3
    assert compute_hash(finetuning, 0) == compute_hash(finetuning, DEFAULT_NOISE_SHARE)
