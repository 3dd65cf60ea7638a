"""A real S3 server goes away in the middle of training, and no work is lost."""

import contextlib
import json
import os
import signal
import warnings

import pytest
import xarray as xr
from gateway import Gateway
from helpers import weather, write_files
from learners import Net, parts, table, training

from pipeline import PipelineError, ShardedDataset, Storage, StorageError, events, run
from pipeline.storage import failures, outages, outbox
from pipeline.training import saving
from stages import Fetch, Split

NOISY = {"model": {"use": Net, "dropout": 0.3}, "log_every": 1}
CHECKPOINT_AT_6 = b"step-000000006/tensors"


@pytest.fixture
def gateway(bucket, tmp_path, monkeypatch):
    """All time limits are cut, so that an outage of a second is a long one."""
    monkeypatch.setenv("PIPELINE_UNSENT_FOLDER", str(tmp_path / "unsent"))
    monkeypatch.setattr(failures, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(outages, "_BRIEF_SECONDS", 0.1)
    monkeypatch.setattr(outages, "NOTICE_SECONDS", 0.1)
    with contextlib.closing(Gateway(bucket.endpoint)) as running:
        running.storage = {bucket.url: {"endpoint_url": running.endpoint}}
        yield running


@pytest.fixture
def said():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda words: [str(warning.message) for warning in caught if words in str(warning.message)]


@pytest.fixture
def in_place(bucket, tmp_path):
    """Data on S3 that is several times the buffer, so that it is read all through the run."""
    chunks = {"x": {"chunks": (8, 3)}, "y": {"chunks": (8, 1)}}
    table(320).to_zarr(tmp_path / "table.zarr", encoding=chunks, zarr_format=2)
    data = Fetch(url=bucket.upload(tmp_path / "table.zarr"), in_place=True)
    split = Split(input=data, fractions={"train": 0.9, "val": 0.1})
    return {**NOISY, "input": split, "batch_size": 8, "buffer": 1500, "epochs": 2}


def outcome(result, storage):
    return [Storage(storage).read(f"{result.url}/{name}") for name in ("model.safetensors", "metrics.jsonl")]


def steps_in(names):
    return sorted(int(str(name).split("/")[-2][5:]) for name in names if str(name).endswith("/checkpoint.json"))


def at_step(step, action):
    return lambda event: action() if isinstance(event, events.StepsLogged) and event.step == step else None


def test_training_goes_on_and_the_model_waits(tmp_path, bucket, gateway, said):
    archive = {"url": f"{bucket.url}/kept", "every_steps": 7}
    stage = training(**NOISY, epochs=3, checkpoint={"every_steps": 3, "best": False, "archive": archive})
    listeners = [at_step(5, gateway.stop), at_step(12, lambda: gateway.stop(2))]
    result = run(stage, cache=f"{bucket.url}/cache", storage=gateway.storage, listeners=listeners)
    assert said("the log is behind") and said("checkpoints are kept in") and said("have been sent")
    assert steps_in(bucket.fs.find(f"{bucket.url}/cache")) == [9, 12]
    assert steps_in(bucket.fs.find(f"{bucket.url}/kept")) == [7]
    assert not list((tmp_path / "unsent").iterdir())
    unbroken = run(training(**NOISY, epochs=3), cache=tmp_path / "unbroken")
    assert outcome(result, bucket.storage) == outcome(unbroken, {})


def test_checkpoints_are_sent_as_soon_as_the_server_is_back(bucket, gateway, monkeypatch):
    monkeypatch.setattr(outbox, "_PAUSE_SECONDS", 0)
    seen = []
    listeners = [at_step(2, gateway.stop), at_step(4, gateway.start)]
    listeners.append(at_step(5, lambda: seen.extend(steps_in(bucket.fs.find(bucket.url)))))
    stage = training(**NOISY, epochs=2, checkpoint={"every_steps": 3, "best": False})
    run(stage, cache=bucket.url, storage=gateway.storage, listeners=listeners)
    assert seen == [3]


def test_the_next_run_takes_up_the_checkpoint_on_the_local_disk(tmp_path, bucket, gateway, monkeypatch):
    stage = training(**NOISY, epochs=4, checkpoint={"every_steps": 3, "best": False})
    gateway.outages[CHECKPOINT_AT_6] = None
    with monkeypatch.context() as patch, pytest.raises(StorageError, match=r"model\.safetensors: the server has stop"):
        patch.setenv("PIPELINE_OUTAGE_SECONDS", "0.5")
        run(stage, cache=bucket.url, storage=gateway.storage)
    assert steps_in((tmp_path / "unsent").rglob("*")) == [15, 16]
    assert steps_in(bucket.fs.find(bucket.url)) == [3]
    result = run(stage, cache=bucket.url, storage=bucket.storage)
    assert result.details["resumed_from"] == 16
    assert not list((tmp_path / "unsent").iterdir())
    assert outcome(result, bucket.storage) == outcome(run(stage, cache=tmp_path / "unbroken"), {})


def test_without_a_local_disk_a_checkpoint_waits(tmp_path, bucket, gateway, said):
    (tmp_path / "unsent").write_text("a file, where a folder should be")
    gateway.outages[CHECKPOINT_AT_6] = 1.5
    stage = training(**NOISY, epochs=2, checkpoint={"every_steps": 3, "best": False})
    run(stage, cache=bucket.url, storage=gateway.storage)
    assert said("so the run waits for the server")
    assert steps_in(bucket.fs.find(bucket.url)) == [6, 8]


def test_reads_in_place_wait_and_the_user_is_told(tmp_path, bucket, gateway, in_place, said):
    stage = training(**in_place)
    result = run(stage, cache=tmp_path / "a", storage=gateway.storage, listeners=[at_step(5, lambda: gateway.stop(2))])
    assert len(said("waits for up to 600 s (PIPELINE_OUTAGE_SECONDS)")) == len(said(f"{bucket.url} works again")) == 1
    assert not said("fsspec")
    assert outcome(result, {}) == outcome(run(stage, cache=tmp_path / "b", storage=bucket.storage), {})


@pytest.mark.parametrize("is_signalled", [False, True])
def test_a_run_that_cannot_read_saves_before_it_ends(tmp_path, bucket, gateway, in_place, monkeypatch, is_signalled):
    """A signal ends the wait, and its exit status lets a job script requeue."""
    stage, steps = training(**in_place), []
    with monkeypatch.context() as patch, pytest.raises(PipelineError, match="has stopped answering") as caught:
        if is_signalled:
            patch.setattr(saving, "_STOP_SECONDS", 0.1)
            patch.setattr(outages, "NOTICE_SECONDS", 1)
            patch.setattr(warnings, "showwarning", lambda *_: os.kill(os.getpid(), signal.SIGUSR1))
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", outages.OutageWarning)
        else:
            patch.setenv("PIPELINE_OUTAGE_SECONDS", "0.5")
        listeners = [at_step(5, gateway.stop), lambda e: isinstance(e, events.StepsLogged) and steps.append(e.step)]
        run(stage, cache=tmp_path / "a", storage=gateway.storage, listeners=listeners)
    assert caught.value.exit_status == (128 + signal.SIGUSR1 if is_signalled else 1)
    result = run(stage, cache=tmp_path / "a", storage=bucket.storage)
    assert 5 <= result.details["resumed_from"] == steps[-1] < 72
    assert outcome(result, {}) == outcome(run(stage, cache=tmp_path / "b", storage=bucket.storage), {})


def test_a_data_stage_waits_too(tmp_path, bucket, gateway):
    source = Fetch(url=write_files(tmp_path, 4), partition_rows=8)
    gateway.outages[b"air/c/2/"] = 1
    stored = run(source, cache=bucket.url, storage=gateway.storage)
    assert not gateway.outages
    xr.testing.assert_equal(stored.open(), weather(32))


def test_a_loader_that_is_closed_stops_waiting(request, gateway, in_place, monkeypatch):
    """As on Ctrl-C. Were it to wait out the outage, the test would run into its time limit."""

    def interrupt(message, *_):
        if isinstance(message, outages.OutageWarning):
            os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.setattr(warnings, "showwarning", interrupt)
    batches = iter(ShardedDataset(in_place["input"].input.url, batch_size=8, buffer=1500, storage=gateway.storage))
    next(batches)
    gateway.stop()
    with pytest.raises(KeyboardInterrupt):
        list(batches)


def test_ranks_do_not_give_each_other_up(tmp_path, bucket, gateway, in_place, monkeypatch, said):
    """The ranks are processes of their own, with the real time limits. Rank 0 alone waits in the second outage."""
    monkeypatch.setenv("PIPELINE_SILENCE_SECONDS", "3")
    stage = training(**in_place, checkpoint={"every_steps": 6}, resources={"ranks": 2})
    gateway.outages.update({CHECKPOINT_AT_6: 3, b"model.safetensors": 9})
    result = run(stage, cache=f"{bucket.url}/cache", storage=gateway.storage)
    assert not gateway.outages and said("has been failing since")
    assert outcome(result, bucket.storage) == outcome(run(stage, cache=tmp_path / "b", storage=bucket.storage), {})


def test_a_log_that_is_never_taken_is_only_a_warning(cache):
    class Refusing(Storage):
        def write(self, url, data):
            if url.endswith("metrics.jsonl"):
                raise StorageError("cannot write it")
            super().write(url, data)

    with pytest.warns(UserWarning, match="cannot write it; the log is behind"):
        result = run(training(input=parts(), epochs=1, log_every=1), cache=cache, storage=Refusing())
    assert json.loads(Storage().read(f"{result.url}/model.json"))["spec"]
