"""What a machine's processes hold together: one copy of data that fit in the buffer, and few open files each."""

import glob
import json
import os
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
import xarray as xr

from pipeline import ShardedDataset, run
from stages import Fetch, Split

RANK = """
import sys, pipeline
data = pipeline.ShardedDataset(sys.argv[1], batch_size=12, rank=int(sys.argv[2]), world_size=3)
print(sum(bool((batch["u"][:, 0] == batch["index"]).all()) for batch in data), flush=True)
sys.stdin.read()
"""


def numbered(cache, rows=600, width=4096):
    values = np.repeat(np.arange(rows, dtype="float32")[:, None], width, axis=1)
    return run(Split(input=xr.Dataset({"u": (("sample", "x"), values)}), fractions={"train": 1.0}), cache=cache).url


def pools_of(process):
    return [part for part in psutil.Process(process).memory_maps() if "memfd:chunkline" in part.path]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each process keeps its own copy")
def test_ranks_keep_one_copy_of_data_that_fit_in_the_buffer(cache):
    url, pipes = numbered(cache), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, url, str(rank)], **pipes) for rank in range(3)]
    try:
        assert [rank.stdout.readline() for rank in ranks] == ["50\n"] * 3
        (name,) = {part.path.split()[0].removeprefix("/memfd:") for rank in ranks for part in pools_of(rank.pid)}
        files = {os.stat(link).st_ino for rank in ranks for link in descriptors_of(rank.pid, name)}
        assert len(files) == 1
    finally:
        for rank in ranks:
            rank.communicate("")
    assert not glob.glob(f"/dev/shm/{name}")


def descriptors_of(process, name):
    return [link for link in glob.glob(f"/proc/{process}/fd/*") if name in os.readlink(link)]


def test_what_one_rank_has_decoded_the_others_do_not_read(cache, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Pythons
    url = numbered(cache)
    first, second = (ShardedDataset(url, batch_size=12, rank=rank, world_size=2) for rank in range(2))
    alone = torch.cat([batch["u"] for batch in ShardedDataset(url, batch_size=12)]).view(50, 2, 6, -1)
    assert torch.equal(torch.stack([batch["u"] for batch in first]), alone[:, 0])
    if sys.platform == "linux":
        monkeypatch.setattr("pipeline.zarr.chunked.ChunkedArray.reads", None)
    assert torch.equal(torch.stack([batch["u"] for batch in second]), alone[:, 1])


def test_a_later_dataset_does_not_get_an_earlier_ones_values(tmp_path):
    kept = []
    for value in (1.0, 2.0):
        xr.Dataset({"u": ("sample", np.full(8, value))}).to_zarr(tmp_path, mode="w", consolidated=False)
        kept += [ShardedDataset(tmp_path, batch_size=8, rank=rank, world_size=2) for rank in range(2)]
        assert [next(iter(data))["u"].tolist() for data in kept[-2:]] == [[value] * 4] * 2


FEW_FILES = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import pipeline, stages
raw = stages.Fetch(url=sys.argv[1], partition_rows=1, codec=sys.argv[3])
url = pipeline.run(stages.Normalize(input=raw), cache=sys.argv[2]).url
print(sum(len(batch["index"]) for batch in pipeline.ShardedDataset(url, batch_size=4, buffer="20MB")))
"""


@pytest.mark.parametrize(("codec", "rows", "width"), [("lz4", 40, 8), ("none", 20, 1 << 15)])
def test_seventeen_variables_need_few_open_files(tmp_path, cache, codec, rows, width):
    values = np.random.default_rng(0).random((rows, width), "float32")
    xr.Dataset({f"v{i}": (("sample", "x"), values + i) for i in range(17)}).to_netcdf(tmp_path / "many.nc")
    command = [sys.executable, "-c", FEW_FILES, tmp_path / "many.nc", cache, codec]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == f"{rows}\n", done.stderr
    stored = run(Fetch(url=tmp_path / "many.nc", partition_rows=1, codec=codec), cache=cache)
    assert stored.status == "cached"


FEW_SOCKETS = """
import json, resource, sys, psutil
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
from pipeline import ShardedDataset
sets = [ShardedDataset(sys.argv[1], storage=json.loads(sys.argv[2]), buffer=1, batch_size=4) for _ in range(6)]
print(max(psutil.Process().num_fds() for _ in ShardedDataset.mix(sets, [1] * 6)))
"""


@pytest.mark.slow
def test_a_mixture_of_remote_datasets_leaves_descriptors_to_others(tmp_path, bucket):
    values = np.random.default_rng(0).random((48, 256), "float32")
    data = xr.Dataset({f"v{i}": (("sample", "x"), values) for i in range(8)})
    data.chunk(sample=12).to_zarr(tmp_path / "a.zarr", zarr_format=2)
    command = [sys.executable, "-c", FEW_SOCKETS, bucket.upload(tmp_path / "a.zarr"), json.dumps(bucket.storage)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "fsspec" not in done.stderr, done.stderr
    assert int(done.stdout) < 200
