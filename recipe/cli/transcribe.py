"""The `asr-transcribe` command."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from recipe.cli.arguments import create_audio_parser, create_transcriber, find_input_clips
from recipe.cli.console import translate_command_errors
from recipe.cli.output_paths import plan_output_paths
from recipe.cli.result_writer import write_results
from recipe.cli.stream import add_stream_options, run_stream_command, validate_stream_options
from recipe.inference.formats import FORMATS
from recipe.runtime.progress import FileProgress


def get_search_keywords(options: Namespace) -> dict[str, Any]:
    names = "beam", "nbest", "lm", "lm_weight", "token_bonus", "hotwords", "hotword_weight"
    return {name: getattr(options, name) for name in names}


def main() -> None:
    parser = create_audio_parser(
        "Transcribe audio. The text format is: path, tab, transcript.", "text"
    )
    add = parser.add_argument
    add(
        "--channels",
        choices=("mix", "separate"),
        default="mix",
        help="separate: a result for each channel, with its index after the path; default: mix",
    )
    add("--beam", type=int, help="beam width; default: 1 (greedy), or 16 with --lm or --hotwords")
    add("--nbest", type=int, default=1, help="hypotheses to list, in JSON")
    add("--lm", type=Path, help="an ARPA language model over the checkpoint's tokens; see asr-lm")
    add(
        "--lm-weight",
        type=float,
        help="factor of its log-probabilities; default: 0.2 to 1, from --lm",
    )
    add("--token-bonus", type=float, help="score added per token; default: derived from --lm")
    add("--hotwords", type=Path, help="a text file with a name or phrase to favour on each line")
    add("--hotword-weight", type=float, help="score added per hotword character; default: 1 to 2")
    add_stream_options(parser)
    options = parser.parse_intermixed_args()
    validate_stream_options(parser, options)
    if options.nbest > 1 and options.format != "json":
        parser.error("--nbest needs --format json")
    with translate_command_errors():
        transcriber = create_transcriber(options)
        if options.stream:
            run_stream_command(transcriber, options, get_search_keywords(options))
            return
        clips = find_input_clips(options, options.channels)
        output_paths = plan_output_paths(
            clips, options, filter(None, (options.lm, options.hotwords))
        )
        with FileProgress(len(clips)) as progress:
            results = transcriber.details(
                clips,
                words=options.format != "text",
                on_progress=progress.set_progress,
                **get_search_keywords(options),
            )
            write_results(
                results, len(clips), output_paths, options, FORMATS[options.format], progress
            )
