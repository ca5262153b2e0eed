"""Tokenize a transcript for alignment, keeping the written form of each word."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from recipe.inference.words import is_unspaced
from recipe.text import markup
from recipe.text.characters import is_opening_punctuation
from recipe.text.tokenizer import Tokenizer


class WrittenWord(NamedTuple):
    text: str
    has_leading_space: bool
    token_ids: list[int]  # empty if normalisation removes the word, as with a dash or a tag


def _split_at_spaces(text: str, tokenizer: Tokenizer) -> list[str]:
    """Split `text`, but not inside a tag that the tokenizer's normaliser removes."""
    text, normalize = " ".join(text.split()), tokenizer.normalize_to_vocabulary
    masked = markup.TAG.sub(lambda tag: tag[0] if normalize(tag[0]) else "x" * len(tag[0]), text)
    return [text[match.start() : match.end()] for match in re.finditer(r"\S+", masked)]


def _find_token_offsets(normalized: str, token_texts: list[str]) -> Iterator[int]:
    """Yield the index of each token in `normalized`. An unknown token has the text ""."""
    offset = 0
    for token_text in token_texts:
        if text := token_text.strip():
            offset = max(normalized.find(text, offset), offset)
        elif not token_text:
            offset += normalized.startswith(" ", offset)
        yield offset
        offset += len(text) if token_text else 1


def _map_offsets(normalized: str, written: str) -> list[int]:
    """Return the index in `written` of each character of `normalized`."""
    from rapidfuzz.distance import Levenshtein

    def fold_characters(text: str) -> list[str]:
        return [unicodedata.normalize("NFKD", character).lower()[0] for character in text]

    return [
        min(opcode.dest_start + index, opcode.dest_end)
        for opcode in Levenshtein.opcodes(fold_characters(normalized), fold_characters(written))
        for index in range(opcode.src_end - opcode.src_start)
    ]


def _split_at_tokens(
    written: str, normalized: str, token_ids: list[int], token_texts: list[str]
) -> Iterator[WrittenWord]:
    """Split text of a script without spaces. A word of another script within it stays whole."""
    written_offsets = _map_offsets(normalized, written)
    texts = [token_texts[token_id] for token_id in token_ids]
    boundaries = [(0, 0)]  # (index in `written`, index in `token_ids`)
    for token_index, offset in enumerate(_find_token_offsets(normalized, texts)):
        if not 0 < offset < len(normalized) or texts[token_index] == " ":
            continue
        previous = normalized[offset - 1]
        is_mark = unicodedata.category(normalized[offset]).startswith("M")
        if not is_mark and (
            previous == " " or is_unspaced(previous) or is_unspaced(normalized[offset])
        ):
            start = written_offsets[offset]
            while start > 0 and is_opening_punctuation(written[start - 1]):
                start -= 1
            if boundaries[-1][0] < start < len(written):
                boundaries.append((start, token_index))
    for (start, first), (end, last) in pairwise([*boundaries, (len(written), len(token_ids))]):
        yield WrittenWord(written[start:end], start == 0, token_ids[first:last])


def _infer_case(word: str, tokenizer: Tokenizer) -> str:
    """Return the form with fewer tokens, which is the more frequent one in the training text."""
    forms = map(tokenizer.normalize_to_vocabulary, (word.lower(), word.capitalize()))
    return min(forms, key=lambda form: len(tokenizer.encode([form])[0]))


def tokenize_transcript(
    text: str, tokenizer: Tokenizer, token_texts: list[str]
) -> list[WrittenWord]:
    """Return words that, joined, give `text` with its whitespace collapsed."""
    written_words = _split_at_spaces(text, tokenizer)
    normalized_words = list(map(tokenizer.normalize_to_vocabulary, written_words))
    if (text.isupper() or text.islower()) and not tokenizer.normalizer.lowercase:
        normalized_words = [_infer_case(word, tokenizer) for word in written_words]
    words: list[WrittenWord] = []
    for written, normalized, token_ids in zip(
        written_words, normalized_words, tokenizer.encode(normalized_words), strict=True
    ):
        if any(map(is_unspaced, normalized)):
            words += _split_at_tokens(written, normalized, token_ids, token_texts)
        else:
            words.append(WrittenWord(written, True, token_ids))
    return words
