import json
import shutil
from itertools import groupby

import pytest
import torch

import recipe
from recipe.checkpoint.format import load_model
from recipe.cli import export, transcribe
from recipe.errors import RecipeError
from recipe.inference.encoding import pad_rows
from tests.checkpoint.tiny_parakeet import SENTENCES, train_sentencepiece, write_tiny_parakeet

COMMIT = "0123456789" * 4


@pytest.fixture
def directory(tmp_path):
    write_tiny_parakeet(tmp_path / "parakeet")
    return tmp_path / "parakeet"


@pytest.mark.parametrize("head", ["ctc", "tdt"])
@pytest.mark.parametrize("sample_counts", [[16_000], [20_480, 1_279, 9_001, 12_800]])
@torch.no_grad()
def test_outputs_equal_transformers(tmp_path, head, sample_counts):
    oracle, extractor = write_tiny_parakeet(tmp_path, head)
    model = load_model(tmp_path, requires_head=False).model
    waveforms = [0.1 * torch.randn(count) for count in sample_counts]
    inputs = extractor([w.numpy() for w in waveforms], sampling_rate=16_000, return_tensors="pt")
    features, lengths = model.features(*pad_rows(waveforms))
    assert torch.equal(lengths, inputs["attention_mask"].sum(1))
    torch.testing.assert_close(features, inputs["input_features"], atol=1e-3, rtol=0)
    expected = oracle.encoder(**inputs)
    is_valid = expected.attention_mask.bool()
    encoded, frame_counts = model.encoder(features, lengths)
    assert torch.equal(frame_counts, is_valid.sum(1))
    torch.testing.assert_close(
        encoded[is_valid], expected.last_hidden_state[is_valid], atol=1e-4, rtol=0
    )
    if head == "ctc":
        log_probs = model.head.compute_frame_outputs(encoded)[is_valid]
        expected_log_probs = oracle(**inputs).logits.log_softmax(2)[is_valid]
        torch.testing.assert_close(log_probs, expected_log_probs, atol=1e-4, rtol=0)
        assert model.recognize(*pad_rows(waveforms)) == [
            [token for token, _ in groupby(row) if token != oracle.config.pad_token_id]
            for row in oracle.generate(**inputs).tolist()
        ]


def test_rebuilt_tokenizer_equals_the_original(directory):
    texts = [*SENTENCES, "seventeen even tones", "é"]
    assert load_model(directory).tokenizer.encode(texts) == train_sentencepiece().encode(texts)


@pytest.fixture
def hub_cache(directory, tmp_path, monkeypatch):
    """An offline cache that holds the repository owner/tiny."""
    repository = tmp_path / "cache/models--owner--tiny"
    shutil.copytree(directory, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    for revision in ("main", "v1"):
        (repository / "refs" / revision).write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.usefixtures("hub_cache")
@pytest.mark.parametrize("revision", ["", "@v1", f"@{COMMIT}"])
def test_hub_id_loads_from_the_offline_cache(directory, clips, revision):
    source = f"owner/tiny{revision}"
    assert recipe.load(source).transcribe(clips) == recipe.load(directory).transcribe(clips)
    loaded = load_model(source)
    assert loaded.source == f"owner/tiny@{COMMIT}"
    assert "https://huggingface.co/owner/tiny" in loaded.attribution


@pytest.mark.usefixtures("hub_cache")
@pytest.mark.parametrize("source", ["owner/absent", "owner/tiny@v2"])
def test_unavailable_hub_id_is_rejected(source):
    with pytest.raises(RecipeError, match=f"{source} is not a local path"):
        load_model(source)


@pytest.mark.parametrize(
    ("file_name", "change", "message"),
    [
        ("config.json", {"model_type": "whisper"}, "model_type is 'whisper'"),
        ("config.json", {"pad_token_id": 0}, "pad_token_id is 0"),
        ("config.json", {"encoder_config": {}}, "'num_attention_heads' is missing"),
        ("preprocessor_config.json", {"preemphasis": 0.5}, "preemphasis is 0.5"),
        ("config.json", None, "directory without config.json"),
        ("model.safetensors", None, "no model.safetensors"),
        ("tokenizer.json", None, "tokenizer.json"),
    ],
)
def test_unsupported_model_is_rejected(directory, file_name, change, message):
    path = directory / file_name
    if change:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    else:
        path.unlink()
    with pytest.raises(RecipeError, match=message):
        load_model(directory)


def test_transcribing_with_a_tdt_model_names_the_cause(tmp_path, clips, run_expecting_error):
    write_tiny_parakeet(tmp_path / "tdt", "tdt")
    assert "TDT head is not supported" in run_expecting_error(transcribe.main, "tdt", clips[0])


def test_large_export_has_external_weights_and_the_attribution(tmp_path, run_command, monkeypatch):
    monkeypatch.setattr("recipe.inference.export.MAX_EMBEDDED_WEIGHT_BYTES", 0)
    onnxruntime = pytest.importorskip("onnxruntime")
    write_tiny_parakeet(tmp_path / "parakeet", layer_count=1)
    status, _, stderr = run_command(export.main, "parakeet", "onnx")  # it compares with PyTorch
    assert status == 0, stderr
    assert (tmp_path / "onnx/model.onnx.data").stat().st_size
    notice = (tmp_path / "onnx/NOTICE.txt").read_text()
    assert "NVIDIA and Suno.ai" in notice
    assert "https://creativecommons.org/licenses/by/4.0/" in notice
    assert str(tmp_path) not in notice
    metadata = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").get_modelmeta()
    assert metadata.custom_metadata_map["attribution"] in notice


def test_cased_vocabulary_keeps_case_and_punctuation(tmp_path):
    write_tiny_parakeet(tmp_path, layer_count=1)
    assert load_model(tmp_path).tokenizer.normalize("Oh, Bud") == "oh bud"
    path = tmp_path / "tokenizer.json"
    path.write_text(path.read_text().replace('"q"', '"Q"'))
    assert load_model(tmp_path).tokenizer.normalize("Oh, Bud") == "Oh, Bud"
