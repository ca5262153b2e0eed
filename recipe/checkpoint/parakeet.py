"""Convert NVIDIA's Parakeet models, in the layout of transformers, to this project's Conformer."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recipe.checkpoint.hub import CONFIG_FILE, MODEL_CARD, ModelLocation, download_model_files
from recipe.errors import RecipeError
from recipe.model.config import AugmentConfig, EncoderConfig, FeatureConfig, ModelConfig
from recipe.model.features import NEMO_PREEMPHASIS
from recipe.text.hub_tokenizer import convert_to_sentencepiece
from recipe.text.normalization import Normalizer
from recipe.text.tokenizer import Tokenizer

CTC_TYPE = "parakeet_ctc"
ENCODER_ONLY_TYPES = {"parakeet_tdt": "TDT", "parakeet_rnnt": "LSTM transducer"}  # and their heads
REQUIRED_ENCODER_OPTIONS = {
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}
BATCH_NORM_EPSILON = 1e-5
# By our name. The fused query_key and the depthwise convolution are converted separately.
BLOCK_LAYERS = {
    "feed_forward_in.0": "norm_feed_forward1",
    "feed_forward_in.1": "feed_forward1.linear1",
    "feed_forward_in.3": "feed_forward1.linear2",
    "attention.norm": "norm_self_att",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "convolution.norm": "norm_conv",
    "convolution.expand": "conv.pointwise_conv1",
    "convolution.output": "conv.pointwise_conv2",
    "feed_forward_out.0": "norm_feed_forward2",
    "feed_forward_out.1": "feed_forward2.linear1",
    "feed_forward_out.3": "feed_forward2.linear2",
    "norm": "norm_out",
}
LICENSE_LINKS = {"cc-by-4.0": "CC BY 4.0, https://creativecommons.org/licenses/by/4.0/"}

Weights = dict[str, Tensor]


class ImportedModel(NamedTuple):
    config: ModelConfig
    tokenizer: Tokenizer
    weights: Weights  # without the head's, if that is not supported
    attribution: str


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _read_feature_config(directory: Path) -> FeatureConfig:
    if (directory / "preprocessor_config.json").exists():
        options = _read_json(directory / "preprocessor_config.json")
    else:
        options = _read_json(directory / "processor_config.json")["feature_extractor"]
    sample_rate, window = options["sampling_rate"], options["win_length"]
    _require_options(
        options, {"preemphasis": NEMO_PREEMPHASIS, "n_fft": 1 << (window - 1).bit_length()}
    )
    window_ms, hop_ms = (1000 * size / sample_rate for size in (window, options["hop_length"]))
    return FeatureConfig(sample_rate, options["feature_size"], window_ms, hop_ms, "nemo")


def _require_options(options: dict[str, Any], required: dict[str, Any]) -> None:
    for name, value in required.items():
        if options.get(name, value) != value:
            raise ValueError(f"{name} is {options[name]!r}, and only {value!r} is supported")


def _build_encoder_config(options: dict[str, Any]) -> EncoderConfig:
    heads = options["num_attention_heads"]
    _require_options(options, REQUIRED_ENCODER_OPTIONS | {"num_key_value_heads": heads})
    return EncoderConfig(
        dim=options["hidden_size"],
        layers=options["num_hidden_layers"],
        heads=heads,
        feed_forward_dim=options["intermediate_size"],
        kernel_size=options["conv_kernel_size"],
        subsampling=options["subsampling_factor"],
        subsampling_channels=options["subsampling_conv_channels"],
        dropout=float(options["dropout"]),
        positions="relative",
        separable_subsampling=True,
        subsampling_norm=False,
        depthwise_norm=False,
    )


def _read_weights(directory: Path) -> Weights:
    from safetensors.torch import load_file

    paths = sorted(directory.glob("model*.safetensors"))  # one file, or its shards
    if not paths:
        raise ValueError("it has no model.safetensors")
    return {name: value.float() for path in paths for name, value in load_file(path).items()}


def _select_weights(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def _get_layer(source: Weights, name: str) -> tuple[Tensor, Tensor]:
    """Return a layer's weight and bias. An absent bias is 0, and a 1-tap convolution is linear."""
    weight = source[f"{name}.weight"]
    weight = weight.squeeze(2) if weight.ndim == 3 else weight
    return weight, source.get(f"{name}.bias", weight.new_zeros(len(weight)))


def _name_weights(prefix: str, layers: dict[str, tuple[Tensor, Tensor]]) -> Weights:
    return {
        f"{prefix}{name}.{kind}": value
        for name, layer in layers.items()
        for kind, value in zip(("weight", "bias"), layer, strict=True)
    }


def _convert_subsampling(source: Weights, config: EncoderConfig, scales_input: bool) -> Weights:
    layers = {"stages.0": _get_layer(source, "layers.0")}
    for stage in range(1, config.subsampling.bit_length() - 1):
        layers[f"stages.{stage}.0"] = _get_layer(source, f"layers.{3 * stage - 1}")
        layers[f"stages.{stage}.1"] = _get_layer(source, f"layers.{3 * stage}")
    weight, bias = _get_layer(source, "linear")
    # Its columns are channel x frequency, and ours are frequency x channel.
    weight = weight.unflatten(1, (config.subsampling_channels, -1)).mT.flatten(1)
    scale = config.dim**0.5 if scales_input else 1
    layers["project"] = scale * weight, scale * bias
    return _name_weights("encoder.subsampling.", layers)


def _fold_batch_norm(source: Weights) -> tuple[Tensor, Tensor]:
    """Return one layer for the depthwise layer and its BatchNorm, with the running statistics."""
    weight, bias = _get_layer(source, "conv.depthwise_conv")
    norm = _select_weights(source, "conv.norm.")
    scale = norm["weight"] * (norm["running_var"] + BATCH_NORM_EPSILON).rsqrt()
    weight = (weight.flatten(1) * scale[:, None])[:, None, :, None]
    return weight, (bias - norm["running_mean"]) * scale + norm["bias"]


def _convert_block(source: Weights, prefix: str) -> Weights:
    layers = {name: _get_layer(source, source_name) for name, source_name in BLOCK_LAYERS.items()}
    query, key = (_get_layer(source, f"self_attn.{name}_proj") for name in "qk")
    layers["attention.query_key"] = torch.cat([query[0], key[0]]), torch.cat([query[1], key[1]])
    layers["convolution.depthwise"] = _fold_batch_norm(source)
    return _name_weights(prefix, layers) | {
        f"{prefix}attention.position.weight": source["self_attn.relative_k_proj.weight"],
        f"{prefix}attention.content_bias": source["self_attn.bias_u"].flatten(),
        f"{prefix}attention.position_bias": source["self_attn.bias_v"].flatten(),
    }


def _build_attribution(location: ModelLocation) -> str:
    """Describe the source from its model card. A local path is not included."""
    card_path = location.path / MODEL_CARD
    card = card_path.read_text("utf-8", "replace") if card_path.exists() else ""
    source = "a local copy of a Parakeet model"
    if location.repository:
        source = f"https://huggingface.co/{location.repository} (revision {location.commit})"
    authors = "NVIDIA and Suno.ai" if "Suno.ai" in card else "NVIDIA"
    terms = f"not stated in the source; NVIDIA's weights are under {LICENSE_LINKS['cc-by-4.0']}"
    if match := re.search(r"^license: *(\S+)", card, re.MULTILINE):
        terms = LICENSE_LINKS.get(match[1].lower(), match[1])
    return (
        f"Derived from {source}. Parakeet is by {authors}.\nLicence: {terms}\n"
        "Converted by conformer-recipe: batch normalisation is folded into the convolutions."
    )


def _convert_model(location: ModelLocation, options: dict[str, Any]) -> ImportedModel:
    directory, encoder = location.path, _build_encoder_config(options["encoder_config"])
    has_ctc_head, blank = options["model_type"] == CTC_TYPE, options["vocab_size"] - 1
    _require_options(options, {"pad_token_id" if has_ctc_head else "blank_token_id": blank})
    download_model_files(location)
    loss = {"_target_": "recipe.heads.CTCHead"}
    augment = AugmentConfig(0.0, 0.0, 0, 0, 0.0, 0)
    config = ModelConfig(_read_feature_config(directory), augment, encoder, loss)
    tokenizer = Tokenizer(convert_to_sentencepiece(_read_json(directory / "tokenizer.json"), blank))
    if has_ctc_head and any(piece.lstrip("\u2581")[:1].isupper() for piece in tokenizer.pieces):
        tokenizer.normalizer = Normalizer(lowercase=False, remove_punctuation=False)
    source = _read_weights(directory)
    scales_input = options["encoder_config"].get("scale_input", True)
    subsampling = _select_weights(source, "encoder.subsampling.")
    weights = _convert_subsampling(subsampling, encoder, scales_input)
    for index in range(encoder.layers):
        block = _select_weights(source, f"encoder.layers.{index}.")
        weights |= _convert_block(block, f"encoder.blocks.{index}.")
    if has_ctc_head:
        weights |= _name_weights("head.", {"output": _get_layer(source, "ctc_head")})
    return ImportedModel(config, tokenizer, weights, _build_attribution(location))


def import_parakeet(location: ModelLocation, requires_head: bool) -> ImportedModel:
    if not (location.path / CONFIG_FILE).exists():
        raise RecipeError(
            f"{location.name} is a directory without {CONFIG_FILE}: name a checkpoint file such "
            "as best.ckpt, or a Parakeet model's directory"
        )
    try:
        options = _read_json(location.path / CONFIG_FILE)
        model_type = options.get("model_type")
        if model_type not in (CTC_TYPE, *ENCODER_ONLY_TYPES):
            raise ValueError(f"its model_type is {model_type!r}, and only Parakeet is supported")
        if requires_head and model_type != CTC_TYPE:
            raise ValueError(
                f"its {ENCODER_ONLY_TYPES[model_type]} head is not supported, so it cannot "
                "transcribe. Train a new head on its encoder with asr-train "
                f"finetune.checkpoint={location.name}"
            )
        return _convert_model(location, options)
    except RecipeError:
        raise
    except Exception as error:  # the files' fields are not validated
        reason = f"{error} is missing" if isinstance(error, KeyError) else f"{error!s:.400}"
        raise RecipeError(f"cannot load {location.name}: {reason}") from None
