"""`verify`, `gc` and `publish`, on a disk and on S3."""

import json
import os
import threading
import time
from pathlib import Path

import pytest
import xarray as xr
from helpers import cli, weather, write, write_files
from learners import table

from pipeline import Catalog, Storage, run
from pipeline.cache import leases
from pipeline.cache.cache import Cache

JOB = """
    from pipeline import DataStage, Job, Outcome

    class Fit(Job):
        input: DataStage
        seed: int = 0

        def run(self, context, emit):
            context.write("model.safetensors", b"weights" * 10)
            return Outcome({"seed": self.seed})
"""


class Project:
    """Three files, fetched and scaled into a partition each, and a job on them."""

    def __init__(self, folder, bucket=None):
        self.folder, self.options = folder, bucket and bucket.options
        self.cache = f"{bucket.url}/cache" if bucket else str(folder / ".pipeline")
        self.outside = f"{bucket.url}/kept" if bucket else str(folder / "kept")
        self.storage = Storage(bucket and bucket.storage)
        write_files(folder, 3)
        write(folder / "job.py", JOB)
        text = f"""
            cache: {self.cache}
            storage: {json.dumps(bucket.storage if bucket else {})}
            stages:
              raw: {{use: fetch, url: air_*.nc, partition_rows: 8}}
              parts: {{use: split, input: raw, ranges: {{train: {{end: 2020-01-04}}, test: {{start: 2020-01-05}}}}}}
              scaled: {{use: normalize, input: parts}}
              model: {{use: "job.py:Fit", input: scaled}}
        """
        self.catalog = write(folder / "c.yaml", text)
        self.first = self.run()

    def __call__(self, command, *arguments):
        return cli(command, self.catalog, *arguments)

    def run(self, *arguments):
        return self("run", "--json", *arguments).stages

    def open(self, url):
        return xr.open_zarr(url, storage_options=self.options)

    def files(self):
        return {entry.url for entry in self.storage.walk(self.cache)}

    def damage(self, url, how):
        data = bytearray(self.storage.read(url))
        data[len(data) // 3] ^= 1
        if how == "missing":
            self.storage.delete(url)
        elif self.options or how == "short":
            self.storage.write(url, bytes(data[:-9] if how == "short" else data))
        else:  # as a disk does it: in place, and unnoticed by the file's time
            status = os.stat(url)
            Path(url).write_bytes(data)
            os.utime(url, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def local(tmp_path):
    return Project(tmp_path)


@pytest.fixture(params=["disk", "s3"])
def project(request, tmp_path):
    return Project(tmp_path, request.getfixturevalue("bucket") if request.param == "s3" else None)


def test_verify_finds_damage_and_repair_recomputes_that_partition_alone(project):
    assert project("verify").status == 0
    shard = project.first["raw"]["url"] + "/air/c/1/0/0"
    for how, words in {"missing": "is missing", "short": "is short", "flipped": "fails its checksum"}.items():
        project.damage(shard, how)
        reply = project("verify")
        assert reply.status == 1
        assert f"stage 'raw', partition 1: {shard} {words}" in reply.out
        assert project("verify", "--repair").status == 0
        stages = project.run()
        assert stages["raw"]["partitions"] == {"computed": 1, "reused": 2}
        assert (stages["scaled"]["status"], stages["model"]["status"]) == ("cached", "cached")
    assert project("verify").status == 0
    xr.testing.assert_equal(project.open(stages["raw"]["url"]), weather(24))


def test_a_sound_shard_in_the_place_of_another_is_damage(local):
    options = "--set", "stages.raw.codec=none"  # so that all shards have one size
    url = local.run(*options)["raw"]["url"]
    local.storage.write(f"{url}/air/c/1/0/0", local.storage.read(f"{url}/air/c/0/0/0"))
    reply = local("verify", *options)
    assert (reply.status, "stage 'raw', partition 1" in reply.out) == (1, True)
    assert local("verify", "--repair", *options).status == 0
    xr.testing.assert_equal(local.open(local.run(*options)["raw"]["url"]), weather(24))


def test_repair_retracts_a_linked_partition_from_every_store(local):
    write_files(local.folder, 1, first=3)
    local.damage(local.run()["raw"]["url"] + "/air/c/0/0/0", "flipped")
    assert len(json.loads(cli("verify", "--cache", local.cache, "--json").out)["damage"]) == 2
    assert local("verify", "--repair").status == 0
    (local.folder / "air_3.nc").unlink()  # back to the older store, which the catalog did not name
    raw = local.run()["raw"]
    assert (raw["url"], raw["partitions"]) == (local.first["raw"]["url"], {"computed": 1, "reused": 2})
    xr.testing.assert_equal(local.open(raw["url"]), weather(24))


@pytest.mark.parametrize(
    "pattern", ["stores/*/data.zarr/time/c/0", "stores/*/manifest.json", "fits/*.json", "jobs/*/*/model.safetensors"]
)
def test_whatever_is_damaged_is_found_and_made_again(local, pattern):
    scaled = local.open(local.first["scaled"]["url"]).load()
    local.damage(str(min(Path(local.cache).glob(pattern))), "flipped")
    assert local("verify").status == 1
    assert local("verify", "--repair").status == 0
    stages = local.run()
    assert not any(stage.get("partitions", {}).get("computed") for stage in stages.values())
    assert local("verify").status == 0
    xr.testing.assert_identical(local.open(stages["scaled"]["url"]), scaled)


def test_gc_is_a_dry_run_first_and_keeps_what_the_catalog_needs(project):
    write_files(project.folder, 1, first=3)
    current = project.run()
    foreign = [f"{project.cache}/{name}" for name in ("mine.txt", "stores/mine/zarr.json", "fits/mine.json")]
    for url in foreign:
        project.storage.write(url, b"mine")
    before = project.files()
    report = json.loads(project("gc", "--json").out)
    assert {item["url"] for item in report["garbage"]} == {project.first[n]["url"] for n in ("raw", "scaled", "model")}
    assert project.files() == before
    assert project("gc", "--delete").status == 0
    assert not any(project.first["raw"]["key"] in url for url in project.files())
    assert {stage["status"] for stage in project.run().values()} == {"cached", "fused"}
    xr.testing.assert_equal(project.open(current["raw"]["url"]), weather(32))
    assert "Nothing to delete" in project("gc").out
    assert project.files() >= set(foreign)


def test_gc_keeps_the_partitions_that_the_next_run_would_reuse(local):
    write_files(local.folder, 1, first=3)
    assert local("gc", "--delete").status == 0
    assert local.run()["raw"]["partitions"] == {"computed": 1, "reused": 3}
    (local.folder / "air_3.nc").unlink()
    assert local("gc", "--delete").status == 0  # the markers named the longer store, which goes
    write_files(local.folder, 1, first=3)
    stages = local.run()
    assert stages["raw"]["partitions"] == stages["scaled"]["partitions"] == {"computed": 1, "reused": 3}


def test_gc_keeps_what_any_of_several_catalogs_needs(local):
    other = write(local.folder / "d.yaml", local.catalog.read_text().replace("input: scaled", "input: scaled, seed: 1"))
    assert cli("run", other).status == 0
    assert json.loads(local("gc", other, "--json").out)["garbage"] == []
    assert [item["name"] for item in json.loads(local("gc", "--last-models", "--json").out)["garbage"]] == ["model"]


def test_gc_spares_a_running_job_but_not_a_dead_one(local):
    checkpoint = Path(local.cache, "checkpoints", "a" * 32, "b" * 12, "step-000000001", "checkpoint.json")
    reports = []

    def collect_meanwhile(event):
        if type(event).__name__ == "StageStarted":
            write(checkpoint, "{}")
            reports.append(json.loads(cli("gc", "--cache", local.cache, "--delete", "--json").out))

    run(Catalog.load(local.catalog, {"stages.model.seed": 1})["model"], listeners=[collect_meanwhile])
    assert [(r["live_runs"], [item["url"] for item in r["garbage"]]) for r in reports] == [
        (1, [local.first["model"]["url"]])
    ]
    assert checkpoint.exists() and local("verify").status == 0
    lease = {"keys": [local.first["raw"]["key"]], "families": [], "machine": "elsewhere", "pid": 1}
    write(Path(local.cache, "runs", "c" * 12 + ".json"), json.dumps({**lease, "expires": time.time() - 1}))
    assert cli("gc", "--cache", local.cache, "--delete").status == 0
    assert {Path(url).relative_to(local.cache).parts[0] for url in local.files()} == {
        "chunkline.json",
        "names",
        "recipes",
    }


def test_gc_keeps_the_checkpoints_of_a_catalogs_unfinished_job(local):
    write(
        local.folder / "job.py",
        JOB.replace(
            'context.write("model.safetensors", b"weights" * 10)',
            'context.storage.write(f"{context.checkpoints}/0123456789ab/state", b"half"); raise OSError',
        ),
    )
    assert local("run").status == 1
    assert local("gc", "--delete").status == 0
    assert len(list(Path(local.cache).glob("checkpoints/*/*/state"))) == 1
    assert local("gc", "--delete", "--set", "stages.model.seed=1").status == 0
    assert not list(Path(local.cache).glob("checkpoints/*"))


def test_gc_keeps_the_checkpoints_that_a_longer_training_continues_from(tmp_path):
    table().to_netcdf(tmp_path / "table.nc")
    text = """
        stages:
          raw: {use: fetch, url: table.nc}
          parts: {use: split, input: raw, fractions: {train: 0.8, val: 0.2}}
          model:
            use: train
            input: parts
            task: {use: supervised, inputs: [x], targets: [y]}
            model: {use: "learners:Net"}
            batch_size: 7
            epochs: 1
    """
    catalog, longer = write(tmp_path / "c.yaml", text), ("--set", "stages.model.epochs=2")
    for options in ((), ("--set", "stages.model.seed=1")):
        assert cli("run", catalog, *options).status == 0
    assert len(list(tmp_path.glob(".pipeline/checkpoints/*"))) == 2
    assert cli("gc", catalog, "--delete", "--last-models", *longer).status == 0
    assert len(list(tmp_path.glob(".pipeline/checkpoints/*"))) == 1
    assert not list(tmp_path.glob(".pipeline/jobs/*"))
    assert cli("run", catalog, "--json", *longer).stages["model"]["resumed_from"] == 3  # 20 or 21 samples, by sevens
    assert json.loads(cli("gc", catalog, "--json", *longer).out)["garbage"] == []
    assert cli("gc", "--cache", tmp_path / ".pipeline", "--delete").status == 0
    assert not list(tmp_path.glob(".pipeline/checkpoints/*"))


def test_a_run_waits_for_gc_and_notices_what_it_took(local):
    cache, manifest = Cache(local.cache, local.storage), Path(local.first["scaled"]["url"]).with_name("manifest.json")
    collecting = threading.Event()

    def collect():
        with leases.holding(cache, {"collecting": True}):
            collecting.set()
            for _ in range(3000):
                if len(leases.live(cache)) == 2:
                    break
                time.sleep(0.02)
            manifest.unlink()

    thread = threading.Thread(target=collect)
    thread.start()
    collecting.wait()
    reply = local("run", "--set", "stages.model.seed=1")
    thread.join()
    assert (reply.status, "'scaled' left the cache" in reply.err) == (1, True)


def test_gc_refuses_what_is_not_a_cache(tmp_path):
    precious = write(tmp_path / "stores" / ("a" * 32) / "manifest.json", "{}")
    reply = cli("gc", "--cache", tmp_path, "--delete")
    assert (reply.status, "there is no cache" in reply.err, precious.exists()) == (2, True, True)
    assert cli("gc").status == 2


def test_published_results_outlive_the_cache(project):
    for _ in range(2):  # repeating it confirms the copy
        assert project("publish", "raw", f"{project.outside}/raw.zarr").status == 0
    assert project("publish", "model", f"{project.outside}/model").status == 0
    assert "holds something else" in project("publish", "scaled", f"{project.outside}/raw.zarr").err
    assert "inside the cache" in project("publish", "raw", f"{project.cache}/raw.zarr").err
    assert project("publish", "parts", f"{project.outside}/parts.zarr").status == 1  # fused, so never stored
    assert project("gc", "--delete", "--set", "stages.raw.float64=air").status == 0
    assert not any("/stores/" in url or "/jobs/" in url for url in project.files())
    xr.testing.assert_equal(project.open(f"{project.outside}/raw.zarr"), weather(24))
    assert project.storage.read(f"{project.outside}/model/model.safetensors") == b"weights" * 10


def test_damage_is_not_published(local):
    local.damage(local.first["raw"]["url"] + "/air/c/2/0/0", "flipped")
    reply = local("publish", "raw", local.outside)
    assert (reply.status, "fails its checksum" in reply.err) == (1, True)
    assert not Path(local.outside, "zarr.json").exists()
