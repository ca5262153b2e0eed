"""The checkpoint format: Lightning's dictionary, plus what is needed to rebuild the model."""

import os
import warnings
import zipfile
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any, BinaryIO, get_type_hints

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from recipe.checkpoint.frozen_weights import get_frozen_weights
from recipe.checkpoint.hub import ModelLocation, locate_model
from recipe.checkpoint.parakeet import import_parakeet
from recipe.errors import RecipeError
from recipe.model.config import ModelConfig
from recipe.model.lora import merge_lora_weights
from recipe.model.recognizer import Recognizer
from recipe.runtime.files import atomic_write
from recipe.runtime.registry import UnregisteredTargetError
from recipe.text.normalization import LEGACY, Normalizer
from recipe.text.tokenizer import Tokenizer

FORMAT_VERSION = 2  # 2: `normalization` holds the fields of a Normalizer
DEFAULT_CLIP_SECONDS, PRETRAINED_CLIP_SECONDS = 15.0, 30.0
ZIP_DIRECTORY_ATTRIBUTE = 0x10


class DamagedCheckpointError(RecipeError):
    """The file is not an intact archive of `torch.save`."""


@dataclass
class LoadedModel:
    model: Recognizer
    tokenizer: Tokenizer
    clip_seconds: float  # the 99th percentile of the training clips' durations
    attribution: str | None = None  # the source and licence of pretrained weights
    source: str = ""  # names the same weights in a later `load_model`
    has_head: bool = True  # if false, the head's weights are zeros

    @property
    def frame_seconds(self) -> float:
        features, encoder = self.model.config.features, self.model.config.encoder
        return features.hop * encoder.subsampling / features.sample_rate


def build_model_metadata(
    config: ModelConfig, tokenizer: Tokenizer, train_seconds: np.ndarray | None = None
) -> dict[str, Any]:
    clip_seconds = (
        DEFAULT_CLIP_SECONDS if train_seconds is None else np.quantile(train_seconds, 0.99)
    )
    return {
        "format_version": FORMAT_VERSION,
        "model_config": asdict(config),
        "sample_rate": config.features.sample_rate,
        "tokenizer": tokenizer.model,
        "normalization": asdict(tokenizer.normalizer),
        "clip_seconds": float(clip_seconds),
    }


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    with atomic_write(path) as file:
        torch.save(checkpoint, file)


def _verify_checksums(file: BinaryIO, path: Path) -> None:
    """Check the CRC-32 that `torch.save` writes for each zip record. `torch.load` does not."""
    try:
        with zipfile.ZipFile(file) as archive:
            # torch would not read a record that is marked as a directory.
            records = archive.infolist()
            directory_names = (
                r.filename for r in records if r.external_attr & ZIP_DIRECTORY_ATTRIBUTE
            )
            damaged_record = archive.testzip() or next(directory_names, None)
    except Exception as error:  # the type depends on which header field is damaged
        raise DamagedCheckpointError(
            f"{path} is truncated or damaged, or is not a checkpoint: {error}"
        ) from None
    if damaged_record is not None:
        raise DamagedCheckpointError(f"{path} is damaged: checksum mismatch in {damaged_record!r}")
    file.seek(0)


def read_checkpoint(path: Path, *, lazy: bool = False) -> dict[str, Any]:
    """Return the verified contents of `path`, converted to the current format.

    `lazy` maps the tensors into memory and verifies nothing, for a file that was verified before.
    """
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        if not lazy:
            _verify_checksums(file, path)
        try:
            checkpoint = torch.load(path if lazy else file, "cpu", weights_only=True, mmap=lazy)
        except Exception:  # unpickling damaged data raises many exception types
            raise DamagedCheckpointError(
                f"{path} is damaged, or is not a conformer-recipe checkpoint"
            ) from None
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if not isinstance(version, int):
        raise RecipeError(f"{path} is not a conformer-recipe checkpoint")
    if version > FORMAT_VERSION:
        raise RecipeError(
            f"{path} has format version {version}, newer than this release's {FORMAT_VERSION}: "
            "upgrade conformer-recipe"
        )
    if version == 1:
        checkpoint.update(format_version=2, normalization=asdict(LEGACY))
    return checkpoint


def build_tokenizer(checkpoint: dict[str, Any]) -> Tokenizer:
    return Tokenizer(checkpoint["tokenizer"], Normalizer(**checkpoint["normalization"]))


def _build_dataclass(schema: Any, values: dict[str, Any]) -> Any:
    field_types = get_type_hints(schema)
    nested = {
        name: _build_dataclass(field_types[name], value)
        for name, value in values.items()
        if is_dataclass(field_types[name])
    }
    return schema(**values | nested)


def get_model_weights(checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Return the weights that inference reads."""
    return {
        name.removeprefix("model."): value
        for name, value in checkpoint["state_dict"].items()
        if not name.startswith("model.character_ctc.")
    }


class _SkipRandomInitialization(TorchFunctionMode):
    """Leaves new layers' memory untouched, for a model whose weights are about to be replaced."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.init.kaiming_uniform_:
            return kwargs["tensor"]
        return function(*args, **kwargs or {})


def _read_complete_checkpoint(location: ModelLocation, requires_head: bool) -> dict[str, Any]:
    if location.path.is_dir():
        config, tokenizer, weights, attribution = import_parakeet(location, requires_head)
        has_head = any(name.startswith("head.") for name in weights)
        additions = {"clip_seconds": PRETRAINED_CLIP_SECONDS, "attribution": attribution}
        metadata = build_model_metadata(config, tokenizer) | additions
        return metadata | {"state_dict": weights, "has_head": has_head}
    checkpoint = read_checkpoint(location.path)
    if frozen := get_frozen_weights(checkpoint):
        try:
            source_model = load_model(frozen.source, requires_head=False).model
        except (RecipeError, OSError, RecursionError) as error:
            raise RecipeError(
                f"{location.name} needs the frozen layers of {frozen.source}: {error!s:.300}"
            ) from None
        frozen.restore_to(checkpoint, source_model.state_dict())
    return checkpoint


def load_model(source: str | os.PathLike[str], *, requires_head: bool = True) -> LoadedModel:
    """Rebuild a model on the CPU, in evaluation mode.

    `source` is a checkpoint, or a pretrained model's directory or Hugging Face id. Without
    `requires_head`, a model whose head is unsupported loads with `has_head` false.
    """
    location = locate_model(source)
    checkpoint, name = _read_complete_checkpoint(location, requires_head), location.name
    has_head = checkpoint.get("has_head", True)
    try:
        tokenizer = build_tokenizer(checkpoint)
        config = _build_dataclass(ModelConfig, checkpoint["model_config"])
        with torch.random.fork_rng([]), _SkipRandomInitialization():
            model = Recognizer(config, len(tokenizer))
        weights = merge_lora_weights(get_model_weights(checkpoint))
        initial = model.state_dict()
        if not has_head:
            weights |= {key: w.zero_() for key, w in initial.items() if key.startswith("head.")}
        if config.features.front_end == "nemo":  # an imported model has no window or mel filters
            weights = {
                key: w for key, w in initial.items() if key.startswith("features.")
            } | weights
        weights = {key: w.to(initial.get(key, w).dtype) for key, w in weights.items()}
        model.load_state_dict(weights, assign=True)
        clip_seconds = float(checkpoint["clip_seconds"])
    except UnregisteredTargetError as error:
        raise RecipeError(f"{name}: {error}") from None
    except Exception as error:  # the fields' types are not validated
        raise RecipeError(f"{name} has an incomplete or invalid model: {error!r:.200}") from None
    if not all(weight.sum().isfinite() for weight in model.parameters()):
        raise RecipeError(f"{name} contains weights that are NaN or infinite")
    attribution = checkpoint.get("attribution")
    return LoadedModel(
        model.eval(), tokenizer, clip_seconds, attribution, location.pinned_source, has_head
    )
