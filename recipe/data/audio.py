"""Convert a table row to the audio clip that it describes."""

import io
from typing import Any

import torch

from recipe.audio.file_range import FileRange
from recipe.audio.loading import Clip, load_audio


def locate_clip(row: dict[str, Any]) -> Clip:
    """Return the row's file and time span. For a mix of channels, the file is the first one's."""
    duration = None if row["offset"] is None else row["seconds"]
    data = FileRange(**row["member"]) if row["member"] else row["audio"]
    return Clip(row["path"], row["offset"] or 0.0, duration, row["channel"], data)


def make_clip(row: dict[str, Any], sample_rate: int = 16_000) -> Clip:
    """Return the clip to decode. A mix of channels is rendered here, at `sample_rate`."""
    clip = locate_clip(row)
    if not row["mix"]:
        return clip
    import soundfile

    channels = [load_audio(clip._replace(**source), sample_rate) for source in row["mix"]]
    sample_count = min(map(len, channels))
    mixed_samples = torch.stack([channel[:sample_count] for channel in channels]).mean(0)
    soundfile.write(
        content := io.BytesIO(), mixed_samples.numpy(), sample_rate, "FLOAT", format="WAV"
    )
    return Clip(clip.path, data=content.getvalue())
