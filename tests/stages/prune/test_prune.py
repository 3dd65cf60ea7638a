"""`prune`, and the checkpoints of refinements. Expected masks come from torch's own pruning, or from autograd."""

import copy
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.utils.prune as torch_prune
from learners import Crash, Net, Rivals, assert_weights, crash_at, log, table, training, weights

from pipeline import (
    ConfigError,
    FunctionEvaluator,
    PipelineError,
    Refinement,
    TensorHook,
    events,
    load_model,
    pictures,
    run,
)
from stages import Evaluate, Prune, Pruner

MATRICES = ("first.weight", "last.weight")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("prune")


def dense(**fields):
    usual = {"model": {"use": Net, "norm": True, "dropout": 0.2}, "optimizer": {"use": "adam", "lr": 0.02}}
    return training(**{**usual, "epochs": 3, "log_every": 1, **fields})


def zeros(result):
    return {name: weights(result)[name] == 0 for name in MATRICES}


@pytest.mark.parametrize("scope", ["global", "layer"])
def test_magnitude_agrees_with_torch_and_fine_tuning_holds_the_zeros(home, scope):
    stage = Prune(input=dense(), sparsity=0.25, scope=scope)
    result = run(Evaluate(input=stage, split="val"), cache=home)
    pruned, module = result.stages["prune"], load_model(result.stages["train"].url).module
    if scope == "global":
        pairs = [(module.first, "weight"), (module.last, "weight")]
        torch_prune.global_unstructured(pairs, torch_prune.L1Unstructured, amount=37)
    else:
        torch_prune.l1_unstructured(module.first, "weight", 28)
        torch_prune.l1_unstructured(module.last, "weight", 10)
    expected = {f"{name}.weight": getattr(module, name).weight_mask.numpy() == 0 for name in ("first", "last")}
    np.testing.assert_equal(zeros(pruned), expected)
    kept = ~expected["first.weight"]
    assert (weights(pruned)["first.weight"] != weights(result.stages["train"])["first.weight"])[kept].mean() > 0.5
    assert pruned.metrics["sparsity"] == sum(mask.sum() for mask in expected.values()) / 148
    assert pruned.metrics["dense/val/loss"] == pytest.approx(result.stages["train"].metrics["val/loss"])
    assert pruned.metrics["val/loss"] == pytest.approx(result.metrics["y/rmse"] ** 2, rel=1e-5)
    bars, _ = pictures.parse(Path(pruned.url, "pictures.json").read_bytes())
    assert bars.series["pruned"] == pytest.approx([mask.mean() for mask in expected.values()])


@pytest.mark.slow
def test_gradient_importance_is_the_same_on_two_ranks_and_learns_nothing(home):
    """One batch is all the training rows, so autograd gives the expected scores."""
    trained = dense(batch_size=22, accumulate=2, epochs=5)
    stage = Prune(input=trained, sparsity=0.5, importance="gradient", batches=2, scope="global", finetune=False)
    result = run(stage, cache=home)
    module, data = load_model(result.stages["train"].url).module, table().isel(sample=slice(22))
    torch.nn.functional.mse_loss(module(torch.tensor(data.x.values)), torch.tensor(data.y.values)).backward()
    scores = {n: (p * p.grad).detach().abs().numpy() for n, p in module.named_parameters() if n in MATRICES}
    median = np.median(np.concatenate([part.ravel() for part in scores.values()]))
    expected = weights(result.stages["train"])
    expected |= {name: np.where(scores[name] < median, 0, expected[name]) for name in MATRICES}
    assert_weights(weights(result), expected)
    shared = Prune(**{**dict(stage), "resources": {"ranks": 2}})
    again = run(shared, cache=home, force=shared)
    assert (again.status, again.stages["train"].status) == ("ran", "cached")
    assert_weights(weights(again), expected)


def test_killed_fine_tuning_continues_to_the_same_weights(home, cache):
    fields = {"sparsity": 0.8, "importance": "gradient", "batches": 1, "rounds": 2, "steps": 6}
    stage = Prune(input=dense(ema=0.5), checkpoint={"every_steps": 1}, optimizer={"use": "adam", "lr": 0.01}, **fields)
    whole, started, steps = run(stage, cache=home), [], []
    run(stage.input, cache=cache)

    def crash_in_the_second_round(event):
        started.extend([event] if isinstance(event, events.TrainingStarted) else [])
        return len(started) == 2 and crash_at(4)(event)

    with pytest.raises(Exception) as caught:
        run(stage, cache=cache, listeners=[crash_in_the_second_round])
    assert isinstance(caught.value.__cause__ or caught.value, Crash)
    resumed = run(stage, cache=cache, listeners=[lambda e: isinstance(e, events.StepsLogged) and steps.append(e.step)])
    assert steps == [1, 1, 4, 5, 6]  # each round's importance is measured again
    assert_weights(weights(resumed), weights(whole))
    assert log(resumed) == log(whole)
    assert [line["step"] for line in log(whole) if "lr" in line] == list(range(1, 13))
    assert {line["lr"] for line in log(whole) if "lr" in line} == {0.01}
    assert whole.metrics["sparsity"] == 119 / 148


def test_a_signal_stops_fine_tuning_with_a_checkpoint(home):
    stage, steps = Prune(input=dense(), sparsity=0.6, steps=7), []
    run(stage.input, cache=home)

    def listen(event):
        if isinstance(event, events.StepsLogged):
            steps.append(event.step)
            if event.step == 2:
                signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(PipelineError, match="stopped by SIGUSR1, with a checkpoint at step 3"):
        run(stage, cache=home, listeners=[listen])
    run(stage, cache=home, listeners=[listen])
    assert steps == [1, 2, 3, 4, 5, 6, 7]


class Watching(Refinement):
    def refine(self, model, evaluator, world):
        hook = TensorHook(model.last.weight, "last", lambda buffer: buffer.append)
        evaluator.register_hooks([hook])
        evaluator.finetune()
        return {"seen": len(hook.buffer)}


def test_fine_tuning_that_fills_buffers_starts_again(home):
    stage = Watching(input=dense(), steps=5, checkpoint={"every_steps": 1})
    run(stage.input, cache=home)
    with pytest.raises(Exception) as caught:
        run(stage, cache=home, listeners=[crash_at(4)])
    assert isinstance(caught.value.__cause__ or caught.value, Crash)
    assert run(stage, cache=home).metrics == {"seen": 5}


def test_every_optimizers_weights_stay_pruned(home):
    stage = Prune(input=dense(task=Rivals), sparsity=0.5, importance="gradient", batches=2, steps=3)
    with pytest.warns(UserWarning, match="no gradient for 'last.weight'"):
        found = zeros(run(stage, cache=home))
    assert [int(mask.sum()) for mask in found.values()] == [56, 19]


class Odd(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.spectral = torch.nn.Parameter(torch.randn(4, 5, dtype=torch.cfloat))
        self.biases, self.token = torch.nn.Parameter(torch.ones(2, 5)), torch.nn.Parameter(torch.ones(1, 1, 5))
        self.ties = torch.nn.Linear(5, 4)
        torch.nn.init.ones_(self.ties.weight)

    def forward(self, x):
        assert self.training  # as a model of forces must be, to keep its graph
        return self.ties((x.cfloat() @ self.spectral).abs() + self.biases.sum(0) * self.token[0])


def test_relative_scope_is_blind_to_a_layers_scale():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[0].weight.data, model[1].weight.data = torch.tensor([[1, -2], [3, 4.0]]), torch.tensor([[6, 5], [7, 8]]) / 1e3
    evaluator = FunctionEvaluator(None, model, torch.optim.SGD(model.parameters()), None)
    evaluator.bind_model(model)
    pruner = Pruner(evaluator)
    # The scores are 1/30, 4/29, 9/25, 1; and 36/149, 25/174, 49/113, 1.
    pruner.cut(pruner.magnitudes(), 5 / 8)
    assert [(layer.weight != 0).flatten().tolist() for layer in model] == [[0, 0, 0, 1], [0, 0, 1, 1]]


def test_pruner_over_a_function_with_complex_and_equal_weights():
    def train(model, optimizer, criterion, scheduler, max_steps, max_epochs):
        for x in torch.randn(max_steps, 8, 4):
            optimizer.zero_grad()
            criterion(model(x), x).backward()
            optimizer.step()

    model = Odd()
    optimizer, before = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())
    evaluator = FunctionEvaluator(train, model, optimizer, torch.nn.functional.mse_loss, max_steps=3)
    evaluator.bind_model(model)
    pruner = Pruner(evaluator)
    assert all((scores > 0).all() for scores in pruner.sensitivities(2).values())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    pruner.cut(pruner.magnitudes(), 0.35, "layer")
    pruner.finetune()
    assert pruner.counts() == {"spectral": (20, 7), "ties.weight": (20, 7)}
    assert torch.equal(model.spectral == 0, before["spectral"].abs() <= before["spectral"].abs().flatten().sort()[0][6])

    assert list(Pruner(evaluator, include=["ties", "token"]).counts()) == ["token", "ties.weight"]
    assert list(Pruner(evaluator, exclude=["t*"]).counts()) == ["spectral"]
    with pytest.raises(
        ConfigError, match=r"'spectrl' matches none of the model's parameters\n.*did you mean 'spectral'"
    ):
        Pruner(evaluator, exclude=["spectrl"])
    with pytest.warns(UserWarning, match="'spectral' has no weight left"):
        pruner.cut({"spectral": torch.zeros(4, 5), "ties.weight": torch.ones(4, 5)}, 0.7, "global")


def test_layers_that_the_training_froze_stay_as_they_are(home):
    result = run(Prune(input=dense(freeze=["first", "middle"], epochs=1), sparsity=0.5), cache=home)
    before, after = weights(result.stages["train"]), weights(result)
    assert {name for name in before if not np.array_equal(before[name], after[name])} == {"last.weight", "last.bias"}
