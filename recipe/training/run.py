"""A training run, from its config to its output directory."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
import yaml
from lightning import Trainer
from lightning.pytorch.loggers import Logger

from recipe.data.corpus import Corpus
from recipe.errors import RecipeError
from recipe.evaluation.results import summarize_scores
from recipe.model.conformer import Conformer
from recipe.model.recognizer import Recognizer
from recipe.runtime.distributed import gather_from_ranks, run_on_rank_zero
from recipe.runtime.output_directory import TRAIN_COMMAND, OutputDirectory
from recipe.runtime.system_resources import retain_freed_memory
from recipe.training.automatic_options import AutomaticOptions, resolve_automatic_options
from recipe.training.callback_list import build_callbacks
from recipe.training.callbacks.memory_check import translate_memory_errors
from recipe.training.callbacks.noise_recordings import NoiseRecordings
from recipe.training.checkpoint_io import LAST
from recipe.training.config import TrainConfig
from recipe.training.datamodule import SpeechData, fits_in_memory
from recipe.training.extensions import instantiate_group
from recipe.training.final_evaluation import run_final_evaluation
from recipe.training.finetuning import Finetuning, prepare_finetuning
from recipe.training.initialization import build_corpus_and_model, load_source_model
from recipe.training.launch import detect_launcher_topology, spawn_ranks
from recipe.training.limits import plan_limits
from recipe.training.module import SpeechModule
from recipe.training.result_files import write_result_files
from recipe.training.resume import (
    StoredRun,
    build_run_signature,
    check_ranks_agree,
    find_resume,
    read_stored_run,
    update_checkpoints,
)
from recipe.training.run_directory import (
    CONFIG,
    create_output_directory,
    find_output_directory,
    list_result_files,
    lock_directory,
)
from recipe.training.signals import SignalExit, StopRequest, install_signal_handler
from recipe.training.summary import build_final_metrics, format_final_summary, format_start_summary
from recipe.training.trainer import build_trainer, translate_trainer_errors


def run_training(config: TrainConfig, automatic: AutomaticOptions | None = None) -> None:
    topology = detect_launcher_topology()
    trainer = build_trainer(config.trainer, topology)
    if trainer.world_size > 1 and not topology:
        spawn_ranks(partial(run_training, config, automatic), trainer.world_size)
        return
    stop_request = StopRequest()
    with install_signal_handler(stop_request), translate_trainer_errors(), ExitStack() as locks:
        # Ranks connect before reading the data, which may take one far longer than another.
        trainer.strategy.setup_environment()
        gather_from_ranks([])
        _run_rank(config, automatic, trainer, stop_request, locks)
        gather_from_ranks([])  # a launcher may end the job once any rank has exited


def _run_rank(
    config: TrainConfig,
    automatic: AutomaticOptions | None,
    trainer: Trainer,
    stop_request: StopRequest,
    locks: ExitStack,
) -> None:
    # Resolve and check the options first: reading the data may take hours.
    device, named_directory = trainer.strategy.root_device, find_output_directory(config)
    stored_run = read_stored_run(named_directory)
    if stored_run:
        config = stored_run.restore_defaults(config)
    config, automatic_summary = resolve_automatic_options(config, automatic, device, stored_run)
    trainer.accumulate_grad_batches = config.trainer.get("accumulate_grad_batches") or 1
    if stored_run:
        stored_run.check_options(config)
    if named_directory:
        OutputDirectory(named_directory, TRAIN_COMMAND).check_replaceable(list_result_files(config))

    recordings = NoiseRecordings(config.noise, config.features.sample_rate)
    corpus, model, finetuning = _build_starting_point(config, stored_run, device)
    if config.character_ctc_weight is None:  # stored, so that a resumed run does not choose again
        weight = model.character_ctc.loss_weight if model.character_ctc else 0.0
        config = replace(config, character_ctc_weight=weight)
    data = SpeechData(corpus, config.data, model.config.features.sample_rate, config.seed)
    data.trainer = trainer
    batches_per_epoch, run_signature = len(data.train_sampler), build_run_signature(config, corpus)

    directory = run_on_rank_zero(
        lambda: locks.enter_context(lock_directory(named_directory or create_output_directory()))
    )
    resume = find_resume(directory, run_signature, corpus, batches_per_epoch)
    check_ranks_agree(directory, run_signature, resume)
    data.first_step, data.first_batch = resume.step, resume.position
    limits = plan_limits(config.trainer, batches_per_epoch, config.data.epochs, resume)
    limits.validates_at_start = bool(config.finetune.checkpoint)
    module = SpeechModule(
        model, corpus, config.optim, limits, config.seed, stop_request, finetuning
    )
    callbacks = build_callbacks(config, module, data, directory, run_signature, resume, recordings)
    trainer.callbacks = callbacks.ordered  # type: ignore[attr-defined]
    if config.trainer.get("logger") is not False:
        trainer.loggers = instantiate_group("logger", config.logger, Logger, directory, resume.step)

    output = OutputDirectory(directory, TRAIN_COMMAND)
    run_on_rank_zero(lambda: _write_config(config, corpus, output))
    run_on_rank_zero(lambda: update_checkpoints(directory, resume, run_signature, corpus))
    callbacks.skipped_writer.update(module.skipped)
    _print_rank_zero(trainer, format_start_summary(module, trainer, directory))
    if automatic_summary:
        _print_rank_zero(trainer, automatic_summary)
    if resume.step:
        _print_rank_zero(trainer, "; ".join([f"resume from step {resume.step:,}", *resume.changes]))

    with translate_memory_errors(config, corpus.train):
        checkpoint_path = directory / LAST if resume.step else None
        trainer.fit(module, data, ckpt_path=checkpoint_path, weights_only=True)
        _exit_if_requested(config, trainer, stop_request, directory)
        best = callbacks.best_checkpoint
        averaged_wer = run_final_evaluation(trainer, module, data, best, callbacks.averaging)
    if trainer.is_global_zero:
        summaries = {name: summarize_scores(items) for name, items in module.utterances.items()}
        metrics = build_final_metrics(module, summaries, best.best_wer, averaged_wer)
        write_result_files(output, config, module, callbacks.history, summaries, metrics)
        synthetic = config.data.synthetic_demo
        print(format_final_summary(module, summaries, metrics, directory, synthetic=synthetic))


def _build_starting_point(
    config: TrainConfig, stored_run: StoredRun | None, device: torch.device
) -> tuple[Corpus, Recognizer, Finetuning | None]:
    source = load_source_model(config, stored_run)
    corpus, model = build_corpus_and_model(config, stored_run, source)
    finetuning = prepare_finetuning(config.finetune, model, source, device) if source else None
    if device.type == "cpu":
        _configure_for_cpu(config, corpus, model)
    if config.activation_checkpointing:
        if config.gradinit or not isinstance(model.encoder, Conformer):
            raise RecipeError(
                "activation_checkpointing needs the built-in encoder, and no gradinit"
            )
        model.encoder.enable_activation_checkpointing()
    return corpus, model, finetuning


def _configure_for_cpu(config: TrainConfig, corpus: Corpus, model: Recognizer) -> None:
    retain_freed_memory()
    model.features.feature_cache = {} if fits_in_memory(corpus.train) else None
    if config.compile and isinstance(model.encoder, Conformer):
        model.encoder.compile_padded_blocks()


def _write_config(config: TrainConfig, corpus: Corpus, output: OutputDirectory) -> None:
    splits = filter(None, (corpus.train, corpus.dev, corpus.test))
    output.prepare(
        list_result_files(config), (file for split in splits for file in split.manifests)
    )
    output.write_text(CONFIG, yaml.safe_dump(asdict(config), allow_unicode=True, sort_keys=False))


def _print_rank_zero(trainer: Trainer, text: str) -> None:
    if trainer.is_global_zero:  # `trainer.print` prints once on each node
        print(text, flush=True)


def _exit_if_requested(
    config: TrainConfig, trainer: Trainer, stop_request: StopRequest, directory: Path
) -> None:
    stop_request.is_deferred = False
    if signal_number := max(gather_from_ranks([stop_request.signal_number])):
        stop_request.signal_number = signal_number  # further signals are ignored
        option = "" if config.output_dir else f" with output_dir={directory}"
        message = f"Saved step {trainer.global_step:,}. Run the command again{option} to resume."
        _print_rank_zero(trainer, message)
        raise SignalExit(signal_number, saved=True)
