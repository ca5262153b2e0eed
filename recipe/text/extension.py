"""Add tokens to a trained tokenizer. Its existing tokens keep their ids."""

import re
from collections.abc import Iterable
from typing import Any

from recipe.text.tokenizer import Tokenizer

WORD_START = "\u2581"
WORD = re.compile(r"\w[\w']*")


def _parse_model(tokenizer: Tokenizer) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    return ModelProto.FromString(tokenizer.model)


def remove_character_map(tokenizer: Tokenizer) -> Tokenizer:
    """Disable SentencePiece's own normalisation. Parakeet's converts all text to lower case."""
    model = _parse_model(tokenizer)
    model.normalizer_spec.ClearField("precompiled_charsmap")
    return Tokenizer(model.SerializeToString(), tokenizer.normalizer)


def add_characters(tokenizer: Tokenizer, characters: Iterable[str]) -> Tokenizer:
    model = _parse_model(tokenizer)
    score = min(piece.score for piece in model.pieces) - 1
    pieces = {piece for text in characters for piece in tokenizer.apply_character_map(text)}
    for piece in sorted(pieces - set(tokenizer.pieces)):
        model.pieces.add(piece=piece, score=score)
    return Tokenizer(model.SerializeToString(), tokenizer.normalizer)


def add_capitalized_pieces(tokenizer: Tokenizer, texts: Iterable[str]) -> Tokenizer:
    """Make each capitalised word of `texts` split as its lower-case form does.

    Each piece that can start such a word gets a capitalised copy with the same score.
    """
    model = _parse_model(tokenizer)
    scores = {piece.piece: piece.score for piece in model.pieces}
    words = {word for text in texts for word in WORD.findall(text) if word[0].isupper()}
    lowercase_forms = {
        start + word[:length]: start + word[0].lower() + word[1:length]
        for word in words
        for length in range(1, min(len(word), model.trainer_spec.max_sentencepiece_length) + 1)
        for start in ("", WORD_START)
    }
    for piece, lowercase_piece in sorted(lowercase_forms.items()):
        if lowercase_piece in scores and piece not in scores:
            model.pieces.add(piece=piece, score=scores[lowercase_piece])
    return Tokenizer(model.SerializeToString(), tokenizer.normalizer)
