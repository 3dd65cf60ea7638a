"""Chains of stages that are longer than Python's stack, which is made short here so that they can be too."""

import inspect
import pickle
import sys

import numpy as np
import pytest
import xarray as xr
from helpers import cli

from pipeline import Catalog, Job, Outcome, PipelineError, Stage, plan, run
from pipeline.cache.cache import Cache
from pipeline.execution import history, storing
from pipeline.execution.past import past_results
from pipeline.storage.access import Storage
from stages import Derive

LENGTH = 150
DATA = xr.Dataset({"x": ("sample", np.arange(4, dtype=np.float32))})


@pytest.fixture
def short_stack(monkeypatch, tmp_path):
    limit = sys.getrecursionlimit()
    run(chain(1), cache=tmp_path / "first")  # importing takes a deep stack
    monkeypatch.setattr(storing, "MOST_FUSED", 8)
    sys.setrecursionlimit(len(inspect.stack(0)) + LENGTH)
    yield
    sys.setrecursionlimit(limit)


def chain(length, **fields):
    stage = DATA
    for _ in range(length):
        stage = Derive(input=stage, variables={"x": "x + 1"}, **fields)
    return stage


class Count(Job):
    input: Stage

    def run(self, context, emit):
        return Outcome({"done": 1})


@pytest.mark.slow
def test_a_long_chain_runs_and_is_stored_now_and_then(cache, short_stack):
    result = run(chain(LENGTH), cache=cache, force=chain(1))
    assert result.open().x.values.tolist() == [LENGTH + row for row in range(4)]
    ran = [own for own in result.stages.values() if own.status == "ran"]
    assert len(ran) == LENGTH // 9 + 1 and "in a row are fused" in ran[0].details["stored_because"]
    assert {own.status for own in plan(chain(LENGTH), cache=cache).values()} == {"cached", "fused"}


def test_each_fingerprint_of_a_chain_is_made_once(cache, monkeypatch):
    calls = []
    monkeypatch.setattr(Derive, "identify_rows", lambda *arguments: calls.append(1))
    plan(chain(40), cache=cache)
    assert 40 <= len(calls) <= 2 * 40  # of all rows, and of the first two


def test_a_long_chain_of_jobs_is_planned(cache, short_stack):
    stage = chain(1)
    for _ in range(LENGTH):
        stage = Count(input=stage)
    assert [own.status for own in plan(stage, cache=cache).values()].count("run") == LENGTH + 1


def test_a_long_chain_is_compared_shown_and_sent_to_workers():
    stage = chain(1000)
    assert stage == chain(1000) and stage != chain(999) and len(repr(stage)) < 200
    assert len(list(pickle.loads(pickle.dumps(stage)).upstream())) == 1000


@pytest.mark.slow
def test_a_catalog_may_be_written_from_its_end_and_fail_at_its_start(tmp_path, short_stack):
    DATA.to_netcdf(tmp_path / "x.nc")
    lines = [f"  s{n}: {{use: derive, input: s{n - 1}, variables: {{x: x + 1}}}}" for n in range(LENGTH, 0, -1)]
    (tmp_path / "c.yaml").write_text("\n".join(["stages:", *lines, "  s0: {use: fetch, url: x.nc}"]))
    catalog = Catalog.load(tmp_path / "c.yaml")
    assert list(catalog) == [f"s{n}" for n in range(LENGTH + 1)]

    def remove_source(event):
        (tmp_path / "x.nc").unlink(missing_ok=True)

    with pytest.raises(PipelineError, match="has gone"):
        run(catalog[f"s{LENGTH}"], listeners=[remove_source])
    drawn = cli("graph", tmp_path / "c.yaml").out.splitlines()
    assert len(drawn) == LENGTH + 1 and max(map(len, drawn)) < 100


def test_manifests_do_not_grow_along_a_chain_and_still_tell_all_of_it(cache, monkeypatch):
    monkeypatch.setattr(history, "_RECORDED_DEPTH", 3)
    names = list(run(chain(8, cache=True), cache=cache).stages)
    last = next(past for past in past_results(Cache(str(cache), Storage()), "", names) if past.name == names[-1])
    assert len(last.manifest["lineage"]) == 4
    assert [link["name"] for link in last.lineage] == names
