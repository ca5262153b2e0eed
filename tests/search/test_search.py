import math
from collections import defaultdict
from itertools import groupby, product

import pytest
import torch

from recipe.heads import CTCHead, RNNTHead
from recipe.search.types import SearchOptions

DIM = 6
WIDE_BEAM = SearchOptions(200, 200)


def build_random_rnnt_head(seed, tokens, context=2, max_symbols=2, ctc_weight=0.0):
    torch.manual_seed(seed)
    head = RNNTHead(
        DIM,
        tokens,
        joint_dim=5,
        context=context,
        predictor_dropout=0.1,
        ctc_weight=ctc_weight,
        max_symbols_per_frame=max_symbols,
    )
    for weight in head.parameters():
        weight.data.normal_()
    return head.eval().requires_grad_(False)


def compute_next_scores(head, frame, tokens):
    context = torch.tensor(([head.blank] * head.context + list(tokens))[-head.context :])
    return head.joint(head.project(frame), head.predictor(context)).log_softmax(0)


def assert_same_distribution(actual, expected):
    assert {tuple(tokens): score for tokens, score in actual} == pytest.approx(
        {tokens: math.log(probability) for tokens, probability in expected.items()}, abs=1e-4
    )
    assert len(actual) == len(expected)
    assert actual == sorted(actual, key=lambda hypothesis: -hypothesis.score)


@pytest.mark.parametrize("seed", range(4))
def test_wide_ctc_beam_equals_exhaustive_search(seed):
    torch.manual_seed(seed)
    head = CTCHead(DIM, 2).requires_grad_(False)
    encoded, lengths = 3 * torch.randn(3, 6, DIM), torch.tensor([6, 3, 0])
    for row, actual in enumerate(head.list_hypotheses(encoded, lengths, WIDE_BEAM)):
        frames = head.output(encoded[row, : lengths[row]]).softmax(1).tolist()
        expected = defaultdict(float)
        for path in product(range(3), repeat=len(frames)):
            tokens = tuple(token for token, _ in groupby(path) if token != head.blank)
            expected[tokens] += math.prod(frames[time][token] for time, token in enumerate(path))
        assert_same_distribution(actual, expected)


@pytest.mark.parametrize(("context", "max_symbols"), [(1, 1), (2, 2), (3, 2)])
def test_wide_rnnt_beam_equals_exhaustive_search(context, max_symbols):
    head = build_random_rnnt_head(context, 2, context, max_symbols)
    encoded, lengths = torch.randn(2, 3, DIM), torch.tensor([3, 2])
    bursts = [burst for size in range(max_symbols + 1) for burst in product(range(2), repeat=size)]
    for row, actual in enumerate(head.list_hypotheses(encoded, lengths, WIDE_BEAM)):
        expected = defaultdict(float)
        for path in product(bursts, repeat=lengths[row]):
            tokens, score = (), 0.0
            for frame, burst in zip(encoded[row], path, strict=False):
                for token in burst:
                    score += float(compute_next_scores(head, frame, tokens)[token])
                    tokens += (token,)
                score += float(compute_next_scores(head, frame, tokens)[head.blank])
            expected[tokens] += math.exp(score)
        assert_same_distribution(actual, expected)


def test_narrow_beam_hypotheses_are_distinct_with_lower_bound_scores():
    for head in (build_random_rnnt_head(0, 7), CTCHead(DIM, 7).requires_grad_(False)):
        encoded = torch.randn(1, 30, DIM)
        (actual,) = head.list_hypotheses(encoded, torch.tensor([30]), SearchOptions(4, 4))
        assert len({tuple(tokens) for tokens, _ in actual}) == 4
        for tokens, score in actual:
            targets = torch.tensor([tokens], dtype=torch.long)
            loss = head(encoded, torch.tensor([30]), targets, torch.tensor([len(tokens)]))
            assert score <= 1e-3 - loss


@pytest.mark.parametrize("seed", range(6))
def test_batched_rnnt_greedy_equals_a_loop_over_frames(seed):
    head = build_random_rnnt_head(seed, 4, max_symbols=1 + seed % 3)
    head.output.bias[head.blank] += seed  # from bursts at the cap to long runs of blanks
    encoded, lengths = torch.randn(4, 50, DIM), torch.tensor([50, 33, 1, 0])
    for row, actual in enumerate(head.search(encoded, lengths)):
        tokens = []
        for frame in encoded[row, : lengths[row]]:
            for _ in range(head.max_symbols_per_frame):
                if (token := int(compute_next_scores(head, frame, tokens).argmax())) == head.blank:
                    break
                tokens.append(token)
        assert actual == tokens


def test_rnnt_greedy_emits_up_to_max_symbols_in_one_frame():
    head = build_random_rnnt_head(0, 4, max_symbols=3)
    head.output.bias[1] = 100
    assert head.search(torch.randn(1, 2, DIM), torch.tensor([2])) == [[1] * 6]


def test_ctc_greedy_merges_repeats_and_ignores_padding():
    head = CTCHead(3, 2)
    head.output.weight.data, head.output.bias.data = torch.eye(3), torch.zeros(3)
    encoded = torch.eye(3)[torch.tensor([[0, 0, 2, 0, 1, 1], [2, 1, 1, 0, 0, 0]])]
    assert head.search(encoded, torch.tensor([6, 3])) == [[0, 0, 1], [1]]


def test_rnnt_alignment_is_used_only_for_rows_without_ctc_path():
    head = build_random_rnnt_head(0, 4, ctc_weight=0.3)
    targets = torch.tensor([[0, 1, 2], [3, 2, 1]])
    batch = torch.randn(2, 8, DIM), torch.tensor([8, 2]), targets, torch.tensor([3, 3])
    alignment = head.align(*batch)
    assert alignment.total.isfinite().all()
    assert alignment.starts[0].tolist() == head.ctc.align(*batch).starts[0].tolist()
    assert set(alignment.starts[1].tolist()) <= {0, 1}


def search_in_blocks(head, frames, options, block_size):
    search = head.start_search(options)
    emissions = [item for block in frames.split(block_size) for item in search.accept(block)]
    assert search.accept(frames[:0]) == []
    return emissions + search.finish()


@pytest.mark.parametrize("beam", [1, 4])
@pytest.mark.parametrize("loss", ["ctc", "rnnt"])
def test_resumed_search_is_independent_of_block_size(loss, beam):
    head = build_random_rnnt_head(1, 4, ctc_weight=0.3)
    head.output.bias[head.blank] -= 3
    head = head.ctc if loss == "ctc" else head
    encoded, options = torch.randn(1, 60, DIM), SearchOptions(beam, commit_frames=8)
    ((expected,),) = head.list_hypotheses(encoded, torch.tensor([60]), options)
    frames = head.compute_frame_outputs(encoded)[0]
    whole = search_in_blocks(head, frames, options, 60)
    assert [item.token for item in whole] == expected.tokens != []
    assert [item.frame for item in whole] == sorted(item.frame for item in whole)
    for block_size in (1, 7):
        actual = search_in_blocks(head, frames, options, block_size)
        torch.testing.assert_close(torch.tensor(actual), torch.tensor(whole))


def test_pending_tokens_stay_bounded_when_an_early_ambiguity_persists():
    search = CTCHead(DIM, 2).start_search(SearchOptions(2, commit_frames=8))
    search.accept(torch.tensor([[0.5, 0.49, 0.01], [0, 0, 1]]).log())
    final_count = 0
    for _ in range(50):
        final_count += len(search.accept(torch.tensor([[1.0, 0, 0], [0, 0, 1]]).log()))
        assert len(search.get_pending()) <= 8
    assert final_count + len(search.finish()) == 51


def test_ctc_beam_reports_the_frame_of_most_alignments():
    probabilities = torch.tensor([[0.001, 0.999]] * 5 + [[0.9, 0.1], [0.001, 0.999]])
    emissions = search_in_blocks(CTCHead(DIM, 1), probabilities.log(), SearchOptions(4), 2)
    assert emissions == [(0, 5, pytest.approx(math.log(0.9)))]
