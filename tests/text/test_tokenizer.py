import random

import pytest

from recipe.text.tokenizer import TextStatistics, TokenizerConfig, train_tokenizer


def _generate_texts(letters, word_count, sentence_count, separator=" "):
    rng = random.Random(0)
    lexicon = ["".join(rng.choices(letters, k=rng.randint(2, 7))) for _ in range(word_count)]
    return [separator.join(rng.choices(lexicon, k=6)) for _ in range(sentence_count)]


def _train_on_texts(
    texts, *, has_label_context=False, frames_per_character=2, units="auto", size=None
):
    joined = "".join(texts)
    statistics = TextStatistics(
        texts, set(joined), len(joined), frames_per_character * len(joined), has_label_context
    )
    return train_tokenizer(statistics, TokenizerConfig(units, size, None))


@pytest.mark.parametrize("units", ["auto", "char", "unigram", "bpe"])
@pytest.mark.parametrize(
    "texts",
    [
        ["a"],
        ["", "007 <unk> null"],
        _generate_texts("абвгдеёж", 30, 50),
        _generate_texts([chr(0x4E00 + n) for n in range(3000)], 900, 300, separator=""),
    ],
    ids=["one letter", "special strings", "cyrillic", "many characters"],
)
def test_training_text_round_trips(texts, units):
    tokenizer = _train_on_texts(texts, units=units, size=None if units == "auto" else 20)
    encoded = tokenizer.encode(texts)
    assert list(map(tokenizer.decode, encoded)) == texts
    assert all(0 < token < len(tokenizer) for tokens in encoded for token in tokens)


def test_automatic_units_depend_on_corpus_and_head():
    def has_subwords(tokenizer):
        return max(map(len, tokenizer.pieces[1:])) > 1

    few_words, many_words = (
        _generate_texts("abcdefgh", 30, 300),
        _generate_texts("abcdefgh", 900, 300),
    )
    assert max(map(len, _train_on_texts(few_words).encode(few_words))) == 6
    assert not has_subwords(_train_on_texts(few_words, has_label_context=True))
    assert not has_subwords(_train_on_texts(many_words))
    assert has_subwords(_train_on_texts(many_words, frames_per_character=1))


def test_frequent_word_is_one_token_even_if_it_ends_no_sentence():
    verbs, nouns = ("open", "close", "lock"), ("door", "window", "garage")
    texts = [f"please {verb} the {noun}" for verb in verbs for noun in nouns] * 10
    assert set(map(len, _train_on_texts(texts).encode(texts))) == {4}
