"""Score checkpoints on a manifest with noise added at given signal-to-noise ratios.

python -m benchmarks.noise MANIFEST CHECKPOINT... [--snr 20 10] [--babble OTHER_MANIFEST]

The SNR compares the mean powers of a whole clip and its noise. All checkpoints get the same audio.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import recipe
from benchmarks.inference_checks import read_manifest
from benchmarks.measure import print_table
from recipe.audio.loading import load_audio
from recipe.scoring import Transcript, word_error_rate

SAMPLE_RATE = 16_000
BABBLE_TALKER_COUNT = 6
SIREN_HZ, SIREN_DEVIATION_HZ, SIREN_CYCLES_PER_SECOND = 1000, 400, (0.3, 3.0)
NoiseGenerator = Callable[[int, np.random.Generator], np.ndarray]


def compute_rms(samples: np.ndarray) -> float:
    return max(float(np.sqrt(np.square(samples).mean())), 1e-10)


def generate_white_noise(sample_count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal(sample_count)


def generate_siren(sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """A tone with a swept frequency and a third harmonic. Training generates nothing like it."""
    cycles = rng.uniform(*SIREN_CYCLES_PER_SECOND) * np.arange(sample_count) / SAMPLE_RATE
    hz = SIREN_HZ + SIREN_DEVIATION_HZ * np.sin(2 * np.pi * (cycles + rng.random()))
    phase = 2 * np.pi * hz.cumsum() / SAMPLE_RATE
    return np.sin(phase) + np.sin(3 * phase) / 3


def generate_babble(
    utterances: list[np.ndarray], sample_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sum random `utterances` at equal levels. Training never generates this either."""
    talkers = (utterances[i] for i in rng.integers(len(utterances), size=BABBLE_TALKER_COUNT))
    shifted = (np.roll(wave, rng.integers(len(wave))) / compute_rms(wave) for wave in talkers)
    return np.sum([np.resize(wave, sample_count) for wave in shifted], axis=0)


def add_noise(waves: list[np.ndarray], generate: NoiseGenerator, snr_db: float) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    noises = [generate(len(wave), rng) for wave in waves]
    return [
        wave + noise * (compute_rms(wave) / compute_rms(noise) * 10 ** (-snr_db / 20))
        for wave, noise in zip(waves, noises, strict=True)
    ]


def load_manifest(path: Path) -> tuple[list[np.ndarray], list[str]]:
    clips, texts = read_manifest(path)
    return [load_audio(clip, SAMPLE_RATE).numpy() for clip in clips], texts


def score_checkpoints(
    checkpoints: list[str], manifest: Path, snrs_db: list[float], babble_manifest: Path | None
) -> Iterator[dict[str, object]]:
    waves, texts = load_manifest(manifest)
    generators: dict[str, NoiseGenerator] = {"White": generate_white_noise, "Siren": generate_siren}
    if babble_manifest:
        generators["Babble"] = partial(generate_babble, load_manifest(babble_manifest)[0])
    conditions = {"Clean": waves} | {
        f"{name} {snr_db:g} dB": add_noise(waves, generate, snr_db)
        for name, generate in generators.items()
        for snr_db in snrs_db
    }
    for checkpoint in checkpoints:
        model, row = recipe.load(checkpoint), dict[str, object](Checkpoint=checkpoint)
        references = list(map(model.tokenizer.normalize, texts))
        for name, audio in conditions.items():
            hypotheses = model.transcribe([(wave, SAMPLE_RATE) for wave in audio])
            pairs = zip(references, hypotheses, strict=True)
            row[name] = word_error_rate(Transcript(text, output or "") for text, output in pairs)
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--snr", type=float, nargs="+", default=[20.0, 10.0], help="in dB")
    parser.add_argument("--babble", type=Path, help="a manifest of other speakers, to mix")
    options = parser.parse_args()
    print_table(
        score_checkpoints(options.checkpoints, options.manifest, options.snr, options.babble)
    )
