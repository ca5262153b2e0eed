"""A model that writes case and punctuation, from its tokenizer to its word times."""

# ruff: noqa: RUF001
import pytest

from recipe.inference.formats import format_srt
from recipe.inference.transcript import tokenize_transcript
from recipe.inference.words import Token, Transcription, group_words
from recipe.search.arpa import write_arpa
from recipe.search.language_model import load_language_model, train_language_model
from recipe.search.options import SearchBuilder, SearchConfig
from recipe.text.normalization import PRESETS
from recipe.text.tokenizer import TextStatistics, Tokenizer, TokenizerConfig, train_tokenizer
from tests.search.test_language_model import score_with_scorer

TEXTS = ["Anna Lee, it's no zoo.", 'Is it "a\\b" #1?']


def train_formatted_tokenizer(texts, units="char"):
    joined = "".join(texts)
    statistics = TextStatistics(texts, set(joined), len(joined), 9 * len(joined), False)
    model = train_tokenizer(statistics, TokenizerConfig(units, None, None)).model
    return Tokenizer(model, PRESETS["none"])


@pytest.fixture
def tokenizer():
    return train_formatted_tokenizer(TEXTS)


def list_token_texts(tokenizer):
    return [piece.replace("\u2581", " ") for piece in tokenizer.pieces]


def test_punctuation_does_not_make_frequent_words_rare():
    texts = [f"{word}{mark}" for word in ("yes", "no") for mark in ".,?!;:"] * 5
    assert "\u2581yes" in train_formatted_tokenizer(texts, "auto").pieces


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TEXTS[1], TEXTS[1]),
        ("It’s Zoe—no! [noise] «Lee»", "It's zoe no Lee"),
        ("Anna… é", "Anna... é"),
    ],
)
def test_characters_outside_the_vocabulary_are_substituted(tokenizer, text, expected):
    assert tokenizer.normalize_to_vocabulary(text) == expected


def test_alignment_reads_an_upper_case_transcript_as_lower_case(tokenizer):
    words = tokenize_transcript("ANNA, [NO NOISE] IS", tokenizer, list_token_texts(tokenizer))
    assert [word.text for word in words] == ["ANNA,", "[NO NOISE]", "IS"]
    assert [tokenizer.decode(word.token_ids) for word in words] == ["anna,", "", "is"]


def test_alignment_restores_the_capital_of_a_whole_word_token():
    tokenizer = train_formatted_tokenizer(["Call Susan now."] * 30, "auto")
    words = tokenize_transcript("call susan now", tokenizer, list_token_texts(tokenizer))
    assert [tokenizer.decode(word.token_ids) for word in words] == ["Call", "Susan", "now"]


@pytest.mark.parametrize(
    ("hotword", "text", "expected"),
    [
        ("anna lee", "Anna Lee,", 8),
        ("anna lee", "Anna lee.", 8),
        ("Anna Lee", "anna lee", 0),
        ("Zoe", "zoe?", 3),
    ],
)
def test_hotword_case_matters_only_if_it_has_capitals(hotword, text, expected):
    tokenizer = train_formatted_tokenizer([*TEXTS, "l"])
    builder = SearchBuilder(tokenizer, list_token_texts(tokenizer), False)
    (options,) = builder.build_options([SearchConfig(hotwords=[hotword], hotword_weight=1)])
    assert score_with_scorer(options.fusion.hotwords, tokenizer.encode([text])[0]) == expected


def test_language_model_has_formatted_tokens_and_warns_without_them(tokenizer, tmp_path, caplog):
    with (tmp_path / "lm.arpa").open("wb") as file:
        write_arpa(train_language_model(TEXTS * 3, tokenizer), file)
    scorer = load_language_model(tmp_path / "lm.arpa", tokenizer).scorer
    for text in TEXTS:
        written, lowercase = tokenizer.encode([text, text.lower()])
        assert score_with_scorer(scorer, written) > score_with_scorer(scorer, lowercase)
    assert not caplog.text
    train_language_model(["it is no zoo"], tokenizer)
    assert "writes capitals, but" in caplog.text and "writes full stops, but" in caplog.text


def test_punctuation_does_not_extend_a_word():
    tokens = [(' "', 0.0, 0.1), ("No", 1.0, 1.2), (".", 3.0, 3.1), (" 5", 4.0, 4.1), ("%", 4.5, 5)]
    words = group_words([Token(*token) for token in tokens])
    assert [word[:3] for word in words] == [('"No.', 1.0, 1.2), ("5%", 4.0, 5)]


def test_cue_does_not_start_with_closing_punctuation():
    tokens = [(" Oui", 0.0, 0.3), (" ?", 2.0, 2.1), (" «", 4.0, 4.1), (" Non", 4.2, 4.5)]
    result = Transcription("", seconds=5, words=group_words([Token(*token) for token in tokens]))
    assert format_srt(result).splitlines()[2::4] == ["Oui ?", "« Non"]
