"""Checkpoints: an interrupted run ends with the weights of one that was never interrupted."""

import os
import shutil
import signal

import learners
import pytest
import torch
from helpers import cli, command, write
from learners import Net, Signalled, assert_weights, crash_at, log, table, training, weights

from pipeline import ConfigError, PipelineError, StageError, events, plan, run

NOISY = {
    "model": {"use": Net, "dropout": 0.3, "norm": True},
    "optimizer": {"use": "adamw", "lr": 0.01},
    "scheduler": {"use": "multi_step", "milestones": [1], "warmup_steps": 7},
    "ema": 0.9,
    "log_every": 1,
}


def crash(stage, step, **options):
    with pytest.raises(StageError, match="Crash"):
        run(stage, listeners=[crash_at(step)], **options)


def saved(cache):
    return sorted(int(path.parent.name[5:]) for path in cache.glob("checkpoints/*/*/step-*/checkpoint.json"))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"precision": "fp16", "accumulate": 2, "weights": "best"},
        {"scheduler": {"use": "one_cycle", "max_lr": 0.1}},
        {"optimizer": {"use": "lbfgs", "max_iter": 2, "lr": 0.1}, "scheduler": "reduce_lr_on_plateau"},
    ],
)
def test_twice_interrupted_run_ends_with_the_same_bits(tmp_path, cache, fields):
    stage = training(**{**NOISY, **fields}, epochs=4, checkpoint={"every_steps": 3, "best": False})
    straight = run(stage, cache=tmp_path / "straight")
    crash(stage, 8, cache=cache)
    crash(stage, 14, cache=cache)
    assert saved(cache) == [9, 12]
    resumed = run(stage, cache=cache)
    assert (resumed.to_json()["resumed_from"], straight.to_json().get("resumed_from")) == (12, None)
    assert_weights(weights(resumed), weights(straight))
    assert log(resumed) == log(straight)


def test_kill_9_with_the_cache_on_s3(tmp_path, bucket):
    table().to_netcdf(tmp_path / "table.nc")
    shutil.copy(learners.__file__, tmp_path / "mine.py")
    catalog = write(
        tmp_path / "c.yaml",
        f"""
        storage:
          {bucket.url}: {{endpoint_url: "{bucket.endpoint}"}}
        stages:
          raw: {{use: fetch, url: table.nc}}
          model:
            use: train
            input: raw
            task: {{use: supervised, inputs: x, targets: y}}
            model: {{use: "mine.py:Signalled", dropout: 0.3}}
            batch_size: 4
            epochs: 2
            checkpoint: {{every_steps: 5}}
        """,
    )
    arguments = ("run", catalog, "--cache", bucket.url, "--json")
    assert command(*arguments, env={"SIGNAL": "0 13 9 self"}).status == -signal.SIGKILL
    reply = cli(*arguments)
    assert reply.stages["model"]["resumed_from"] == 10
    assert "model: resuming from step 10 of 14" in reply.err
    with open(cli("run", catalog, "--json").stages["model"]["url"] + "/model.safetensors", "rb") as straight:
        assert bucket.fs.cat(reply.stages["model"]["url"] + "/model.safetensors") == straight.read()


@pytest.mark.parametrize(("number", "step"), [(signal.SIGTERM, 6), (signal.SIGUSR1, 7), (signal.SIGTERM, 12)])
def test_signal_saves_and_stops(tmp_path, cache, monkeypatch, number, step):
    """A signal is acted on after the next step: mid-epoch, at an epoch's end, or at the run's."""
    stage, before = (
        training(**{**NOISY, "model": {"use": Signalled, "dropout": 0.3}}, epochs=3),
        signal.getsignal(number),
    )
    with monkeypatch.context() as patch, pytest.raises(PipelineError, match=f"stopped by {number.name}") as caught:
        patch.setenv("SIGNAL", f"0 {step} {int(number)} self")
        run(stage, cache=cache)
    assert (caught.value.exit_status, signal.getsignal(number)) == (128 + number, before)
    resumed, straight = run(stage, cache=cache), run(stage, cache=tmp_path / "straight")
    assert resumed.details["resumed_from"] == min(step + 1, 12)
    assert_weights(weights(resumed), weights(straight))
    assert log(resumed) == log(straight)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tensors-0.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
        ("tensors-0.safetensors", None),
        ("checkpoint.json", lambda data: data[: len(data) // 2]),
        ("checkpoint.json", lambda data: data.replace(b'["step",6]', b'["step",7]', 1)),
    ],
)
def test_damaged_checkpoint_falls_back(tmp_path, cache, name, damage):
    stage = training(**NOISY, epochs=2, checkpoint={"every_steps": 3, "best": False})
    crash(stage, 8, cache=cache)
    [path] = cache.glob(f"checkpoints/*/*/step-*6/{name}")
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.warns(UserWarning, match="damaged checkpoint"):
        resumed = run(stage, cache=cache)
    assert resumed.details["resumed_from"] == 3
    assert_weights(weights(resumed), weights(run(stage, cache=tmp_path / "straight")))


@pytest.mark.parametrize(
    ("settings", "written", "kept"),
    [
        ({"every_epochs": 2, "best": False}, [8, 16, 20], [16, 20]),
        ({"every_minutes": 1e-9, "best": False, "keep": 3}, list(range(1, 21)), [18, 19, 20]),
        ({"every_steps": 9, "keep": 1}, [4, 9, 18, 20], [4, 20]),
    ],
)
def test_intervals_keep_the_latest_and_the_best(cache, settings, written, kept):
    seen = []
    run(training(epochs=5, maximize=True, checkpoint=settings), cache=cache, listeners=[seen.append])
    assert [event.step for event in seen if isinstance(event, events.CheckpointSaved)] == written
    assert saved(cache) == kept


@pytest.mark.parametrize(
    ("short", "long", "scheduler", "resumed_from"),
    [
        ({"epochs": 2}, {"epochs": 4}, NOISY["scheduler"], 8),
        ({"steps": 6}, {"steps": 13}, None, 6),
        ({"epochs": 2}, {"epochs": 4}, "cosine", None),
    ],
)
def test_longer_run_continues_where_the_schedule_allows(tmp_path, cache, short, long, scheduler, resumed_from):
    fields = {**NOISY, "scheduler": scheduler, "weights": "best"}
    run(training(**fields, **short), cache=cache)
    longer, straight = (run(training(**fields, **long), cache=place) for place in (cache, tmp_path / "straight"))
    assert longer.details.get("resumed_from") == resumed_from
    assert_weights(weights(longer), weights(straight))
    assert log(longer) == log(straight)


def test_forced_or_changed_run_starts_afresh(cache):
    stage = training(epochs=2)
    run(stage, cache=cache)
    assert "resumed_from" not in run(stage, cache=cache, force=stage).details
    assert "resumed_from" not in run(training(epochs=3, seed=1), cache=cache).details
    assert "resumed_from" not in run(training(epochs=3, input=table(27)), cache=cache).details


def test_racing_runs_write_apart_and_agree(tmp_path, cache):
    stage, inner = training(**NOISY, epochs=3, checkpoint={"every_steps": 1}), []

    def overtake(event):
        if isinstance(event, events.CheckpointSaved) and event.step == 3:
            inner.append(run(stage, cache=cache))

    outer = run(stage, cache=cache, listeners=[overtake])
    assert outer.url == inner[0].url
    first, second = (weights(path.parent) for path in cache.glob("jobs/*/*/model.safetensors"))
    assert_weights(first, second)
    assert len(list(cache.glob("checkpoints/*/*"))) == 2


def test_init_from_a_stage_or_a_folder(tmp_path, cache):
    first, frozen = training(epochs=2), {"optimizer": {"use": "sgd", "lr": 0}, "steps": 1, "seed": 5}
    result = run(training(init_from=first, **frozen), cache=cache)
    source = run(first, cache=cache)
    assert result.metrics["steps"] == 1
    assert_weights(weights(result), weights(source))

    folder = shutil.copytree(source.url, tmp_path / "model")
    stage = training(init_from=folder, **frozen)
    assert_weights(weights(run(stage, cache=cache)), weights(source))
    os.utime(folder / "model.safetensors", ns=(0, 0))
    assert plan(stage, cache=cache)["train"].status == "cached"
    shutil.copy(f"{run(training(epochs=1), cache=cache).url}/model.safetensors", folder)
    assert plan(stage, cache=cache)["train"].status == "run"
    other = {"use": torch.nn.Linear, "in_features": 3, "out_features": 1}
    with pytest.raises(ConfigError, match="do not fit the model: Missing key"):
        run(training(init_from=folder, model=other, **frozen), cache=cache)


def test_archived_checkpoints_are_kept_under_readable_names(tmp_path, cache):
    archive = {"url": tmp_path / "kept", "every_epochs": 2, "every_steps": 7}
    stage = training(epochs=5, log_every=1, checkpoint={"every_steps": 3, "keep": 1, "archive": archive})
    crash(stage, 11, cache=cache)
    folder = tmp_path / "kept" / f"train-{run(stage, cache=cache).details['run']}"
    shutil.rmtree(cache)
    names = ["epoch-0002", "epoch-0004", "run.json", "step-000000007", "step-000000014"]
    assert sorted(path.name for path in folder.iterdir()) == names
    for name, length in (("epoch-0004", {"epochs": 4}), ("step-000000007", {"steps": 7})):
        restored = training(steps=1, init_from=folder / name, optimizer={"use": "sgd", "lr": 0})
        assert_weights(weights(run(restored, cache=cache)), weights(run(training(**length), cache=cache)))
    with pytest.raises(ConfigError, match="which checkpoints to archive"):
        training(epochs=1, checkpoint={"archive": {"url": tmp_path}})
