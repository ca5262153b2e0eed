"""The `gpu` mode of `benchmarks.pretrained`: a model of Parakeet's size, with random weights."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import yaml
from torch import Tensor

from benchmarks.bare_config import CONF, build_config
from benchmarks.measure import describe_hardware, measure_median_seconds, print_table
from recipe.inference.encoding import GPU_BATCH_SECONDS, pad_rows
from recipe.model.config import EncoderConfig, ModelConfig
from recipe.model.recognizer import Recognizer
from recipe.runtime.precision import inference_autocast
from recipe.training.config import FinetuneConfig
from recipe.training.frozen_layers import freeze_layers
from recipe.training.optim import DeviceOptimizer, OptimConfig

SAMPLE_RATE, VOCABULARY_SIZE = 16_000, 1024
MIN_CLIP_SECONDS, MAX_CLIP_SECONDS = 2, 20
PEER_BATCH_SIZES = (16, 64, 128)
TRAINING_CLIP_SECONDS = 40  # the default of data.max_clip_seconds
Row = dict[str, object]


def _build_model_config(small: bool) -> ModelConfig:
    config = build_config({"encoder": "fastconformer", "features": "nemo"}).model
    dim, layers = (32, 3) if small else (1024, 24)
    encoder = replace(config.encoder, dim=dim, layers=layers, feed_forward_dim=4 * dim)
    return replace(config, encoder=replace(encoder, subsampling_norm=False, depthwise_norm=False))


def _transcribe(model: Recognizer, waveforms: list[Tensor], device: str) -> None:
    """Batch by length, as `Transcriber` does."""
    pending = sorted(waveforms, key=len, reverse=True)
    while pending:
        batch_size = GPU_BATCH_SECONDS * SAMPLE_RATE // len(pending[0])
        (audio, lengths), pending = pad_rows(pending[:batch_size]), pending[batch_size:]
        model.recognize(audio.to(device), lengths)


def _build_peer(encoder: EncoderConfig, device: str) -> Any:
    import transformers

    options = {
        "hidden_size": encoder.dim,
        "num_hidden_layers": encoder.layers,
        "intermediate_size": encoder.feed_forward_dim,
    }
    with torch.device(device):
        peer: Any = transformers.ParakeetForCTC(
            transformers.ParakeetCTCConfig(encoder_config=options)
        )
    return peer.to(torch.bfloat16 if device == "cuda" else torch.float32).eval()


def _run_peer(peer: Any, features: list[Tensor], batch_size: int) -> None:
    """Batch in the given order, as the pipeline does. The features are already on the device."""
    for start in range(0, len(features), batch_size):
        padded, lengths = pad_rows(features[start : start + batch_size])
        mask = (torch.arange(padded.shape[1]) < lengths[:, None]).to(padded.device)
        peer.generate(input_features=padded.to(peer.dtype), attention_mask=mask).tolist()


@torch.inference_mode()
def _measure_speed(config: ModelConfig, device: str, clip_count: int) -> Iterator[Row]:
    seconds = torch.empty(clip_count).uniform_(MIN_CLIP_SECONDS, MAX_CLIP_SECONDS)
    waveforms = [0.1 * torch.randn(int(SAMPLE_RATE * value)) for value in seconds]
    model, peer = (
        Recognizer(config, VOCABULARY_SIZE).eval().to(device),
        _build_peer(config.encoder, device),
    )
    features = [
        torch.randn(int(100 * value), config.features.mels, device=device) for value in seconds
    ]
    calls = {"ours, from waveforms": partial(_transcribe, model, waveforms, device)}
    for size in PEER_BATCH_SIZES:
        calls[f"transformers, from features, batch size {size}"] = partial(
            _run_peer, peer, features, size
        )
    times = measure_median_seconds(list(calls.values()), device, min_seconds=0)
    for name, elapsed in zip(calls, times, strict=True):
        yield {"System": name, "x real time": float(seconds.sum()) / elapsed}


def _measure_training(
    config: ModelConfig, device: str, layers: int | None, lora_rank: int, checkpointing: bool
) -> Row:
    """Step on the longest clip that training accepts by default."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    model: Any = Recognizer(config, VOCABULARY_SIZE)
    freeze_layers(model, FinetuneConfig("random", "keep", False, layers, lora_rank))
    if checkpointing:
        model.encoder.enable_activation_checkpointing()
    model.to(device)
    optimizer = DeviceOptimizer(model, model.encoder, OptimConfig("adamw", 1e-4, 0, 0, 0), 1.0)
    audio, lengths = pad_rows([0.1 * torch.randn(TRAINING_CLIP_SECONDS * SAMPLE_RATE)])
    targets = pad_rows([torch.randint(VOCABULARY_SIZE, (150,))])

    def run_step() -> None:
        optimizer.zero_grad()
        with inference_autocast(torch.device(device)):
            loss = model(audio.to(device), lengths, *targets).sum()
        loss.backward()
        optimizer.set_step_inputs(1e-4, 1.0, loss.detach())
        optimizer.step()

    (seconds,) = measure_median_seconds([run_step], device, min_seconds=0)
    return {
        "Trained blocks": layers or "all",
        "LoRA rank": lora_rank,
        "Checkpointing": checkpointing,
        "x real time": TRAINING_CLIP_SECONDS / seconds,
        "Peak GB": torch.cuda.max_memory_allocated() / 1e9 if device == "cuda" else "",
    }


def run_gpu_benchmark(*, small: bool) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not small:
        sys.exit("error: torch sees no GPU")
    print(describe_hardware(device))
    config = _build_model_config(small)
    print_table(_measure_speed(config, device, clip_count=2 if small else 512))
    default_layers = yaml.safe_load((CONF / "pretrained.yaml").read_text())["finetune"]["layers"]
    variants = [(default_layers, 0, False), (None, 16, False), (None, 0, False), (None, 0, True)]
    print_table(_measure_training(config, device, *variant) for variant in variants)
