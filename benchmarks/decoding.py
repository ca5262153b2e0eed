"""Accuracy and speed of search with a language model or hotwords.

python -m benchmarks.decoding peers CHECKPOINT MANIFEST LM      # flashlight-text and pyctcdecode
python -m benchmarks.decoding hotwords CHECKPOINT MANIFEST TRAIN_MANIFEST [--lm LM]
python -m benchmarks.decoding training CHECKPOINT [--text FILE] # asr-lm on 10 million words

`peers` needs `pip install --no-deps kenlm flashlight-text pyctcdecode pygtrie`, and `training`
needs kenlm. Its default build reads models of up to order 6.
"""

import argparse
import math
import resource
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

import recipe
from benchmarks.inference_checks import format_wer, read_manifest
from benchmarks.measure import describe_hardware, print_table
from recipe.inference.transcriber import Transcriber
from recipe.scoring import align_units
from recipe.search.automaton import score_token
from recipe.search.beam import BeamSearch
from recipe.search.options import SearchConfig

BEAM, HOTWORD_COUNT, MIN_HOTWORD_LENGTH = 16, 20, 5
REPEAT_COUNT = 3
WORD_COUNT, WORDS_PER_LINE, LEXICON_SIZE = 10_000_000, 20, 200_000
# The command prints its own peak memory: `ru_maxrss` would include that of this process.
LM_SCRIPT = "from recipe.cli.lm import main; main(); print(open('/proc/self/status').read())"
Decoder = Callable[[Tensor], list[int]]
Rows = Iterator[dict[str, object]]


def create_flashlight_decoder(
    pieces: list[str], config: SearchConfig, token_count: int, threshold: float
) -> Decoder:
    """The lexicon-free decoder has no token bonus."""
    from flashlight.lib.text import decoder, dictionary
    from flashlight.lib.text.decoder.kenlm import KenLM

    blank, weight = len(pieces), (config.lm_weight or 0) * math.log(10)
    options = decoder.LexiconFreeDecoderOptions(
        BEAM, token_count, threshold, weight, 0, True, decoder.CriterionType.CTC
    )
    model = KenLM(str(config.lm), dictionary.Dictionary([*pieces, "<blank>"]))
    search = decoder.LexiconFreeDecoder(options, model, blank, blank, [])

    def decode(log_probs: Tensor) -> list[int]:
        path = search.decode(log_probs.data_ptr(), *log_probs.shape)[0].tokens
        return [token for token, _ in groupby(path) if token != blank]

    return decode


def create_pyctcdecode_decoder(pieces: list[str], config: SearchConfig) -> Decoder:
    """pyctcdecode scores words, so each token is presented to it as a word."""
    import kenlm
    import pyctcdecode

    words = [f"t{token}" for token in range(len(pieces))]

    class TokenModel(kenlm.Model):
        def BaseScore(self, state: object, word: str, next_state: object) -> float:
            return super().BaseScore(state, pieces_by_word.get(word, word), next_state)

        def __contains__(self, word: str) -> bool:
            return True

    pieces_by_word = dict(zip(words, pieces, strict=True))
    model = pyctcdecode.LanguageModel(
        TokenModel(str(config.lm)), None, config.lm_weight, config.token_bonus, 0.0
    )
    alphabet = pyctcdecode.Alphabet([*(f"\u2581{word}" for word in words), ""], is_bpe=True)
    search = pyctcdecode.BeamSearchDecoderCTC(alphabet, model)
    return lambda log_probs: [int(w[1:]) for w in search.decode(log_probs.numpy(), BEAM).split()]


def compare_peers(model: Transcriber, options: argparse.Namespace) -> Rows:
    clips, texts = read_manifest(options.manifest)
    references = list(map(model.tokenizer.normalize, texts))
    utterances = list(map(model.compute_log_probs, clips))
    config = model.search_builder.resolve_config(SearchConfig(BEAM, lm=options.lm))
    beam_model, pieces = model.model.head.create_beam_model(), model.tokenizer.pieces
    search_options = model.prepare_search(beam=BEAM, lm=options.lm)

    def decode(log_probs: Tensor) -> list[int]:
        return BeamSearch(beam_model, search_options).list_hypotheses(log_probs, 1)[0].tokens

    decoders = {
        "this recipe": decode,
        "flashlight-text, 32 tokens, threshold 25": create_flashlight_decoder(
            pieces, config, 32, 25
        ),
        "flashlight-text, 8 tokens, threshold 10": create_flashlight_decoder(pieces, config, 8, 10),
        "flashlight-text, 4 tokens, threshold 5": create_flashlight_decoder(pieces, config, 4, 5),
        "pyctcdecode": create_pyctcdecode_decoder(pieces, config),
    }

    audio_seconds = sum(map(len, utterances)) * model.frame_seconds
    for name, decoder in decoders.items():
        times = []  # of the CPU: every decoder uses one thread
        for _ in range(REPEAT_COUNT):
            start = time.process_time()
            rows = list(map(decoder, utterances))
            times.append(time.process_time() - start)
        yield {
            "Decoder": name,
            "Errors": format_wer(references, list(map(model.tokenizer.decode, rows))),
            "Multiple of real time": audio_seconds / min(times),
        }


def measure_hotwords(model: Transcriber, options: argparse.Namespace) -> Rows:
    """The hotwords are the manifest's most frequent long words that training never saw."""
    clips, texts = read_manifest(options.manifest)
    references = [model.tokenizer.normalize(text).split() for text in texts]
    known_words = set(model.tokenizer.normalize(" ".join(read_manifest(options.train)[1])).split())
    counts = Counter(word for words in references for word in words)
    candidates = (
        word
        for word, _ in counts.most_common()
        if word not in known_words and len(word) >= MIN_HOTWORD_LENGTH
    )
    hotwords = list(islice(candidates, HOTWORD_COUNT))
    hotword_count = sum(counts[word] for word in hotwords)
    for phrases in (None, hotwords):
        hypotheses = model.transcribe(clips, beam=BEAM, lm=options.lm, hotwords=phrases)
        errors = Counter(
            edit.reference in hotwords
            for reference, hypothesis in zip(references, hypotheses, strict=True)
            for edit in align_units(reference, (hypothesis or "").split())
            if edit.kind != "equal"
        )
        other_wer = 100 * errors[False] / (counts.total() - hotword_count)
        yield {
            "Hotwords": len(phrases or ()),
            "Errors on them": f"{errors[True]} of {hotword_count}",
            "WER of the other words": f"{other_wer:.2f}",
        }


def write_synthetic_text(path: Path, model: Transcriber) -> None:
    """Write independent words of random letters, with Zipf's frequencies: a hard case."""
    generator = np.random.default_rng(0)
    letters = [text for text in model.token_texts if len(text) == 1 and text.isalpha()]
    lengths = generator.integers(2, 9, LEXICON_SIZE)
    lexicon = np.array(["".join(generator.choice(letters, n)) for n in lengths], object)
    frequencies = 1 / np.arange(1, LEXICON_SIZE + 1)
    shape = WORD_COUNT // WORDS_PER_LINE, WORDS_PER_LINE
    lines = generator.choice(lexicon, shape, p=frequencies / frequencies.sum())
    path.write_text("\n".join(map(" ".join, lines)), "utf-8")


def measure_training(model: Transcriber, options: argparse.Namespace) -> Rows:
    import kenlm

    with TemporaryDirectory() as directory:
        text_path, lm_path = options.text or Path(directory, "text.txt"), Path(directory, "lm.arpa")
        if not options.text:
            write_synthetic_text(text_path, model)
        start = time.perf_counter()
        arguments = options.checkpoint, text_path, "-o", lm_path
        output = subprocess.check_output([sys.executable, "-c", LM_SCRIPT, *arguments], text=True)
        seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        start = time.perf_counter()
        scorer = model.search_builder.load_language_model(lm_path).scorer
        load_seconds = time.perf_counter() - start
        peer, file_bytes = kenlm.Model(str(lm_path)), lm_path.stat().st_size
        with text_path.open(encoding="utf-8-sig") as lines:  # reversed words need backoff
            sentences = [" ".join(line.split()[:50][::-1]) for line in islice(lines, 200)]
    score_error = sum_error = 0.0
    classes = range(len(model.tokenizer) + 1)  # the last one ends the sentence
    for tokens in model.tokenizer.encode(list(map(model.tokenizer.normalize, sentences))):
        state, total = scorer.start_state, 0.0
        for token in tokens:
            state, score = score_token(scorer, state, token)
            total += score
        scores = np.array([score_token(scorer, state, token)[1] for token in classes])
        peer_scores = peer.full_scores(" ".join(model.tokenizer.pieces[t] for t in tokens))
        score_error = max(score_error, abs(total + scores[-1] - sum(s[0] for s in peer_scores)))
        sum_error = max(sum_error, abs((10**scores).sum() - 1))
    yield {
        "Model": output.splitlines()[0].rpartition(": ")[2],
        "Seconds": seconds,
        "CPU seconds": usage.ru_utime + usage.ru_stime,
        "Peak GB": int(output.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9,
        "File MB": file_bytes / 1e6,
        "Seconds to load": load_seconds,
        "Max error of a context's sum": f"{sum_error:.0e}",
        "Max log10 difference from KenLM": f"{score_error:.0e}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for name, function, arguments in (
        ("peers", compare_peers, ("manifest", "lm")),
        ("hotwords", measure_hotwords, ("manifest", "train", "--lm")),
        ("training", measure_training, ("--text",)),
    ):
        command = commands.add_parser(name)
        command.set_defaults(function=function)
        for argument in ("checkpoint", *arguments):
            command.add_argument(argument, type=Path)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    print(describe_hardware("cpu"))
    print_table(options.function(recipe.load(options.checkpoint, "cpu"), options))


if __name__ == "__main__":
    main()
