"""Choose the decoder of a file by its content.

FFmpeg decodes everything, except where libsndfile is faster and returns the same samples, or knows
a PCM variant that FFmpeg misreads (big-endian WAV).
"""

import io
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import BinaryIO

import av
import soundfile

from recipe.audio.errors import AudioError
from recipe.audio.ffmpeg_decoder import FFmpegDecoder
from recipe.audio.file_range import FileRange, open_range
from recipe.audio.flac_decoder import FlacDecoder
from recipe.audio.headers import HEAD_BYTES, inspect_header
from recipe.audio.libsndfile_decoder import LibsndfileDecoder, open_sound_file
from recipe.audio.types import Decoder
from recipe.audio.wav import Int16WavDecoder, parse_wav_header


def _open_source(source: str | bytes | FileRange) -> BinaryIO:
    if isinstance(source, FileRange):
        return open_range(source)
    return open(source, "rb", 0) if isinstance(source, str) else io.BytesIO(source)


@contextmanager
def open_decoder(
    source: str | bytes | FileRange, track: int | None, will_seek: bool
) -> Iterator[Decoder]:
    """Open a path or a file's content. Every failure in the context becomes an AudioError."""
    try:
        with _open_source(source) as file:
            if isinstance(source, FileRange):
                layout = parse_wav_header(file.read(HEAD_BYTES), source.size)
                if layout and layout.is_int16 and not track:
                    yield Int16WavDecoder(file, layout)
                    return
                file.seek(0)
            header = inspect_header(file)
            # libsndfile returns wrong samples after a seek in MP3.
            needs_ffmpeg = not header.supports_libsndfile or track or (header.is_mp3 and will_seek)
            sound = None if needs_ffmpeg else open_sound_file(file, header.sample_count or 1)
            if sound is not None:
                with sound:
                    if sound.format == "FLAC":
                        yield FlacDecoder(sound, file)
                    else:
                        yield LibsndfileDecoder(sound, header.sample_count)
                return
            ffmpeg_source = source if isinstance(source, str) else file
            with closing(FFmpegDecoder(ffmpeg_source, header, track)) as decoder:
                yield decoder
    except FileNotFoundError:
        raise AudioError("no such file") from None
    except av.error.PatchWelcomeError:
        raise AudioError(
            "unreadable audio: unsupported stream parameters, such as a change of sample rate "
            "between chained Ogg streams"
        ) from None
    except (OSError, av.FFmpegError) as error:
        raise AudioError(f"unreadable audio: {error.strerror or error}") from None
    except (soundfile.SoundFileError, ValueError) as error:
        raise AudioError(f"unreadable audio: {error}") from None
