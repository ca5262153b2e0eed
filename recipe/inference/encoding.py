"""Run a model's encoder on chunks of audio. Shared by transcription and alignment."""

import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from recipe.audio.loading import AudioError, Clip, load_audio
from recipe.checkpoint.format import LoadedModel
from recipe.errors import RecipeError
from recipe.inference.chunks import Chunk, Recording
from recipe.model.conformer import Conformer
from recipe.model.quantization import has_int8_kernels, quantize_encoder
from recipe.runtime.gpu import resolve_device
from recipe.runtime.precision import inference_autocast

CPU_BATCH_SECONDS, GPU_BATCH_SECONDS = 60, 600
MAX_MMAP_THRESHOLD_BYTES = 31 << 20  # just below the limit of glibc's dynamic threshold
MIN_INT8_DIM = 1024  # by default, a narrower encoder stays in float32
CALIBRATION_CLIP = Clip(str(Path(__file__).parents[1] / "data/demo/audio/adam.opus"), duration=4)

ProgressCallback = Callable[[float], object]  # receives the fractional count of completed files


def _raise_mmap_threshold() -> None:
    """Make glibc reuse the encoder's temporary buffers instead of faulting them in for each batch.

    Freeing a mapped block raises M_MMAP_THRESHOLD to its size, and M_TRIM_THRESHOLD to twice that.
    """
    torch.empty(MAX_MMAP_THRESHOLD_BYTES, dtype=torch.uint8, device="cpu")


def pad_rows(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    return pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])


class ChunkEncoder:
    """A loaded model on its device. `int8` quantises it in place; None: if it is large."""

    def __init__(
        self,
        loaded: LoadedModel,
        device: str | None = None,
        batch_seconds: float | None = None,
        int8: bool | None = None,
    ) -> None:
        try:
            self.device = resolve_device(
                device, "--device cpu (device=cpu in asr-evaluate and Python)"
            )
            self.model = loaded.model.to(self.device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise RecipeError(f"cannot use device {device}: {error}") from None
        if batch_seconds is not None and not batch_seconds > 0:
            raise RecipeError(f"batch_seconds must be positive, got {batch_seconds}")
        default_seconds = CPU_BATCH_SECONDS if self.device.type == "cpu" else GPU_BATCH_SECONDS
        self.batch_seconds = batch_seconds or default_seconds
        _raise_mmap_threshold()
        self.tokenizer, self.clip_seconds = loaded.tokenizer, loaded.clip_seconds
        self.sample_rate = self.model.config.features.sample_rate
        supports_int8 = has_int8_kernels(self.device) and isinstance(self.model.encoder, Conformer)
        if int8 and not supports_int8:
            raise RecipeError("int8 needs an x86 CPU with AVX2, and the built-in encoder")
        if int8 or (
            int8 is None and supports_int8 and self.model.config.encoder.dim >= MIN_INT8_DIM
        ):
            self._quantize()
        self.frame_seconds = loaded.frame_seconds
        self.token_texts = [
            " " * piece.startswith("\u2581") + self.tokenizer.decode([token])
            for token, piece in enumerate(self.tokenizer.pieces)
        ]

    def _quantize(self) -> None:
        features = self.model.features(*pad_rows([load_audio(CALIBRATION_CLIP, self.sample_rate)]))
        quantize_encoder(self.model.encoder, *features)

    def open_recording(self, clip: Clip) -> Recording:
        if clip.data is None and os.path.isdir(clip.path) and os.access(clip.path, os.R_OK):
            raise AudioError("the directory has no audio files")
        return Recording(clip, self.sample_rate, self.clip_seconds)

    def encode_chunks(self, chunks: list[Chunk]) -> tuple[Tensor, Tensor]:
        audio, lengths = pad_rows([chunk.audio for chunk in chunks])
        with inference_autocast(self.device):
            encoded, lengths = self.model.encode(audio.to(self.device), lengths)
        return encoded.float(), lengths
