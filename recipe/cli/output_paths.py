"""Choose a command's output paths, and protect existing files."""

import os
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from recipe.errors import RecipeError

if TYPE_CHECKING:
    from recipe.audio.loading import Clip


def reject_existing_paths(paths: Iterable[Path], options: Namespace) -> None:
    for path in paths:
        if os.path.lexists(path) and not options.overwrite:
            raise RecipeError(f"{path} exists: add --overwrite to replace it")


def reject_input_paths(
    output_paths: list[Path], input_paths: Iterable[str | Path], option: str
) -> None:
    """Even --overwrite does not replace an input, such as the transcript that is being aligned."""
    existing_paths = [path for path in output_paths if path.exists()]
    real_inputs = set(map(os.path.realpath, input_paths)) if existing_paths else set()
    for path in existing_paths:
        if os.path.realpath(path) in real_inputs:
            raise RecipeError(f"{path} is an input of this command: choose another {option}")


def plan_output_paths(
    clips: list["Clip"], options: Namespace, other_input_paths: Iterable[Path] = ()
) -> list[Path]:
    """Return a path in --output-dir for each clip, mirroring the directory tree."""
    if not options.output_dir:
        if options.format in ("srt", "vtt") and len(clips) > 1:
            raise RecipeError(
                f"--format {options.format} needs --output-dir for several files or channels"
            )
        return []
    paths = [clip.path for clip in clips]
    sources = [Path(os.path.abspath("stdin" if path == "-" else path)) for path in paths]
    root = os.path.commonpath([source.parent for source in sources])
    extension = ".txt" if options.format == "text" else f".{options.format}"
    suffixes = [extension if c.channel is None else f".{c.channel}{extension}" for c in clips]
    mirrored_paths = [options.output_dir / source.relative_to(root) for source in sources]
    pairs = list(zip(mirrored_paths, suffixes, strict=True))
    output_paths = [path.with_suffix(suffix) for path, suffix in pairs]
    if len(set(output_paths)) < len(set(pairs)):  # such as a.wav beside a.mp3
        output_paths = [path.with_name(path.name + suffix) for path, suffix in pairs]
    input_paths = [options.checkpoint, *paths, *other_input_paths]
    reject_input_paths(output_paths, input_paths, "--output-dir")
    reject_existing_paths(output_paths, options)
    return output_paths
