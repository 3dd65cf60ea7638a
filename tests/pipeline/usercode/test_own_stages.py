"""Users' stages: the forms that they take, the checks on them, and the identity of their code."""

import importlib
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from helpers import cli, command, weather, write, write_files

from pipeline import ConfigError, DataError, DataStage, Index, Transform, Url, plan, run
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


def catalog_of(folder, entry):
    write_files(folder, 1)
    return write(folder / "c.yaml", f"stages: {{raw: {{use: fetch, url: air_0.nc}}, mine: {{input: raw, {entry}}}}}")


def values_of(catalog, *arguments):
    stage = cli("run", catalog, "--json", *arguments).stages["mine"]
    return stage["status"], float((xr.open_zarr(stage["url"]).air - weather(8).air).mean().round(2))


def shift(data, by: float = 1.0):
    return data + by


def test_a_plain_function_is_a_stage(tmp_path):
    write(tmp_path / "mine.py", "def shift(data, by: float = 1.0):\n    return data + by")
    catalog = catalog_of(tmp_path, "use: 'mine.py:shift', by: 2e0")
    assert [values_of(catalog), values_of(catalog)] == [("ran", 2), ("cached", 2)]
    write(tmp_path / "mine.py", "def shift(data, by: float = 1.0):\n    return data - by")
    assert values_of(catalog) == ("ran", -2)
    assert "has no field 'bye'" in cli("run", catalog, "--set", "stages.mine.bye=1").err
    result = run(Transform.from_function(shift, input=weather(4), by=3), cache=tmp_path / "cache")
    xr.testing.assert_equal(result.open(), weather(4) + 3)


@pytest.mark.filterwarnings("error")
def test_a_function_takes_a_halo_without_a_warning():
    assert Transform.from_function(lambda data: data, input=weather(4), halo=2).halo == 2


def test_a_fit_that_cannot_be_merged_is_refused_on_small_data_too(cache):
    class Center(Transform):
        def fit(self, data):
            return float(data.air.mean())

        def apply(self, data):
            return data - self.state

    with pytest.raises(ConfigError, match="no `merge_fits`"):
        run(Center(input=weather(4)), cache=cache)


@pytest.mark.parametrize("use", ["stages/normalize.py:shift", "stages.normalize:shift"])
def test_a_users_stages_folder_does_not_clash(tmp_path, use):
    write(tmp_path / "stages/__init__.py", "ONE = 1")
    write(tmp_path / "stages/split.py", "TEN = 10")
    source = """
        from stages import ONE, Normalize
        import stages.split

        def shift(data):
            from stages.split import TEN
            return data + ONE + TEN + stages.split.TEN + len(Normalize.__name__)
    """
    write(tmp_path / "stages/normalize.py", source)
    catalog = catalog_of(tmp_path, f"use: '{use}'")
    assert values_of(catalog) == ("ran", 30)
    write(tmp_path / "stages/split.py", "TEN = 20")
    assert values_of(catalog) == ("ran", 50)
    if ".py" not in use:  # even with their folder first on the path
        assert command("run", catalog, "--json", env={"PYTHONPATH": str(tmp_path)}).statuses["mine"] == "cached"


def test_an_installed_package_adds_a_stage_by_entry_point(tmp_path):
    site = tmp_path / "site-packages"
    source = "from pipeline import Transform\nclass Warm(Transform):\n    def apply(self, data): return data + 4"
    write(site / "warming.py", source)
    write(site / "warming-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: warming\nVersion: 1.0")
    write(site / "warming-1.0.dist-info/top_level.txt", "warming")
    write(site / "warming-1.0.dist-info/entry_points.txt", "[chunkline.stages]\nwarm = warming:Warm")
    reply = command("run", catalog_of(tmp_path, "use: warm"), "--json", env={"PYTHONPATH": str(site)})
    xr.testing.assert_equal(xr.open_zarr(reply.stages["mine"]["url"]), weather(8) + 4)
    recipe = json.loads((tmp_path / f".pipeline/recipes/{reply.stages['mine']['key']}.json").read_text())
    assert recipe["code"] == {"warming": "1.0"}


def test_editing_a_users_model_changes_the_plan(tmp_path):
    source = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        return x[:, -1]"
    catalog, keys = catalog_of(tmp_path, "use: train, task: forecast, model: 'net.py:Net', steps: 1"), []
    for text in (source, source + "  # the last step", source + " * 2"):
        write(tmp_path / "net.py", text)
        keys.append(cli("plan", catalog, "--json").stages["mine"]["key"])
    assert keys[0] == keys[1] != keys[2]


def test_a_file_that_exits_when_imported(tmp_path):
    write(tmp_path / "mine.py", "raise SystemExit(0)")
    reply = cli("run", catalog_of(tmp_path, "use: 'mine.py:f'"), "--json")
    assert (reply.status, "mine.py exits when it is imported" in json.loads(reply.out)["error"]) == (2, True)


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """A folder on the path, as a notebook's is."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    for name in ("lender", "borrower"):
        sys.modules.pop(name, None)


def in_notebook(cell, **scope):
    scope |= {"__name__": "__main__", "Transform": Transform}
    exec(cell, scope)
    return scope


@pytest.mark.parametrize("edit", ["K = 2\ndef f(d): return d * K * 150", "K = 300\ndef f(d): return d * K"])
def test_old_code_never_gets_the_key_of_the_edited_file(modules, cache, edit):
    write(modules / "lender.py", "K = 2\ndef f(d): return d * K")
    lender = importlib.import_module("lender")
    stage = in_notebook("class T(Transform):\n def apply(self, d): return lender.f(d)", lender=lender)["T"]
    write(modules / "lender.py", edit)
    with pytest.raises(ConfigError, match=r"lender\.py has changed since it was imported"):
        run(stage(input=weather(4)), cache=cache)
    importlib.reload(lender)
    xr.testing.assert_allclose(run(stage(input=weather(4)), cache=cache).open(), weather(4) * 300)


@pytest.mark.parametrize(("line", "call"), [("import lender", "lender.f"), ("from lender import f", "f")])
def test_a_reload_is_followed(modules, cache, line, call):
    write(modules / "lender.py", "def f(d): return d * 2")
    write(
        modules / "borrower.py",
        f"import pipeline\n{line}\nclass T(pipeline.Transform):\n def apply(s, d): return {call}(d)",
    )
    borrower = importlib.import_module("borrower")
    run(borrower.T(input=weather(4)), cache=cache)
    write(modules / "lender.py", "def f(d): return d * 300")
    assert run(borrower.T(input=weather(4)), cache=cache).status == "cached"  # the loaded code is unchanged
    importlib.reload(sys.modules["lender"])
    if call == "f":
        with pytest.raises(ConfigError, match=r"reload\(borrower\)"):
            run(borrower.T(input=weather(4)), cache=cache)
        importlib.reload(borrower)
    xr.testing.assert_equal(run(borrower.T(input=weather(4)), cache=cache).open(), weather(4) * 300)


def test_a_module_that_a_notebook_imports_inside_a_function_is_in_the_key(modules, cache):
    stage = in_notebook("class T(Transform):\n def apply(self, d):\n  from lender import K\n  return d * K")["T"]
    keys = set()
    for factor in (2, 3):
        write(modules / "lender.py", f"K = {factor}")
        keys.add(plan(stage(input=weather(4)), cache=cache)["t"].key)
    assert len(keys) == 2


def test_a_bound_method_in_a_field_is_keyed_by_its_code(cache):
    class Call(Transform):
        call: Callable

        def apply(self, data):
            return self.call(data)

    methods = [in_notebook(f"class K:\n def go(self, d): return d * {k}")["K"]().go for k in (2, 2, 3)]
    assert [run(Call(input=weather(4), call=go), cache=cache).status for go in methods] == ["ran", "cached", "ran"]


class Reads(Transform):
    folder: Path | None = None
    urls: tuple[Url, ...] = ()

    def apply(self, data):
        return data


def test_files_that_fields_name_are_in_the_key(tmp_path, cache, bucket):
    remote = bucket.upload(write(tmp_path / "mask.zarr" / "0", "a"))
    stage = Reads(input=weather(4), folder=tmp_path / "mask.zarr", urls=[remote])
    assert [run(stage, cache=cache, storage=bucket.storage).status for _ in range(2)] == ["ran", "cached"]
    write(tmp_path / "mask.zarr" / "0", "bb")
    assert run(stage, cache=cache, storage=bucket.storage).reason == "mask.zarr changed"
    bucket.fs.pipe(remote, b"c")
    assert run(stage, cache=cache, storage=bucket.storage).reason == "0 changed"


def test_a_halo_crosses_neither_a_split_nor_a_gap(cache):
    values = [0.0, 0, 0, 9, 9, 9, 3, 3, 3]
    data = xr.Dataset({"v": ("time", values)}, {"time": weather(30).time.values[[0, 1, 2, 3, 4, 5, 20, 21, 22]]})
    parts = Split(input=data, fractions={"train": 1 / 3, "test": 2 / 3})
    assert run(SmoothWithHalo(input=parts), cache=cache).open().v.values.tolist() == values


def test_a_stage_that_shrinks_its_rows_reads_them_a_few_at_a_time(cache, monkeypatch):
    class Mean(Transform):
        def apply(self, data):
            assert data.sizes["time"] <= 10
            return data.mean(["lat", "lon"])

    monkeypatch.setattr("pipeline.execution.readers.PARTITION_BYTES", 5 * weather(1).air.nbytes)
    result = run(Mean(input=weather(37)), cache=cache)
    xr.testing.assert_allclose(result.open(), weather(37).mean(["lat", "lon"]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Split(input=weather(4), fractions={"train": 0.5}), "add up to 0.5"),
        (lambda: Celsius(input=weather(4), ofset=1), "did you mean 'offset'"),
        (lambda: Celsius(input=weather(4).air), "to_dataset"),
        (lambda: Celsius(), "needs the field 'input'"),
        (lambda: Celsius(weather(4)), r"write Celsius\(input="),
        (lambda: Celsius(input="air.nc"), r"Fetch\(url="),
        (lambda: Celsius(input={"use": shift, "input": weather(4)}), r"Transform.from_function\(shift"),
        (lambda: setattr(Celsius(input=weather(4)), "k", 2), "declare it in the class"),
    ],
)
def test_mistakes_in_a_constructor(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_a_catalog_that_names_a_scripts_class_says_to_move_it(tmp_path):
    reply = cli("plan", write(tmp_path / "catalog.yaml", "stages:\n  own: {use: '__main__:Anomaly'}\n"))
    assert reply.status == 2 and "move it to a file of its own" in reply.err
