"""Decide whether a command may continue the run in its directory, and from which step."""

import hashlib
import os
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from recipe.checkpoint.format import (
    DamagedCheckpointError,
    build_tokenizer,
    read_checkpoint,
    write_checkpoint,
)
from recipe.checkpoint.frozen_weights import FrozenWeights, get_frozen_weights
from recipe.data.corpus import Corpus, CorpusState, SkippedUtterance
from recipe.errors import RecipeError
from recipe.model.config import DEFAULT_NOISE_SHARE, NoiseConfig
from recipe.runtime.distributed import gather_from_ranks
from recipe.runtime.log import logger
from recipe.text.tokenizer import Tokenizer
from recipe.training.checkpoint_io import BEST, LAST
from recipe.training.config import TrainConfig
from recipe.training.legacy_run import recover_corpus_state

# Every other option is immutable. Data, text and tokenizer are compared by content.
MUTABLE_OPTION_PREFIXES = (
    "activation_checkpointing",
    "average_share",
    "checkpoint_minutes",
    "compile",
    "data.",
    "init.",
    "noise.impulse_responses",
    "noise.recordings",
    "optim.decay_share",
    "optim.lr",
    "optim.warmup_share",
    "report.",
    "text.",
    "tokenizer.",
    "trainer.",
)
IMMUTABLE_OPTIONS = ("trainer.limit_val_batches",)  # error rates would not be comparable
MAX_LISTED_DIFFERENCES = 4


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        flat.update(_flatten(value, f"{key}.") if isinstance(value, dict) else {key: value})
    return flat


def flatten_options(config: TrainConfig) -> dict[str, Any]:
    """Return what a checkpoint stores. A directory may move, and a logger may hold credentials."""
    return _flatten(asdict(config) | {"output_dir": None, "logger": {}, "callbacks": {}})


def list_added_option_defaults(config: TrainConfig) -> dict[str, Any]:
    """Return the defaults of the options that older runs lack: the fields that declare one."""
    names = "features", "augment", "encoder", "finetune", "noise", "optim", "text"
    groups = {"": config} | {f"{name}.": getattr(config, name) for name in names}
    return {
        prefix + option.name: option.default
        for prefix, group in groups.items()
        for option in fields(group)
        if option.default is not MISSING
    }


def build_run_signature(config: TrainConfig, corpus: Corpus) -> dict[str, Any]:
    """Describe a run by its options and by what it reads."""
    # Listed rows, not usable ones: a clip may go missing or be repaired during a run.
    dev_count = len(corpus.state.held_out_rows or corpus.dev or ())
    sizes = f"{len(corpus.train.table):,} train and {dev_count:,} dev utterances"
    digest = hashlib.sha1(corpus.tokenizer.model).hexdigest()
    return flatten_options(config) | {
        "data": f"{sizes} (hash {corpus.compute_fingerprint()[:12]})",
        "tokenizer": f"{len(corpus.tokenizer):,} units (hash {digest[:12]})",
        "gradinit": bool(config.gradinit),
    }


def _is_immutable(name: str) -> bool:
    return name in IMMUTABLE_OPTIONS or not name.startswith(MUTABLE_OPTION_PREFIXES)


def _find_differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    changed = (name for name in new if name in old and old[name] != new[name])
    return {name: f"{name} was {old[name]}, is now {new[name]}" for name in changed}


def _format_immutable_differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    listed = [text for name, text in _find_differences(old, new).items() if _is_immutable(name)]
    more = ["and more"] if len(listed) > MAX_LISTED_DIFFERENCES else []
    return "; ".join(listed[:MAX_LISTED_DIFFERENCES] + more)


def _reject_run(directory: Path, differences: str) -> NoReturn:
    raise RecipeError(f"{directory} holds another run: {differences}. Choose another output_dir.")


@dataclass
class StoredRun:
    """What `last.ckpt` says about a run's options and data."""

    directory: Path
    options: dict[str, Any]  # as `build_run_signature` returned them
    tokenizer: Tokenizer
    corpus_state: CorpusState | None  # None: version 0.1.0 wrote the checkpoint
    failures: list[SkippedUtterance]  # clips that failed to decode during the run
    frozen_weights: FrozenWeights | None = None

    @property
    def is_legacy(self) -> bool:
        return self.corpus_state is None or self.corpus_state.is_legacy

    def restore_defaults(self, config: TrainConfig) -> TrainConfig:
        """Keep the defaults that the run started with, where this release has other ones."""
        if self.is_legacy:
            config = replace(config, data=config.data.with_legacy_columns())
        if not self.options.get("noise.share") and config.noise == NoiseConfig(DEFAULT_NOISE_SHARE):
            config = replace(config, noise=NoiseConfig())
        if config.character_ctc_weight is None:
            weight = self.options.get("character_ctc_weight", 0.0)
            config = replace(config, character_ctc_weight=weight)
        return config

    def check_options(self, config: TrainConfig) -> None:
        """Reject a change of an immutable option, before the data is read."""
        normalizer = self.tokenizer.normalizer
        stored = _flatten(asdict(normalizer), "normalization.")
        current = _flatten(asdict(config.text.build_normalizer(normalizer)), "normalization.")
        current |= flatten_options(config) | {"gradinit": bool(config.gradinit)}
        stored = list_added_option_defaults(config) | self.options | stored
        if differences := _format_immutable_differences(stored, current):
            _reject_run(self.directory, differences)

    def get_reusable_tokenizer(self, config: TrainConfig) -> Tokenizer | None:
        """Training it again could give another tokenizer, if the usable clips have changed."""
        options = _flatten(asdict(config.tokenizer), "tokenizer.")
        is_reusable = not (config.tokenizer.model or _find_differences(self.options, options))
        return self.tokenizer if is_reusable else None

    def get_corpus_state(self, config: TrainConfig) -> CorpusState:
        failed_rows = [skip.row for skip in self.failures if skip.split == "train"]
        state = self.corpus_state or recover_corpus_state(
            config, self.directory, self.options, self.tokenizer, failed_rows
        )
        if state is None:
            _reject_run(self.directory, f"data was {self.options['data']}, and now differs")
        changes = _find_differences(self.options, {"data.dev_share": config.data.dev_share})
        if changes and state.held_out_rows is not None:
            _reject_run(self.directory, changes["data.dev_share"])
        return state


def _read_last_checkpoint(directory: Path, *, lazy: bool = False) -> dict[str, Any] | None:
    if not os.path.lexists(directory / LAST):
        if os.path.lexists(directory / BEST):
            raise RecipeError(f"{directory} holds {BEST} but no {LAST}: choose another output_dir")
        return None
    checkpoint = read_checkpoint(directory / LAST, lazy=lazy)
    if not {"run", "SpeechData", "optimizer_states"} <= checkpoint.keys():
        raise RecipeError(f"{directory / LAST} holds no training state: choose another output_dir")
    return checkpoint


def read_stored_run(directory: Path | None) -> StoredRun | None:
    if directory is None or (checkpoint := _read_last_checkpoint(directory)) is None:
        return None
    state = CorpusState(**checkpoint["corpus"]) if "corpus" in checkpoint else None
    failures = [SkippedUtterance(*values) for values in checkpoint["skipped"]]
    tokenizer, frozen_weights = build_tokenizer(checkpoint), get_frozen_weights(checkpoint)
    return StoredRun(directory, checkpoint["run"], tokenizer, state, failures, frozen_weights)


@dataclass
class ResumeState:
    """The position of a run. The defaults are those of a new one."""

    step: int = 0
    position: int = 0  # batches read, counted in the current batch size
    best_wer: float | None = None
    changes: list[str] = field(default_factory=list)
    best_is_damaged: bool = False
    last_is_legacy: bool = False


def _read_best_error_rate(path: Path, last: dict[str, Any]) -> float | None:
    checkpoint = read_checkpoint(path)
    model_options = (_flatten(stored.get("model_config", {})) for stored in (checkpoint, last))
    has_other_tokenizer = checkpoint.get("tokenizer") != last["tokenizer"]
    if has_other_tokenizer or _find_differences(*model_options) or "tally" not in checkpoint:
        raise RecipeError(f"refusing to replace {path}: this run did not write it. Move it")
    return checkpoint["tally"]["dev_wer"]


def find_resume(
    directory: Path, run_signature: dict[str, Any], corpus: Corpus, batches_per_epoch: int
) -> ResumeState:
    """Read the directory's checkpoints, given the batches that an epoch has now."""
    # `read_stored_run` has verified the file, but did not hold the directory's lock.
    if (checkpoint := _read_last_checkpoint(directory, lazy=True)) is None:
        return ResumeState()
    options, last_is_legacy = checkpoint["run"], "corpus" not in checkpoint
    if last_is_legacy and corpus.state.is_legacy:  # `recover_corpus_state` has compared the data
        options = options | {"data": run_signature["data"]}
    if differences := _format_immutable_differences(options, run_signature):
        _reject_run(directory, differences)
    if CorpusState(**checkpoint.get("corpus", {})).has_other_audio(corpus.state):
        _reject_run(directory, "most clips of data.train have changed in duration")
    stream = checkpoint["SpeechData"]
    position = stream["position"] * batches_per_epoch // stream["epoch"]
    changes = list(_find_differences(options, run_signature).values())
    resume = ResumeState(checkpoint["global_step"], position, None, changes, False, last_is_legacy)
    if os.path.lexists(directory / BEST):
        try:  # best.ckpt may be newer than last.ckpt, so it alone has the error rate to beat
            resume.best_wer = _read_best_error_rate(directory / BEST, checkpoint)
        except DamagedCheckpointError:
            resume.best_is_damaged = True
    return resume


def update_checkpoints(
    directory: Path, resume: ResumeState, run_signature: dict[str, Any], corpus: Corpus
) -> None:
    """Rename a damaged best.ckpt, and store the recovered corpus state in a legacy last.ckpt."""
    if resume.best_is_damaged:
        paths = (directory / f"{BEST}.damaged-{index}" for index in count(1))
        renamed = (directory / BEST).rename(next(p for p in paths if not os.path.lexists(p)))
        message = f"{BEST} is damaged and is now {renamed}; the next validation writes a new one"
        logger.warning(message)
    if resume.last_is_legacy:  # the state was recovered from skipped.jsonl, which will change
        checkpoint = read_checkpoint(directory / LAST)
        checkpoint["run"]["data"], checkpoint["corpus"] = (
            run_signature["data"],
            asdict(corpus.state),
        )
        write_checkpoint(checkpoint, directory / LAST)


def check_ranks_agree(directory: Path, run_signature: dict[str, Any], resume: ResumeState) -> None:
    view = run_signature | {
        f"the step in {directory / LAST}": resume.step,
        "the directory": directory.exists(),
    }
    first, *others = gather_from_ranks([view])
    for rank, other in enumerate(others, 1):
        if names := [name for name in _find_differences(first, other) if _is_immutable(name)]:
            raise RecipeError(
                f"ranks 0 and {rank} differ in {', '.join(names)}: "
                "every node needs the same options, the same data and a shared output_dir"
            )
