import pytest

from recipe.search.hotwords import build_hotword_scorer
from tests.search.test_language_model import score_with_scorer


@pytest.mark.parametrize(
    ("phrases", "token_texts", "expected"),
    [
        (["ann"], " |a|n|n", 3),
        (["ann"], " an|n| and| ann", 6),
        (["ann"], " annual| jo|ann| an", 0),
        (["ann"], " ann|'s| l'|ann", 6),
        (["ann", "anna", "ann"], " ann|a", 4),
        (["new york"], " new| new| york", 8),
        (["new york", "new york city"], " new| york| ci", 8),
        (["new york", "new york city"], " new| york| city", 13),
        (["york", "new york city"], " new| york| times", 4),
        (["北京"], " 在|北|京市|北", 4),
        (["gpu"], " 用|gpu|算", 3),
        ([], " ann", 0),
    ],
)
def test_only_complete_phrases_keep_their_bonus(phrases, token_texts, expected):
    token_texts = token_texts.split("|")
    scorer = build_hotword_scorer(phrases, token_texts, 2)
    assert score_with_scorer(scorer, range(len(token_texts))) == 2 * expected
