"""Download and extract a corpus archive, unless it is already extracted."""

import gzip
import os
import shutil
import tarfile
import zlib
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock
from tqdm import tqdm

from recipe.errors import RecipeError

TIMEOUT_SECONDS = 60
BLOCK_BYTES = 1 << 20


def _download_file(url: str, archive: Path) -> None:
    """Download `url` to `archive`, resuming from the current size of `archive`."""
    start_offset = archive.stat().st_size if archive.exists() else 0
    request = Request(url, headers={"Range": f"bytes={start_offset}-"} if start_offset else {})
    try:
        response = urlopen(request, timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        raise
    is_resumed = response.status == HTTPStatus.PARTIAL_CONTENT
    expected_size = int(response.headers.get("Content-Length", 0))
    label = f"Downloading {url.rpartition('/')[2]}"
    progress_bar = tqdm(desc=label, total=expected_size, unit="B", unit_scale=True, delay=1)
    with response, progress_bar, archive.open("ab" if is_resumed else "wb") as file:
        received_size = 0
        while block := response.read(BLOCK_BYTES):
            received_size += file.write(block)
            progress_bar.update(len(block))
    if received_size < expected_size:
        raise ConnectionError("the connection closed early; run again to resume")


def _get_member_path(directory: Path, name: str) -> Path:
    path = Path(os.path.normpath(name))
    if path.anchor or ".." in path.parts:
        raise tarfile.TarError(f"{name!r} is outside the archive's directory")
    return directory / path


def _extract_members(tar: tarfile.TarFile, directory: Path) -> None:
    """Create only directories and regular files, so that no path can lead out of `directory`.

    A link to a file becomes a copy. `extractall(filter="data")` needs Python 3.11.4.
    """
    links = {}
    for member in tar:
        path = _get_member_path(directory, member.name)
        (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
        if member.issym() or member.islnk():
            base = os.path.dirname(member.name) if member.issym() else ""
            links[path] = _get_member_path(directory, os.path.join(base, member.linkname))
        elif member.isfile() and (content := tar.extractfile(member)):
            with path.open("wb") as file:
                shutil.copyfileobj(content, file, BLOCK_BYTES)
        elif not member.isdir():
            raise tarfile.TarError(f"{member.name!r} is a device or a pipe")
    for path, target in links.items():
        if not target.is_file():
            raise tarfile.TarError(f"the link {path.name!r} does not lead to a regular file")
        shutil.copyfile(target, path)


def _extract_archive(archive: Path, directory: Path) -> None:
    directory.mkdir()
    with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        _extract_members(tar, directory)
        while stream.read(BLOCK_BYTES):  # gzip checks its checksum only at the end
            pass


def download_archive(url: str, directory: Path) -> Path:
    """Extract the .tar.gz at `url` to `directory`, which is created atomically, and return it."""
    if directory.exists():  # without the lock, which a read-only cache does not allow
        return directory
    if not os.access(next(filter(Path.exists, directory.parents)), os.W_OK):
        raise RecipeError(
            f"cannot download {url}: {directory.parent} is read-only. "
            "Set data.cache_dir to a writable directory, or data.root to the corpus"
        )
    directory.parent.mkdir(parents=True, exist_ok=True)
    archive, staging_directory = Path(f"{directory}.tar.gz"), Path(f"{directory}.partial")
    with FileLock(f"{directory}.lock"):
        if directory.exists():
            return directory
        try:
            _download_file(url, archive)
        except (OSError, HTTPException, ValueError) as error:
            hint = "If you have the corpus, set data.root"
            raise RecipeError(f"cannot download {url}: {error}. {hint}") from None
        shutil.rmtree(staging_directory, ignore_errors=True)
        try:
            _extract_archive(archive, staging_directory)
        except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
            archive.unlink()
            shutil.rmtree(staging_directory, ignore_errors=True)
            raise RecipeError(f"{url} is not a valid .tar.gz archive: {error}") from None
        os.replace(staging_directory, directory)
        archive.unlink()
    return directory
