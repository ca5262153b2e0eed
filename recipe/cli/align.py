"""The `asr-align` command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from recipe.cli.arguments import create_audio_parser, create_transcriber, find_input_clips
from recipe.cli.console import translate_command_errors
from recipe.cli.output_paths import plan_output_paths
from recipe.cli.result_writer import write_results
from recipe.errors import RecipeError
from recipe.inference.formats import FORMATS, format_word_lines
from recipe.inference.words import Transcription
from recipe.runtime.progress import FileProgress

if TYPE_CHECKING:
    from recipe.audio.loading import Clip


def main() -> None:
    parser = create_audio_parser(
        "Find the times of a known transcript's words. By default the transcript of NAME.wav is "
        "NAME.txt. The text format is: path, start, end and word, with tabs between.",
        "json",
    )
    text_options = parser.add_mutually_exclusive_group()
    text_options.add_argument("--text", help="the transcript of a single recording")
    text_options.add_argument("--text-file", type=Path, help="a UTF-8 file with the transcript")
    options = parser.parse_intermixed_args()

    def get_transcript_path(path: str) -> Path:
        return options.text_file or Path(os.path.splitext(path)[0] + ".txt")

    def align_file(index: int, clip: "Clip") -> Transcription:
        path, text = clip.path, options.text
        if text is None:
            try:
                text = get_transcript_path(path).read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                return Transcription(path, error=f"cannot read the transcript: {error}")
        return transcriber.align(
            clip, text, lambda fraction: progress.set_progress(index + fraction)
        )

    with translate_command_errors():
        transcriber = create_transcriber(options)
        clips = find_input_clips(options)
        paths = [clip.path for clip in clips]
        if len(paths) > 1 and (options.text is not None or options.text_file):
            raise RecipeError(f"one transcript was given for {len(paths)} recordings")
        transcript_paths = map(get_transcript_path, paths) if options.text is None else ()
        output_paths = plan_output_paths(clips, options, transcript_paths)
        format_result = (FORMATS | {"text": format_word_lines})[options.format]
        with FileProgress(len(paths)) as progress:
            results = map(align_file, range(len(paths)), clips)
            write_results(results, len(paths), output_paths, options, format_result, progress)
