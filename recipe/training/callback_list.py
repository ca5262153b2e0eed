"""A run's callbacks, in the order in which Lightning must call them."""

from pathlib import Path
from typing import Any, NamedTuple

from lightning import Callback

from recipe.model.conformer import Conformer
from recipe.runtime.output_directory import TRAIN_COMMAND, OutputDirectory
from recipe.training.callbacks.checkpoints import BestCheckpoint, LastCheckpoint
from recipe.training.callbacks.data_wait import DataWaitMonitor
from recipe.training.callbacks.gradinit import GradInit
from recipe.training.callbacks.history import TrainingHistory
from recipe.training.callbacks.loop_control import LoopControl
from recipe.training.callbacks.memory_check import MemoryCheck
from recipe.training.callbacks.noise_recordings import NoiseRecordings
from recipe.training.callbacks.progress import Progress
from recipe.training.callbacks.skipped_utterances import SkippedUtteranceWriter
from recipe.training.callbacks.stale_metrics import StaleMetricsRemover
from recipe.training.callbacks.step_capture import StepCapture, uses_cuda_graphs
from recipe.training.callbacks.step_metrics import StepMetrics
from recipe.training.callbacks.stop_signals import StopSignals
from recipe.training.callbacks.weight_averaging import WeightAveraging
from recipe.training.callbacks.word_boundaries import WordBoundaryAligner
from recipe.training.config import TrainConfig
from recipe.training.datamodule import SpeechData
from recipe.training.extensions import instantiate_group
from recipe.training.module import SpeechModule
from recipe.training.resume import ResumeState


class RunCallbacks(NamedTuple):
    """All callbacks, and those that the run also uses outside Lightning's loops."""

    ordered: list[Callback]
    skipped_writer: SkippedUtteranceWriter
    history: TrainingHistory
    averaging: WeightAveraging
    best_checkpoint: BestCheckpoint


def build_callbacks(
    config: TrainConfig,
    module: SpeechModule,
    data: SpeechData,
    directory: Path,
    run_signature: dict[str, Any],
    resume: ResumeState,
    noise_recordings: NoiseRecordings,
) -> RunCallbacks:
    assert data.trainer is not None
    device, model = data.trainer.strategy.root_device, module.model
    skipped_writer = SkippedUtteranceWriter(
        directory,
        module.corpus,
        config.data.max_skipped_share,
        writes=data.trainer.is_global_zero,
        resumes=resume.step > 0,
    )
    history, averaging = TrainingHistory(), WeightAveraging(config.average_share)
    step_metrics = StepMetrics(on_loss=history.record_loss)
    best_checkpoint = BestCheckpoint(directory, resume.best_wer)
    is_packable = isinstance(model.encoder, Conformer) and model.encoder.allows_packing
    captures_step = uses_cuda_graphs(config, device) and is_packable
    callbacks = [
        StopSignals(),
        noise_recordings,
        MemoryCheck(data),
        GradInit(config.init, directory) if config.gradinit else None,
        StepCapture(data) if captures_step else None,
        DataWaitMonitor(data) if device.type == "cuda" else None,
        WordBoundaryAligner(data, module) if model.splice_fraction else None,
        StaleMetricsRemover(OutputDirectory(directory, TRAIN_COMMAND)),
        step_metrics,
        Progress() if config.trainer.get("enable_progress_bar") in (None, True) else None,
        skipped_writer,
        history,
        averaging,
        *instantiate_group("callbacks", config.callbacks, Callback, directory, resume.step),
        best_checkpoint,
        LastCheckpoint(directory, config.checkpoint_minutes, run_signature, step_metrics),
        LoopControl(),
    ]
    ordered = [callback for callback in callbacks if callback is not None]
    return RunCallbacks(ordered, skipped_writer, history, averaging, best_checkpoint)
