"""Validate the user's search options, and build the `SearchOptions` that heads take."""

import math
import os
import string
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from recipe.errors import RecipeError
from recipe.runtime.log import logger
from recipe.search.types import Fusion, SearchOptions
from recipe.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # imported on use: greedy search need not wait for Numba and Arrow to load
    from recipe.search.language_model import LanguageModel

MAX_BEAM = 256
DEFAULT_FUSION_BEAM = 16
# The default weights follow the entropy of the language model's unigrams, which grows with the size
# of its tokens. A head with label context has a language model of its own, and needs less.
LM_WEIGHT_TIMES_ENTROPY, MAX_DEFAULT_LM_WEIGHT, LABEL_CONTEXT_FACTOR = 2.5, 1.0, 0.7
TOKEN_COST_PER_ENTROPY = 0.35  # the bonus offsets a token's mean cost, which favours deletions
# CTC over characters misspells an unseen word in many independent frames, and needs more.
HOTWORD_WEIGHT, CHARACTER_CTC_HOTWORD_WEIGHT = 1.0, 1.5
HOTWORD_GAIN_PER_LM_WEIGHT = 0.4  # a language model penalises the names that its text lacks
MAX_HOTWORD_CHARACTERS = 200

FilePath = str | os.PathLike[str]


@dataclass
class SearchConfig:
    """None selects the default. `hotwords` is a list of phrases, or a file with one to a line."""

    beam: int | None = None
    nbest: int = 1
    lm: FilePath | None = None
    lm_weight: float | None = None
    token_bonus: float | None = None
    hotwords: FilePath | Iterable[str] | None = None
    hotword_weight: float | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.width <= MAX_BEAM:
            raise RecipeError(f"beam must be in [1, {MAX_BEAM}], got {self.width}")
        if self.width == 1 and self.has_fusion:
            raise RecipeError(
                "lm and hotwords need beam search: set beam to at least 2, or omit it"
            )
        if not 1 <= self.nbest <= self.width:
            raise RecipeError(f"nbest must be in [1, beam={self.width}], got {self.nbest}")
        for name, required_name, minimum in (
            ("lm_weight", "lm", 0),
            ("token_bonus", "lm", -math.inf),
            ("hotword_weight", "hotwords", 0),
        ):
            if (value := getattr(self, name)) is None:
                continue
            if getattr(self, required_name) is None:
                raise RecipeError(f"{name} is set, but {required_name} is not")
            if not (math.isfinite(value) and value >= minimum):
                raise RecipeError(f"{name} must be in [{minimum}, inf), got {value}")

    @property
    def has_fusion(self) -> bool:
        return self.lm is not None or self.hotwords is not None

    @property
    def width(self) -> int:
        default_width = DEFAULT_FUSION_BEAM if self.has_fusion else 1
        return default_width if self.beam is None else self.beam


def _read_phrases(hotwords: FilePath | Iterable[str]) -> Iterable[str]:
    if not isinstance(hotwords, str | os.PathLike):
        return hotwords
    try:
        text = Path(hotwords).expanduser().read_text("utf-8-sig")
        if "\0" in text:
            raise UnicodeError
    except OSError as error:
        raise RecipeError(f"cannot read the hotwords file {hotwords}: {error.strerror}") from None
    except UnicodeError:
        raise RecipeError(f"the hotwords file {hotwords} is not UTF-8 text") from None
    return text.splitlines()


class SearchBuilder:
    """Builds search options for one tokenizer. It keeps the last language model that it read."""

    def __init__(
        self, tokenizer: Tokenizer, token_texts: list[str], has_label_context: bool
    ) -> None:
        self.tokenizer, self.token_texts = tokenizer, token_texts
        self.has_label_context = has_label_context
        self._language_models: dict[object, LanguageModel] = {}

    def load_language_model(self, path: FilePath) -> "LanguageModel":
        from recipe.search.language_model import load_language_model

        path = Path(path).expanduser()
        if not path.exists():
            raise RecipeError(f"cannot read the language model {path}: no such file")
        key = path.resolve(), path.stat().st_mtime_ns, path.stat().st_size
        if key not in self._language_models:
            self._language_models = {key: load_language_model(path, self.tokenizer)}
        return self._language_models[key]

    def _select_phrases(self, hotwords: FilePath | Iterable[str]) -> list[str]:
        """Normalise the phrases, and drop with a warning those that the model cannot write.

        A phrase in lower case also matches as the start of a sentence, and as a name.
        """
        alphabet = {" ", *"".join(self.token_texts)}
        phrases, unusable = [], []
        for written in filter(str.strip, _read_phrases(hotwords)):
            phrase = self.tokenizer.normalize_to_vocabulary(written)
            if len(phrase) > MAX_HOTWORD_CHARACTERS:
                raise RecipeError(
                    f"the hotword {written[:40]!r}... has over {MAX_HOTWORD_CHARACTERS} "
                    "characters: expected one phrase to a line"
                )
            if phrase and alphabet.issuperset(phrase):
                phrases.append(phrase)
                if phrase.islower() and not self.tokenizer.normalizer.lowercase:
                    phrases += [phrase.capitalize(), string.capwords(phrase)]
            else:
                unusable.append(written.strip())
        if unusable:
            logger.warning(
                f"ignored {len(unusable):,} hotwords with characters that are not in the "
                f"checkpoint's vocabulary: {', '.join(map(repr, unusable[:5]))}"
            )
        return phrases

    def resolve_config(self, config: SearchConfig) -> SearchConfig:
        """Fill in the default weights of the language model and hotwords that `config` has."""
        if config.lm is not None:
            entropy = self.load_language_model(config.lm).entropy
            weight = config.lm_weight
            if weight is None:
                weight = min(LM_WEIGHT_TIMES_ENTROPY / max(entropy, 1), MAX_DEFAULT_LM_WEIGHT)
                weight = round(weight * (LABEL_CONTEXT_FACTOR if self.has_label_context else 1), 2)
            bonus = config.token_bonus
            bonus = round(TOKEN_COST_PER_ENTROPY * weight * entropy, 2) if bonus is None else bonus
            config = replace(config, lm_weight=weight, token_bonus=bonus)
        if config.hotwords is not None and config.hotword_weight is None:
            is_character_ctc = not self.has_label_context and max(map(len, self.token_texts)) == 1
            base_weight = CHARACTER_CTC_HOTWORD_WEIGHT if is_character_ctc else HOTWORD_WEIGHT
            gain = 1 + HOTWORD_GAIN_PER_LM_WEIGHT * (config.lm_weight or 0)
            config = replace(config, hotword_weight=round(base_weight * gain, 2))
        return config

    def build_options(self, configs: list[SearchConfig]) -> list[SearchOptions]:
        """Build the options of `configs`, which have the same `hotwords`."""
        hotwords = configs[0].hotwords
        phrases = [] if hotwords is None else self._select_phrases(hotwords)
        return [
            SearchOptions(config.width, config.nbest, self._build_fusion(config, phrases))
            for config in map(self.resolve_config, configs)
        ]

    def _build_fusion(self, config: SearchConfig, phrases: list[str]) -> Fusion | None:
        if config.lm is None and not phrases:
            return None
        from recipe.search.fusion import add_hotwords, build_empty_fusion

        fusion = build_empty_fusion(len(self.tokenizer))
        if phrases:
            fusion = add_hotwords(fusion, phrases, self.token_texts, config.hotword_weight or 0)
        if config.lm is not None:
            model = self.load_language_model(config.lm)
            fusion = model.add_to_fusion(fusion, config.lm_weight or 0, config.token_bonus or 0)
        return fusion
