"""The character-level steps of normalisation: Unicode folding, case and punctuation."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache

from recipe.text.scripts import HAN_AND_KANA, UNSPACED

SENTENCEPIECE_RESERVED = "\u2581\u2585"
APOSTROPHES = "'`\u00b4\u02bc\u2018\u2019"
# Joiners and the Mongolian vowel separator are part of a word's spelling.
SPELLING_FORMAT_CHARACTERS = "\u200c\u200d\u180e"
# Arabic tatweel, variation selectors, and signs that NFKC would append to a word as letters.
UNSPOKEN_CHARACTERS = "\u0640\ufe0e\ufe0f\u00a9\u00ae\u2120\u2122"
# NFKC would split these Thai and Lao letters.
UNFOLDED_LETTERS = "\u0e33\u0eb3\u0edc\u0edd"
SPOKEN_PUNCTUATION = "#%&*@\u00a7\u066a\u2030"
ARMENIAN_INTONATION_MARKS = "\u055b\u055c\u055e"  # written inside a word

LETTER = rf"[^\W\d_{UNSPACED}]"
HEBREW = "[\u05b0-\u05bd\u05d0-\u05ea]"
# `_replace_punctuation` keeps these characters; CONTEXTUAL_PUNCTUATION decides by context.
CONTEXTUAL_CHARACTERS = ".,:/\u066b\u066c\u00b7\u05f3\u05f4-"
CONTEXTUAL_PUNCTUATION = re.compile(
    rf"[{CONTEXTUAL_CHARACTERS}](?!"  # matches unless it is:
    r"(?<=\d[.,:/\u066b\u066c-])\d"  # inside a number: 2.5, 1,000, 3:30, 1/2, 10-20
    r"|(?<=[.-])(?<!\S.)\d"  # the start of a number: .5, -3
    rf"|(?<=[{HAN_AND_KANA}$(=]-)\d|(?<=-)(?<!\S.)[.$]\d"
    rf"|(?<={LETTER}\u00b7){LETTER}"  # Catalan's middle dot
    rf"|(?<={HEBREW}[\u05f3\u05f4])"  # Hebrew's geresh and gershayim
    r")"
)
HEBREW_ASCII_MARK = re.compile(rf"""(?<={HEBREW})['"](?={HEBREW})""")
OUTER_APOSTROPHE = re.compile(
    rf"(?<![^\s{HAN_AND_KANA}])['{SPELLING_FORMAT_CHARACTERS}]+"
    rf"|(?<!')['{SPELLING_FORMAT_CHARACTERS}]++(?![^\s{HAN_AND_KANA}])"
)
SPACE_IN_HAN_OR_KANA = re.compile(rf"(?<=[{HAN_AND_KANA}]) +(?=[{HAN_AND_KANA}])")
# Folding these to an ASCII comma would turn a list of numbers into one number.
FULL_WIDTH_COMMA_IN_DIGITS = re.compile(r"(?<=\d)\uff0c(?=\d)(?!\d{3}(?!\d))")
# Only Turkic alphabets have these letters, and in them the lower case of I is dotless.
TURKIC_WORD = re.compile(r"\b\w*[\u0130\u0131\u011e\u011f]\w*")


class TranslationTable(dict[int, str]):
    """A table for `str.translate` that calls `replace` once for each distinct character."""

    def __init__(self, replace: Callable[[str], str]) -> None:
        self.replace = replace

    def __missing__(self, code_point: int) -> str:
        self[code_point] = self.replace(chr(code_point))
        return self[code_point]


def _replace_invisible(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cc" or character in SENTENCEPIECE_RESERVED:
        return " "
    return "" if category == "Cf" and character not in SPELLING_FORMAT_CHARACTERS else character


def _fold_character(character: str) -> str:
    if character in APOSTROPHES:
        return "'"
    if character in UNSPOKEN_CHARACTERS:
        return ""
    if character in "\u2010\u2011\u2012\u2013\u2212":  # hyphens, en dash and minus sign
        return "-"
    # NFKC would join an exponent or a fraction to the digits before it: 10² would be 102.
    kind = unicodedata.decomposition(character).partition(" ")[0]
    is_numeral = kind in ("<super>", "<fraction>") and character.isnumeric()
    if is_numeral or character in UNFOLDED_LETTERS:
        return character
    folded = unicodedata.normalize("NFKC", character)
    return " " if folded.startswith(" ") else folded  # a spacing accent has no letter to attach to


def _replace_punctuation(character: str) -> str:
    if character in APOSTROPHES:
        return "'"
    if character in ARMENIAN_INTONATION_MARKS:
        return ""
    is_kept = character in SPOKEN_PUNCTUATION + CONTEXTUAL_CHARACTERS
    return " " if unicodedata.category(character).startswith("P") and not is_kept else character


INVISIBLE_TABLE = TranslationTable(_replace_invisible)
FOLDING_TABLE = TranslationTable(_fold_character)
PUNCTUATION_TABLE = TranslationTable(_replace_punctuation)


def remove_invisible_characters(text: str) -> str:
    """Remove control and format characters, such as bidi marks, and apply NFC."""
    return unicodedata.normalize("NFC", text.translate(INVISIBLE_TABLE))


def fold_unicode(text: str) -> str:
    """Apply NFKC wherever it changes neither the meaning nor the standard spelling."""
    text = FULL_WIDTH_COMMA_IN_DIGITS.sub(", ", text).translate(FOLDING_TABLE)
    text = text.replace("\u0e4d\u0e32", "\u0e33").replace("\u0ecd\u0eb2", "\u0eb3")
    return unicodedata.normalize("NFC", text)


def convert_to_lowercase(text: str, *, turkish: bool) -> str:
    """Lower-case `text`. Without `turkish`, I becomes dotless only in a word that is Turkic."""
    if turkish:
        text = text.replace("I", "\u0131")
    elif "I" in text and not text.isascii():
        text = TURKIC_WORD.sub(lambda word: word[0].replace("I", "\u0131"), text)
    return text.lower().replace("i\u0307", "i")


def remove_punctuation(text: str) -> str:
    """Replace punctuation by spaces, unless it is spoken or is part of a word or a number."""
    if not text.isascii():
        text = HEBREW_ASCII_MARK.sub(lambda mark: "\u05f3" if mark[0] == "'" else "\u05f4", text)
    text = CONTEXTUAL_PUNCTUATION.sub(" ", text.translate(PUNCTUATION_TABLE))
    if text.isascii():
        return OUTER_APOSTROPHE.sub("", text) if "'" in text else text
    return SPACE_IN_HAN_OR_KANA.sub("", OUTER_APOSTROPHE.sub("", text))


@lru_cache(maxsize=4096)  # it is called for each token of a transcript
def is_punctuation(text: str) -> bool:
    """Return whether `text` is not empty, and has only spaces and unspoken punctuation."""
    return bool(text) and not remove_punctuation(text).strip()


def is_opening_punctuation(character: str) -> bool:
    return character in "¿¡" or unicodedata.category(character) in ("Ps", "Pi")


def list_substitutes(character: str) -> list[str]:
    """Return texts that can replace `character` where a vocabulary lacks it, the closest first."""
    folded = fold_unicode(character)
    substitutes = [*APOSTROPHES] if folded == "'" else [folded, folded.swapcase()]
    if is_punctuation(folded):
        separates_words = unicodedata.category(character) == "Pd" or character in "/\u2026"
        substitutes.append(" " if separates_words else "")
    return substitutes
