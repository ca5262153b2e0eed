"""Write a finished run's metrics, hypotheses and report."""

import json
from typing import Any

from recipe.evaluation.report import write_report
from recipe.evaluation.results import METRICS, REPORT, UTTERANCES, write_utterances
from recipe.runtime.output_directory import OutputDirectory
from recipe.training.callbacks.history import TrainingHistory
from recipe.training.checkpoint_io import BEST
from recipe.training.config import TrainConfig
from recipe.training.module import SpeechModule
from recipe.training.summary import Summaries


def write_result_files(
    output: OutputDirectory,
    config: TrainConfig,
    module: SpeechModule,
    history: TrainingHistory,
    summaries: Summaries,
    metrics: dict[str, Any],
) -> None:
    output.write_text(METRICS, json.dumps(metrics, indent=2) + "\n")
    split_name = "test" if module.corpus.test else "dev"
    if not (utterances := module.utterances.get(split_name)):
        return
    metadata = {
        "checkpoint": f"{output.path / BEST}{', averaged weights' if metrics['averaged'] else ''}",
        "training": f"{metrics['steps']:,} steps in {metrics['train_seconds'] / 60:,.1f} minutes",
    }
    curves = {
        "Loss per token": history.compute_loss_curve(),
        f"Dev {module.get_metric_name('dev')} (%)": history.dev_wers,
    }
    title = f"Results on {split_name}{' (synthetic speech)' if config.data.synthetic_demo else ''}"
    summary = summaries[split_name]
    dev_summary = summaries.get("dev") if module.corpus.test else None
    with output.stage_file(UTTERANCES) as path:
        write_utterances(utterances, path)
    with output.stage_file(REPORT) as path:
        write_report(path, title, utterances, summary, config.report, metadata, curves, dev_summary)
