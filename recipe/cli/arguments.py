"""The argparse options that several commands share. Parsing them does not import torch."""

import gc
import os
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from recipe.errors import RecipeError
from recipe.inference.formats import FORMATS

if TYPE_CHECKING:
    from recipe.audio.loading import Clip
    from recipe.inference.transcriber import Transcriber

CHECKPOINT_HELP = "a checkpoint, or a pretrained model's directory or Hugging Face id"


class CommandParser(ArgumentParser):
    """Reports a usage error in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")

    def add_overwrite_option(self) -> None:
        self.add_argument("--overwrite", action="store_true", help="replace files that exist")


def create_audio_parser(description: str, default_format: str) -> CommandParser:
    parser = CommandParser(description=description)
    add = parser.add_argument
    add("checkpoint", type=Path, help=CHECKPOINT_HELP)
    add("audio", nargs="+", help="files, directories to search for them, or - for standard input")
    add("--format", choices=FORMATS, default=default_format, help="default: %(default)s")
    add("--output-dir", type=Path, help="write a file for each recording here, and print nothing")
    add("--track", type=int, help="index of the audio track, from 0; default: the first")
    add("--device", help="cpu, cuda, cuda:1...; default: a GPU if there is one")
    add("--batch-seconds", type=float, help="audio in a batch; default: 60 on CPU, 600 on GPU")
    add("--int8", action=BooleanOptionalAction, help="default: for a large model on an x86 CPU")
    parser.add_overwrite_option()
    return parser


def find_input_clips(options: Namespace, channels: str = "mix") -> list["Clip"]:
    """Return the recordings that the options of `create_audio_parser` select."""
    from recipe.audio.loading import Clip
    from recipe.audio.sources import find_clips

    if options.audio.count("-") > 1:
        raise RecipeError("standard input (-) is listed more than once")
    if "-" in options.audio and sys.stdin.isatty():
        raise RecipeError("standard input (-) is a terminal: pipe an audio file into the command")

    def read_if_pipe(path: str) -> Clip | str:
        """The decoders need to seek."""
        if path == "-":
            return Clip(path, data=sys.stdin.buffer.read())
        is_pipe = os.path.exists(path) and Path(path).is_fifo()
        return Clip(path, data=Path(path).read_bytes()) if is_pipe else path

    return list(find_clips(map(read_if_pipe, options.audio), options.track, channels))


def create_transcriber(options: Namespace) -> "Transcriber":
    """Load the model that the options of `create_audio_parser` select."""
    # Importing torch creates many long-lived objects, which each garbage collection would traverse.
    gc.disable()
    try:
        from recipe.inference.transcriber import load_transcriber

        return load_transcriber(
            options.checkpoint, options.device, options.batch_seconds, options.int8
        )
    finally:
        gc.freeze()
        gc.enable()
