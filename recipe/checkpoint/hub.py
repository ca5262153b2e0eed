"""Find a model's files: a checkpoint, a local directory, or a Hugging Face repository."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from recipe.errors import RecipeError

CONFIG_FILE, MODEL_CARD = "config.json", "README.md"
# Only these are downloaded: no code, and no pickle.
REQUIRED_FILES = ("tokenizer.json", "model.safetensors")
OPTIONAL_FILES = (MODEL_CARD, "preprocessor_config.json", "processor_config.json")
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")
CHECKPOINT_SUFFIXES = (".ckpt", ".pt", ".pth")


class ModelLocation(NamedTuple):
    path: Path  # a checkpoint file, or a directory that holds CONFIG_FILE
    repository: str | None = None
    commit: str | None = None

    @property
    def name(self) -> str:
        return self.repository or str(self.path)

    @property
    def pinned_source(self) -> str:
        """Names the same files from any working directory, and after the repository changes."""
        return f"{self.repository}@{self.commit}" if self.repository else str(self.path.absolute())


@contextmanager
def _translate_hub_errors(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # huggingface_hub and its HTTP client raise many types
        reason = " ".join(str(error).split())
        raise RecipeError(
            f"{source} is not a local path, and is not available from Hugging Face: {reason:.300}"
        ) from None


def locate_model(source: str | os.PathLike[str]) -> ModelLocation:
    """`source` is a path, or else OWNER/NAME[@REVISION].

    For a repository, only CONFIG_FILE is downloaded, so that an unsupported model fails early.
    """
    path = Path(source).expanduser()
    match = HUB_ID.fullmatch(str(path))
    if not match or os.path.lexists(path) or path.suffix.lower() in CHECKPOINT_SUFFIXES:
        return ModelLocation(path)
    from huggingface_hub import hf_hub_download

    with _translate_hub_errors(match[0]):
        directory = Path(hf_hub_download(match[1], CONFIG_FILE, revision=match[2])).parent
    return ModelLocation(directory, match[1], directory.name)


def download_model_files(location: ModelLocation) -> None:
    """Complete `location.path`, if it is a repository's directory in the cache."""
    if not location.repository:
        return
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    with _translate_hub_errors(location.repository):
        for name in (*OPTIONAL_FILES, *REQUIRED_FILES):
            with suppress(EntryNotFoundError) if name in OPTIONAL_FILES else nullcontext():
                hf_hub_download(location.repository, name, revision=location.commit)
