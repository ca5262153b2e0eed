# ruff: noqa: RUF001
import pytest

from recipe.evaluation.results import ScoredUtterance, summarize_scores
from recipe.scoring import Transcript, count_errors, word_error_rate
from recipe.text.normalization import LEGACY, normalize


@pytest.mark.parametrize("normalize_text", [normalize, LEGACY.normalize])
def test_punctuation_in_unspaced_text_is_not_an_error(normalize_text):
    pairs = [Transcript(normalize_text("今天下雨，我们在家。"), "今天下雨我们在家")]
    assert word_error_rate(pairs) == 0


@pytest.mark.parametrize(
    ("pairs", "unit_count", "edit_count"),
    [
        ([("今天下雨", "今天下雪")], 4, 1),
        ([("これはペンです", "これわペン です")], 7, 1),
        ([("ไป ตลาด", "ไปตลาด")], 6, 0),
        ([("我用 iphone 打电话", "我用android打电话"), ("okay", "ok")], 7, 2),
    ],
)
def test_unspaced_text_is_scored_by_character_and_latin_word(pairs, unit_count, edit_count):
    expected = pytest.approx(100 * edit_count / unit_count)
    transcripts = [Transcript(*pair) for pair in pairs]
    summary = summarize_scores([ScoredUtterance(None, 1.0, *pair) for pair in pairs])
    assert word_error_rate(transcripts) == expected
    assert (summary["metric"], summary["cer"]) == ("cer", expected)
    assert summary["cer_counts"]["characters"] == unit_count


def test_edits_are_counted_by_kind():
    # b -> x, d and e deleted, and y, z and w inserted: 6 edits over 10 reference units.
    errors = count_errors("abcde12345", "axc12345yzw")
    assert (errors.substitutions, errors.deletions, errors.insertions) == (1, 2, 3)
    assert errors.rate == 60


def test_spaced_text_is_scored_by_word():
    summary = summarize_scores(
        [ScoredUtterance(None, 1.0, "안녕 my friend 李", "안녕 my fiend 李")]
    )
    assert (summary["metric"], summary["wer"]) == ("wer", 25)
    assert summary["cer_counts"]["characters"] == 14
