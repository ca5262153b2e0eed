"""Greedy search on an exported model. A standalone module: it needs only NumPy and ONNX Runtime."""

import json
from functools import cached_property
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession, SessionOptions


class OnnxModel:
    def __init__(self, directory: str | Path, options: SessionOptions | None = None) -> None:
        self.directory, self.options = Path(directory), options
        config = json.loads((self.directory / "config.json").read_text())
        self.blank, self.loss = config["blank"], config["loss"]
        lines = (self.directory / "tokens.txt").read_text("utf-8").split("\n")
        self.pieces = [line.rpartition(" ")[0] for line in lines]
        step = self.directory / "step.onnx"
        self.step = InferenceSession(step, options) if step.exists() else None

    @cached_property
    def model(self) -> InferenceSession:
        return InferenceSession(self.directory / "model.onnx", self.options)

    @cached_property
    def streaming_model(self) -> InferenceSession:
        return InferenceSession(self.directory / "stream.onnx", self.options)

    def compute_frames(self, audio: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
        """Map (B, samples) float32 audio and its int64 lengths to frames and their counts."""
        return self.model.run(None, {"audio": audio, "lengths": lengths})

    def transcribe(self, audio: np.ndarray, lengths: np.ndarray) -> list[str]:
        rows = zip(*self.compute_frames(audio, lengths), strict=True)
        return [GreedySearch(self).accept(frames[:count]) for frames, count in rows]


class GreedySearch:
    def __init__(self, model: OnnxModel) -> None:
        self.model, self.text = model, ""
        # The last tokens for RNN-T, and the last frame's class for CTC.
        self.context = [model.blank] * model.loss.get("context", 1)

    def _search_frame(self, frame: np.ndarray) -> list[int]:
        model, tokens = self.model, []
        if model.step is None:
            previous, self.context = self.context[0], [int(frame.argmax())]
            return [] if self.context[0] in (previous, model.blank) else self.context
        for _ in range(model.loss["max_symbols_per_frame"]):
            inputs = {"frame": frame[None], "context": np.array([self.context], np.int64)}
            if (token := int(model.step.run(None, inputs)[0].argmax())) == model.blank:
                break
            tokens.append(token)
            self.context = [*self.context[1:], token]
        return tokens

    def accept(self, frames: np.ndarray) -> str:
        """Advance by (T, ...) frames, and return the text so far."""
        pieces = (self.model.pieces[t] for frame in frames for t in self._search_frame(frame))
        for character in "".join(piece for piece in pieces if piece != "<unk>"):
            if character != "\u2581":
                self.text += character
            elif self.text[-1:].strip():
                self.text += " "
        return self.text.rstrip()


class OnnxStream:
    """Transcribes one recording from blocks of mono float32 samples, at the model's rate."""

    def __init__(self, model: OnnxModel) -> None:
        self.session, self.search = model.streaming_model, GreedySearch(model)
        audio, _, *caches = self.session.get_inputs()
        self.chunk_samples, self.samples = audio.shape[1], np.empty(0, np.float32)
        self.caches = {
            cache.name: np.zeros([1, *cache.shape[1:]], bool if "bool" in cache.type else "float32")
            for cache in caches
        }
        self.text = ""

    def compute_frames(self, chunk: np.ndarray) -> np.ndarray:
        """Advance the caches by `chunk_samples`, or by fewer at the end of the recording."""
        audio = np.pad(chunk, (0, self.chunk_samples - len(chunk)))
        inputs = {"audio": audio[None], "lengths": np.array([len(chunk)], np.int64)}
        frames, counts, *caches = self.session.run(None, inputs | self.caches)
        self.caches = dict(zip(self.caches, caches, strict=True))
        return frames[0, : counts[0]]

    def accept(self, samples: np.ndarray) -> str:
        self.samples = np.concatenate([self.samples, samples], dtype=np.float32)
        while len(self.samples) >= self.chunk_samples:
            chunk, self.samples = np.split(self.samples, [self.chunk_samples])
            self.text = self.search.accept(self.compute_frames(chunk))
        return self.text

    def finish(self) -> str:
        return self.search.accept(self.compute_frames(self.samples))
