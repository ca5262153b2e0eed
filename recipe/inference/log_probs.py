"""A recording's CTC log-probabilities, on a regular time grid."""

import math

import torch
from torch import Tensor

from recipe.audio.loading import AudioError, Clip
from recipe.errors import RecipeError
from recipe.inference.align import encode_recording
from recipe.inference.encoding import ChunkEncoder, ProgressCallback

MIN_LOG_PROB = math.log(torch.finfo(torch.float32).tiny)  # of a token in a skipped pause
ROUNDING_OFFSET = 0.51  # 0.5 would round the frames of a chunk that starts mid-frame both ways


@torch.no_grad()
def compute_log_probs(encoder: ChunkEncoder, clip: Clip, on_progress: ProgressCallback) -> Tensor:
    """Put each chunk's frames at their nearest indices. Frames between chunks are blank."""
    if (head := encoder.model.head.get_ctc_head()) is None:
        raise RecipeError("frame log-probabilities need a CTC head, and this model has none")
    try:
        recording = encoder.open_recording(clip)
        chunks, times = encode_recording(encoder, recording, on_progress)
    except AudioError as error:
        raise RecipeError(f"{clip.path}: {error}") from None
    indices = torch.tensor([int(time / encoder.frame_seconds + ROUNDING_OFFSET) for time in times])
    sample_count = torch.tensor(round(recording.seconds * encoder.sample_rate))
    frame_count = int(encoder.model.config.count_encoder_frames(sample_count))
    log_probs = torch.full((frame_count, len(encoder.tokenizer) + 1), MIN_LOG_PROB)
    log_probs[:, -1] = 0
    for frames, rows in zip(chunks, indices.split(list(map(len, chunks))), strict=True):
        outputs = head.compute_frame_outputs(frames[None])[0].cpu()
        log_probs[rows[rows < frame_count]] = outputs[rows < frame_count]
    return log_probs
