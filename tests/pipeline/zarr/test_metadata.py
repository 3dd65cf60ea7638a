"""What we write is JSON by the letter, and metadata that we cannot follow gets a message of our own."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from helpers import weather

from pipeline import DataError, ShardedDataset, run
from pipeline.storage.access import Storage
from pipeline.zarr.files import write_dataset
from stages import Fetch, Select


def test_attributes_that_are_not_finite_are_written_as_text(tmp_path, cache):
    data = weather(4).assign_attrs(worst=-np.inf)
    data.air.attrs.update(bounds_seen=np.array([np.nan, 1.5, np.inf]), missing_value=np.nan)
    data.lat.attrs["spacing"] = np.float32("nan")
    write_dataset(data, str(tmp_path / "exported.zarr"), Storage())
    for url in (run(Select(input=data, variables=["air"]), cache=cache).url, tmp_path / "exported.zarr"):
        files = list(Path(url).rglob("zarr.json"))
        assert len(files) == 5
        for file in files:
            json.loads(file.read_bytes(), parse_constant=pytest.fail)
        stored = xr.open_zarr(url)
        xr.testing.assert_equal(stored, data)
        assert stored.air.bounds_seen == ["NaN", 1.5, "Infinity"]
        assert (stored.worst, stored.lat.spacing) == ("-Infinity", "NaN")


@pytest.mark.parametrize("is_consolidated", [False, True])
def test_a_rectilinear_grid_is_refused_by_name(tmp_path, cache, is_consolidated):
    """The grid is spelt as in zarr-extensions."""
    url = tmp_path / "uneven.zarr"
    xr.Dataset({"u": ("sample", np.arange(8.0))}).to_zarr(url, zarr_format=3, consolidated=is_consolidated)
    grid = {"name": "rectilinear", "configuration": {"kind": "inline", "chunk_shapes": [[3, 5]]}}
    group, array = (json.loads((url / name).read_text()) for name in ("zarr.json", "u/zarr.json"))
    (url / "u/zarr.json").write_text(json.dumps(array | {"chunk_grid": grid}))
    if is_consolidated:
        group["consolidated_metadata"]["metadata"]["u"]["chunk_grid"] = grid
        (url / "zarr.json").write_text(json.dumps(group))
    for read in (lambda: run(Fetch(url=url), cache=cache), lambda: ShardedDataset(url, batch_size=2)):
        with pytest.raises(DataError, match=r"uneven\.zarr/u has chunks of differing sizes"):
            read()


@pytest.mark.parametrize(
    ("version", "fields", "unwritten"), [(2, {}, np.nan), (3, {}, -999), (3, {"fill_value": -999}, np.nan)]
)
def test_an_arrays_fill_is_missing_in_version_2_and_data_in_version_3(tmp_path, cache, version, fields, unwritten):
    dims = ["sample", "x"]
    naming = {"dimension_names": dims} if version == 3 else {"attributes": {"_ARRAY_DIMENSIONS": dims}}
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=version)
    group.create_array("u", shape=(2, 2), chunks=(2, 1), dtype="f4", fill_value=-999, **naming)[:, 0] = 1
    stored = run(Fetch(url=tmp_path / "a.zarr", **fields), cache=cache).open()
    np.testing.assert_array_equal(stored.u, [[1, unwritten]] * 2)
