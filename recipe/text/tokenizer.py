"""The SentencePiece tokenizer. It has no blank token: heads add one after the last id."""

import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse
from typing import NamedTuple

import sentencepiece

from recipe.errors import RecipeError
from recipe.text import characters, markup
from recipe.text.normalization import STANDARD, Normalizer

TRAINER_VERSION = 2  # increment when `train_tokenizer` changes, to invalidate cached models
# A corpus with less text, about 20 hours of English, has too few examples of each subword.
MIN_CHARACTERS_FOR_SUBWORDS = 1_000_000
# A smaller corpus gets one token per word if its words occur this often on average, and the head
# has no label context.
MIN_OCCURRENCES_PER_WORD = 20
CHARACTERS_PER_SUBWORD = 10_000
MIN_SUBWORDS, MAX_SUBWORDS = 96, 1024
# CTC needs at least one frame per token. Above this mean rate, subwords replace characters.
MAX_CHARACTERS_PER_FRAME = 0.75


@dataclass
class TokenizerConfig:
    units: str
    size: int | None
    model: str | None


class Tokenizer:
    """A SentencePiece `model`, and the `normalizer` of the text that it was trained on."""

    def __init__(self, model: bytes, normalizer: Normalizer = STANDARD) -> None:
        self.model, self.normalizer = model, normalizer
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.pieces: list[str] = self._processor.id_to_piece(list(range(len(self))))

    def __len__(self) -> int:
        return len(self._processor)

    def normalize(self, text: str) -> str:
        return self.normalizer.normalize(text)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Return the token ids of `texts`, which are already normalised."""
        return self._processor.encode(texts)

    def list_spellings(self) -> list[str]:
        """Return the characters of each token. The unknown token has none."""
        unknown = self._processor.unk_id()
        return ["" if token == unknown else piece for token, piece in enumerate(self.pieces)]

    def is_unknown(self, text: str) -> bool:
        return self._processor.unk_id() in self._processor.encode(text)

    def apply_character_map(self, text: str) -> str:
        """Apply SentencePiece's own normalisation, as `encode` does."""
        return self._processor.normalize(text)

    def normalize_to_vocabulary(self, text: str) -> str:
        """Normalise a user's text, whose case, punctuation and tags the vocabulary may lack."""
        text = self.normalize(text)
        if not (self.normalizer.keeps_formatting and self.is_unknown(text)):
            return text
        text = markup.TAG.sub(lambda tag: " " if self.is_unknown(tag[0]) else tag[0], text)
        return " ".join(text.translate(self._substitution_table).split())

    @cached_property
    def _substitution_table(self) -> characters.TranslationTable:
        return characters.TranslationTable(self._find_substitute)

    def _find_substitute(self, character: str) -> str:
        candidates = (character, *characters.list_substitutes(character))
        return next(filterfalse(self.is_unknown, candidates), character)

    def decode(self, tokens: list[int]) -> str:
        known_tokens = [token for token in tokens if not self._processor.is_unknown(token)]
        return " ".join(self._processor.decode(known_tokens).split())


class TextStatistics(NamedTuple):
    """The corpus statistics from which `tokenizer.units=auto` selects the unit type."""

    sample: Sequence[str]
    alphabet: set[str]
    character_count: int
    frame_count: int
    has_label_context: bool


def _choose_units(statistics: TextStatistics) -> tuple[str, int, list[str]]:
    """Return the SentencePiece model type, the subword count, and the words to keep whole."""
    texts = map(characters.remove_punctuation, statistics.sample)  # a mark is a token of its own
    word_counts = Counter(word for text in texts for word in text.split())
    subword_count = max(statistics.character_count // CHARACTERS_PER_SUBWORD, MIN_SUBWORDS)
    is_large = statistics.character_count >= MIN_CHARACTERS_FOR_SUBWORDS
    is_dense = statistics.character_count > MAX_CHARACTERS_PER_FRAME * statistics.frame_count
    has_frequent_words = word_counts.total() >= MIN_OCCURRENCES_PER_WORD * len(word_counts)
    uses_word_tokens = has_frequent_words and not (is_large or statistics.has_label_context)
    units = "unigram" if is_large or is_dense or uses_word_tokens else "char"
    words = sorted(word_counts) if uses_word_tokens else []
    return units, min(max(subword_count, len(words)), MAX_SUBWORDS), words


def train_tokenizer(statistics: TextStatistics, config: TokenizerConfig) -> Tokenizer:
    sample, alphabet = statistics.sample, statistics.alphabet
    if not alphabet:
        raise RecipeError("every training transcript is empty")
    units, subword_count, words = _choose_units(statistics)
    if config.units != "auto":
        units = config.units
    elif config.size:
        units = "unigram"
    if units not in ("char", "unigram", "bpe"):
        raise RecipeError(f"tokenizer.units must be auto, char, unigram or bpe, got {units!r}")
    min_vocabulary_size = len(alphabet | {" "}) + 1
    # A unigram model's candidates are the substrings that have two different continuations, so a
    # word that never ends a sentence would be split.
    seeds = [f"{word} {word}" for word in words] if units == "unigram" else []
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*filter(None, sample), *seeds, *sorted(alphabet - {" "})]),
        model_writer=model,
        model_type=units,
        vocab_size=max(config.size or min_vocabulary_size + subword_count, min_vocabulary_size),
        hard_vocab_limit=False,
        character_coverage=1.0,
        use_all_vocab=units == "char",
        normalization_rule_name="identity",
        max_sentence_length=1 << 20,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    return Tokenizer(model.getvalue())
