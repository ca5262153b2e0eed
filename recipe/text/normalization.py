"""Text normalisation, for training transcripts and references. A checkpoint stores its options."""

import re
import unicodedata
from dataclasses import asdict, dataclass, replace

from recipe.errors import RecipeError
from recipe.text import characters, markup

LEGACY_NAME = "nfkc-lower-no-punctuation"  # what checkpoints of format 1 store
# Fast path: only the `lowercase` step can change text that matches this pattern.
PLAIN_TEXT = re.compile(r"[a-zA-Z0-9 ]*+(?:\b'\b[a-zA-Z0-9 ]++)*+")
LEGACY_OUTER_APOSTROPHE = re.compile(r"(?<!\S)'+|'+(?!\S)")


@dataclass(frozen=True)
class Normalizer:
    """The stored options. Changing the output for existing options needs a new `version`."""

    version: int = 2  # version 1 has fixed rules and ignores the other fields
    remove_tags: bool = True
    fold_unicode: bool = True
    lowercase: bool = True
    turkish_casing: bool = False
    remove_punctuation: bool = True

    @property
    def keeps_formatting(self) -> bool:
        """Whether case or punctuation stays in the text."""
        return not (self.lowercase and self.remove_punctuation)

    def enable_all_steps(self) -> "Normalizer":
        """Return the standard normaliser for this one's language."""
        return Normalizer(turkish_casing=self.turkish_casing)

    def normalize(self, text: str) -> str:
        if self.version == 1:
            return _normalize_legacy(text)
        is_plain = PLAIN_TEXT.fullmatch(text)
        if not is_plain:
            if self.remove_tags:
                text = markup.decode_escapes(text)
            text = characters.remove_invisible_characters(text)
            if self.fold_unicode and not text.isascii():
                text = characters.fold_unicode(text)
            if self.remove_tags:
                text = markup.remove_tags(text)
        if self.lowercase:
            text = characters.convert_to_lowercase(text, turkish=self.turkish_casing)
        if self.remove_punctuation and not is_plain:
            text = characters.remove_punctuation(text)
        return " ".join(text.split())


STANDARD, LEGACY = Normalizer(), Normalizer(version=1)
PRESETS = {
    "standard": STANDARD,
    "none": Normalizer(
        remove_tags=False, fold_unicode=False, lowercase=False, remove_punctuation=False
    ),
    LEGACY_NAME: LEGACY,
}


@dataclass
class TextConfig:
    """The options under `text`: a preset, and overrides of its fields. None means not set."""

    normalization: str | None = None
    remove_tags: bool | None = None
    fold_unicode: bool | None = None
    lowercase: bool | None = None
    turkish_casing: bool | None = None
    remove_punctuation: bool | None = None

    def __post_init__(self) -> None:
        if self.normalization not in (None, *PRESETS):
            raise RecipeError(
                f"text.normalization must be one of {', '.join(PRESETS)}, "
                f"got {self.normalization!r}"
            )

    def build_normalizer(self, default: Normalizer = STANDARD) -> Normalizer:
        """Apply the overrides to the preset, or to `default` if no preset is set."""
        overrides = {name: value for name, value in asdict(self).items() if value is not None}
        preset = PRESETS.get(overrides.pop("normalization", None), default)
        if overrides and preset == LEGACY:
            raise RecipeError(
                f"text.{next(iter(overrides))} does not apply to the {LEGACY_NAME} normalisation: "
                "also set text.normalization=standard"
            )
        return replace(preset, **overrides)


def normalize(text: str) -> str:
    """Apply the standard options. For a checkpoint's own, call its `tokenizer.normalize`."""
    return STANDARD.normalize(text)


def _replace_legacy_character(character: str) -> str:
    category = unicodedata.category(character)
    if character in "'\u2019\u02bc":
        return "'"
    if category[0] == "P" or category == "Cc" or character in characters.SENTENCEPIECE_RESERVED:
        return " "
    return "" if character in "\u00ad\u200b\ufeff" else character


LEGACY_TABLE = characters.TranslationTable(_replace_legacy_character)


def _normalize_legacy(text: str) -> str:
    """Apply NFKC and lower case, and replace all punctuation but inner apostrophes by spaces."""
    text = unicodedata.normalize("NFKC", text).lower().translate(LEGACY_TABLE)
    if "'" in text:
        text = LEGACY_OUTER_APOSTROPHE.sub("", text)
    return " ".join(text.split())
