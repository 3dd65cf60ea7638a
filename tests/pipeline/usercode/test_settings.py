"""What a user's stage reads beside its fields, and libraries that lie among the user's files."""

import os
import sys
import warnings

import pytest
import xarray as xr
from helpers import cli, weather, write

from pipeline import Catalog, Transform, plan, run
from pipeline.usercode import imported

STAGE = """
    import json, os
    from pathlib import Path
    from pipeline import Transform
    {top}

    class Shift(Transform):
        path: str = ""

        def apply(self, data):
            return data + float({amount})
"""
CASES = {
    "a file at import": ('BY = (Path(__file__).parent / "conf" / "by.txt").read_text()', "BY", ""),
    "a file as it runs": ("", 'json.load(open("conf/by.txt"))', ""),
    "a file in a helper": ("import reading", "reading.amount()", ""),
    "a field of text": ("", "Path(self.path).read_text()", "conf/by.txt"),
    "a folder in a field": ("", "next(Path(self.path).iterdir()).read_text()", "conf"),
    "a name put together": ("", 'Path(f"conf/{self.path}.txt").read_text()', "by"),
    "a variable at import": ('BY = os.environ["SHIFT_BY"]', "BY", ""),
    "a variable as it runs": ("", 'os.getenv("SHIFT_BY", 0)', ""),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    def make(top, amount, path=""):
        weather(8).to_netcdf(tmp_path / "air.nc")
        write(tmp_path / "shift.py", STAGE.format(top=top, amount=amount))
        write(tmp_path / "reading.py", 'def amount():\n    return open("conf/by.txt").read()')
        stages = f'{{raw: {{use: fetch, url: air.nc}}, shifted: {{use: "shift.py:Shift", input: raw, path: "{path}"}}}}'
        return write(tmp_path / "c.yaml", f"stages: {stages}")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHIFT_BY", "1")
    write(tmp_path / "conf/by.txt", "1")
    return make


@pytest.mark.parametrize("case", CASES)
def test_a_changed_setting_is_warned_of_until_the_stage_is_forced(project, tmp_path, monkeypatch, case):
    catalog = project(*CASES[case])
    assert "warning" not in cli("run", catalog).err + cli("run", catalog).err
    if "variable" in case:
        monkeypatch.setenv("SHIFT_BY", "2")
    else:
        write(tmp_path / "conf/by.txt", "2")
    for command in ("plan", "run", "run"):
        warning = cli(command, catalog).err
        assert "may be stale" in warning and "--force 'shifted'" in warning
        assert ("${env:SHIFT_BY}" if "variable" in case else "`Path`") in warning
    forced = cli("run", catalog, "--force", "shifted", "--json")
    xr.testing.assert_equal(xr.open_zarr(forced.stages["shifted"]["url"]), weather(8) + 2)
    assert "warning" not in cli("run", catalog).err


def test_a_variable_that_was_unset_counts_also_for_a_function_without_a_file_of_its_own(cache, monkeypatch):
    def shift(data):
        return data + float(os.environ.get("SHIFT_BY", 0))

    stage = Transform.from_function(shift, input=weather(8))
    run(stage, cache=cache)
    monkeypatch.setenv("SHIFT_BY", "1")
    with pytest.warns(UserWarning, match="the environment variable SHIFT_BY"):
        plan(stage, cache=cache)


def test_logs_secrets_and_ranks_are_no_settings(project, tmp_path, monkeypatch):
    amount = 'open("calls.txt", "a").write("x") + 0 * len(os.getenv("MY_TOKEN", "") + os.getenv("LOCAL_RANK", ""))'
    catalog = project("", amount)
    write(tmp_path / "calls.txt", "earlier")
    assert cli("run", catalog).status == 0
    monkeypatch.setenv("MY_TOKEN", "rotated")
    monkeypatch.setenv("LOCAL_RANK", "0")
    with warnings.catch_warnings(action="error"):
        assert plan(Catalog.load(catalog)["shifted"])["shifted"].status == "cached"


@pytest.mark.parametrize(
    "writing",
    [
        'print(os.urandom(9), file=open("last.txt", "w"))',
        '(Path.cwd() / "last.txt").write_bytes(os.urandom(9))',
        'data.air[0].to_pandas().to_csv("last.txt")',
    ],
)
def test_a_file_that_a_stage_overwrites_is_no_setting(project, tmp_path, writing):
    catalog = project("", f"({writing}, 1)[1]")
    write(tmp_path / "last.txt", "left by an earlier version of the stage")
    assert cli("run", catalog).status == 0
    assert "warning" not in cli("run", catalog).err


def test_settings_in_a_python_file_that_a_field_names_count(project, tmp_path):
    catalog = project("import runpy", 'runpy.run_path(self.path)["BY"]', "conf/by.py")
    write(tmp_path / "conf/by.py", "BY = 1")
    assert cli("run", catalog).status == 0
    write(tmp_path / "conf/by.py", "BY = 2")
    assert "conf/by.py, which changed" in cli("run", catalog).err


def test_a_setting_that_is_mended_after_a_failure_is_not_warned_of(project, tmp_path):
    catalog = project(*CASES["a file as it runs"])
    write(tmp_path / "conf/by.txt", "oops")
    assert cli("run", catalog).status == 1
    write(tmp_path / "conf/by.txt", "1")
    assert "warning" not in cli("run", catalog).err + cli("run", catalog).err


@pytest.mark.parametrize("place", ["vendor", "."])
def test_a_library_in_any_folder_is_installed(project, tmp_path, monkeypatch, place):
    name, target = f"tools_in_{len(place)}", tmp_path / place
    library = write(target / name / "__init__.py", "from pipeline import Transform\nONE = 1\n")
    library.write_text(library.read_text() + "class Same(Transform):\n    def apply(self, data): return data\n")
    write(target / f"{name}-1.2.dist-info/METADATA", f"Name: {name}\nVersion: 1.2\n")
    write(target / f"{name}-1.2.dist-info/RECORD", f"{name}/__init__.py,,\n")
    if place != ".":
        monkeypatch.syspath_prepend(target)
    parsed, parse = [], imported.parse
    monkeypatch.setattr(imported, "parse", lambda source: parsed.append(source) or parse(source))
    catalog = project(f"import {name}", f"{name}.ONE")
    other = write(
        tmp_path / "d.yaml", f'stages: {{raw: {{use: fetch, url: air.nc}}, same: {{use: "{name}:Same", input: raw}}}}'
    )
    shifted, same = run(Catalog.load(catalog)["shifted"]), run(Catalog.load(other)["same"])
    sys.modules.pop(name, None)
    xr.testing.assert_equal(shifted.open(), weather(8) + 1)
    assert parsed and library.read_bytes() not in parsed
    assert f'"{name}":"1.2"' in (tmp_path / f".pipeline/recipes/{same.key}.json").read_text()
