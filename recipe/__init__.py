"""Train and use Conformer speech recognisers: `recipe.load(checkpoint).transcribe(paths)`."""

from os import PathLike
from typing import TYPE_CHECKING

from recipe.runtime.registry import register

if TYPE_CHECKING:
    from recipe.inference.transcriber import Transcriber

__all__ = ["load", "register"]


def load(
    checkpoint: str | PathLike[str],
    device: str | None = None,
    batch_seconds: float | None = None,
    *,
    int8: bool | None = None,
) -> "Transcriber":
    """Load a model onto `device`, by default a GPU if there is one.

    `checkpoint` is a file, or a pretrained model's directory or Hugging Face id.
    `int8` multiplies in 8-bit integers; by default, a large model does so on an x86 CPU.
    `batch_seconds` bounds the padded audio in a batch. It changes speed and memory only.
    """
    # Imported here, so that a command's --help does not import torch.
    from recipe.inference.transcriber import load_transcriber

    return load_transcriber(checkpoint, device, batch_seconds, int8)
