"""The commands that explain: plan, init, ls, show, path, graph, stages and schema."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import xarray as xr
import yaml
from helpers import ROOT, cli, weather, write, write_files

import pipeline
from pipeline.cli import tables

CATALOG = """
    stages:
      raw: {use: fetch, url: air_*.nc, partition_rows: 8}
      parts: {use: split, input: raw, fractions: {train: 0.5, test: 0.5}}
      scaled: {use: normalize, input: parts}
      tokens: {use: tokenize, input: scaled, size: {lon: 3}}
"""
ROW_BYTES = 5 * 6 * 4


@pytest.fixture
def catalog(tmp_path):
    write_files(tmp_path, 2)
    path = write(tmp_path / "c.yaml", CATALOG)
    assert cli("run", path).status == 0
    return path


def test_plan_says_why_and_how_much_and_recommends_ranges(catalog):
    write_files(catalog.parent, 1, first=2)
    stages = cli("plan", catalog, "--json").stages
    assert stages["raw"]["estimated_bytes"] == {"compute": 8 * ROW_BYTES, "copy": 16 * ROW_BYTES}
    assert stages["raw"]["sources"] == {"new": [str(catalog.parent / "air_2.nc")]}
    assert "fitted on changed" in stages["scaled"]["reason"]
    assert stages["tokens"]["partitions"] == {"computed": 3, "reused": 0}
    assert "ranges" in stages["parts"]["advice"]
    assert "ranges" in cli("plan", catalog).out
    assert cli("run", catalog).status == 0
    changed = cli("plan", catalog, "--json", "--set", "stages.tokens.size.lon=2").stages
    assert changed["tokens"]["reason"] == "size: {lon: 3} -> {lon: 2}"
    assert "advice" not in changed["parts"]
    assert cli("plan", catalog, "--scheduler", "nonsense").status == 2


def test_a_cached_run_imports_neither_torch_nor_distributed(catalog):
    script = (
        "import sys; from pipeline.cli.main import main; main(['--help'], standalone_mode=False);"
        "assert not {'numpy', 'pydantic'} & set(sys.modules);"
        f"main(['run', {str(catalog)!r}], standalone_mode=False);"
        "assert not {'torch', 'distributed'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_each_command_has_a_file_of_its_name_and_its_help_imports_nothing_heavy():
    script = """
import sys
from pipeline.cli.main import main
for name, command in main.commands.items():
    assert command.callback.__module__.rstrip("_") == f"pipeline.cli.{name}"
    main([name, "--help"], standalone_mode=False)
assert not {"numpy", "pydantic", "rich", "yaml"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_init_writes_a_catalog_with_all_that_it_needs(tmp_path):
    assert cli("init", tmp_path / "new").status == 0
    catalog = tmp_path / "new" / "catalog.yaml"
    assert catalog.read_text().partition("vars:")[2] in (ROOT / "catalogs/quickstart.yaml").read_text()
    assert cli("run", catalog, "tokens", "--json").statuses["tokens"] == "ran"
    assert cli("plan", catalog, "--json").statuses["scores"] == "run"
    catalog.write_text("mine")
    assert (cli("init", tmp_path / "new").status, catalog.read_text()) == (2, "mine")
    assert "quickstart" in cli("init", tmp_path, "--example", "quickstar").err
    assert "--set data=..." in cli("init", tmp_path, "--example", "weather").out


@pytest.mark.parametrize("example", sorted(path.stem for path in (ROOT / "catalogs").glob("*.yaml")))
def test_init_starts_from_every_shipped_catalog(tmp_path, example):
    reply = cli("init", tmp_path, "--example", example)
    asked = dict.fromkeys(re.findall(r"--set (\w+)=", reply.out), "s3://elsewhere/data")
    catalog = pipeline.Catalog.load(tmp_path / "catalog.yaml", asked)
    first = [stage for stage in catalog.values() if not stage.inputs()]
    sources = [stage.url for stage in first if isinstance(getattr(stage, "url", None), str)]
    assert catalog.select("scores") and all("://" in url or Path(url).is_relative_to(tmp_path) for url in sources)
    assert all("://" in url or Path(url).exists() for url in sources)


def test_ls_and_path(catalog):
    old = cli("path", catalog, "raw").out.strip()
    xr.testing.assert_equal(xr.open_zarr(old), weather(16))
    write_files(catalog.parent, 1, first=2)
    stale = cli("path", catalog, "raw")
    assert (stale.status, stale.out, "1 new source file" in stale.err) == (1, "", True)
    assert "the same --set" in stale.err
    new = cli("run", catalog, "raw", "--json").stages["raw"]["url"]
    listed = {entry["url"]: entry for entry in json.loads(cli("ls", catalog, "--json").out)["results"]}
    assert [(listed[url]["state"], listed[url]["rows"]) for url in (old, new)] == [("stored", 16), ("current", 24)]
    assert "3 results" in cli("ls", "--cache", catalog.parent / ".pipeline").out


def test_show(catalog):
    raw, values = json.loads(cli("show", catalog, "raw", "--json").out), weather(16).air.values.astype("float64")
    air = raw["variables"]["air"]
    assert (air["shape"], air["units"], air["missing"]) == ([16, 5, 6], "K", 0)
    expected = [values.mean(), values.std(), values.min(), values.max()]
    np.testing.assert_allclose([air[name] for name in ("mean", "std", "min", "max")], expected)
    assert (raw["versions"]["chunkline"], raw["versions"]["xarray"]) == (pipeline.__version__, xr.__version__)
    tokens = json.loads(cli("show", catalog, "tokens", "--json").out)
    assert [link["name"] for link in tokens["lineage"]] == ["raw", "parts", "scaled", "tokens"]
    assert tokens["splits"] == {"train": 8, "test": 8}
    assert "size: {lon: 3}" in cli("show", catalog, "tokens").out


def test_graph_reads_no_data(tmp_path):
    catalog = write(tmp_path / "c.yaml", CATALOG + "      other: {use: normalize, input: raw, fit_on: parts}\n")
    assert cli("graph", catalog).out.splitlines() == [
        "raw (Fetch)",
        "|- parts (Split)",
        "|  `- scaled (Normalize)",
        "|     `- tokens (Tokenize)",
        "`- other (Normalize)  <- also parts",
    ]
    assert cli("graph", catalog, "--format", "dot").out.count(" -> ") == 5
    assert cli("graph", catalog, "--format", "mermaid").out.count(" --> ") == 5


@pytest.mark.slow
def test_stages_lists_components_and_their_fields():
    listed = json.loads(cli("stages", "--json").out)
    assert listed["optimizers"]["adamw"]["fields"]["lr"]["default"] == "0.001"
    assert listed["stages"]["normalize"]["fields"]["fit_on"]["doc"].startswith("Take the fit from")
    assert listed["stages"]["train"]["fields"]["checkpoint.keep"]["default"] == "2"
    assert "fractions" in cli("stages", "split").out
    assert "did you mean 'split'" in cli("stages", "splt").err


def test_the_reference_is_current_and_has_every_component():
    page = cli("stages", "--markdown").out
    assert page == (ROOT / "docs/reference.md").read_text(), "run: pipeline stages --markdown > docs/reference.md"
    sections = {part.partition("\n")[0].lower(): part for part in page.split("\n## ")[1:]}
    for group, names in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"].items():
        assert re.findall(r"^### `(.*)`", sections[group.removeprefix("chunkline.")], re.MULTILINE) == sorted(names)


def test_schema_accepts_the_examples_and_refuses_mistakes():
    schema = json.loads(cli("schema").out)
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    for path in (ROOT / "catalogs").glob("*.yaml"):
        validator.validate(json.loads(json.dumps(yaml.safe_load(path.read_text()), default=str)))
    good = [
        "{use: 'mine.py:Mine', any: 1}",
        "{use: fetch, url: '${x}', variables: air}",
        "{use: fetch, sweep: {url: [a]}}",
    ]
    bad = [
        "{use: fetc}",
        "{use: fetch}",
        "{use: fetch, url: a, variable: b}",
        "{use: fetch, url: a, partition_rows: x}",
    ]
    bad += ["{use: train, input: a, task: forecast, model: {use: token_transformer, widht: 3}}"]
    verdicts = [validator.is_valid({"stages": {"a": yaml.safe_load(entry)}}) for entry in good + bad]
    assert verdicts == [True] * len(good) + [False] * len(bad)


def test_a_run_ends_with_its_scores_by_lead(capsys):
    by_lead = {f"{hours}h": hours / 4 for hours in range(1, 31)}
    row = {"variable": "air", "units": "K", "by": "model", "figures": {"rmse": 2.0}, "by_lead": by_lead}
    tables.print_run({"s": pipeline.Result("s", "ran", "key", "url", details={"scores": [row]})}, 1.0)
    leads, _, figures = (line.split() for line in capsys.readouterr().out.partition("by lead")[2].splitlines()[:3])
    assert (leads[:2], leads[-1], len(leads)) == (["1h", "5h"], "30h", 8)
    assert figures[:5] + figures[-1:] == ["air", "rmse", "model", "0.25", "1.25", "7.5"]


def test_a_jobs_own_meaning_of_scores_is_left_alone(capsys):
    tables.print_run({"s": pipeline.Result("s", "ran", "key", "url", {"best": 3}, details={"scores": [1, 3]})}, 1.0)
    assert "best 3" in capsys.readouterr().out


def test_publish_does_not_give_a_folder_the_name_of_a_file(catalog):
    reply = cli("publish", catalog, "raw", catalog.parent / "out.h5")
    assert (reply.status, "ends in .nc" in reply.err, (catalog.parent / "out.h5").exists()) == (2, True, False)


def test_baselines_that_differ_are_named_with_their_stages(capsys):
    def scored(name, **errors):
        rows = [{"variable": "air", "units": "", "by": by, "figures": {"rmse": rmse}} for by, rmse in errors.items()]
        return pipeline.Result(name, "ran", name, "url", details={"scores": rows})

    tables.print_run({"a": scored("a", mean=4.0, last=2.0), "b": scored("b", mean=18.0, last=2.0)}, 1.0)
    rows = [line.split()[1:] for line in capsys.readouterr().out.splitlines() if line.startswith("air")]
    assert rows == [["a:", "mean", "4"], ["last", "2"], ["b:", "mean", "18"]]


def test_sweep_shares_what_is_upstream_and_ends_with_one_table(catalog):
    jobs = """
      model: {use: train, input: tokens, task: forecast, model: token_transformer, steps: 1, sweep: {seed: [0, 1]}}
      scores: {use: evaluate, input: model, baselines: [persistence]}
    """
    write(catalog, CATALOG.rstrip() + jobs)
    reply = cli("run", catalog)
    rows = [line.split() for line in reply.out.splitlines()]
    assert [row[1] for row in rows if row[:1] in (["raw"], ["tokens"])] == ["cached", "cached"]
    assert [row[2] for row in rows if row[:1] == ["air"]] == ["scores[seed=0]", "scores[seed=1]", "persistence"]
    assert "train/loss" in cli("run", catalog, "model").out.partition("variant")[2]
    assert len(cli("path", catalog, "model").out.splitlines()) == 2
    assert "name one of" in cli("show", catalog, "model").err
