"""Locate the members of a tar file by reading its headers."""

import os
import re
import tarfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from recipe.audio.file_range import FileRange
from recipe.data.readers.utterance import DAMAGED_SHARD, NO_FILE, Notice, Rows, Utterance
from recipe.errors import RecipeError

COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
COMPRESSED_PATTERN = re.compile(rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd")
SCAN_BYTES = 1 << 14


def _skip_zero_blocks(file: BinaryIO, offset: int) -> int:
    """Return the offset of the first block with data from `offset` on, or of the file's end."""
    file.seek(offset)
    while (content := file.read(SCAN_BYTES)) and not content.strip(b"\0"):
        offset += len(content)
    zero_count = len(content) - len(content.lstrip(b"\0"))
    return offset + zero_count - zero_count % tarfile.BLOCKSIZE


class TarIndex:
    """The whole files in the tar file `path`, by name and in order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.members: list[tuple[str, FileRange]] = []
        try:
            with path.open("rb", buffering=0) as file:  # a buffer would read the audio too
                if COMPRESSED_PATTERN.match(file.read(8)):
                    raise RecipeError(
                        f"{path} is compressed, so its members cannot be read by offset. "
                        "Decompress it to a .tar file"
                    )
                self.is_damaged = not self._read_archives(file)
        except OSError as error:
            raise RecipeError(f"cannot read {path}: {error.strerror}") from None

    def _read_archives(self, file: BinaryIO) -> bool:
        """Return whether each archive has its end marker. `cat` of tar files leaves several."""
        status, offset = os.fstat(file.fileno()), 0
        locations: dict[str, FileRange] = {}
        while True:
            file.seek(offset)
            # `tarfile` raises for some invalid headers, and takes others for the archive's end.
            with suppress(tarfile.TarError), tarfile.TarFile(fileobj=file, errors="replace") as tar:
                for member in tar:
                    offset = tar.offset  # of the next header
                    start, size = member.offset_data, member.size
                    is_contiguous = member.isfile() and not member.issparse()
                    if member.islnk() and member.linkname in locations:
                        locations[member.name] = locations[member.linkname]
                    elif is_contiguous and start + size <= status.st_size:
                        locations[member.name] = FileRange(
                            str(self.path), start, size, status.st_mtime_ns
                        )
                    else:
                        continue
                    self.members.append((member.name.removeprefix("./"), locations[member.name]))
            marker_offset, offset = offset, _skip_zero_blocks(file, offset)
            if offset == marker_offset or offset + tarfile.BLOCKSIZE > status.st_size:
                return offset > marker_offset

    def report_damage(self) -> Rows:
        if self.is_damaged:
            yield Notice(
                f"{self.path} is truncated or corrupt; its {len(self.members):,} whole members "
                "are used"
            )

    def get_label(self, name: str) -> str:
        """Return the `path` of the utterances in the member `name`."""
        return f"{self.path}/{name}"

    def attach_member(self, utterance: Utterance, member: FileRange | None) -> Utterance:
        """Set the location of the utterance's audio, or its `problem` if `member` is None."""
        if member is None:
            return utterance._replace(problem=DAMAGED_SHARD if self.is_damaged else NO_FILE)
        return utterance._replace(member=member)
