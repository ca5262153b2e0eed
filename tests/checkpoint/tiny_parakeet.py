"""Write tiny random Parakeet models with transformers, which is the tests' oracle."""

import base64
import io
import json

import pytest
import sentencepiece
import torch
from sentencepiece.sentencepiece_model_pb2 import ModelProto

SENTENCES = ["one two three four five", "six seven eight nine zero", "oh don't jump quickly, bud"]
MODEL_CARD = "---\nlicense: cc-by-4.0\n---\nDeveloped by NVIDIA NeMo and Suno.ai.\n"


def train_sentencepiece():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES),
        model_writer=model,
        model_type="bpe",
        vocab_size=48,
        normalization_rule_name="nmt_nfkc_cf",  # folds case, as the released CTC model does
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def describe_tokenizer(processor):
    vocabulary = {processor.id_to_piece(token): token for token in range(len(processor))}
    added_tokens = [{"id": 0, "content": "<unk>"}, {"id": len(processor), "content": "<pad>"}]
    model = {"type": "BPE", "unk_token": "<unk>", "vocab": vocabulary}
    specification = ModelProto.FromString(processor.serialized_model_proto()).normalizer_spec
    character_map = base64.b64encode(specification.precompiled_charsmap).decode()
    normalizer = {"precompiled_charsmap": character_map}
    return {"added_tokens": added_tokens, "normalizer": normalizer, "model": model}


def write_tiny_parakeet(directory, head="ctc", layer_count=3, seed=0):
    """Return the oracle and its feature extractor. The options follow the two released models."""
    transformers = pytest.importorskip("transformers")
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    processor, is_ctc = train_sentencepiece(), head == "ctc"
    blank, mels = len(processor), 80 if is_ctc else 128
    encoder = {
        "hidden_size": 32,
        "num_hidden_layers": layer_count,
        "num_attention_heads": 2,
        "intermediate_size": 48,
        "subsampling_conv_channels": 6,
        "num_mel_bins": mels,
    } | dict.fromkeys(["scale_input", "attention_bias", "convolution_bias"], is_ctc)
    options = {"encoder_config": encoder, "vocab_size": blank + 1}
    if is_ctc:
        config = transformers.ParakeetCTCConfig(**options, pad_token_id=blank)
        model = transformers.ParakeetForCTC(config)
    else:
        config = transformers.ParakeetTDTConfig(
            **options, blank_token_id=blank, decoder_hidden_size=8
        )
        model = transformers.ParakeetForTDT(config)
    for name, value in model.state_dict().items():  # no weight keeps a neutral initial value
        if name.endswith("running_var") or ("norm" in name and name.endswith("weight")):
            value.uniform_(0.5, 1.5)
        elif value.is_floating_point():
            value.normal_(std=value[0].numel() ** -0.5 if value.ndim > 1 else 0.1)
    model.save_pretrained(directory)
    extractor = transformers.ParakeetFeatureExtractor(feature_size=mels)
    if is_ctc:
        extractor.save_pretrained(directory)
    else:
        settings = json.dumps({"feature_extractor": extractor.to_dict()}, default=str)
        (directory / "processor_config.json").write_text(settings)
    (directory / "tokenizer.json").write_text(json.dumps(describe_tokenizer(processor)))
    (directory / "README.md").write_text(MODEL_CARD)
    return model.eval(), extractor
