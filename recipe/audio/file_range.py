"""An audio file that is stored inside another file, as a member of a tar archive is."""

import io
import os
from typing import Any, BinaryIO, NamedTuple, cast

from recipe.audio.errors import AudioError

# A larger range is read on demand, so that a segment does not cost the whole recording.
MAX_PRELOADED_BYTES = 1 << 20


class FileRange(NamedTuple):
    path: str
    start: int
    size: int
    mtime_ns: int  # of the file when the range was located


class _RangeReader(io.RawIOBase):
    def __init__(self, descriptor: int, location: FileRange) -> None:
        self.descriptor, self.location, self.position = descriptor, location, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = max((0, self.position, self.location.size)[whence] + offset, 0)
        return self.position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(self.location.size - self.position, 0)]
        byte_count = os.preadv(self.descriptor, [view], self.location.start + self.position)
        self.position += byte_count
        return byte_count

    def close(self) -> None:
        if not self.closed:
            os.close(self.descriptor)
        super().close()


def open_range(location: FileRange, max_preloaded_bytes: int = MAX_PRELOADED_BYTES) -> BinaryIO:
    """Return a seekable file of the range's bytes. Raise AudioError if its file has changed."""
    reader = _RangeReader(os.open(location.path, os.O_RDONLY), location)
    is_unchanged = os.fstat(reader.descriptor).st_mtime_ns == location.mtime_ns
    if is_unchanged and location.size > max_preloaded_bytes:
        return cast(BinaryIO, reader)
    with reader:
        if not is_unchanged:  # the range may now hold another clip
            raise AudioError("its shard has changed since it was indexed")
        return io.BytesIO(os.pread(reader.descriptor, location.size, location.start))
