"""Patterns and listings: they find what fsspec or Python finds, and miss no folder silently."""

import errno
import glob
import os
import tempfile
from pathlib import Path

import pytest
from fsspec import AbstractFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from pipeline import Storage, StorageError

KEYS = ["a.nc", "ab.nc", ".hidden.nc", "x/a.nc", "x/b.txt", "x/deep/c.nc", "xy/a.nc", "z.zarr/v/0", "odd [1]/é+.nc"]
PATTERNS = [
    "*",
    "*.nc",
    "a?.nc",
    "x*/a.nc",
    "*/*.nc",
    "*/*",
    "*/deep",
    "*/deep/*.nc",
    "**",
    "**/*.nc",
    "x/**",
    "x*/**/*.nc",
]
PATTERNS += ["*.zarr", "**/deep", "[ax]*", "odd [[]1]/*", "nothing/*", "*/nothing"]


def test_a_pattern_finds_what_fsspec_finds(bucket):
    storage = Storage(bucket.storage)
    for key in KEYS:
        storage.write(f"{bucket.url}/top/{key}", key.encode())
    for pattern in PATTERNS:
        theirs = bucket.fs.glob(f"{bucket.url}/top/{pattern}", detail=True)
        expected = {f"s3://{name}": (info["type"] == "directory", info["size"]) for name, info in theirs.items()}
        found = storage.glob(f"{bucket.url}/top/{pattern}")
        assert {entry.url: (entry.is_folder, entry.size) for entry in found} == expected, pattern
    (entry,) = storage.glob(f"{bucket.url}/*/ab.*")
    assert entry == storage.stat(entry.url)


def test_a_pattern_on_a_disk_finds_what_python_finds(tmp_path):
    for key in [*KEYS, ".cache/a.nc"]:
        Storage().write(f"{tmp_path}/{key}", b"")
    (tmp_path / "linked").symlink_to("x")
    (tmp_path / "link.nc").symlink_to("a.nc")
    for pattern in [*PATTERNS, ".*", ".*/*", "*/**", "a*/**", "a**c", "**/a.nc"]:
        expected = [os.path.normpath(path) for path in glob.glob(f"{tmp_path}/{pattern}", recursive=True)]
        expected = [
            path for path in expected if os.path.exists(path) and path != f"{tmp_path}/{pattern[:-3]}".rstrip("/")
        ]
        found = [entry.url for entry in Storage().glob(f"{tmp_path}/{pattern}")]
        assert sorted(found) == sorted(expected), pattern


@pytest.mark.parametrize("pattern", ["*/*.nc", "*/a.nc", "**/*.nc"])
def test_a_forbidden_folder_is_named(pattern):
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as root:  # only its owner may enter pytest's own folder
        for key in ("2020/a.nc", "2021/a.nc"):
            Storage().write(f"{root}/{key}", b"")
        for folder, mode in (("", 0o755), ("2020", 0o755), ("2021", 0)):
            Path(root, folder).chmod(mode)
        os.seteuid(user or 61001)  # nothing is forbidden to root
        try:
            with pytest.warns(UserWarning, match=f"files in it are left out: .*{root}/2021"):
                found = Storage().glob(f"{root}/{pattern}")
        finally:
            os.seteuid(user)
    assert [entry.url for entry in found] == [f"{root}/2020/a.nc"]


@pytest.mark.parametrize("pattern", ["*/*.nc", "*/a.nc", "**/*.nc"])
def test_a_link_that_points_to_itself_holds_nothing(tmp_path, pattern):
    Storage().write(f"{tmp_path}/x/a.nc", b"")
    (tmp_path / "data").symlink_to("data")
    assert [entry.url for entry in Storage().glob(f"{tmp_path}/{pattern}")] == [f"{tmp_path}/x/a.nc"]


def test_a_link_that_leads_back_does_not_repeat_files(tmp_path):
    Storage().write(f"{tmp_path}/x/a.nc", b"")
    (tmp_path / "x/again").symlink_to(tmp_path)
    with pytest.raises(StorageError, match=r"cannot list .*symbolic links"):
        Storage().glob(f"{tmp_path}/**/*.nc")


def test_a_failure_deep_in_another_file_system_is_an_error(monkeypatch, tmp_path):
    storage, root, works = Storage(), f"memory:/{tmp_path}", MemoryFileSystem.ls
    for key in ("x/2020/a.nc", "x/2021/a.nc"):
        storage.write(f"{root}/{key}", b"")

    def ls(system, path, **options):
        if path.endswith("2021"):
            raise OSError(errno.EIO, "the disk has failed")
        return works(system, path, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", ls)
    monkeypatch.setattr(MemoryFileSystem, "find", AbstractFileSystem.find)  # a folder at a time, as over SFTP
    for url in (root, f"simplecache::{root}"):
        for list_all, asked in ((storage.walk, url), (storage.glob, f"{url}/*/*/a.nc")):
            with pytest.raises(StorageError, match=r"cannot list .*the disk has failed"):
                list_all(asked)
    assert len(storage.filesystem(root)[0].glob(f"{root}/*/*/a.nc")) == 1  # fsspec is as it was for everyone else
