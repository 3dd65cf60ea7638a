"""Anemoi's datasets, against what zarr-python reads of their one array."""

import numpy as np
import pytest
import torch
import zarr
from helpers import anemoi, shared

from pipeline import DataError, ShardedDataset, plan, run
from stages import Fetch


@pytest.mark.parametrize("in_place", [False, True])
def test_a_real_dataset_gives_each_name_as_a_variable(cache, in_place):
    url = shared("data/stores/anemoi_minimal.zarr")
    group, found = zarr.open_group(url, mode="r"), run(Fetch(url=url, in_place=in_place), cache=cache).open()
    assert set(found.data_vars) == set(group.attrs["variables"])
    for name in ("10u", "q_850", "z_925"):
        np.testing.assert_array_equal(found[name], group["data"][:, group.attrs["variables"].index(name), 0])
    assert found["2t"].dims == ("time", "cell")
    np.testing.assert_array_equal(found.time, group["dates"][:])
    np.testing.assert_array_equal(found.longitude, group["longitudes"][:])


def test_no_window_holds_a_missing_date_and_constant_fields_are_static(cache, tmp_path):
    values = anemoi(tmp_path / "a.zarr", missing=[0, 5])
    stage = Fetch(url=tmp_path / "a.zarr", in_place=True)
    found = run(stage, cache=cache).open()
    assert found.lsm.dims == ("cell",)
    np.testing.assert_array_equal(found.lsm, values[1, 1, 0])
    windows = torch.cat([batch["2t"] for batch in ShardedDataset(stage, cache=cache, window=3, batch_size=1)]).numpy()
    expected = [values[start : start + 3, 0, 0] for start in (1, 2, 6, 7, 8, 9)]
    assert sorted(window.tolist() for window in windows) == sorted(window.tolist() for window in expected)


def test_members_keep_their_axis_and_a_field_that_is_wrongly_called_constant_is_refused(cache, tmp_path):
    values = anemoi(tmp_path / "a.zarr", members=2)
    zarr.open_group(tmp_path / "a.zarr").attrs["constant_fields"] = ["tp"]
    with pytest.raises(DataError, match=r"(?s)'tp' constant in time.*constant_fields: false"):
        plan(Fetch(url=tmp_path / "a.zarr"), cache=cache)
    found = run(Fetch(url=tmp_path / "a.zarr", format={"use": "anemoi", "constant_fields": False}), cache=cache).open()
    np.testing.assert_array_equal(found.tp.transpose("time", "ensemble", "cell"), values[:, 2])


@pytest.mark.parametrize(
    "fields",
    [
        {"variables": ["data"]},
        {"format": "zarr", "variables": ["data"]},
        {"select": {"variable": [0, 1, 2]}, "fill_value": "none"},
        {"fill_value": "none"},
        {"fill_value": "none", "coords": {"time": "dates"}, "select": {"ensemble": [0]}},
        {"float64": ["data"], "fill_value": "none"},
    ],
)
def test_the_one_array_can_still_be_read_with_a_warning(cache, tmp_path, fields):
    values = anemoi(tmp_path / "a.zarr")
    with pytest.warns(UserWarning, match="holds 3 variables. `normalize` pools"):
        found = run(Fetch(url=tmp_path / "a.zarr", **fields), cache=cache).open()
    np.testing.assert_array_equal(found["data"], values)
