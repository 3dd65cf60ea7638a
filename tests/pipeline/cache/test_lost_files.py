"""A file that a result has lost is an error that names it, however it is read. A job that has lost one runs again."""

import shutil
from pathlib import Path

import pytest
import xarray as xr
from helpers import weather
from learners import Persist, assert_weights, frozen, weights

from pipeline import DataError, ShardedDataset, Storage, load_model, plan, run
from stages import Climatology, Evaluate, Fetch, Predict, Split


def parts():
    return Split(input=weather(40), fractions={"train": 0.5, "test": 0.5})


RESULTS = {
    "a store": (parts, "air/c/0/0/0"),
    "a store's labels": (parts, "time/c/0"),
    "predictions": (lambda: Predict(input=frozen(parts())), "air/c/1/0/0/0"),
    "scores": (lambda: Evaluate(input=frozen(parts())), "scores.zarr/air_rmse/c/0/0"),
    "a climatology": (lambda: Climatology(input=parts()), "climatology.zarr/air/c/0/0/0"),
}


@pytest.mark.parametrize("place", ["disk", "s3"])
@pytest.mark.parametrize("kind", RESULTS)
def test_opening_a_result_names_the_lost_chunk(cache, request, kind, place):
    bucket = request.getfixturevalue("bucket") if place == "s3" else None
    where = {"cache": f"{bucket.url}/cache", "storage": bucket.storage} if bucket else {"cache": cache}
    make, name = RESULTS[kind]
    result = run(make(), **where)
    before = result.open().load()
    Storage(where.get("storage")).delete(f"{result.url}/{name}")
    with pytest.raises(DataError, match=f"(?s){name} is damaged: it is missing.*pipeline verify"):
        result.open().load()
    if kind.startswith("a store"):
        with pytest.raises(DataError, match=f"(?s){name} is damaged: it is missing.*--repair"):
            run(make(), **where)
        return
    again = run(make(), **where)
    assert (again.status, again.reason) == ("ran", f"its {name} is missing")
    xr.testing.assert_identical(again.open().load(), before)
    assert run(make(), **where).status == "cached"


def test_a_copy_of_predictions_knows_that_it_has_lost_a_chunk(cache, tmp_path):
    copy = Path(shutil.copytree(run(Predict(input=frozen(parts())), cache=cache).url, tmp_path / "ahead.zarr"))
    (copy / "air/c/1/0/0/0").unlink()
    with pytest.raises(DataError, match="air/c/1/0/0/0 is damaged: it is missing"):
        list(ShardedDataset(copy, variables=["air"]))
    with pytest.raises(DataError, match="air/c/1/0/0/0 is damaged: it is missing"):
        run(Fetch(url=copy, variables=["air"], along="init_time"), cache=cache)


@pytest.mark.parametrize("name", ["model.safetensors", "model.json", "parts.json", "chain.json"])
def test_a_model_that_has_lost_a_file_is_not_cached(cache, name):
    model = frozen(parts())
    first = run(model, cache=cache)
    trained = weights(first)
    Path(first.url, name).unlink()
    with pytest.raises(DataError, match=f"(?s){name} is missing.*run its catalog again"):
        load_model(first.url, classes=[Persist])
    assert plan(model, cache=cache)["train"].reason == f"its {name} is missing"
    again = run(model, cache=cache)
    assert again.status == "ran"
    assert_weights(weights(again), trained)


def test_a_file_that_was_cut_short_counts_as_lost(cache):
    model = frozen(parts())
    Path(run(model, cache=cache).url, "model.safetensors").write_bytes(b"cut")
    assert run(model, cache=cache).reason.startswith("its model.safetensors is short: 3 bytes")
