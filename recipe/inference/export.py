"""Export a model to ONNX. `onnx_model.py` shows how to run the result."""

import json
import logging
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from recipe.checkpoint.format import LoadedModel
from recipe.errors import RecipeError
from recipe.model.conformer import Conformer
from recipe.model.recognizer import Recognizer
from recipe.model.streaming import Caches, StreamingStep
from recipe.runtime.log import logger

OPTIONAL_FILES = ("model.onnx.data", "stream.onnx", "stream.onnx.data", "step.onnx", "NOTICE.txt")
EXPORTED_FILES = ("model.onnx", "tokens.txt", "tokenizer.model", "config.json", *OPTIONAL_FILES)
MAX_EMBEDDED_WEIGHT_BYTES = 1_900_000_000  # a protobuf message holds at most 2 GiB
OPSET = 20
MAX_OUTPUT_ERROR, MAX_INT8_RELATIVE_ERROR = 0.01, 0.2
TOKENIZER_PATH_FIELDS = {
    "trainer_spec": ("input", "model_prefix", "seed_sentencepieces_file"),
    "normalizer_spec": ("normalization_rule_tsv",),
    "denormalizer_spec": ("normalization_rule_tsv",),
}


class FrameEncoder(nn.Module):
    def __init__(self, model: Recognizer) -> None:
        super().__init__()
        self.model = model

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        encoded, lengths = self.model.encode(audio, lengths)
        return self.model.head.compute_frame_outputs(encoded), lengths


class Graph(NamedTuple):
    module: nn.Module
    inputs: tuple[Any, ...]  # examples
    axes: Any  # the dynamic axes of each input
    output_names: list[str]
    input_names: list[str] | None = None  # None: the names of the module's parameters


def _write_graph(graph: Graph, path: Path, attribution: str | None, int8: bool) -> None:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    from recipe.inference.onnx_quantization import quantize_weights

    logger.info(f"exporting {path.name}")
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # An attention bias that requires a gradient would be traced with another kernel's strides.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            graph.module.eval(),
            graph.inputs,
            input_names=graph.input_names,
            output_names=graph.output_names,
            dynamic_shapes=graph.axes,
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    # The exporter annotates each node with a stack trace, which contains local paths.
    ClearMetadataAndDocStringPass()(program.model)
    if attribution:
        program.model.metadata_props["attribution"] = attribution
    if int8:
        quantize_weights(program.model.graph)
    weights = (value.const_value for value in program.model.graph.initializers.values())
    weight_bytes = sum(weight.nbytes for weight in weights if weight is not None)
    program.save(path, external_data=weight_bytes > MAX_EMBEDDED_WEIGHT_BYTES)


def _remove_tokenizer_paths(tokenizer_model: bytes) -> bytes:
    """A SentencePiece model that was trained from files records their paths."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model = ModelProto.FromString(tokenizer_model)
    for name, fields in TOKENIZER_PATH_FIELDS.items():
        for field in fields if model.HasField(name) else ():
            getattr(model, name).ClearField(field)
    return model.SerializeToString()


def _generate_noise(seconds: list[float], sample_rate: int) -> tuple[Tensor, Tensor]:
    lengths = (torch.tensor(seconds) * sample_rate).long()
    generator = torch.Generator().manual_seed(0)
    return 0.1 * torch.randn(len(lengths), int(lengths.max()), generator=generator), lengths


def _list_graphs(model: Recognizer, streaming_step: StreamingStep | None) -> dict[str, Graph]:
    batch_axis, outputs = {0: "batch"}, ["frames", "counts"]
    inputs = _generate_noise([2, 1], model.config.features.sample_rate)
    axes = batch_axis | {1: "samples"}, batch_axis
    graphs = {"model.onnx": Graph(FrameEncoder(model), inputs, axes, outputs)}
    if step := model.head.get_exported_step():
        graphs["step.onnx"] = Graph(*step, (batch_axis, batch_axis), ["log_probs"])
    if streaming_step:
        caches = streaming_step.create_caches(2)
        graphs["stream.onnx"] = Graph(
            streaming_step,
            (torch.zeros(2, streaming_step.chunk_samples), torch.tensor([2, 1]), caches),
            (batch_axis, batch_axis, Caches._make([batch_axis] * len(caches))),
            outputs + [f"next_{name}" for name in Caches._fields],
            ["audio", "lengths", *Caches._fields],
        )
    return graphs


def _compare_frames(actual: np.ndarray, expected: Tensor, int8: bool) -> None:
    if actual.shape != expected.shape:
        raise RecipeError(f"ONNX Runtime gives {len(actual)} frames, and PyTorch {len(expected)}")
    difference = torch.from_numpy(actual) - expected
    error = difference.norm() / expected.norm() if int8 else difference.abs().max()
    if not error < (MAX_INT8_RELATIVE_ERROR if int8 else MAX_OUTPUT_ERROR):
        raise RecipeError(f"ONNX Runtime's output differs from PyTorch's by {error:.3g}")


@torch.no_grad()
def _verify_export(
    model: Recognizer, streaming_step: StreamingStep | None, directory: Path, int8: bool
) -> None:
    """Compare with PyTorch at another batch size and other lengths than those exported."""
    from recipe.inference.onnx_model import OnnxModel, OnnxStream

    exported = OnnxModel(directory)
    audio, lengths = _generate_noise([0.37, 3.11, 1.5], model.config.features.sample_rate)
    actual, counts = exported.compute_frames(audio.numpy(), lengths.numpy())
    for row, (expected, count) in enumerate(zip(*FrameEncoder(model)(audio, lengths), strict=True)):
        _compare_frames(actual[row, : counts[row]], expected[:count], int8)
    if streaming_step:
        stream, caches = OnnxStream(exported), streaming_step.create_caches(1)
        for chunk in audio[1].split(streaming_step.chunk_samples):
            expected, caches = streaming_step.encode_chunk(chunk, caches)
            _compare_frames(stream.compute_frames(chunk.numpy()), expected, int8)


def export_onnx(
    loaded: LoadedModel, output_directory: Path, int8: bool = False, chunk_ms: float | None = None
) -> list[Path]:
    """Verify the files in a staging directory, move them, and return their paths."""
    if not all(map(find_spec, ("onnxruntime", "onnxscript"))):
        raise RecipeError('export requires the onnx extra: pip install "conformer-recipe[onnx]"')
    model, tokenizer = loaded.model, loaded.tokenizer
    can_stream = model.config.encoder.streaming and isinstance(model.encoder, Conformer)
    streaming_step = StreamingStep(model, chunk_ms) if can_stream or chunk_ms is not None else None
    settings = {
        "features": asdict(model.config.features),
        "loss": model.config.loss,
        "blank": len(tokenizer),
        "frame_seconds": loaded.frame_seconds,
        "clip_seconds": loaded.clip_seconds,
        "chunk_samples": streaming_step and streaming_step.chunk_samples,
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=output_directory) as temporary:
        staging_directory = Path(temporary)
        for name, graph in _list_graphs(model, streaming_step).items():
            _write_graph(graph, staging_directory / name, loaded.attribution, int8)
        if loaded.attribution:
            notice = f"{loaded.attribution}\nExported to ONNX{', with int8 weights' * int8}.\n"
            (staging_directory / "NOTICE.txt").write_text(notice, "utf-8")
        lines = (f"{piece} {token}\n" for token, piece in enumerate([*tokenizer.pieces, "<blk>"]))
        (staging_directory / "tokens.txt").write_text("".join(lines), "utf-8")
        (staging_directory / "tokenizer.model").write_bytes(
            _remove_tokenizer_paths(tokenizer.model)
        )
        (staging_directory / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        _verify_export(model, streaming_step, staging_directory, int8)
        for name in OPTIONAL_FILES:  # from a previous export
            (output_directory / name).unlink(missing_ok=True)
        return [
            file.replace(output_directory / file.name)
            for file in sorted(staging_directory.iterdir())
        ]
