"""Check that a source model's vocabulary can write the training text, or extend it."""

from collections import Counter

from recipe.data.split import Split
from recipe.errors import RecipeError
from recipe.runtime.log import log_notice, logger
from recipe.text.characters import remove_punctuation
from recipe.text.extension import add_capitalized_pieces, add_characters, remove_character_map
from recipe.text.normalization import Normalizer
from recipe.text.tokenizer import Tokenizer

SAMPLED_TRANSCRIPTS = 10_000
# Of the training characters. Many added ones would make more tokens than a clip has frames.
MAX_UNKNOWN_FRACTION, MAX_ADDED_FRACTION = 0.005, 0.1


def _sample_texts(train: Split) -> list[str]:
    rows, column = train.rows[:: len(train) // SAMPLED_TRANSCRIPTS + 1], train.table["text"]
    return [column[row].as_py() or "" for row in rows.tolist()]


def _find_unknown_characters(
    tokenizer: Tokenizer, texts: list[str]
) -> tuple[list[str], float, str]:
    """Return the characters that `tokenizer` lacks, their fraction of all, and a description."""
    counts = Counter("".join(texts).replace(" ", ""))
    unknown = sorted(filter(tokenizer.is_unknown, counts))
    fraction = sum(counts[character] for character in unknown) / max(counts.total(), 1)
    examples = " ".join(unknown[:10])
    description = f"the vocabulary lacks {fraction:.2%} of the training characters ({examples})"
    return unknown, fraction, description


def _check_extension_size(tokenizer: Tokenizer, texts: list[str]) -> None:
    """Punctuation and initial capitals do not count: they split no word into more tokens."""
    words = (word for text in texts for word in remove_punctuation(text).split())
    _, fraction, description = _find_unknown_characters(
        tokenizer, [word[0].lower() + word[1:] for word in words]
    )
    if fraction > MAX_ADDED_FRACTION:
        raise RecipeError(f"{description}: use finetune.vocabulary=replace")


def check_alphabet(tokenizer: Tokenizer, train: Split) -> None:
    """A model can never write a character that its tokenizer lacks."""
    if not tokenizer.normalizer.lowercase:
        tokenizer = remove_character_map(tokenizer)
    texts = _sample_texts(train)
    unknown, fraction, description = _find_unknown_characters(tokenizer, texts)
    if fraction > MAX_UNKNOWN_FRACTION:
        _check_extension_size(tokenizer, texts)
        raise RecipeError(f"{description}: use finetune.vocabulary=extend")
    if unknown:
        logger.warning(description)


def extend_alphabet(tokenizer: Tokenizer, train: Split, normalizer: Normalizer) -> Tokenizer:
    """`normalizer` is that of `train`."""
    if not normalizer.lowercase:
        tokenizer = remove_character_map(tokenizer)
    texts = _sample_texts(train)
    unknown, _, description = _find_unknown_characters(tokenizer, texts)
    if not unknown:
        return tokenizer
    _check_extension_size(tokenizer, texts)
    is_lowercase = all(piece == piece.lower() for piece in tokenizer.pieces)
    extended = add_capitalized_pieces(tokenizer, texts) if is_lowercase else tokenizer
    extended = add_characters(extended, unknown)
    log_notice(f"{description}: adding {len(extended) - len(tokenizer):,} tokens")
    return extended
