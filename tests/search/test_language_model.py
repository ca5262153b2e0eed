import gzip
import io
import math
import random
import re
from collections import Counter

import numpy as np
import pytest
import torch

from recipe.errors import RecipeError
from recipe.heads import CTCHead
from recipe.search import language_model
from recipe.search.arpa import write_arpa
from recipe.search.automaton import score_token
from recipe.search.fusion import add_hotwords, build_empty_fusion
from recipe.search.language_model import load_language_model, train_language_model
from recipe.search.types import SearchOptions
from recipe.text.tokenizer import TextStatistics, TokenizerConfig, train_tokenizer
from tests.search.test_search import DIM, build_random_rnnt_head

random.seed(0)
WORDS = ["".join(random.choices("abcdé", k=random.randint(1, 6))) for _ in range(60)]
SENTENCES = [" ".join(random.choices(WORDS, k=random.randint(1, 4))) for _ in range(150)]


def build_tokenizer(sentences=SENTENCES, units="char", size=None):
    statistics = TextStatistics(sentences, set("".join(sentences)), 1, 1, False)
    return train_tokenizer(statistics, TokenizerConfig(units, size, None))


TOKENIZER = build_tokenizer()


def format_arpa(sentences=SENTENCES, tokenizer=TOKENIZER, order=4, has_digest=True):
    model = train_language_model(sentences, tokenizer, order)
    write_arpa(
        model if has_digest else model._replace(vocabulary_digest=None), file := io.BytesIO()
    )
    return file.getvalue().decode()


def parse_arpa(text):
    rows = (line.split("\t") for line in text.splitlines() if "\t" in line)
    return {tuple(row[1].split()): (float(row[0]), float([*row, 0][2])) for row in rows}


def look_up_ngram(table, ngram):
    if ngram in table:
        return table[ngram][0]
    return table.get(ngram[:-1], (0, 0))[1] + look_up_ngram(table, ngram[1:])


def score_with_table(table, tokens, tokenizer=TOKENIZER):
    words = ("<s>", *(tokenizer.pieces[token] for token in tokens), "</s>")
    return sum(look_up_ngram(table, words[:end]) for end in range(2, len(words) + 1))


def score_with_scorer(scorer, tokens):
    state, total = scorer.start_state, 0
    for token in [*tokens, len(scorer.token_offsets) - 2]:
        state, score = score_token(scorer, state, token)
        total += score
    return total


@pytest.fixture
def load_text(tmp_path):
    def load_text(content, tokenizer=TOKENIZER):
        (tmp_path / "lm").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_language_model(tmp_path / "lm", tokenizer)

    return load_text


def test_probabilities_follow_the_definition_of_modified_kneser_ney():
    tokenizer, order = build_tokenizer(units="bpe", size=60), 3
    rows = [("<s>", *(tokenizer.pieces[t] for t in r), "</s>") for r in tokenizer.encode(SENTENCES)]
    raw = Counter(r[i : i + n] for r in rows for n in (1, 2, 3) for i in range(len(r) - n + 1))
    neighbours = Counter(ngram[1:] for ngram in raw)
    counts = {g: raw[g] if len(g) == order or g[0] == "<s>" else neighbours[g] for g in raw}
    del counts["<s>",]
    discounts = {}
    for size in (1, 2, 3):
        n = Counter(count for ngram, count in counts.items() if len(ngram) == size)
        values = [k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k] for k in (1, 2, 3)]
        discounts[size] = [0, *values] if min(values) > 0 else [0, 0.5, 1, 1.5]
    assert discounts[2][1] != 0.5

    def compute_probability(ngram):
        if not ngram:
            return 1 / (len(tokenizer) + 1)
        siblings = [count for other, count in counts.items() if other[:-1] == ngram[:-1]]
        discount, count = discounts[len(ngram)], counts.get(ngram, 0)
        reserved = sum(discount[min(c, 3)] for c in siblings) * compute_probability(ngram[1:])
        return (count - discount[min(count, 3)] + reserved) / sum(siblings)

    table = parse_arpa(format_arpa(tokenizer=tokenizer, order=order))
    assert {ngram for ngram in table if len(ngram) > 1} == {g for g in raw if len(g) > 1}
    for ngram in table.keys() - {("<s>",)}:
        assert 10 ** table[ngram][0] == pytest.approx(compute_probability(ngram), rel=1e-5)


@pytest.mark.parametrize("sentences", [SENTENCES, ["a"], ["ab xyz"] * 5])
def test_every_context_sums_to_one(sentences):
    table = parse_arpa(format_arpa(sentences, order=5))
    for context in [(), *(ngram for ngram in table if len(ngram) < 5)]:
        ngrams = ((*context, word) for word in [*TOKENIZER.pieces, "</s>"])
        assert sum(10 ** look_up_ngram(table, g) for g in ngrams) == pytest.approx(1, abs=1e-5)


def test_long_sentence_is_tokenized_in_parts_without_change(monkeypatch):
    expected = format_arpa()
    monkeypatch.setattr(language_model, "TEXT_PART", re.compile(r"\S+"))
    monkeypatch.setattr(language_model, "BATCH_CHARACTER_COUNT", 50)
    assert format_arpa() == expected


def test_default_order_is_lowered_to_bound_the_model_size(monkeypatch):
    monkeypatch.setattr(language_model, "DEFAULT_MAX_NGRAM_COUNT", 300)
    assert len(train_language_model(SENTENCES, TOKENIZER).orders) == 3
    assert len(train_language_model(SENTENCES, TOKENIZER, 5).orders) == 5


def shuffle_rows(text):
    sections = [section.split("\n") for section in text.split("\n\n")]
    for section in sections[1:-1]:
        section[1:] = random.sample(section[1:], len(section) - 1)
    return "\n\n".join(map("\n".join, sections))


ARPA_VARIANTS = {
    "plain": str,
    "gzip": lambda text: gzip.compress(text.encode()),
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "spaces": lambda text: text.replace("\t", "  ").rstrip(),
    "no_zero_backoffs": lambda text: text.replace("\t0\n", "\n").replace("-99\t", "-inf\t"),
    "unsorted": shuffle_rows,
    "nemo": lambda text: "".join(
        "\t".join(
            field.translate({ord(p): 100 + i for i, p in enumerate(TOKENIZER.pieces) if i})
            if index == 1
            else field
            for index, field in enumerate(line.split("\t"))
        )
        for line in text.splitlines(True)
    ),
}


@pytest.mark.parametrize("variant", ARPA_VARIANTS)
def test_loaded_model_gives_the_scores_of_an_independent_reader(load_text, variant, monkeypatch):
    monkeypatch.setattr("recipe.search.arpa.BLOCK_BYTES", 1000)
    monkeypatch.setattr("recipe.search.arpa.BLOCK_ROW_COUNT", 100)
    text = format_arpa(has_digest=False)
    scorer, table = load_text(ARPA_VARIANTS[variant](text)).scorer, parse_arpa(text)
    for tokens in TOKENIZER.encode([*SENTENCES[:5], "", "ddddd x éa"]):
        assert score_with_scorer(scorer, tokens) == pytest.approx(score_with_table(table, tokens))


def test_pruned_model_backs_off_past_missing_suffixes(load_text):
    text, removed_count = re.subn(r"(?m)^\S+\t\S+ </s>\t0\n", "", format_arpa())
    text = re.sub(r"(?<=ngram 2=)\d+", lambda match: str(int(match[0]) - removed_count), text)
    scorer, table = load_text(text).scorer, parse_arpa(text)
    assert removed_count
    for tokens in TOKENIZER.encode([word[::-1] for word in WORDS]):
        assert score_with_scorer(scorer, tokens) == pytest.approx(score_with_table(table, tokens))


def test_tokens_that_the_model_lacks_share_the_unknown_probability(load_text):
    tokenizer = build_tokenizer([*SENTENCES, "xy"])
    text = format_arpa(has_digest=False)
    fusion = load_text(text, tokenizer).add_to_fusion(build_empty_fusion(len(tokenizer)), 1, 0)
    scores = [score_token(fusion.language_model, 0, t)[1] for t in range(len(tokenizer) + 1)]
    assert np.exp(scores + np.append(fusion.token_bonuses, 0)).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda text: text[: len(text) // 2].rpartition("\n")[0], "declared 4-grams"),
        (lambda text: text.replace("\\end\\", ""), "found the end of the file"),
        (lambda text: gzip.compress(text.encode())[:500], "ended before"),
        (lambda text: text.encode("utf-16"), "UTF-8"),
        (lambda text: "", "ARPA"),
        (lambda text: b"mmap lm http://kheafield.com/code format version 5\n\0\xff", "binary"),
        (lambda text: text.replace("ngram 1=9", "ngram 1=200003"), "not words"),
        (lambda text: text.replace("\ta b\t", "\ta b c d\t"), "not a 2-gram row"),
        (lambda text: text.replace("\ta b\t", "\ta q\t"), "'a q' has no row"),
        (lambda text: text.replace("-99\t", "nan\t"), "NaN"),
        (lambda text: text.replace("-99\t", "-9,9\t"), "-9,9"),
        (lambda text: text.replace("</s>", "EOS"), "</s>"),
        (lambda text: text.replace("é", "hello"), "another vocabulary: 'hello'"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(load_text, convert, message):
    with pytest.raises(RecipeError, match=message):
        load_text(convert(format_arpa(has_digest=False)))


def test_model_for_a_subset_of_the_vocabulary_is_rejected(load_text):
    with pytest.raises(RecipeError, match="other tokens"):
        load_text(format_arpa(), build_tokenizer([*SENTENCES, "x"]))
    with pytest.raises(RecipeError, match="in two"):
        load_text(format_arpa(has_digest=False), build_tokenizer(units="bpe", size=30))


@pytest.mark.parametrize("loss", ["ctc", "rnnt"])
def test_fused_scores_equal_rescoring_of_every_hypothesis(load_text, loss):
    tokenizer = build_tokenizer(sentences := ["a aa", "aa", "aaa a"])
    head = build_random_rnnt_head(0, 3, max_symbols=1, ctc_weight=0.3)
    head = head.ctc if loss == "ctc" else head
    text = format_arpa(sentences, tokenizer, 3)
    token_texts = [piece.replace("▁", " ").replace("<unk>", "?") for piece in tokenizer.pieces]
    fusion = load_text(text, tokenizer).add_to_fusion(build_empty_fusion(3), 0.7, 0.4)
    fusion = add_hotwords(fusion, ["aa"], token_texts, 1.5)
    batch = torch.randn(1, 4, DIM), torch.tensor([4])
    expected = {
        tuple(tokens): score
        + 0.7 * math.log(10) * score_with_table(parse_arpa(text), tokens, tokenizer)
        + 0.4 * len(tokens)
        + 3 * "".join(token_texts[t] for t in tokens).replace("?", " ").split().count("aa")
        for tokens, score in head.list_hypotheses(*batch, SearchOptions(200, 200))[0]
    }
    (actual,) = head.list_hypotheses(*batch, SearchOptions(200, 200, fusion))
    assert {tuple(tokens): score for tokens, score in actual} == pytest.approx(expected, abs=1e-4)
    ((best,),) = head.list_hypotheses(*batch, SearchOptions(8, 1, fusion))
    assert tuple(best.tokens) == max(expected, key=expected.get)


def test_fused_search_is_independent_of_block_size(load_text):
    torch.manual_seed(0)
    head, frames = CTCHead(DIM, len(TOKENIZER)), torch.randn(40, len(TOKENIZER) + 1).log_softmax(1)
    fusion = load_text(format_arpa()).add_to_fusion(build_empty_fusion(len(TOKENIZER)), 0.7, 1)
    results = []
    for block_size in (40, 3):
        search = head.start_search(SearchOptions(4, 1, fusion))
        results.append([*map(search.accept, frames.split(block_size)), search.finish()])
    whole, in_blocks = ([item for part in parts for item in part] for parts in results)
    assert in_blocks == whole != []
