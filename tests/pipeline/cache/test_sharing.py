"""A cache that others use too: readers beside `gc`, other users, and a disk that ignores case."""

import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from helpers import Reply, cli, weather, write, write_files
from learners import table

from pipeline import ConfigError, ShardedDataset, plan, run
from pipeline.zarr import cases
from stages import Fetch, Rename, Select

GROUP, ANNA, BEN = 61000, 61001, 61002
CATALOG = """
    stages:
      raw: {use: fetch, url: air_*.nc, partition_rows: 8}
      parts: {use: split, input: raw, fractions: {train: 0.5, test: 0.5}}
      scaled: {use: normalize, input: parts}
"""
# Root runs the catalog once, since the users may not be allowed to import from where Python is installed.
AS_USERS = """
    import json, os, sys
    from helpers import cli

    cli("run", sys.argv[1], "--cache", sys.argv[2], "--json")
    for line in sys.stdin:
        user, group, umask, arguments = json.loads(line)
        if not (child := os.fork()):
            os.setgroups([group]), os.setgid(user), os.setuid(user), os.umask(umask)
            print(json.dumps(vars(cli(*arguments))), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
"""


@pytest.fixture
def project():
    """Not below pytest's own folder, which only its owner may enter."""
    if os.geteuid():
        pytest.skip("only root can act as other users")
    with tempfile.TemporaryDirectory() as name:
        write_files(Path(name), 2)
        write(Path(name, "c.yaml"), CATALOG)
        subprocess.run(["chmod", "-R", "a+rX", name], check=True)
        yield Path(name)


@pytest.fixture
def act_as(project, tmp_path):
    command = [sys.executable, write(tmp_path / "users.py", AS_USERS), project / "c.yaml", tmp_path / "first"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as users:

        def act(user, *arguments, umask=0o022):
            print(json.dumps([user, GROUP, umask, list(map(str, arguments))]), file=users.stdin, flush=True)
            return Reply(**json.loads(users.stdout.readline()))

        yield act


@pytest.mark.slow
def test_a_read_only_cache_serves_and_a_groups_cache_works_as_its_error_advises(project, act_as):
    catalog, cache = project / "c.yaml", project / ".pipeline"
    cache.mkdir()
    os.chown(cache, ANNA, GROUP)
    assert act_as(ANNA, "run", catalog, "--json").statuses["scaled"] == "ran"

    (project / "air_0.nc").touch()  # neither this nor another name can be noted in the cache
    renamed = write(project / "d.yaml", CATALOG.replace("scaled", "mine"))
    reply = act_as(BEN, "run", renamed, "--json")
    assert reply.statuses == {"raw": "cached", "parts": "fused", "mine": "cached"}

    write_files(project, 1, first=2)
    refused = act_as(BEN, "run", catalog)
    assert refused.status == 1
    assert all(part in refused.err for part in ("Permission denied", "chmod -R g+rwX", "g+s", "umask 002", "--cache"))

    remedy = f"chgrp -R {GROUP} . && chmod -R g+rwX . && find . -type d -exec chmod g+s {{}} +"
    subprocess.run(remedy, shell=True, check=True, cwd=cache)
    assert act_as(BEN, "run", catalog, "--json", umask=0o002).stages["raw"]["partitions"] == {
        "computed": 1,
        "reused": 2,
    }
    write_files(project, 1, first=3)
    raw = act_as(ANNA, "run", catalog, "--json", umask=0o002).stages["raw"]
    assert raw["partitions"] == {"computed": 1, "reused": 3}
    assert act_as(BEN, "gc", catalog, "--delete", umask=0o002).status == 0
    assert len(list(cache.glob("stores/*"))) == 2
    xr.testing.assert_equal(xr.open_zarr(raw["url"]), weather(32))


@pytest.mark.parametrize("given", ["url", "stage"])
def test_gc_spares_a_store_for_as_long_as_a_dataset_reads_it(tmp_path, cache, given):
    raw = Fetch(url=write_files(tmp_path, 2), partition_rows=8)
    url = run(raw, cache=cache).url
    run(Select(input=raw, where={"lat": [70]}), cache=cache)
    arguments = {"url": url} if given == "url" else {"url": Rename(input=raw, names={"air": "t"}), "cache": cache}
    dataset = ShardedDataset(**arguments, batch_size=16, shuffle=False)
    report = json.loads(cli("gc", "--cache", cache, "--delete", "--json").out)
    assert ([item["url"] for item in report["kept"]], len(report["garbage"])) == ([url], 1)
    [batch] = dataset
    np.testing.assert_array_equal(batch["air" if given == "url" else "t"], weather(16).air)
    del dataset
    gc.collect()
    assert json.loads(cli("gc", "--cache", cache, "--delete", "--json").out)["kept"] == []


@pytest.mark.slow
def test_gc_keeps_a_stages_last_model_until_it_has_a_new_one_or_is_told(tmp_path):
    table().to_netcdf(tmp_path / "table.nc")
    text = """
        stages:
          raw: {use: fetch, url: table.nc}
          model:
            use: train
            input: raw
            task: {use: supervised, inputs: [x], targets: [y]}
            model: learners:Net
            steps: 1
    """
    catalog, edited = write(tmp_path / "c.yaml", text), ("--set", "stages.model.seed=1")
    model = Path(cli("run", catalog, "--json").stages["model"]["url"])
    assert "The last model of 'model' is kept" in cli("gc", catalog, "--delete", *edited).out
    assert cli("gc", shutil.copy(catalog, tmp_path / "renamed.yaml"), "--delete", *edited).status == 0
    assert (model / "model.safetensors").exists()

    def garbage(*options):
        return [item["url"] for item in json.loads(cli("gc", catalog, "--json", *edited, *options).out)["garbage"]]

    assert str(model) in garbage("--last-models")
    assert cli("run", catalog, *edited).status == 0
    assert str(model) in garbage()


@pytest.mark.slow
def test_gc_keeps_the_last_models_of_catalogs_that_it_was_not_given(tmp_path):
    table().to_netcdf(tmp_path / "table.nc")
    model = (
        "{use: train, input: raw, task: {use: supervised, inputs: [x], targets: [y]}, model: learners:Net, steps: 1}"
    )
    mine, theirs = (
        write(tmp_path / name, f"stages: {{raw: {{use: fetch, url: table.nc}}, model: {model}}}")
        for name in ("mine.yaml", "theirs.yaml")
    )

    def trained(catalog, seed):
        return cli("run", catalog, "--json", "--set", f"stages.model.seed={seed}").stages["model"]["url"]

    def doomed(*options):
        garbage = json.loads(cli("gc", mine, "--json", *options).out)["garbage"]
        return {item["url"] for item in garbage if "/jobs/" in item["url"]}

    outdated, borrowed = trained(theirs, 1), trained(mine, 2)
    assert trained(theirs, 2) == borrowed
    trained(mine, 0)
    tried = trained(mine, 3)
    assert doomed() == {outdated, tried}
    assert doomed("--last-models") == {outdated, tried, borrowed}


def test_names_that_differ_in_case_are_refused_only_where_the_disk_ignores_it(tmp_path, cache, monkeypatch):
    data = weather(8).rename(air="q").assign(Q=lambda d: d.q + 1)
    data.to_netcdf(tmp_path / "a.nc")
    stage = Fetch(url=tmp_path / "a.nc")
    with monkeypatch.context() as patch:
        exists = os.path.exists
        patch.setattr(os.path, "exists", lambda p: exists(p) or exists(Path(p).with_name(Path(p).name.lower())))
        with pytest.raises(ConfigError, match="'q' and 'Q' differ only in case"):
            plan(stage, cache=cache)
        renamed = Rename(input=Fetch(url=tmp_path / "a.nc", cache=False), names={"Q": "heat"})
        xr.testing.assert_equal(run(renamed, cache=cache).open(), data.rename(Q="heat"))
    if not cases.ignores_case(str(tmp_path)):
        xr.testing.assert_equal(run(stage, cache=cache).open(), data)
