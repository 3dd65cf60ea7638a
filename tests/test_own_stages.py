"""Users' stages: the forms that they take, the checks on them, and the identity of their code."""

import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from helpers import cli, weather, write, write_files

from pipeline import DataError, DataStage, Index, Transform, run
from stages import Fetch, Split


@pytest.fixture
def source(tmp_path):
    return Fetch(url=write_files(tmp_path, 3), partition_rows=5)


class Celsius(Transform):
    offset: float = 273.15

    def apply(self, data):
        data["air"] -= self.offset  # in place, as users do
        return data


class Demean(Transform):
    def apply(self, data):
        return data - data.mean()


class Smooth(Transform):
    def apply(self, data):
        return data.rolling(time=3, center=True, min_periods=1).mean()


class SmoothWithHalo(Smooth):
    halo = 1


class SmoothWithField(Smooth):
    halo: int = 1


class OverMaximum(Transform):
    def fit(self, data):
        return data.air.max("time")

    def merge_fits(self, a, b):
        return np.maximum(a, b)

    def apply(self, data):
        return data.assign(air=data.air / self.state)


class Squares(DataStage):
    count: int

    def output_index(self, context):
        return Index("sample", self.count, partition_rows=4)

    def compute(self, rows, inputs, context):
        return xr.Dataset({"n": ("sample", np.array(rows) ** 2)})


class PairSums(DataStage):
    """Halves the rows of two inputs."""

    inputs_: tuple[DataStage, DataStage]

    def output_index(self, context):
        return Index("sample", context.indexes["inputs_.0"].size // 2, partition_rows=2)

    def rows_needed(self, rows, context):
        return {f"inputs_.{i}": range(2 * rows.start + i, 2 * rows.stop, 2) for i in (0, 1)}

    def compute(self, rows, inputs, context):
        return inputs["inputs_.0"] + inputs["inputs_.1"]


def test_transform(source, cache):
    xr.testing.assert_allclose(run(Celsius(input=source), cache=cache).open(), weather(24) - np.float32(273.15))


@pytest.mark.parametrize("stage", [Demean, Smooth])
def test_dependence_on_the_partition_is_refused(source, cache, stage):
    with pytest.raises(DataError, match="would depend on the partition size"):
        run(stage(input=source), cache=cache)


@pytest.mark.parametrize("stage", [SmoothWithHalo, SmoothWithField])
def test_halo(source, cache, stage):
    expected = weather(24).rolling(time=3, center=True, min_periods=1).mean()
    xr.testing.assert_allclose(run(stage(input=source), cache=cache).open(), expected)


def test_fit_sees_only_the_training_split(source, cache):
    result = run(OverMaximum(input=Split(input=source, fractions={"train": 0.5, "test": 0.5})), cache=cache)
    np.testing.assert_allclose(result.open().air, weather(24).air / weather(12).air.max("time"))


def test_general_form_with_no_input_and_with_two(cache):
    result = run(PairSums(inputs_=(Squares(count=10), Squares(count=11))), cache=cache)
    assert result.open().n.values.tolist() == [0 + 1, 4 + 9, 16 + 25, 36 + 49, 64 + 81]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.air, "returned DataArray"),
        (lambda data: data.isel(time=slice(1)), "turned 2 rows of 'time' into 1"),
        (lambda data: data.assign_coords(time=data.time + np.timedelta64(1, "h")), "changed the coordinate 'time'"),
        (lambda data: data.astype("float64") if data.time.dt.day[0] > 2 else data, "rows of float64"),
    ],
)
def test_transform_that_breaks_its_form(source, cache, change, message):
    class Broken(Transform):
        def apply(self, data):
            return change(data)

    with pytest.raises(DataError, match=message):
        run(Broken(input=source), cache=cache)


STAGE = """
    from pipeline import Transform
    from constants import SCALE

    class Scale(Transform):
        def apply(self, data):
            return data * SCALE + 1

    def unrelated():
        return 1
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("mine.py", "+ 1", "+ 2", "code changed: mine.py"),
        ("constants.py", "2", "3", "code changed: constants.py"),
        ("mine.py", "return data * SCALE + 1", '"""Doc."""\n        return (data*SCALE  # why\n  + 1)', None),
        ("mine.py", "return 1", "return 2", None),
    ],
)
def test_only_edits_that_matter_rerun_a_stage(tmp_path, file, old, new, reason):
    write_files(tmp_path, 1)
    write(tmp_path / "mine.py", STAGE)
    write(tmp_path / "constants.py", "SCALE = 2")
    catalog = write(
        tmp_path / "c.yaml", "stages: {raw: {use: fetch, url: air_0.nc}, big: {use: 'mine.py:Scale', input: raw}}"
    )
    first = cli("run", catalog, "--json").stages["big"]
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    second = cli("run", catalog, "--json").stages["big"]
    assert (second["status"], second.get("reason")) == ("ran" if reason else "cached", reason)
    assert xr.open_zarr(first["url"]).equals(xr.open_zarr(second["url"])) == (reason is None)


def test_a_class_has_one_key_from_yaml_and_from_an_import(tmp_path):
    write_files(tmp_path, 1)
    write(tmp_path / "mine.py", STAGE)
    write(tmp_path / "constants.py", "SCALE = 2")
    catalog = write(
        tmp_path / "c.yaml", "stages: {raw: {use: fetch, url: air_0.nc}, big: {use: 'mine.py:Scale', input: raw}}"
    )
    assert cli("run", catalog).status == 0
    script = "import mine, pipeline, stages; print(pipeline.run(mine.Scale(input=stages.Fetch(url='air_0.nc'))).status)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "cached\n"


def test_values_that_a_notebook_class_refers_to_are_in_its_key(cache):
    def define(factor):
        scope = {"__name__": "__main__", "Transform": Transform, "FACTOR": factor}
        exec("class Scale(Transform):\n    def apply(self, data):\n        return data * FACTOR", scope)
        return scope["Scale"](input=weather(4))

    assert [run(define(factor), cache=cache).status for factor in (2, 2, 3)] == ["ran", "cached", "ran"]
