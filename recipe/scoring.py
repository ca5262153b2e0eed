"""Error rates: total edits over total reference units, in percent."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from recipe.text.scripts import UNSPACED

BOOTSTRAP_SAMPLE_COUNT = 1000
UNSPACED_CHARACTER = re.compile(f"[{UNSPACED}]")
WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")


class Transcript(NamedTuple):
    reference: str
    hypothesis: str


class Edit(NamedTuple):
    kind: str  # equal, replace, delete or insert
    reference: str
    hypothesis: str


class Errors(NamedTuple):
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    units: int = 0  # in the reference

    @property
    def edits(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float:
        return 100 * self.edits / max(self.units, 1)


def split_words(text: str) -> list[str]:
    """Split at spaces. Each character of a script without spaces counts as a word."""
    return text.split() if text.isascii() else WORD.findall(text)


def is_mostly_unspaced(texts: Iterable[str]) -> bool:
    """Return whether most units of `texts` are characters of a script without spaces."""
    return sum(2 * len(UNSPACED_CHARACTER.findall(t)) - len(split_words(t)) for t in texts) > 0


def word_error_rate(transcripts: Iterable[Transcript]) -> float:
    pairs = ((split_words(t.reference), split_words(t.hypothesis)) for t in transcripts)
    return sum_errors(count_errors(*pair) for pair in pairs).rate


def align_units(reference: Sequence[str], hypothesis: Sequence[str]) -> list[Edit]:
    """Align the units of `reference` and `hypothesis` by a minimum edit script."""
    from rapidfuzz.distance import Levenshtein

    return [
        Edit(op.tag, *pair)
        for op in Levenshtein.opcodes(reference, hypothesis)
        for pair in zip_longest(
            reference[op.src_start : op.src_end],
            hypothesis[op.dest_start : op.dest_end],
            fillvalue="",
        )
    ]


def count_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> Errors:
    from rapidfuzz.distance import Levenshtein

    kinds = Counter(edit.tag for edit in Levenshtein.editops(reference, hypothesis))
    return Errors(kinds["replace"], kinds["delete"], kinds["insert"], len(reference))


def sum_errors(counts: Iterable[Errors]) -> Errors:
    return Errors(*map(sum, zip(Errors(), *counts, strict=True)))


def compute_confidence_interval(counts: Sequence[Errors]) -> tuple[float, float]:
    """Return the error rate's 95% interval, by resampling utterances (Bisani and Ney, 2004)."""
    edit_counts, unit_counts = np.array([(count.edits, count.units) for count in counts]).T
    generator = np.random.default_rng(0)
    samples = (
        generator.integers(len(counts), size=len(counts)) for _ in range(BOOTSTRAP_SAMPLE_COUNT)
    )
    rates = [
        100 * edit_counts[indices].sum() / max(unit_counts[indices].sum(), 1) for indices in samples
    ]
    low, high = np.percentile(rates, [2.5, 97.5]).tolist()
    return low, high
