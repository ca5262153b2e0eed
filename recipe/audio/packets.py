"""Demultiplex one audio track into packets whose timestamps increase."""

from collections.abc import Iterator
from typing import BinaryIO

import av
from av.container import InputContainer

from recipe.audio.errors import AudioError
from recipe.audio.headers import Header
from recipe.audio.mp3 import ID3V2_PATTERN, TAG_PATTERN, get_id3v2_size

# An allowlist, because FFmpeg would also follow a playlist to the files and hosts that it names.
CONTAINER_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dss,dts,dv,eac3,flac,flv,gsm,ircam,loas,matroska,mov,mp3,"
    "mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,oma,qcp,rm,shn,sox,tak,truehd,tta,voc,w64,wav,"
    "wtv,wv"
)
# Concatenation is valid in these formats, so a seek by timestamp is ambiguous.
CONCATENABLE_FORMATS = {"mp3", "mpeg", "mpegts"}
# A timestamp that steps further back or forward than these starts a new timeline.
MAX_BACKWARD_STEP_SECONDS, MAX_GAP_SECONDS = 0.1, 3600.0


def open_container(source: str | BinaryIO, header: Header) -> InputContainer:
    if not isinstance(source, str):
        source.seek(0)
    file = f"file:{source}" if isinstance(source, str) else source
    options = {"format_whitelist": CONTAINER_FORMATS}
    if header.is_unfinalized:
        options["ignore_length"] = "1"
    try:
        return av.open(file, "r", container_options=options)
    except av.error.ArgumentError:  # EINVAL: the detected format is not in the allowlist
        raise AudioError("unreadable audio: unsupported container format") from None


def select_track(container: InputContainer, track: int) -> av.AudioStream:
    tracks = container.streams.audio
    if not tracks:
        raise AudioError("the file has no audio track")
    if not 0 <= track < len(tracks):
        raise AudioError(f"no audio track {track}: the file has {describe_tracks(container)}")
    if tracks[track].codec_context is None:
        raise AudioError(f"unreadable audio: track {track} has an unsupported codec")
    return tracks[track]


def describe_tracks(container: InputContainer) -> str:
    descriptions = []
    for index, stream in enumerate(container.streams.audio):
        labels = [stream.metadata.get(key) for key in ("language", "title", "name")]
        label = ", ".join(text for text in labels if text and text != "und")
        printable_label = "".join(filter(str.isprintable, label))
        descriptions.append(f"track {index} ({printable_label})" if label else f"track {index}")
    return ", ".join(descriptions)


def _measure_tags(packet: av.Packet) -> int:
    """Return the byte count of the tags that start an MP3 packet. It can exceed the packet's."""
    if not TAG_PATTERN.match(packet):
        return 0
    tag = ID3V2_PATTERN.search(bytes(packet))
    return tag.start() + get_id3v2_size(tag) if tag else packet.size


def read_packets(container: InputContainer, stream: av.AudioStream) -> Iterator[av.Packet]:
    """Yield the track's packets, without the tags and timestamp resets of concatenated files."""
    ticks_per_second = 1 / float(stream.time_base or 1)
    min_step = -MAX_BACKWARD_STEP_SECONDS * ticks_per_second
    max_step = MAX_GAP_SECONDS * ticks_per_second
    is_mp3 = container.format.name == "mp3"
    pts_shift = tag_bytes = previous_duration = 0
    previous_pts = None
    for packet in container.demux(stream):
        if not packet.size:  # the caller flushes the decoder
            continue
        if is_mp3 and (tag_bytes := tag_bytes or _measure_tags(packet)):
            tag_bytes = max(tag_bytes - packet.size, 0)
            pts_shift -= packet.duration or 0
            continue
        if (pts := packet.pts) is not None:
            if (
                previous_pts is not None
                and not min_step <= pts + pts_shift - previous_pts <= max_step
            ):
                pts_shift = previous_pts + previous_duration - pts
            if pts_shift:
                packet.pts = packet.dts = pts = pts + pts_shift
            previous_pts, previous_duration = pts, packet.duration or 0
        yield packet
