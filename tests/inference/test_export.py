from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch

import recipe
from recipe.audio.loading import Clip, load_audio
from recipe.cli import export
from recipe.inference.encoding import pad_rows
from recipe.text.tokenizer import Tokenizer
from tests.fixtures.make import generate_random_tones


def test_onnx_runtime_gives_the_same_transcripts(checkpoint, clips, tmp_path, run_command):
    pytest.importorskip("onnxruntime")
    from recipe.inference.onnx_model import OnnxModel

    assert run_command(export.main, checkpoint, "onnx")[0] == 0
    local_paths = [bytes(Path(module.__file__).parent) for module in (recipe, torch)]
    for file in (tmp_path / "onnx").iterdir():
        assert not any(local_path in file.read_bytes() for local_path in local_paths)
    exported, expected = OnnxModel(tmp_path / "onnx"), recipe.load(checkpoint).transcribe(clips)
    waveforms = [load_audio(Clip(str(clip)), 16_000) for clip in clips]
    for count in (1, 5):
        assert (
            exported.transcribe(*map(torch.Tensor.numpy, pad_rows(waveforms[:count])))
            == expected[:count]
        )


def test_exported_tokenizer_has_no_training_path(tmp_path):
    pytest.importorskip("onnx")
    from recipe.inference.export import _remove_tokenizer_paths

    (tmp_path / "text").write_text("one two three")
    sentencepiece.SentencePieceTrainer.train(
        input=tmp_path / "text", model_prefix=tmp_path / "a", model_type="char", minloglevel=2
    )
    original = (tmp_path / "a.model").read_bytes()
    exported = _remove_tokenizer_paths(original)
    assert bytes(tmp_path) in original
    assert bytes(tmp_path) not in exported
    assert Tokenizer(exported).encode(["two one"]) == Tokenizer(original).encode(["two one"])


@pytest.mark.parametrize("checkpoint", ["rnnt"], indirect=True)
def test_exported_stream_equals_the_python_stream(streaming_checkpoint, tmp_path, run_command):
    pytest.importorskip("onnxruntime")
    from recipe.inference.onnx_model import OnnxModel, OnnxStream

    assert run_command(export.main, streaming_checkpoint, "onnx", "--chunk-ms", 320)[0] == 0
    exported = OnnxStream(OnnxModel(tmp_path / "onnx"))
    stream = recipe.load(streaming_checkpoint).stream(chunk_ms=320)
    for block in np.array_split(generate_random_tones(2.5), 3):
        assert exported.accept(block) == stream.accept(block).text != ""
    assert exported.finish() == stream.finish().text


def test_int8_weights_are_a_quarter_of_the_size_and_close(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from recipe.inference.export import Graph, _write_graph

    torch.manual_seed(0)
    layers = torch.nn.Conv2d(32, 96, 3), torch.nn.Flatten(2), torch.nn.Linear(256, 128)
    module, x = torch.nn.Sequential(*layers), torch.randn(2, 32, 18, 18)
    with torch.no_grad():
        for layer in layers[::2]:
            layer.weight[0] *= 100  # one scale for a whole tensor would erase the other channels
        expected = module(x)[:, 1:, 1:]
    _write_graph(Graph(module, (x,), None, ["y"], ["x"]), path := tmp_path / "a.onnx", None, True)
    assert path.stat().st_size < 0.27 * sum(weight.nbytes for weight in module.parameters())
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert (torch.from_numpy(actual[:, 1:, 1:]) - expected).norm() < 0.02 * expected.norm()
