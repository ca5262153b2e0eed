"""Transcribe a split, and choose among several search settings in one pass of the encoder."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from recipe.audio.loading import AudioError, Clip
from recipe.data.audio import make_clip
from recipe.data.split import Split
from recipe.errors import RecipeError
from recipe.evaluation.results import ScoredUtterance, score_row
from recipe.inference.stream import stream_clips
from recipe.inference.transcriber import Transcriber
from recipe.runtime.progress import FileProgress
from recipe.scoring import count_errors, split_words
from recipe.search.options import SearchBuilder, SearchConfig

# Nearest to the default first, as the first of equally good settings is chosen.
WEIGHT_FACTORS = (1, 0.75, 1.25, 0.5, 1.5, 0.3, 2, 0.15, 0)
BONUS_OFFSETS = (0, -0.5, 0.5, -1, 1)


def list_tuning_candidates(builder: SearchBuilder, config: SearchConfig) -> list[SearchConfig]:
    """Vary `lm_weight` and `token_bonus` around their defaults, unless `config` sets them."""
    default_weight = builder.resolve_config(config).lm_weight or 0
    candidates = []
    for factor in WEIGHT_FACTORS if config.lm_weight is None else [1]:
        center = builder.resolve_config(
            replace(config, lm_weight=round(factor * default_weight, 4))
        )
        candidates += [
            replace(center, token_bonus=round((center.token_bonus or 0) + offset, 4))
            for offset in (BONUS_OFFSETS if config.token_bonus is None else [0])
        ]
    return candidates


def _read_clips(
    split: Split, utterances: dict[int, ScoredUtterance], sample_rate: int
) -> Iterator[Clip]:
    """Yield a clip for each of `utterances`, which are keyed by row."""
    for row, utterance in utterances.items():
        try:
            yield make_clip(split.table.slice(row, 1).to_pylist()[0], sample_rate)
        except AudioError as error:  # from a mix of channels
            utterance.error = str(error)
            yield Clip(utterance.get_clip().path, data=b"")


def decode_split(
    transcriber: Transcriber, split: Split, candidates: list[SearchConfig], chunk_ms: float | None
) -> tuple[SearchConfig, list[ScoredUtterance], list[str]]:
    """Return the candidate with the fewest word errors, its utterances, and decoder warnings."""
    searches = transcriber.search_builder.build_options(candidates)
    normalizer = transcriber.tokenizer.normalizer
    utterances = [score_row(split, index, normalizer) for index in split.rows.tolist()]
    usable = {row: item for row, item in enumerate(utterances) if not item.error}
    texts = []  # of each usable utterance, for each candidate
    edit_counts = np.zeros(len(candidates), int)
    decoder_warnings = []  # one per clip that has any
    with FileProgress(len(usable)) as progress:
        clips = _read_clips(split, usable, transcriber.sample_rate)
        if chunk_ms is None:
            all_results = transcriber.run_searches(clips, searches, False, progress.set_progress)
        else:
            all_results = stream_clips(
                transcriber, clips, searches, chunk_ms, progress.set_progress
            )
        for item, results in zip(usable.values(), all_results, strict=True):
            first, reference = results[0], split_words(item.reference)
            item.seconds, item.error = first.seconds, item.error or first.error
            if first.warnings:
                decoder_warnings.append(f"{first.path}: {'; '.join(first.warnings)}")
            texts.append([result.text for result in results])
            edit_counts += [count_errors(reference, split_words(text)).edits for text in texts[-1]]
    if all(item.error for item in utterances):
        cause = f"{utterances[0].get_clip().path}: {utterances[0].error}"
        raise RecipeError(f"no clip of data.{split.name} could be read, such as {cause}")
    best_index = int(edit_counts.argmin())
    for item, candidate_texts in zip(usable.values(), texts, strict=True):
        item.hypothesis = candidate_texts[best_index]
    return candidates[best_index], utterances, decoder_warnings
