import io
import os
import tarfile
from pathlib import Path

import pytest

from recipe.data import cache, download
from recipe.errors import RecipeError
from tests.data.helpers import compose_config, load_corpus, write_audio, write_file


def make_read_only(monkeypatch, directory):
    """Act as a read-only mount does. Permissions would not restrict root."""
    check_access, file_lock = os.access, cache.FileLock

    def create_lock(path):
        assert not Path(path).is_relative_to(directory)
        return file_lock(path)

    def has_access(path, mode):
        return not (mode & os.W_OK and Path(path).is_relative_to(directory)) and check_access(
            path, mode
        )

    monkeypatch.setattr(os, "access", has_access)
    monkeypatch.setattr(cache, "FileLock", create_lock)
    monkeypatch.setattr(download, "FileLock", create_lock)


def write_archive(path, members):
    """`members` are (name, type, content or link target)."""
    with tarfile.open(path, "w:gz") as tar:
        for name, member_type, value in members:
            member = tarfile.TarInfo(name)
            member.type = member_type
            if member.isfile():
                member.size = len(value)
            else:
                member.linkname = value
            tar.addfile(member, io.BytesIO(value.encode()))
    return path.as_uri()


def test_read_only_cache_is_read_and_completed_elsewhere(monkeypatch, tmp_path):
    write_audio(tmp_path / "a.wav")
    manifest = write_file(tmp_path / "train.csv", "path,text\na.wav,yes\n")
    config = compose_config(tmp_path, train=manifest, dev_share=0)
    load_corpus(config)
    prepared_files = set((tmp_path / "cache").iterdir())
    make_read_only(monkeypatch, tmp_path / "cache")
    with monkeypatch.context() as patch:
        patch.setattr(cache, "atomic_write", None)  # nothing is built
        assert load_corpus(config).train.table["text"].to_pylist() == ["yes"]
    write_file(manifest, "path,text\na.wav,no\n")
    assert load_corpus(config).train.table["text"].to_pylist() == ["no"]
    assert set((tmp_path / "cache").iterdir()) == prepared_files


def test_read_only_cache_serves_downloads_and_rejects_new_ones(monkeypatch, tmp_path):
    url = write_archive(tmp_path / "a.tar.gz", [("a", tarfile.REGTYPE, "text")])
    directory = download.download_archive(url, tmp_path / "cache/a")
    make_read_only(monkeypatch, tmp_path / "cache")
    assert (download.download_archive(url, directory) / "a").read_text() == "text"
    with pytest.raises(RecipeError, match=r"read-only\. Set data\.cache_dir"):
        download.download_archive(url, tmp_path / "cache/b")


def test_links_inside_an_archive_become_copies(monkeypatch, tmp_path):
    monkeypatch.delattr(tarfile.TarFile, "extractall")  # it has no filter in Python 3.11.2
    members = [
        ("./", tarfile.DIRTYPE, ""),
        ("./x/symbolic", tarfile.SYMTYPE, "../y/file"),
        ("./y/file", tarfile.REGTYPE, "text"),
        ("./x/hard", tarfile.LNKTYPE, "./y/file"),
    ]
    url = write_archive(tmp_path / "a.tar.gz", members)
    directory = download.download_archive(url, tmp_path / "corpus")
    assert [path.read_text() for path in directory.glob("*/*")] == ["text"] * 3
    assert not any(path.is_symlink() for path in directory.rglob("*"))


@pytest.mark.parametrize(
    "members",
    [
        [("a/../../outside", tarfile.REGTYPE, "new")],
        [("{outside}", tarfile.REGTYPE, "new")],
        [("a", tarfile.SYMTYPE, "{outside}")],
        [("a", tarfile.LNKTYPE, "../outside")],
        [("a", tarfile.SYMTYPE, "."), ("a/b", tarfile.SYMTYPE, "..")],
        [("a", tarfile.FIFOTYPE, "")],
    ],
)
def test_unsafe_members_are_rejected(tmp_path, members):
    outside = write_file(tmp_path / "outside", "original")
    members = [
        (name.format(outside=outside), member_type, value.format(outside=outside))
        for name, member_type, value in members
    ]
    with pytest.raises(RecipeError, match=r"not a valid \.tar\.gz archive"):
        download.download_archive(write_archive(tmp_path / "a.tgz", members), tmp_path / "corpus")
    assert outside.read_text() == "original"
    assert not (tmp_path / "corpus").exists()
