"""Several runs on three real ranks, against the same on one. They share one launch, which is the slow part."""

import os
import signal
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
import pytest
import torch
from learners import Crash, Net, Rivals, Transposed, assert_weights, crash_at, parts, table, training, weights

from pipeline import Outcome, PipelineError, launch, run
from pipeline.training.fit import FitSettings, fit
from pipeline.training.settings import settings_from
from stages import Supervised, Train


class Branches(Net):
    """Has a layer that only some batches use, and one that none does."""

    def __init__(self):
        super().__init__()
        self.rare, self.idle = torch.nn.Linear(3, 1), torch.nn.Linear(3, 1)

    def forward(self, x):
        chosen = x[:, :1] > 1
        return super().forward(x) + (self.rare(x) * chosen if chosen.any() else 0)


class Double(Net):
    def __init__(self):
        super().__init__()
        self.double()

    def forward(self, x):
        return super().forward(x.double())


class Uneven(Supervised):
    """Its count changes without notice in the fifth step, which is the first after a checkpoint."""

    def training_step(self, model, batch, step):
        total, count = super().training_step(model, batch, step)
        return total, count * (7 if step.number == 4 else 1)


class Counting(Supervised):
    """Notes at each step how many collectives have been started."""

    seen: ClassVar[list[int]] = []

    def training_step(self, model, batch, step):
        if step.training:
            self.seen.append(torch.distributed.group.WORLD._get_sequence_number_for_group())
        return super().training_step(model, batch, step)


UNEVEN = {"task": {"use": Uneven, "inputs": ["x"], "targets": ["y"]}, "batch_size": 3, "epochs": 1}
SGD = {"optimizer": {"use": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}}
RECOMPUTED = {"activation_checkpointing": ["middle.0", "last"]}
DATA = parts(table(22), held_out=2)  # the last batch of 9 leaves two ranks empty, and validation one
RUNS = {
    "noisy": {"model": {"use": Net, "dropout": 0.3}, "checkpoint": {"every_steps": 4}, "log_every": 1, **UNEVEN},
    "uneven": {**UNEVEN, **SGD},
    "plain": {"checkpoint": {"every_steps": 4}, "log_every": 1, **SGD},
    "synchronised": {"model": {"use": Net, "norm": True}, "sync_batch_norm": True, **SGD},
    "recomputed": {"model": {"use": Transposed, "norm": True}, "sync_batch_norm": True, **RECOMPUTED, **SGD},
    "unused": {"model": Branches, "accumulate": 2, "clip_norm": 1, **SGD},
    "rivals": {"task": Rivals, **SGD},
    "double": {"model": Double, "optimizer": {"use": "lbfgs", "max_iter": 2, "lr": 0.1}, "epochs": 1},
    "half": {"precision": "fp16", "accumulate": 2, "optimizer": {"use": "sgd", "lr": 0}, "epochs": 1},
    "counted": {**UNEVEN, "task": {**UNEVEN["task"], "use": Counting}},
}
STAGES = {name: training(input=DATA, **{"batch_size": 9, "epochs": 3, **fields}) for name, fields in RUNS.items()}


def scenarios(context, stages, world):
    def attempt(name, series, label, listener=None):
        own = replace(context, folder=f"{context.folder}/{label}", checkpoints=f"{context.checkpoints}/{series}")
        own.write("run.json", b"{}")
        world.gather(None)
        # Every rank hears the listener, so that all of them crash.
        loud = Loud(**{**vars(world), "listener": listener or (lambda _: None)})
        outcome = fit(settings_from(stages[name], FitSettings), own, loud)
        return {**outcome.metrics, **outcome.details}

    class Loud(type(world)):
        def emit(self, event):
            self.listener(event)

    def signal_one(event):
        if world.rank == 2 and getattr(event, "step", 0) == 4:
            os.kill(os.getpid(), signal.SIGTERM)

    found = {name: attempt(name, name, name) for name in stages}
    found["collectives"] = np.diff(stages["counted"].task.seen).tolist()
    with pytest.raises(Crash):
        attempt("noisy", "crashed", "lost", crash_at(6))
    found["resumed"] = attempt("noisy", "crashed", "resumed")
    with pytest.raises(PipelineError) as caught:
        attempt("plain", "signalled", "stopped", signal_one)
    found["stops"] = world.gather(caught.value.message)
    if world.rank == 0:
        alone = replace(context, folder=f"{context.folder}/alone", checkpoints=f"{context.checkpoints}/signalled")
        alone.write("run.json", b"{}")
        found["alone"] = fit(settings_from(stages["plain"], FitSettings), alone, replace(world, size=1)).details
    return Outcome(details=found)


class Scenarios(Train):
    def run(self, context, emit):
        return launch(partial(scenarios, context, STAGES), self.resources, emit)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    stage = Scenarios(**{**dict(STAGES["plain"]), "resources": {"ranks": 3}})
    return run(stage, cache=tmp_path_factory.mktemp("three"))


@pytest.mark.parametrize("name", ["plain", "uneven", "synchronised", "recomputed", "unused", "rivals", "double"])
def test_three_ranks_equal_one(three, cache, name):
    one = run(STAGES[name], cache=cache)
    assert_weights(weights(f"{three.url}/{name}"), weights(one), 2e-5)
    figures = {key: value for key, value in one.metrics.items() if key != "data_wait"}
    assert {key: three.details[name][key] for key in figures} == pytest.approx(figures, rel=1e-3, abs=1e-6)


def test_scaling_the_loss_for_fp16_leaves_its_sums_alone(three, cache):
    one = run(Train(**{**dict(STAGES["half"]), "precision": "fp32"}), cache=cache)
    assert three.details["half"]["train/loss"] == pytest.approx(one.metrics["train/loss"], rel=2e-3)


def test_a_steps_sums_cost_no_collective_once_its_count_can_be_foreseen(three):
    """DDP makes two: for the gradient, and for the parameters that were used."""
    assert three.details["collectives"][:5] == [3, 3, 2, 2, 2]


def test_resumed_on_three_ranks_has_the_same_bits(three):
    assert three.details["resumed"]["resumed_from"] == 4
    assert_weights(weights(f"{three.url}/resumed"), weights(f"{three.url}/noisy"))


def test_signal_to_one_rank_stops_all_at_one_step_and_another_rank_count_goes_on(three):
    assert three.details["stops"] == ["stopped by SIGTERM, with a checkpoint at step 5"] * 3
    assert three.details["alone"]["resumed_from"] == 5
    assert_weights(weights(f"{three.url}/alone"), weights(f"{three.url}/plain"), 2e-5)
