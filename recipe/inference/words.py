"""Result types, and the merging of timed tokens into words across chunk boundaries."""

import math
import re
from dataclasses import dataclass, field
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple

from recipe.text.characters import is_punctuation
from recipe.text.scripts import UNSPACED

TOKEN_TIME_TOLERANCE_SECONDS = 0.2  # between a token's start times in two overlapping chunks
UNSPACED_PATTERN = re.compile(f"[{UNSPACED}]")


class Token(NamedTuple):
    text: str  # has a leading space if it starts a word
    start: float = 0.0
    end: float = 0.0
    score: float = 0.0  # log-probability


class Word(NamedTuple):
    word: str
    start: float  # seconds
    end: float
    confidence: float  # the geometric mean of its tokens' probabilities
    has_leading_space: bool


class Alternative(NamedTuple):
    text: str
    score: float  # log-probability, plus the scores of a language model and hotwords


@dataclass
class Transcription:
    path: str
    text: str = ""
    seconds: float = 0.0
    words: list[Word] = field(default_factory=list)
    nbest: list[Alternative] = field(default_factory=list)  # from beam search, best first
    error: str | None = None  # why the file could not be processed
    warnings: list[str] = field(default_factory=list)  # such as audio tracks that were not read
    channel: int | None = None  # None: the mean of all channels


def is_unspaced(character: str) -> bool:
    """Test whether `character` is a letter of a script without spaces between words."""
    return character.isalpha() and bool(UNSPACED_PATTERN.match(character))


def join_tokens(tokens: list[Token]) -> str:
    return " ".join("".join(token.text for token in tokens).split())


def build_word(text: str, tokens: list[Token], has_leading_space: bool) -> Word:
    """Punctuation does not extend the word's span: a model emits it anywhere in a pause."""
    confidence = round(math.exp(fmean(token.score for token in tokens)), 4)
    spoken = [token for token in tokens if not is_punctuation(token.text)] or tokens
    return Word(
        text, round(spoken[0].start, 3), round(spoken[-1].end, 3), confidence, has_leading_space
    )


def group_words(tokens: list[Token]) -> list[Word]:
    """Group tokens into words. In a script without spaces, each token is a word."""
    groups: list[tuple[list[Token], bool]] = []
    has_leading_space = True
    for token in tokens:
        has_leading_space |= token.text.startswith(" ")
        if token.text.strip() and (has_leading_space or is_unspaced(token.text[0])):
            groups.append(([token], has_leading_space))
            has_leading_space = False
        elif not has_leading_space:
            groups[-1][0].append(token)
    return [
        build_word(join_tokens(group), group, has_leading_space)
        for group, has_leading_space in groups
    ]


def append_chunk(
    tokens: list[Token], next_tokens: list[Token], start: float, previous_end: float
) -> None:
    """Extend `tokens`, which cover the time up to `previous_end`, by a chunk from `start` on.

    In an overlap, switch chunks at the common token nearest to the overlap's midpoint.
    """
    if start >= previous_end:
        tokens += [
            token._replace(text=f" {token.text.lstrip()}") for token in next_tokens[:1]
        ] + next_tokens[1:]
        return
    overlap_midpoint = (start + previous_end) / 2
    tail = list(takewhile(lambda token: token.start >= start, reversed(tokens)))[::-1]
    del tokens[len(tokens) - len(tail) :]
    matches = [
        (abs(tail_token.start - overlap_midpoint) + 4 * distance, tail_index, next_index)
        for tail_index, tail_token in enumerate(tail)
        for next_index, next_token in enumerate(next_tokens)
        if tail_token.text == next_token.text
        and (distance := abs(tail_token.start - next_token.start)) <= TOKEN_TIME_TOLERANCE_SECONDS
    ]
    if matches:
        _, tail_index, next_index = min(matches)
        switch_time = tail[tail_index].start
        tokens += tail[: tail_index + 1]
        for token in next_tokens[next_index + 1 :]:  # times must not decrease
            token_start = max(token.start, switch_time)
            tokens.append(token._replace(start=token_start, end=max(token.end, token_start)))
    else:
        tokens += [token for token in tail if token.start < overlap_midpoint]
        tokens += [token for token in next_tokens if token.start >= overlap_midpoint]
