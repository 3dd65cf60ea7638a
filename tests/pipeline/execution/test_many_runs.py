"""Failures that stop only their dependents, stages side by side, and the debugger."""

import json
import subprocess
from pathlib import Path

import pytest
from helpers import COMMAND, cli, weather, write
from learners import assert_weights, weights

from pipeline.execution import side_by_side

JOBS = """
    import os, time
    from pathlib import Path
    from pipeline import Job, Outcome, Stage

    class Divide(Job):
        by: int

        def run(self, context, emit):
            numerator = 6
            return Outcome({"value": numerator // self.by})

    class Gather(Job):
        of: tuple[Job, ...]

        def run(self, context, emit):
            return Outcome({"count": len(self.of)})

    class Tolerant(Gather):
        def without_failed(self, inputs):
            return self.model_copy(update={"of": [job for i, job in enumerate(self.of) if f"of.{i}" not in inputs]})

    class Meet(Job):
        number: int

        def run(self, context, emit):
            Path(context.cache, f"here-{self.number}").touch()
            for _ in range(1200):
                if Path(context.cache, f"here-{1 - self.number}").exists():
                    return Outcome(details={"gpus": os.environ["CUDA_VISIBLE_DEVICES"]})
                time.sleep(0.05)
"""
DIVIDING = """
    stages:
      part: {use: "mine.py:Divide", sweep: {by: [1, 0, 3]}}
      all: {use: "mine.py:Gather", of: ["part[*]"]}
      rest: {use: "mine.py:Tolerant", of: ["part[*]"]}
"""


def test_a_failure_stops_only_its_dependents(tmp_path):
    write(tmp_path / "mine.py", JOBS)
    catalog = write(tmp_path / "c.yaml", DIVIDING)
    reply = cli("run", catalog)
    rows = {line.split()[0]: line.split()[1] for line in reply.out.splitlines()[::-1] if len(line.split()) > 1}
    assert reply.status == 1 and reply.err.count("ZeroDivisionError") == 1
    expected = {"part[by=1]": "ran", "part[by=0]": "failed", "part[by=3]": "ran", "all": "skipped", "rest": "ran"}
    assert rows.items() >= expected.items()
    assert "ZeroDivisionError" in reply.out
    listed = [line.split() for line in cli("runs", catalog).out.splitlines()]
    assert [(row[1], row[-1]) for row in listed if row and row[0].startswith("part@")] == [("failed", "0")]
    stages = json.loads(cli("run", catalog, "--json").out)["stages"]
    assert [stage["status"] for stage in stages.values()] == ["cached", "failed", "cached", "cached"]
    assert cli("gc", catalog, "--delete").status == 0
    assert json.loads(cli("show", catalog, "rest", "--json").out)["metrics"] == {"count": 2}


def test_the_debugger_stops_in_the_users_frame(tmp_path):
    write(tmp_path / "mine.py", JOBS)
    catalog = write(tmp_path / "c.yaml", DIVIDING)
    typed = "p numerator * 7, self.by\nquit\n"
    done = subprocess.run([*COMMAND, "run", catalog, "--pdb"], input=typed, capture_output=True, text=True, timeout=99)
    assert done.returncode == 1 and "(42, 0)" in done.stderr


def test_jobs_run_at_the_same_time_each_with_its_own_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(side_by_side, "_visible_gpus", lambda: ["4", "7"])
    write(tmp_path / "mine.py", JOBS)
    entries = 'stages: {meet: {use: "mine.py:Meet", sweep: {number: [0, 1]}}, bad: {use: "mine.py:Divide", by: 0}}'
    reply = cli("run", write(tmp_path / "c.yaml", entries), "--jobs", 3, "--json")
    stages = json.loads(reply.out)["stages"]
    assert {stages[f"meet[number={number}]"]["gpus"] for number in (0, 1)} == {"4", "7"}
    assert reply.status == 1 and "mine.py:10" in stages["bad"]["error"]


@pytest.mark.slow
def test_variants_side_by_side_end_with_the_same_weights(tmp_path):
    weather(12).to_netcdf(tmp_path / "air.nc")
    catalog = write(
        tmp_path / "c.yaml",
        """
        stages:
          raw: {use: fetch, url: air.nc}
          scaled: {use: normalize, input: raw}
          model:
            use: train
            input: scaled
            task: forecast
            model: {use: token_transformer, width: 4, heads: 1, depth: 1}
            steps: 3
            sweep: {seed: [0, 1]}
        """,
    )
    alone = cli("run", catalog, "--json").stages
    together = cli("run", catalog, "--json", "--jobs", 2, "--cache", tmp_path / "other").stages
    for name in ("model[seed=0]", "model[seed=1]"):
        assert_weights(weights(together[name]["url"]), weights(alone[name]["url"]))
        assert Path(together[name]["url"], "parts.json").exists()
