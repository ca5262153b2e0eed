"""Relate an n-gram model to a tokenizer: train one over its tokens, or load and validate one."""

import hashlib
import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recipe.errors import RecipeError
from recipe.runtime.log import logger
from recipe.search.arpa import read_arpa
from recipe.search.automaton import Array, build_scorer
from recipe.search.kneser_ney import estimate_model
from recipe.search.ngram import END, START, UNKNOWN, NgramModel
from recipe.search.types import Fusion, Scorer
from recipe.text.tokenizer import Tokenizer

SPECIAL_WORDS = (UNKNOWN, START, END)
MAX_ORDER = 20
DEFAULT_ORDER = 6  # the most that a default build of KenLM reads
DEFAULT_MAX_NGRAM_COUNT = 20_000_000
TEXT_PART = re.compile(r"\S.{0,10000}\S{0,10000}")  # SentencePiece needs much memory per character
BATCH_CHARACTER_COUNT = 1 << 20
NEMO_TOKEN_OFFSET = 100  # NeMo writes the token id i as the character with the code i + 100
# A model for the tokenizer's vocabulary has fewer tokens than this fraction that it cannot produce.
MAX_FOREIGN_FRACTION = 0.02
MAX_EXTRA_WORD_COUNT = 1000


class LanguageModel(NamedTuple):
    scorer: Scorer
    token_log_shares: Array  # the tokens that the model lacks share the probability of UNKNOWN
    entropy: float  # of the unigrams, in nats

    def add_to_fusion(self, fusion: Fusion, weight: float, token_bonus: float) -> Fusion:
        bonuses = token_bonus + weight * self.token_log_shares
        return fusion._replace(
            language_model=self.scorer._replace(scale=weight * math.log(10)),
            token_bonuses=fusion.token_bonuses + bonuses,
            max_scores=fusion.max_scores + bonuses,
        )


def _list_words(tokenizer: Tokenizer) -> list[str]:
    """Return each token's word in a model. A piece that an ARPA file cannot contain is UNKNOWN."""
    return [
        UNKNOWN if piece in SPECIAL_WORDS or re.search(r"\s", piece, re.ASCII) else piece
        for piece in tokenizer.pieces
    ]


def _compute_digest(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(" ".join(sorted(_list_words(tokenizer))).encode()).hexdigest()[:16]


def _encode_sentences(sentences: Iterable[str], tokenizer: Tokenizer) -> Iterator[Array]:
    """Yield blocks of token ids. Sentences start with the id -2 and end with the id -1."""
    parts: list[tuple[str, bool, bool]] = []  # with whether each starts and ends a sentence
    character_count = 0

    def encode_parts() -> Array:
        rows = tokenizer.encode([text for text, _, _ in parts])
        marked_rows = (
            [-2] * is_first + row + [-1] * is_last
            for row, (_, is_first, is_last) in zip(rows, parts, strict=True)
        )
        return np.fromiter(chain.from_iterable(marked_rows), np.int32)

    for sentence in map(tokenizer.normalize_to_vocabulary, sentences):
        for part in TEXT_PART.finditer(sentence):
            parts.append((part[0], part.start() == 0, part.end() == len(sentence)))
            character_count += len(part[0])
            if character_count >= BATCH_CHARACTER_COUNT:
                yield encode_parts()
                parts, character_count = [], 0
    yield encode_parts()


def _warn_of_unformatted_text(text: Array, words: list[str]) -> None:
    """`text` has indices into `words`, which list the whole vocabulary."""
    is_used = np.zeros(len(words), bool)
    is_used[text] = True
    for name, test_character in (("capitals", str.isupper), ("full stops", ".\u3002".__contains__)):
        matches = np.array([any(map(test_character, word)) for word in words])
        if matches.any() and not is_used[matches].any():
            logger.warning(
                f"the checkpoint writes {name}, but the text has none: "
                "this language model will suppress them"
            )


def train_language_model(
    sentences: Iterable[str], tokenizer: Tokenizer, order: int | None = None
) -> NgramModel:
    """Normalise and tokenize `sentences`, and estimate a model that lists every token."""
    if order is not None and not 2 <= order <= MAX_ORDER:
        raise RecipeError(f"order must be in [2, {MAX_ORDER}], got {order}")
    token_words = [*_list_words(tokenizer), START, END]
    word_ids = {word: i for i, word in enumerate(dict.fromkeys([*SPECIAL_WORDS, *token_words]))}
    token_word_ids = np.array([word_ids[word] for word in token_words], np.int32)
    text = np.concatenate([token_word_ids[ids] for ids in _encode_sentences(sentences, tokenizer)])
    if not len(text):
        raise RecipeError("the text has no words after the checkpoint's normalisation")
    if tokenizer.normalizer.keeps_formatting:
        _warn_of_unformatted_text(text, list(word_ids))
    unknown_count = np.count_nonzero(text == word_ids[UNKNOWN])
    if unknown_count > MAX_FOREIGN_FRACTION * len(text):
        logger.warning(
            f"{unknown_count:,} tokens of the text are {UNKNOWN}: "
            "it has characters that are not in the checkpoint's vocabulary"
        )
    limits = (order, math.inf) if order else (DEFAULT_ORDER, DEFAULT_MAX_NGRAM_COUNT)
    model = estimate_model(text, list(word_ids), *limits)
    return model._replace(vocabulary_digest=_compute_digest(tokenizer))


def _decode_nemo_words(words: list[str], token_words: list[str]) -> list[str]:
    """Return `words` as pieces if they are in NeMo's encoding of this many tokens."""
    pieces = {chr(NEMO_TOKEN_OFFSET + token): word for token, word in enumerate(token_words)}
    codes = set(words).difference(SPECIAL_WORDS)
    is_nemo = codes <= pieces.keys() and ord(max(codes)) - NEMO_TOKEN_OFFSET >= len(pieces) / 2
    return [pieces.get(word, word) for word in words] if is_nemo else words


def _compute_unigram_probs(model: NgramModel) -> Array:
    """Return the probabilities of the ordinary words, with 0 for the special ones."""
    probs = 10 ** model.orders[0].log10_probs.astype(float) * ~np.isin(model.words, SPECIAL_WORDS)
    return probs / probs.sum()


def _find_vocabulary_mismatch(model: NgramModel, token_words: list[str]) -> str | None:
    """Compare the words of a model that has no digest with the tokens."""
    pieces, probs = {*token_words, *SPECIAL_WORDS}, _compute_unigram_probs(model)
    foreign_probs = probs * [word not in pieces for word in model.words]
    if foreign_probs.sum() > MAX_FOREIGN_FRACTION:
        return f"{model.words[foreign_probs.argmax()]!r} is not one of the checkpoint's tokens"
    # A smaller vocabulary can be a subset. Its text then has pairs that are one token in this one.
    missing_pieces = pieces.difference(model.words)
    for bigrams in model.orders[1:2] if missing_pieces else []:
        pairs = zip(bigrams.parents.tolist(), bigrams.word_ids.tolist(), strict=True)
        split_pieces = missing_pieces.intersection(
            model.words[a] + model.words[b] for a, b in pairs
        )
        if len(split_pieces) > max(MAX_FOREIGN_FRACTION * len(model.words), 2):
            return f"it splits the checkpoint's token {min(split_pieces)!r} in two"
    return None


def load_language_model(path: Path, tokenizer: Tokenizer) -> LanguageModel:
    """Read an ARPA file over the pieces of `tokenizer`, or over NeMo's encoding of their ids."""
    token_words = _list_words(tokenizer)
    model = read_arpa(path, 2 * len(tokenizer) + MAX_EXTRA_WORD_COUNT)
    if not {START, END} <= set(model.words) or set(model.words) <= set(SPECIAL_WORDS):
        raise RecipeError(f"the language model {path} needs 1-grams for {START}, {END} and tokens")
    model = model._replace(words=_decode_nemo_words(model.words, token_words))
    if model.vocabulary_digest in (None, _compute_digest(tokenizer)):
        mismatch = _find_vocabulary_mismatch(model, token_words)
    else:
        mismatch = "asr-lm trained it for a checkpoint with other tokens"
    if mismatch:
        raise RecipeError(
            f"the language model {path} is for another vocabulary: {mismatch}. "
            "Train one over this checkpoint's tokens with asr-lm"
        )
    word_ids = {word: index for index, word in enumerate(model.words)}
    probs = _compute_unigram_probs(model)
    unknown_id = word_ids.get(UNKNOWN, int(np.where(probs, probs, 1).argmin()))
    labels = np.array([word_ids.get(word, -1) for word in token_words])
    is_unknown = (labels < 0) | (labels == word_ids.get(UNKNOWN))
    labels[is_unknown] = unknown_id
    token_labels = [[label] for label in [*labels, word_ids[END]]]
    return LanguageModel(
        build_scorer(model.build_automaton(), token_labels, word_ids[START], 1),
        is_unknown * -math.log(max(is_unknown.sum(), 1)),
        float(-(probs * np.log(probs, out=np.zeros_like(probs), where=probs > 0)).sum()),
    )
