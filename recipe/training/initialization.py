"""The corpus and the model that a run starts from: new, or a checkpoint's to fine-tune."""

from dataclasses import asdict
from pathlib import Path

import pyarrow.compute as arrow
import torch

from recipe.checkpoint.format import LoadedModel, load_model
from recipe.data.corpus import Corpus, count_frames, prepare_corpus
from recipe.data.split import Split, load_split
from recipe.errors import RecipeError
from recipe.heads.character_ctc import CharacterCTC
from recipe.heads.transfer import initialize_from_auxiliary_ctc
from recipe.model.recognizer import Recognizer
from recipe.model.waveform_augment import WaveformAugment
from recipe.runtime.registry import register
from recipe.text.normalization import STANDARD
from recipe.text.tokenizer import MAX_CHARACTERS_PER_FRAME, Tokenizer
from recipe.training.config import TrainConfig
from recipe.training.resume import StoredRun
from recipe.training.vocabulary import check_alphabet, extend_alphabet

CAPITALIZED_LOGIT_OFFSET = 1.0  # the starting model still prefers the lower-case token
CHARACTER_CTC_WEIGHT, CHARACTER_CTC_MAX_HOURS = 0.3, 10  # for character_ctc_weight=null


def _load_corpus(config: TrainConfig, source: LoadedModel | None, run: StoredRun | None) -> Corpus:
    """`source` is the model to fine-tune. `run` is being resumed."""
    vocabulary = config.finetune.vocabulary
    inherited = source.tokenizer if source and vocabulary != "replace" else None
    previous = run.tokenizer if run else inherited
    normalizer = config.text.build_normalizer(previous.normalizer if previous else STANDARD)
    if inherited and vocabulary == "extend":
        train = None if run else load_split("train", config.data, normalizer)[0]
        inherited = extend_alphabet(inherited, train, normalizer) if train else previous
    tokenizer = inherited or (run.get_reusable_tokenizer(config) if run else None)
    state = run.get_corpus_state(config) if run else None
    corpus = prepare_corpus(
        config.data, config.model, config.tokenizer, tokenizer, normalizer, state
    )
    if inherited and vocabulary == "keep" and not run:
        check_alphabet(corpus.tokenizer, corpus.train)
    return corpus


def _choose_character_ctc_weight(config: TrainConfig, train: Split, model: Recognizer) -> float:
    """Return 0 except for CTC from scratch, on a small corpus whose characters fit its frames."""
    is_small = train.seconds.sum() <= 3600 * CHARACTER_CTC_MAX_HOURS
    if config.finetune.checkpoint or model.head.has_label_context or not is_small:
        return 0.0
    character_count = train.map_column("text", arrow.utf8_length).sum()
    max_count = MAX_CHARACTERS_PER_FRAME * int(count_frames(train, config.model).sum())
    return CHARACTER_CTC_WEIGHT if character_count <= max_count else 0.0


def build_corpus_and_model(
    config: TrainConfig, stored_run: StoredRun | None = None, source: LoadedModel | None = None
) -> tuple[Corpus, Recognizer]:
    register(config.loss.get("_target_"), config.encoder._target_)  # named by the user's config
    corpus = _load_corpus(config, source, stored_run)
    torch.manual_seed(config.seed)
    model = Recognizer(config.model, len(corpus.tokenizer))
    if (weight := config.character_ctc_weight) is None:
        weight = _choose_character_ctc_weight(config, corpus.train, model)
    spellings = corpus.tokenizer.list_spellings()
    if weight and max(map(len, spellings)) > 1:
        model.character_ctc = CharacterCTC(config.encoder.dim, spellings, weight)
    if corpus.train.seconds.sum() < 3600 * config.splice.below_hours:
        model.splice_fraction = config.splice.share
    if config.noise.share:
        model.waveform_augment = WaveformAugment(config.noise, config.features.sample_rate)
    if source:
        model.encoder.load_state_dict(source.model.encoder.state_dict())
        if source.has_head:
            _copy_head_weights(model, corpus.tokenizer, source)
    return corpus, model


def load_source_model(config: TrainConfig, stored_run: StoredRun | None) -> LoadedModel | None:
    """Load `finetune.checkpoint`, and check that the options agree with it."""
    if not config.finetune.checkpoint:
        return None
    path = Path(config.finetune.checkpoint).expanduser()
    if config.gradinit:
        raise RecipeError("gradinit would rescale the trained weights of finetune.checkpoint")
    if (
        config.output_dir
        and path.is_file()
        and path.resolve().parent == Path(config.output_dir).expanduser().resolve()
    ):
        raise RecipeError("output_dir holds finetune.checkpoint: choose another output_dir")
    register(config.loss.get("_target_"), config.encoder._target_)
    # A resumed run keeps its repository's commit. A local path is checked by its checksum.
    frozen_weights = stored_run.frozen_weights if stored_run else None
    pinned = frozen_weights.source if frozen_weights and not path.exists() else path
    source = load_model(pinned, requires_head=False)
    for group in ("features", "encoder"):
        requested = asdict(getattr(config, group))
        for name, value in asdict(getattr(source.model.config, group)).items():
            if requested[name] != value and "drop" not in name:
                raise RecipeError(
                    f"{group}.{name} is {value} in {path}, so it cannot be {requested[name]}"
                )
    return source


@torch.no_grad()
def _copy_head_weights(model: Recognizer, tokenizer: Tokenizer, source: LoadedModel) -> None:
    """Copy the heads' common weights, and the rows of their common tokens.

    A new token with capitals starts as its lower-case form.
    """
    old_ids = {piece: token for token, piece in enumerate([*source.tokenizer.pieces, None])}
    pieces = [*tokenizer.pieces, None]  # the blank is last
    capitalized = [
        t for t, p in enumerate(pieces) if p and p not in old_ids and p.lower() in old_ids
    ]
    for token in capitalized:
        pieces[token] = tokenizer.pieces[token].lower()
    new, old = torch.tensor([(t, old_ids[p]) for t, p in enumerate(pieces) if p in old_ids]).T
    available = source.model.head.get_transferable_weights()
    for name, (weight, per_class) in model.head.get_transferable_weights().items():
        if name in available:
            trained = available[name][0]
            if per_class and weight.shape[1:] == trained.shape[1:]:
                if source.attribution:  # a new token's logit starts as the mean, never the largest
                    weight += trained.mean(0)
                weight[new] = trained[old]
                if weight.ndim == 1:  # a bias
                    weight[capitalized] -= CAPITALIZED_LOGIT_OFFSET
            elif weight.shape == trained.shape:
                weight.copy_(trained)
    if source.attribution and not source.model.head.has_label_context:
        initialize_from_auxiliary_ctc(model.head)
