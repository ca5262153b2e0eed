"""Run GradInit before the first training step, and record what it learned."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from torch import Tensor

from recipe.data.batches import Batch
from recipe.errors import RecipeError
from recipe.gradinit import GradInitError, GradInitResult, gradinit
from recipe.runtime.distributed import broadcast_weights
from recipe.runtime.output_directory import TRAIN_COMMAND, OutputDirectory
from recipe.runtime.progress import create_progress_bar
from recipe.training.update_rules import ADAM_UPDATE_RMS

GRADINIT_RESULT, GRADINIT_PLOT = "gradinit.json", "gradinit.png"


@dataclass
class InitConfig:
    iterations: int
    scale_lr: float
    lr: float | None
    gamma: float | None
    batch_share: float


def compute_loss_per_token(forward: Callable[..., Tensor], batch: Batch) -> Tensor:
    losses = forward(batch.audio, batch.lengths, batch.targets, batch.target_lengths)
    return losses.sum() / (batch.target_lengths + 1).sum()


def plot_scales(scales: dict[str, float], path: Path) -> None:
    """Draw a row for each tensor name, and a column for each layer."""
    from matplotlib.colors import LogNorm  # slow to import, and most runs never plot
    from matplotlib.figure import Figure

    cells = {}
    for name, scale in scales.items():
        match = re.fullmatch(r"encoder\.blocks\.(\d+)\.(.*)", name)
        cells[(match[2], int(match[1]) + 1) if match else (name, 0)] = max(scale, 0.01)
    tensor_names = list(
        dict.fromkeys(tensor_name for tensor_name, _ in sorted(cells, key=lambda cell: cell[1]))
    )
    layers = range(max(layer for _, layer in cells) + 1)
    grid = [
        [cells.get((tensor_name, layer), float("nan")) for layer in layers]
        for tensor_name in tensor_names
    ]
    max_ratio = max(max(cells.values()), 1 / min(cells.values()), 1.1)
    figure = Figure((6 + 0.3 * len(layers), 1.5 + 0.2 * len(tensor_names)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(grid, cmap="RdBu_r", norm=LogNorm(1 / max_ratio, max_ratio), aspect="auto")
    axes.set_yticks(range(len(tensor_names)), tensor_names, fontsize=8)
    axes.set_xticks(layers, [str(layer or "-") for layer in layers])
    axes.set(title="GradInit's scales", xlabel="layer", facecolor="0.75")
    figure.colorbar(image, label="scale")
    figure.savefig(path)


class GradInit(Callback):
    def __init__(self, config: InitConfig, directory: Path) -> None:
        if config.iterations < 1:
            raise RecipeError(f"init.iterations must be at least 1, got {config.iterations}")
        self.config, self.directory = config, directory

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.ckpt_path:
            return
        # Every rank runs it, so that none times out waiting. Rank 0's is used.
        result = self._run_gradinit(trainer, module)
        broadcast_weights(module)
        if trainer.is_global_zero:
            self._write_results(trainer, result)

    def _run_gradinit(self, trainer: Trainer, module: Any) -> GradInitResult:
        config, optim, split = self.config, module.optim, module.corpus.train
        data, half_fraction = trainer.datamodule, config.batch_share / 2  # type: ignore[attr-defined]
        sampler = data.create_train_sampler(
            max_seconds=half_fraction * data.config.batch_seconds,
            max_cells=int(half_fraction * data.config.batch_cells),
            seed=module.seed,
        )
        batches = map(data.get_dataset(split).__getitem__, sampler.stream(0))
        lr = config.lr or optim.lr * (ADAM_UPDATE_RMS if optim.name == "muon" else 1)
        with create_progress_bar(
            "GradInit", total=config.iterations, disable=not trainer.is_global_zero
        ) as bar:
            try:
                return gradinit(
                    module.model,
                    compute_loss_per_token,
                    (batch._replace(audio=batch.audio.to(module.device)) for batch in batches),
                    lr=lr,
                    optimizer="sgd" if optim.name == "sgd" else "adam",
                    gamma=config.gamma,
                    iterations=config.iterations,
                    scale_lr=config.scale_lr,
                    on_iteration=bar.update,
                )
            except GradInitError as error:
                raise RecipeError(f"GradInit could not finish: {error}") from None

    def _write_results(self, trainer: Trainer, result: GradInitResult) -> None:
        before, after = result.before, result.after
        print(
            f"GradInit: gradient norm {before.gradient_norm:.4g} -> {after.gradient_norm:.4g} "
            f"(gamma {result.gamma:.4g}), loss {before.loss:.3f} -> {after.loss:.3f}; "
            f"{result.norm_steps} norm steps, {result.loss_steps} loss steps, "
            f"{result.skipped} skipped"
        )
        for logger in trainer.loggers:
            for step, measurement in ((0, before), (self.config.iterations, after)):
                logger.log_metrics(
                    {f"gradinit/{k}": v for k, v in asdict(measurement).items()}, step
                )
        output = OutputDirectory(self.directory, TRAIN_COMMAND)
        output.write_text(GRADINIT_RESULT, json.dumps(asdict(result), indent=2) + "\n")
        with output.stage_file(GRADINIT_PLOT) as path:
            plot_scales(result.scales, path)
