"""Decode any container with FFmpeg. Packet timestamps position the samples."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import BinaryIO

import av

from recipe.audio.errors import AudioError, TruncatedAudioError
from recipe.audio.frames import assemble_blocks
from recipe.audio.headers import Header
from recipe.audio.mp3 import is_partial_frame
from recipe.audio.packets import (
    CONCATENABLE_FORMATS,
    MAX_GAP_SECONDS,
    describe_tracks,
    open_container,
    read_packets,
    select_track,
)
from recipe.audio.types import END_OF_FILE_SECONDS, Block, validate_sample_rate

# A lossy decoder needs the packets before a sample to reconstruct it.
PREROLL_SECONDS = 1.0
# Samples are contiguous unless their timestamps run ahead by more than this. Less is jitter.
GAP_TOLERANCE_SECONDS = 0.1
# Decoders trim the first frames without always correcting their timestamps.
ANCHOR_FRAME_COUNT = 3
# A file may have this many undecodable packets, plus this fraction of its packets.
MAX_CORRUPT_PACKETS, MAX_CORRUPT_FRACTION = 2, 0.01
MEASURED_PACKET_COUNT = 16
VORBIS_FRAME_GRID = 64


class FFmpegDecoder:
    def __init__(self, source: str | BinaryIO, header: Header, track: int | None) -> None:
        self.source, self.header, self.track = source, header, track or 0
        self.warnings = [header.warning] if header.warning else []
        if header.declared_frame_count:
            self._check_frame_count(header.declared_frame_count)
        self._open_track()
        self.sample_rate = validate_sample_rate(self.first_frames[0].sample_rate)
        self.tick_seconds = float(self.stream.time_base or 0)
        self.estimated_seconds = (self.container.duration or 0) / av.time_base
        # The packets that start a chained stream reconfigure the decoder.
        self.can_skip = self.first_frames[-1].pts is not None and not header.is_chained
        self._anchor_timeline()
        if track is None and len(self.container.streams.audio) > 1:
            tracks = describe_tracks(self.container)
            self.warnings.append(
                f"only audio track 0 was read; --track of asr-transcribe selects from {tracks}"
            )

    def close(self) -> None:
        self.container.close()

    def _check_frame_count(self, declared_count: int) -> None:
        with open_container(self.source, self.header) as container:
            count = sum(1 for _ in read_packets(container, select_track(container, 0)))
        if count + 1 < declared_count:  # some encoders count the header's own frame
            raise TruncatedAudioError(f"it has {count:,} of {declared_count:,} declared MP3 frames")

    def _open_track(self) -> None:
        """Open the file and decode `first_frames`. `packets` continues after them."""
        self.container = open_container(self.source, self.header)
        try:
            self.stream = select_track(self.container, self.track)
            self.stream.codec_context.thread_count = 1
            self.packet_count = self.corrupt_packet_count = 0
            self.packets = self._read_packets()
            self.first_frames: list[av.AudioFrame] = []
            for packet in self.packets:
                self.first_frames += self._decode_packet(packet)
                if len(self.first_frames) >= ANCHOR_FRAME_COUNT:
                    break
            if not self.first_frames:
                message = "unreadable audio: no packet can be decoded"
                raise AudioError(message if self.packet_count else "no audio samples")
        except BaseException:
            self.close()
            raise

    def _anchor_timeline(self) -> None:
        """Map `anchor_pts` to `anchor_seconds`. Time 0 is the start of the earliest stream."""
        frames = self.first_frames[:ANCHOR_FRAME_COUNT]
        first_pts, self.anchor_pts = frames[0].pts or 0, frames[-1].pts or 0
        decoded_seconds = sum(frame.samples for frame in frames[:-1]) / self.sample_rate
        elapsed_seconds = (self.anchor_pts - first_pts) * self.tick_seconds
        if elapsed_seconds - decoded_seconds > GAP_TOLERANCE_SECONDS:
            decoded_seconds = elapsed_seconds
        start_times = [
            float(stream.start_time * stream.time_base)
            for stream in (*self.container.streams.video, *self.container.streams.audio)
            if stream.index != self.stream.index
            and stream.start_time is not None
            and stream.time_base
            and not stream.disposition & av.stream.Disposition.attached_pic
        ]
        delay = max((first_pts * self.tick_seconds - start for start in start_times), default=0.0)
        self.delay_seconds = delay if GAP_TOLERANCE_SECONDS < delay < MAX_GAP_SECONDS else 0.0
        self.anchor_seconds = self.delay_seconds + decoded_seconds
        is_vorbis = self.stream.codec_context.name == "vorbis"
        self.frame_grid = VORBIS_FRAME_GRID if is_vorbis else max(frames[-1].samples, 1)

    def _get_position(self, pts: int, sample_rate: int) -> int:
        """Return the sample index of a timestamp."""
        offset = (pts - self.anchor_pts) * self.tick_seconds * sample_rate
        # Matroska rounds timestamps to milliseconds, but frames start on a grid.
        snapped_offset = round(offset / self.frame_grid) * self.frame_grid
        if abs(snapped_offset - offset) < self.tick_seconds * sample_rate - 0.01:
            offset = snapped_offset
        return round(self.anchor_seconds * sample_rate) + round(offset)

    def _read_packets(self) -> Iterator[av.Packet]:
        packet = None
        for packet in read_packets(self.container, self.stream):
            yield packet
        if packet and self.container.format.name == "mp3" and is_partial_frame(bytes(packet)):
            self.warnings.append("the file may be truncated: its last MP3 frame is incomplete")

    def _decode_packet(self, packet: av.Packet | None) -> list[av.AudioFrame]:
        self.packet_count += 1
        try:
            return self.stream.decode(packet)
        except av.FFmpegError:
            self.corrupt_packet_count += 1
            return []

    def _check_corruption(self) -> None:
        corrupt_count, count = self.corrupt_packet_count, self.packet_count
        message = (
            f"the file is truncated or corrupt: {corrupt_count} of {count} packets are invalid"
        )
        if corrupt_count > MAX_CORRUPT_PACKETS + MAX_CORRUPT_FRACTION * count:
            raise AudioError(message)
        if corrupt_count:
            self.warnings.append(message)

    def _decode_packets(self, packets: Iterable[av.Packet]) -> Iterator[av.AudioFrame]:
        for packet in chain(packets, [None]):  # None flushes the decoder
            yield from self._decode_packet(packet)

    def _seek_container(self, target_pts: int) -> bool:
        """Move `packets` to about `target_pts`. On failure, leave them at the start."""
        with suppress(av.FFmpegError):
            self.container.seek(target_pts, stream=self.stream)
            packets = self._read_packets()
            first = next(packets, None)
            max_pts = target_pts + PREROLL_SECONDS / 2 / self.tick_seconds
            if first is not None and first.pts is not None and first.pts <= max_pts:
                self.packets = chain([first], packets)
                return True
        self.close()
        self._open_track()
        return False

    def _skip_packets(self, target_pts: int) -> bool:
        """Move `packets` to the last one at or before `target_pts`. Return False if unmoved."""
        last_packets: list[av.Packet] = []
        has_moved = False
        for packet in self.packets:
            if packet.pts is None or packet.pts > target_pts:
                last_packets.append(packet)
                break
            last_packets, has_moved = [packet], True
        self.packets = chain(last_packets, self.packets)
        return has_moved

    def _seek(self, start_seconds: float) -> bool:
        """Move `packets` to the preroll of `start_seconds`. Return False if unmoved."""
        offset_seconds = start_seconds - PREROLL_SECONDS - self.anchor_seconds
        if offset_seconds < PREROLL_SECONDS or not self.can_skip:
            return False
        target_pts = self.anchor_pts + int(offset_seconds / self.tick_seconds)
        format_name, codec_name = self.container.format.name, self.stream.codec_context.name
        is_seekable = (
            format_name not in CONCATENABLE_FORMATS
            and start_seconds < (self.estimated_seconds or END_OF_FILE_SECONDS)
            # A seek in WAV assumes that the declared byte rate is exact.
            and (format_name != "wav" or codec_name.startswith(("pcm", "gsm")))
        )
        return (is_seekable and self._seek_container(target_pts)) or self._skip_packets(target_pts)

    def _position_frames(
        self, has_moved: bool, start_seconds: float
    ) -> Iterator[tuple[int, av.AudioFrame]]:
        """Decode `packets`, and yield each frame with its index at its own sample rate."""
        if has_moved:
            self.stream.codec_context.flush_buffers()
        frames = chain([] if has_moved else self.first_frames, self._decode_packets(self.packets))
        sample_rate, corrupt_count = self.sample_rate, self.corrupt_packet_count
        position = round(self.delay_seconds * sample_rate)
        unanchored_count = ANCHOR_FRAME_COUNT if has_moved else 0
        origin_seconds = self.anchor_pts * self.tick_seconds - self.anchor_seconds
        for frame in frames:
            if frame.sample_rate != sample_rate:
                position = round(position * frame.sample_rate / sample_rate)
                sample_rate = validate_sample_rate(frame.sample_rate)
            if (pts := frame.pts) is not None:
                seconds = pts * self.tick_seconds - origin_seconds
                if unanchored_count:
                    if seconds <= start_seconds or unanchored_count == ANCHOR_FRAME_COUNT:
                        position = self._get_position(pts, sample_rate)
                    unanchored_count -= 1
                    corrupt_count = self.corrupt_packet_count = 0  # expected without preroll
                elif (
                    seconds - position / sample_rate > GAP_TOLERANCE_SECONDS
                    or corrupt_count != self.corrupt_packet_count
                ):
                    position = max(position, self._get_position(pts, sample_rate))
                    corrupt_count = self.corrupt_packet_count
            yield position, frame
            position += frame.samples

    def measure_seconds(self) -> float:
        """Demultiplex all packets and decode the last ones: a declared duration is an estimate."""
        has_moved = False
        if self.can_skip:
            last_packets = deque(self.packets, maxlen=MEASURED_PACKET_COUNT)
            has_moved = len(last_packets) == MEASURED_PACKET_COUNT
            self.packets = iter(last_packets)
        seconds = 0.0
        for position, frame in self._position_frames(has_moved, END_OF_FILE_SECONDS):
            seconds = (position + frame.samples) / frame.sample_rate
        return seconds

    def read_blocks(self, start_seconds: float, stop_seconds: float) -> Iterator[Block]:
        frames = self._position_frames(self._seek(start_seconds), start_seconds)
        yield from assemble_blocks(frames, start_seconds, stop_seconds)
        self._check_corruption()
