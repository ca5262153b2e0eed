"""`asr-transcribe --stream`. Importing this module does not import torch."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from io import BufferedIOBase
from typing import TYPE_CHECKING, Any, cast

from recipe.cli.arguments import CommandParser, find_input_clips
from recipe.cli.output_paths import plan_output_paths
from recipe.cli.result_writer import write_results
from recipe.errors import RecipeError
from recipe.inference.formats import FORMATS
from recipe.inference.words import Transcription
from recipe.runtime.progress import FileProgress

if TYPE_CHECKING:
    from recipe.inference.transcriber import Transcriber
    from recipe.search.types import SearchOptions


def add_stream_options(parser: CommandParser) -> None:
    add = parser.add_argument
    add("--stream", action="store_true", help="decode in chunks; with -, print while reading")
    add("--chunk-ms", type=float, help="with --stream: the chunk's duration; default: 640")
    add("--raw-rate", type=int, help="with --stream -: the sample rate of raw mono 16-bit PCM")


def validate_stream_options(parser: CommandParser, options: Namespace) -> None:
    if options.chunk_ms is not None and not options.stream:
        parser.error("--chunk-ms needs --stream")
    if options.raw_rate is not None and not (options.stream and "-" in options.audio):
        parser.error("--raw-rate needs --stream and standard input (-)")
    if options.stream and "-" in options.audio:
        if len(options.audio) > 1:
            parser.error("--stream reads either standard input (-) or files, not both")
        if options.channels == "separate":
            parser.error("--channels separate needs a file when used with --stream")


def _transcribe_pipe(
    transcriber: "Transcriber",
    search: "SearchOptions",
    options: Namespace,
    on_text: Callable[[str], object],
) -> Transcription:
    """Pass each new part of the final text to `on_text`. Ctrl-C ends the audio."""
    from recipe.audio.errors import AudioError
    from recipe.audio.pipe import read_pipe
    from recipe.inference.stream import Stream

    # Validates the options before any input is read. The first block gives the actual rate.
    stream = Stream(transcriber, [search], options.raw_rate, options.chunk_ms)
    if sys.stdin.isatty():
        raise RecipeError("standard input (-) is a terminal: pipe audio into the command")
    blocks = read_pipe(cast(BufferedIOBase, sys.stdin.buffer), options.raw_rate, options.track)
    text_length, error = 0, None
    try:
        with suppress(KeyboardInterrupt):
            for index, (samples, sample_rate) in enumerate(blocks):
                if not index:
                    stream = Stream(transcriber, [search], sample_rate, options.chunk_ms)
                    stream.rechunker.channel_axis = 0
                if sample_rate != stream.rechunker.source_rate:
                    raise AudioError(f"the sample rate changes to {sample_rate} Hz")
                stream.accept(samples)
                on_text(stream.final_text[text_length:])
                text_length = len(stream.final_text)
    except AudioError as audio_error:
        error = str(audio_error)
    result = stream.finish()
    on_text(result.text[text_length:])
    return replace(result, path="-", error=error)


class _LinePrinter:
    """Prints the text format's one line in parts."""

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled, self.has_started = is_enabled, False

    def print_part(self, text: str) -> None:
        if text and self.is_enabled:
            print(text if self.has_started else f"-\t{text}", end="", flush=True)
            self.has_started = True


def _format_nothing(result: Transcription) -> str:
    return ""


def run_stream_command(
    transcriber: "Transcriber", options: Namespace, search_keywords: dict[str, Any]
) -> None:
    from recipe.audio.loading import Clip
    from recipe.inference.stream import stream_clips

    search = transcriber.prepare_search(**search_keywords)
    # A redirected file is read as a file: MP4, for one, needs seeking.
    is_pipe = options.audio == ["-"] and (options.raw_rate is not None or not sys.stdin.seekable())
    clips = [Clip("-")] if is_pipe else find_input_clips(options, options.channels)
    output_paths = plan_output_paths(clips, options, filter(None, (options.lm, options.hotwords)))
    format_result = FORMATS[options.format]
    results: Iterable[Transcription]
    with FileProgress(len(clips)) as progress:
        if is_pipe:
            printer = _LinePrinter(options.format == "text" and not output_paths)
            results = [_transcribe_pipe(transcriber, search, options, printer.print_part)]
            if printer.has_started:
                print(flush=True)
                format_result = _format_nothing
        else:
            lists = stream_clips(
                transcriber, clips, [search], options.chunk_ms, progress.set_progress
            )
            results = (result for (result,) in lists)
        write_results(results, len(clips), output_paths, options, format_result, progress)
