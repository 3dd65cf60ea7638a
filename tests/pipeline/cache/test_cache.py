"""Nothing is computed twice, and nothing stale is served. These count partitions; none of them times."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from helpers import cli, trajectories, weather, write, write_files

from pipeline import ConfigError, DataError, DataStage, StageError, Transform, events, plan, run
from stages import Evaluate, Fetch, Normalize, Split, Tokenize, Train

RANGES = {"train": {"end": "2020-01-04"}, "test": {"start": "2020-01-05"}}  # 16 rows train
ORDERS = (["train", "test"], ["test", "train"])


def tokens(url, fused=True, **split):
    stored = None if fused else True
    parts = Split(input=Fetch(url=url, partition_rows=8), cache=stored, **(split or {"ranges": RANGES}))
    return Tokenize(input=Normalize(input=parts, cache=stored), size={"lon": 3})


def counts(result):
    return {name: tuple(stage.partitions.values()) for name, stage in result.stages.items() if stage.partitions}


def test_append_computes_only_the_new_partition_and_keeps_the_model(tmp_path, cache):
    url = write_files(tmp_path, 3)
    scores = Evaluate(input=Train(input=tokens(url), task="forecast", model="token_transformer", steps=2))
    first = run(scores, cache=cache)
    write_files(tmp_path, 1, first=3)
    planned = plan(scores, cache=cache)
    assert (planned["fetch"].reason, planned["fetch"].partitions) == ("1 new source file", {"computed": 1, "reused": 3})
    second = run(scores, cache=cache)
    assert counts(second) == {"fetch": (1, 3), "tokenize": (1, 3)}
    assert (second.stages["train"].status, second.status) == ("cached", "ran")
    assert (first.metrics["samples"], second.metrics["samples"]) == (7, 15)
    xr.testing.assert_identical(second.stages["tokenize"].open(), run(tokens(url), cache=tmp_path / "fresh").open())
    assert first.stages["fetch"].open().sizes["time"] == 24  # the older store is untouched


def test_changed_file_redoes_only_what_depends_on_it(tmp_path, cache):
    url = write_files(tmp_path, 4)
    run(tokens(url), cache=cache)
    weather(8, 24).assign(air=lambda d: d.air.copy(data=d.air.values + 1)).to_netcdf(tmp_path / "air_3.nc")
    result = run(tokens(url), cache=cache)
    assert counts(result) == {"fetch": (1, 3), "tokenize": (1, 3)}
    assert result.stages["fetch"].reason == "1 changed source file (air_3.nc)"
    weather(8).assign(air=lambda d: d.air.copy(data=d.air.values + 1)).to_netcdf(tmp_path / "air_0.nc")  # in training
    assert counts(run(tokens(url), cache=cache)) == {"fetch": (1, 3), "tokenize": (4, 0)}


def test_zarr_source_is_tracked_by_chunk(tmp_path, cache):
    store = tmp_path / "a.zarr"
    weather(24).to_zarr(store, encoding={"air": {"chunks": (8, 5, 6)}}, zarr_format=2)
    stage = Fetch(url=store, partition_rows=8)
    run(stage, cache=cache)
    weather(8, 24).to_zarr(store, append_dim="time")
    assert counts(run(stage, cache=cache)) == {"fetch": (1, 3)}
    zarr.open_group(store)["air"][9] = 5
    result = run(stage, cache=cache)
    assert counts(result) == {"fetch": (1, 3)}
    assert (result.open().air[9] == 5).all()


def test_interrupted_run_is_not_served_and_resumes(tmp_path, cache):
    class Crash(Exception):
        pass

    def crash(event):
        if isinstance(event, events.PartitionWritten) and event.index == 2:
            raise Crash

    stage = Fetch(url=write_files(tmp_path, 6), partition_rows=8)
    with pytest.raises(StageError):
        run(stage, cache=cache, workers=1, listeners=[crash])
    assert not list(cache.glob("stores/*/manifest.json")) and not list(cache.glob("stores/*/data.zarr/zarr.json"))
    assert plan(stage, cache=cache)["fetch"].status == "run"
    result = run(stage, cache=cache)
    assert counts(result) == {"fetch": (3, 3)}
    xr.testing.assert_equal(result.open(), weather(48))


def test_fusion_changes_neither_keys_nor_values(tmp_path):
    url, split = write_files(tmp_path, 4), {"fractions": {"train": 0.6, "test": 0.4}}
    fused = run(tokens(url, **split), cache=tmp_path / "a")
    stored = run(tokens(url, fused=False, **split), cache=tmp_path / "b")
    assert [stage.status for stage in fused.stages.values()] == ["ran", "fused", "fused", "ran"]
    assert {stage.status for stage in stored.stages.values()} == {"ran"}
    assert [stage.key for stage in fused.stages.values()] == [stage.key for stage in stored.stages.values()]
    xr.testing.assert_identical(fused.open(), stored.open())
    # Without a stored source there are no markers, so this fit reads the data.
    parts = Split(input=Fetch(url=url, partition_rows=8, cache=False), **split)
    assert run(Normalize(input=parts), cache=tmp_path / "c").metrics == stored.stages["normalize"].metrics


def test_fit_reads_only_the_partition_that_the_split_cuts(tmp_path, cache):
    run(tokens(write_files(tmp_path, 4), fractions={"train": 0.6, "test": 0.4}), cache=cache)
    assert len(list(cache.glob("summaries/*/*.json"))) == 1


def test_force_writes_a_new_generation_and_reruns_dependents(tmp_path, cache):
    stage = tokens(write_files(tmp_path, 3))
    source = stage.input.input.input
    before = run(stage, cache=cache)
    forced = run(source, cache=cache, force=source)
    assert (forced.key, counts(forced)) == (before.stages["fetch"].key, {"fetch": (3, 0)})
    assert forced.url != before.stages["fetch"].url
    after = run(stage, cache=cache)
    assert counts(after) == {"tokenize": (3, 0)}
    assert run(stage, cache=cache).status == "cached"


def test_datasets_in_memory_are_keyed_by_value(cache):
    data = weather()
    assert run(Normalize(input=data), cache=cache).status == "ran"
    assert run(Normalize(input=weather().chunk(time=7)), cache=cache).status == "cached"
    data.air[3, 0, 0] += 1
    assert run(Normalize(input=data), cache=cache).status == "ran"


def test_keys_are_pinned(cache):
    """A change here makes every user recompute. Raise a component's `version` only when its results change."""
    data = xr.Dataset({"u": (("time", "x"), np.arange(24, dtype="float32").reshape(6, 4))})
    parts = Split(input=data, fractions={"train": 0.5, "test": 0.5})
    model = Train(
        input=Tokenize(input=Normalize(input=parts), size={"x": 2}),
        task="forecast",
        model="token_transformer",
        epochs=1,
    )
    assert {name: result.key[:12] for name, result in plan(Evaluate(input=model), cache=cache).items()} == {
        "in_memory": "8b69f99731ff",
        "split": "2b35cfd984ee",
        "normalize": "d28b231c4fc2",
        "tokenize": "234759dc5cb8",
        "train": "e0d01b5e9dbe",
        "evaluate": "479b69afd5bc",
    }


def test_defaults_and_resources_are_not_in_keys(cache):
    def key(**fields):
        return plan(
            Train(input=trajectories(), task="forecast", model="token_transformer", epochs=1, **fields), cache=cache
        )["train"].key

    same = key(seed=0, resources={"ranks": 2}, optimizer={"use": "adamw", "lr": 1e-3}, buffer="2GB")
    assert key() == same
    assert len({same, key(seed=1), key(buffer="1GB"), key(optimizer="adam")}) == 4


def test_every_chunk_is_written_and_damage_is_never_fill(cache):
    class Copy(Transform):
        def apply(self, data):
            return data

    stored = Copy(input=weather() * np.nan)
    shard = Path(run(stored, cache=cache).url, "air/c/0/0/0")
    damaged = bytearray(shard.read_bytes())
    damaged[20] ^= 1
    shard.write_bytes(damaged)
    with pytest.raises(DataError, match=r"air/c/0/0/0 is damaged.*checksum"):
        run(Copy(input=stored), cache=cache)
    shard.unlink()
    with pytest.raises(DataError, match=r"air/c/0/0/0 is damaged: it is missing"):
        run(Copy(input=stored), cache=cache)


@pytest.mark.parametrize("codec", ["lz4", "zstd", "none"])
def test_rows_larger_than_a_chunk_read_back_through_zarr(tmp_path, cache, codec):
    values = np.random.default_rng(0).normal(size=(3, 2, 181, 360)).astype("float32")
    data = xr.Dataset({"z": (("time", "level", "lat", "lon"), values), "ok": ("time", [True, False, True])})
    data.to_netcdf(tmp_path / "a.nc")
    result = run(Fetch(url=tmp_path / "a.nc", codec=codec, partition_rows=2), cache=cache)
    xr.testing.assert_equal(xr.open_zarr(result.url), data)
    assert zarr.open_group(result.url)["z"].chunks == (1, 2, 37, 360)
    tokenized = run(
        Tokenize(input=Fetch(url=tmp_path / "a.nc", codec=codec, partition_rows=2), size={"lon": 4}), cache=cache
    )
    xr.testing.assert_equal(tokenized.invert(tokenized.open()), data)


def test_cache_on_s3(tmp_path, bucket):
    url, where = write_files(tmp_path, 3), {"cache": f"{bucket.url}/cache", "storage": bucket.storage}
    scores = Evaluate(input=Train(input=tokens(url), task="forecast", model="token_transformer", steps=2))
    assert run(scores, **where).metrics == run(scores, cache=tmp_path / "local").metrics
    write_files(tmp_path, 1, first=3)
    result = run(scores, **where)
    assert counts(result) == {"fetch": (1, 3), "tokenize": (1, 3)}
    xr.testing.assert_equal(xr.open_zarr(result.stages["fetch"].url, storage_options=bucket.options), weather(32))


@pytest.mark.slow
def test_local_cluster_gives_the_values_of_threads(tmp_path):
    class Squared(Transform):
        def apply(self, data):
            return data**2

    stage = Squared(input=tokens(write_files(tmp_path, 3)))
    on_cluster = run(stage, cache=tmp_path / "a", scheduler="local", workers=2)
    xr.testing.assert_identical(on_cluster.open(), run(stage, cache=tmp_path / "b").open())


def test_newer_format_is_refused(cache):
    run(Normalize(input=weather()), cache=cache)
    (cache / "chunkline.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ConfigError, match="format 99"):
        run(Normalize(input=weather()), cache=cache)


def test_force_outlasts_a_harmless_edit_and_spares_other_datasets(tmp_path, cache):
    mine, other = Fetch(url=write_files(tmp_path / "a", 1)), Fetch(url=write_files(tmp_path / "b", 1))
    run(mine, cache=cache), run(other, cache=cache)
    forced = run(mine, cache=cache, force=mine)
    assert run(Fetch(url=tmp_path / "a/air_0.nc", gaps="allow"), cache=cache).url == forced.url
    assert run(other, cache=cache).status == "cached"
    with pytest.raises(ConfigError, match="`force` takes stages"):
        run(mine, cache=cache, force="fetch")


def test_stages_of_a_graph_are_merged_only_if_they_are_the_same(cache):
    class Difference(DataStage):
        a: DataStage
        b: DataStage

        def compute(self, rows, inputs, context):
            return inputs["a"].drop_vars("split") - inputs["b"].drop_vars("split")

    data = weather(8)
    a, b = (Normalize(input=Split(input=data, fractions=dict.fromkeys(names, 0.5))) for names in ORDERS)
    early, late = data.air[:4].astype("float64"), data.air[4:].astype("float64")
    expected = (data.air - early.mean()) / early.std() - (data.air - late.mean()) / late.std()
    np.testing.assert_allclose(run(Difference(a=a, b=b), cache=cache).open().air, expected, atol=1e-5)


def test_two_stages_with_one_key_run_once(tmp_path):
    write_files(tmp_path, 1)
    catalog = write(tmp_path / "c.yaml", "stages: {a: {use: fetch, url: air_0.nc}, b: {use: fetch, url: air_*.nc}}")
    assert cli("run", catalog, "--json").statuses == {"a": "ran", "b": "cached"}


def test_damaged_notes_of_a_source_are_not_believed(tmp_path, cache):
    stage = Fetch(url=write_files(tmp_path, 1))
    first = run(stage, cache=cache)
    [notes] = cache.glob("notes/*.json")
    assert b'"units":"K"' in notes.read_bytes()
    notes.write_bytes(notes.read_bytes().replace(b'"units":"K"', b'"units":"C"'))  # one bit
    again = run(stage, cache=cache)
    assert (again.status, again.key, again.open().air.units) == ("cached", first.key, "K")
