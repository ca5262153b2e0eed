"""The `asr-export` command."""

from pathlib import Path

from recipe.cli.arguments import CHECKPOINT_HELP, CommandParser
from recipe.cli.console import translate_command_errors
from recipe.cli.output_paths import reject_existing_paths


def main() -> None:
    parser = CommandParser(
        description="Export a model to ONNX, with its tokens and feature settings."
    )
    parser.add_argument("checkpoint", type=Path, help=CHECKPOINT_HELP)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--int8", action="store_true", help="store the weights in 8 bits")
    parser.add_argument(
        "--chunk-ms", type=float, help="the chunk duration of a streaming model; default: 640"
    )
    parser.add_overwrite_option()
    options = parser.parse_args()
    with translate_command_errors():
        from recipe.checkpoint.format import load_model
        from recipe.inference.export import EXPORTED_FILES, export_onnx

        reject_existing_paths((options.output_dir / name for name in EXPORTED_FILES), options)
        loaded = load_model(options.checkpoint)
        print(*export_onnx(loaded, options.output_dir, options.int8, options.chunk_ms), sep="\n")
