"""Find the times of a known transcript's words.

An alignment takes memory in frames x tokens. So a long recording is first divided where the greedy
hypothesis agrees with the transcript, and each section is aligned separately.
"""

from collections.abc import Iterator
from itertools import islice, pairwise

import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from recipe.audio.loading import AudioError, Clip
from recipe.errors import RecipeError
from recipe.heads import Head
from recipe.inference.chunks import Recording
from recipe.inference.encoding import ChunkEncoder, ProgressCallback
from recipe.inference.transcript import WrittenWord, tokenize_transcript
from recipe.inference.words import Token, Transcription, Word, build_word
from recipe.text.characters import is_opening_punctuation

SECTION_FRAMES = 1500
ANCHOR_TOKENS = 8  # consecutive tokens that must agree at a section boundary
MAX_CELLS = 50_000_000


def _align_section(
    head: Head, encoded: Tensor, token_ids: list[int]
) -> tuple[list[int], list[int], list[float]]:
    if not token_ids:
        return [], [], []
    if len(encoded) * len(token_ids) > MAX_CELLS:
        raise RecipeError(
            f"an alignment section of {len(encoded):,} frames x {len(token_ids):,} tokens exceeds "
            f"{MAX_CELLS:,} cells: the transcript differs from the greedy hypothesis"
        )
    sizes = torch.tensor([[len(encoded)], [len(token_ids)]])
    starts, ends, scores, total = head.align(
        encoded[None], sizes[0], torch.tensor([token_ids]), sizes[1]
    )
    if not total.isfinite():
        raise RecipeError(
            f"the transcript is too long: {len(token_ids):,} tokens cannot be aligned to "
            f"{len(encoded):,} frames of speech"
        )
    return starts[0].tolist(), ends[0].tolist(), scores[0].tolist()


def encode_recording(
    encoder: ChunkEncoder, recording: Recording, on_progress: ProgressCallback
) -> tuple[list[Tensor], list[float]]:
    """Return each chunk's frames, without half of each overlap, and the times of all frames."""
    chunks = iter(recording)
    batch_size = int(min(encoder.batch_seconds / recording.limit_seconds, 256)) + 1
    frames: list[Tensor] = []
    times: list[Tensor] = []
    previous_chunk_end = 0.0
    while batch := list(islice(chunks, batch_size)):
        for chunk, encoded, length in zip(batch, *encoder.encode_chunks(batch), strict=True):
            frame_times = chunk.start + encoder.frame_seconds * torch.arange(int(length)).double()
            first_index = 0
            if frames:
                overlap_midpoint = (chunk.start + min(previous_chunk_end, chunk.end)) / 2
                frame_count = max(int((times[-1] < overlap_midpoint).sum()), 1)
                frames[-1], times[-1] = frames[-1][:frame_count], times[-1][:frame_count]
                first_index = min(int((frame_times <= times[-1][-1]).sum()), len(frame_times) - 1)
            frames.append(encoded[first_index:length].clone())
            times.append(frame_times[first_index:])
            previous_chunk_end = chunk.end
        on_progress(recording.get_completed_fraction(previous_chunk_end))
    return frames, [time for chunk_times in times for time in chunk_times.tolist()]


def _find_sections(
    head: Head, chunks: list[Tensor], token_ids: list[int]
) -> Iterator[tuple[int, int]]:
    """Yield the (frame index, token index) of each section's start, and then of the end."""
    yield 0, 0
    frame_count = sum(map(len, chunks))
    if frame_count > 2 * SECTION_FRAMES:
        hypothesis_tokens: list[int] = []
        starts: list[int] = []
        offset = section_start = 0
        for frames in chunks:
            (tokens,) = head.search(frames[None], torch.tensor([len(frames)]))
            starts += [offset + start for start in _align_section(head, frames, tokens)[0]]
            hypothesis_tokens += tokens
            offset += len(frames)
        for block in Levenshtein.editops(hypothesis_tokens, token_ids).as_matching_blocks():
            for step in range(ANCHOR_TOKENS // 2, block.size - ANCHOR_TOKENS // 2 + 1):
                if (frame := starts[block.a + step]) >= section_start + SECTION_FRAMES:
                    yield (section_start := frame), block.b + step
    yield frame_count, len(token_ids)


def _assign_word_times(written_words: list[WrittenWord], tokens: list[Token]) -> Iterator[Word]:
    """A word without tokens gets zero duration, at the boundary of the adjacent word."""
    token_index, previous_end = 0, None
    for text, has_leading_space, token_ids in written_words:
        if token_ids:
            group = tokens[token_index : token_index + len(token_ids)]
            token_index += len(token_ids)
            word = build_word(
                text, [token for token in group if token.text != " "] or group, has_leading_space
            )
        else:
            seconds = previous_end or 0.0
            if token_index < len(tokens) and (
                previous_end is None or is_opening_punctuation(text[-1])
            ):
                seconds = tokens[token_index].start
            word = build_word(text, [Token(text, seconds, seconds)], has_leading_space)
        previous_end = word.end
        yield word


@torch.inference_mode()
def align_recording(
    encoder: ChunkEncoder, clip: Clip, text: str, on_progress: ProgressCallback
) -> Transcription:
    written_words = tokenize_transcript(text, encoder.tokenizer, encoder.token_texts)
    token_ids = [token_id for word in written_words for token_id in word.token_ids]
    head, tokens, result = encoder.model.head, [], Transcription(clip.path)
    try:
        recording = encoder.open_recording(clip)
        result.warnings = recording.warnings
        chunks, frame_times = encode_recording(encoder, recording, on_progress)
        if not chunks:
            raise RecipeError("the recording has only silence or stationary noise")
        encoded = torch.cat(chunks)
        for (frame, token), (end_frame, end_token) in pairwise(
            _find_sections(head, chunks, token_ids)
        ):
            section_ids = token_ids[token:end_token]
            alignment = _align_section(head, encoded[frame:end_frame], section_ids)
            for token_id, start, end, score in zip(section_ids, *alignment, strict=True):
                end_seconds = frame_times[frame + end - 1] + encoder.frame_seconds
                times = frame_times[frame + start], min(end_seconds, recording.seconds)
                tokens.append(Token(encoder.token_texts[token_id], *times, score))
    except (AudioError, RecipeError) as error:
        result.error = str(error)
        return result
    result.text, result.seconds = " ".join(text.split()), recording.seconds
    result.words = list(_assign_word_times(written_words, tokens))
    return result
