"""The log grows with the run, and what a checkpoint or a second costs does not."""

from types import SimpleNamespace

import pytest
from learners import assert_weights, crash_at, log, training, weights

from pipeline import StageError, Storage, run
from pipeline.training import saving
from pipeline.training.settings import Checkpointing


def test_a_late_checkpoint_is_no_larger_than_an_early_one(cache):
    sizes = [0]

    class Counting(Storage):
        def write(self, url, data):
            if "/checkpoints/" in url:
                sizes[-1] += len(data)
                sizes.extend([0] if url.endswith("/checkpoint.json") else [])
            super().write(url, data)

    run(training(epochs=20, log_every=1, checkpoint={"every_epochs": 1}), cache=cache, storage=Counting())
    assert len(sizes) == 21 and max(sizes) < 1.02 * sizes[0]


@pytest.mark.parametrize("damage", [None, lambda data: data.replace(b'"step":5', b'"step":7')])
def test_a_lost_part_of_the_log_costs_only_its_lines(tmp_path, cache, damage):
    stage = training(epochs=3, log_every=1, checkpoint={"every_steps": 3, "best": False})
    with pytest.raises(StageError, match="Crash"):
        run(stage, cache=cache, listeners=[crash_at(11)])
    [path] = cache.glob("checkpoints/*/*/log/*1.json")
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.warns(UserWarning, match="the log will lack some lines"):
        resumed = run(stage, cache=cache)
    unbroken = run(stage, cache=tmp_path / "unbroken")
    assert resumed.details["resumed_from"] == 9
    assert_weights(weights(resumed), weights(unbroken))
    assert log(resumed) == [line for line in log(unbroken) if line["step"] not in (4, 5, 6)]


def test_a_week_of_log_is_written_at_an_even_cost(tmp_path, monkeypatch):
    """A line every 5 s, on a pretend clock."""
    clock, written = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: clock.now))
    context = SimpleNamespace(storage=Storage(), checkpoints=str(tmp_path), attempt="a")
    saver = saving.Saver(Checkpointing(), context, SimpleNamespace(rank=0), lambda lines: written.append(len(lines)))
    loop = SimpleNamespace(state=SimpleNamespace(step=1, log=[]), feed=SimpleNamespace(batches=range(2)))
    week = 7 * 24 * 3600
    for clock.now in range(0, week, 5):
        loop.state.log.append({})
        saver.between_batches(loop, [0, 0, 0])
    first_day, last_day = (sum(n for n in written if day <= 5 * n / 86400 < day + 1) for day in (1, 6))
    assert last_day == pytest.approx(first_day, rel=0.1)
    assert len(loop.state.log) - written[-1] < 11 * 60 / 5  # and it is never more than minutes behind
