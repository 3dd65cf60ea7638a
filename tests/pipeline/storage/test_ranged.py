"""A remote file reads as a local one does, in few requests."""

import io
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import Storage

DATA = np.random.default_rng(0).bytes(1_000_000)


class Counting(Storage):
    def __init__(self, data=DATA):
        super().__init__()
        self.data, self.requests = data, []

    def read(self, url, start=None, stop=None):
        assert 0 <= start < stop <= len(self.data)
        self.requests.append((start, stop))
        return self.data[start:stop]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 1_100_000), st.integers(-1, 600_000)), max_size=6))
def test_seeks_and_reads_equal_those_in_memory(steps):
    remote, local = Counting().open("s3://b/k", len(DATA)), io.BytesIO(DATA)
    for position, length in steps:
        assert remote.seek(position) == local.seek(position)
        assert (remote.read(length), remote.tell()) == (local.read(length), local.tell())


def test_small_reads_share_blocks_and_a_large_one_is_one_request():
    storage = Counting()
    with storage.open("s3://b/k", len(DATA)) as file:
        for position, length in [(0, 8), (999_000, 5000), (100, 8), (262_140, 8), (10, 900_000)]:
            file.seek(position)
            assert file.read(length) == DATA[position : position + length]
    assert storage.requests == [(0, 262_144), (786_432, 1_000_000), (262_144, 524_288), (10, 900_010)]


def test_a_stump_of_a_zip_file_is_a_bad_one():
    with pytest.raises(zipfile.BadZipFile):
        zipfile.ZipFile(Counting(b"PK\3\4").open("s3://b/k", 4))


def test_a_file_does_not_show_its_password():
    assert "hunter2" not in repr(Counting().open("https://me:hunter2@127.0.0.1/k", len(DATA)))
