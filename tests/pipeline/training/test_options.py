"""The loop's options, each against a loop in plain torch."""

import numpy as np
import pytest
import torch
from learners import Net, Rivals, assert_weights, log, parts, table, training, weights

from pipeline import ConfigError, PipelineError, Task, plan, run
from stages import Evaluate, Supervised
from stages.losses import SquaredError

DATA = table()
X, Y = (torch.from_numpy(DATA[name].values[:22]) for name in "xy")
WHOLE = {"batch_size": 22}  # one step an epoch, so that a reference needs no sample order


def fresh():
    torch.manual_seed(0)
    return Net()


def backward(model):
    model.zero_grad()
    loss = (model(X) - Y).square().mean()
    loss.backward()
    return loss


def state(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("accumulate", [1, 4])
def test_named_optimizer_and_scheduler_with_warm_up_clipping_and_average(cache, accumulate):
    stage = training(
        optimizer={"use": "rmsprop", "lr": 0.01, "momentum": 0.5},
        scheduler={"use": "multi_step", "milestones": [2, 4], "gamma": 0.5, "warmup_steps": 3},
        clip_norm=0.7,
        ema=0.8,
        accumulate=accumulate,
        epochs=6,
        log_every=1,
        **WHOLE,
    )
    result, model = run(stage, cache=cache), fresh()
    rates = [0.0025, 0.005, 0.00375, 0.005, 0.0025, 0.0025]
    optimizer = torch.optim.RMSprop(model.parameters(), momentum=0.5)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.8))
    for optimizer.param_groups[0]["lr"] in rates:
        backward(model)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.7)
        optimizer.step()
        average.update_parameters(model)
    assert [line["lr"] for line in log(result) if "lr" in line] == pytest.approx(rates)
    assert_weights(weights(result), state(average.module), 1e-5)
    held_out = average(torch.from_numpy(DATA.x.values[22:])).detach().numpy() - DATA.y.values[22:]
    assert result.metrics["val/loss"] == pytest.approx(np.mean(held_out**2), rel=1e-4)


def test_parts_of_a_batch_are_weighted_by_their_targets(cache):
    data = DATA.assign(y=DATA.y.where(DATA.x[:, 0] > 0))
    one, many = (run(training(input=parts(data), optimizer="sgd", epochs=2, accumulate=n), cache=cache) for n in (1, 5))
    assert_weights(weights(many), weights(one), 1e-7)


def test_optimizer_that_evaluates_again(cache):
    result, model = run(training(optimizer={"use": "LBFGS", "max_iter": 4}, steps=2, **WHOLE), cache=cache), fresh()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)
    for _ in range(2):
        optimizer.step(lambda: backward(model))
    assert_weights(weights(result), state(model), 1e-4)


class Turning(Supervised):
    def advances_schedule(self, step):
        return step.number == 1


@pytest.mark.parametrize(
    ("scheduler", "rates"),
    [
        ({"use": "ExponentialLR", "gamma": 0.5}, [1] * 4 + [0.5] * 4),
        ({"use": "exponential", "gamma": 0.5, "interval": "step", "every": 3}, [1] * 3 + [0.5] * 3 + [0.25] * 2),
        ({"use": "exponential", "gamma": 0.5, "interval": "manual"}, [1] * 2 + [0.5] * 6),
        ({"use": "constant", "warmup_steps": 1}, [0.5] + [1] * 7),
        ({"use": "cosine"}, (1 + np.cos(np.pi * np.arange(8) / 8)) / 2),
    ],
)
def test_schedules(cache, scheduler, rates):
    task = {"use": Turning, "inputs": ["x"], "targets": ["y"]}
    result = run(training(task=task, scheduler=scheduler, epochs=2, log_every=1), cache=cache)
    assert [line["lr"] * 1000 for line in log(result) if "lr" in line] == pytest.approx(list(rates))


def test_plateau_follows_the_monitored_figure(cache):
    scheduler = {"use": "reduce_lr_on_plateau", "patience": 0, "threshold": 0.9}
    result = run(training(scheduler=scheduler, epochs=4, log_every=1, **WHOLE), cache=cache)
    assert [line["lr"] for line in log(result) if "lr" in line] == pytest.approx([1e-3, 1e-3, 1e-4, 1e-5])


def test_plateau_must_agree_with_maximize(cache):
    scheduler, fields = {"use": "reduce_lr_on_plateau"}, {"maximize": True, "epochs": 2}
    with pytest.raises(ConfigError, match="disagree on whether more of 'val/loss' is better"):
        run(training(scheduler=scheduler, **fields), cache=cache)
    assert run(training(scheduler={**scheduler, "mode": "max"}, **fields), cache=cache).metrics["steps"] == 8


def test_milestone_that_is_never_passed_warns(cache):
    with pytest.warns(UserWarning, match=r"milestones \[60\] are never passed"):
        run(training(scheduler={"use": "multi_step", "milestones": [1, 60]}, epochs=2), cache=cache)


class Watched(Net):
    def __init__(self, expect: str):
        super().__init__()
        self.expect = expect

    def forward(self, x):
        output = super().forward(x)
        flags = torch.backends.cuda.matmul.allow_tf32, torch.are_deterministic_algorithms_enabled()
        assert f"{output.dtype} {flags}" == self.expect
        return output


@pytest.mark.parametrize(
    ("options", "expect"),
    [
        ({"precision": "bf16"}, "torch.bfloat16 (True, False)"),
        ({"precision": "fp16"}, "torch.float16 (True, False)"),
        ({"precision": "tf32"}, "torch.float32 (True, False)"),
        ({"deterministic": True}, "torch.float32 (False, True)"),
    ],
)
def test_precision_is_in_force_and_learns_alike(cache, options, expect):
    usual = {"optimizer": {"use": "sgd", "lr": 0.03}, "epochs": 10}
    result = run(training(model={"use": Watched, "expect": expect}, **options, **usual), cache=cache)
    assert result.metrics["train/loss"] < 0.2 < log(result)[0]["train/loss"]
    assert_weights(weights(result), weights(run(training(**usual), cache=cache)), 0.1)
    assert not torch.are_deterministic_algorithms_enabled()
    assert not torch.backends.cuda.matmul.allow_tf32


class Traced(Net):
    def forward(self, x):
        return super().forward(x) if torch.compiler.is_compiling() else x[:, :1] * torch.nan


def test_compiled_model_runs_compiled_and_keeps_its_names(cache):
    usual = {"steps": 2, "validation": None}
    compiled = run(training(model=Traced, compile="eager", **usual), cache=cache)
    assert_weights(weights(compiled), weights(run(training(**usual), cache=cache)), 1e-6)


def test_early_stopping_keeps_the_best_weights(cache):
    flipped = DATA.assign(y=DATA.y * np.where(np.arange(26) < 22, 1, -1)[:, None].astype("float32"))
    usual = {"input": parts(flipped), "optimizer": {"use": "sgd", "lr": 0.01}}
    result = run(training(epochs=50, early_stopping={"patience": 2}, **usual), cache=cache)
    first = run(training(epochs=1, **usual), cache=cache)
    assert (result.metrics["steps"], result.metrics["best_step"], result.details["stopped_early"]) == (12, 4, True)
    assert result.metrics["val/loss"] == first.metrics["val/loss"]
    assert_weights(weights(result), weights(first))


def test_several_optimizers_and_own_evaluation_step(cache):
    stage = training(task=Rivals, optimizer={"use": "sgd", "lr": 0.1}, optimizers={"last": "adam"}, steps=3, **WHOLE)
    result, model = run(Evaluate(input=stage, split="val", batch_size=3), cache=cache), fresh()
    first, last = torch.optim.SGD(model.first.parameters(), 0.1), torch.optim.Adam(model.last.parameters())
    for step in range(3):
        backward(model)
        first.step()
        if not step % 2:
            model.zero_grad()
            (model(X) - Y).abs().mean().backward()
            last.step()
    assert_weights(weights(result.stages["train"]), state(model), 1e-5)
    y = DATA.y.values[22:]
    figures = {"loss": y.mean(), "mean": y.mean(), "n": 4, "low": y.min(), "high": y.max(), "median": np.median(y)}
    assert result.metrics == pytest.approx({**figures, "samples": 4}, rel=1e-5)
    assert {"train/bias", "train/first/loss", "train/last/loss", "val/median"} < result.stages["train"].metrics.keys()


class Slopes(Task):
    """Fits a derivative of the model, to noisy targets, as forces and masks do."""

    needs_gradients = True

    def training_step(self, model, batch, step):
        x = batch["x"].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=step.training)
        noise = torch.tensor([generator.normal() for generator in step.generators(batch)])
        return (slope[:, 0] - noise).square().sum(), len(x), {"noise": noise}


def test_draws_depend_on_the_sample_and_epoch_alone_and_evaluation_may_differentiate(cache):
    small, large = (log(run(training(task=Slopes, epochs=2, batch_size=size), cache=cache)) for size in (3, 8))
    assert [line["train/noise"] for line in small] == pytest.approx([line["train/noise"] for line in large])
    assert small[0]["train/noise"] != pytest.approx(small[1]["train/noise"])
    assert small[0]["val/noise"] == small[1]["val/noise"]


def huber(predicted, target, delta: float = 1.0):
    return torch.nn.functional.huber_loss(predicted, target, reduction="none", delta=delta)


def within(predicted, truth, limit: float = 1.0):
    return abs(predicted - truth) < limit


@pytest.mark.parametrize("use", [huber, "torch.nn:HuberLoss"])
def test_own_loss_and_metric(cache, use):
    task = {"use": "supervised", "inputs": ["x"], "targets": ["y"], "loss": {"use": use, "delta": 0.5}}
    stage = training(task=task, optimizer={"use": "sgd", "lr": 0}, epochs=1)
    scores = Evaluate(input=stage, split="train", metrics=[{"use": within, "limit": 2}], baselines=["climatology"])
    result, error = run(scores, cache=cache), (fresh()(X) - Y).abs().detach().numpy()
    expected = np.where(error < 0.5, error**2 / 2, 0.5 * (error - 0.25)).mean()
    assert result.stages["train"].metrics["train/loss"] == pytest.approx(expected, rel=1e-5)
    assert result.metrics["y/within"] == pytest.approx((error < 2).mean())
    assert result.metrics["climatology/y/within"] == pytest.approx((abs(Y - Y.mean()) < 2).float().mean())


def test_infinite_loss_names_the_step_and_the_sample(cache):
    data = DATA.copy(deep=True)
    data.y[13] = 1e30
    with pytest.raises(PipelineError, match=r"the loss is inf at step [1-4], on the samples that start at rows \[13\]"):
        run(training(input=parts(data), epochs=1), cache=cache)


class Root(Net):
    """Its loss is finite at first, and its gradient is not."""

    def forward(self, x):
        return super().forward(x) + (0 * self.last.bias).sqrt()


def test_samples_are_not_blamed_for_an_earlier_update(cache):
    with pytest.raises(PipelineError, match=r"the parameter 'last.bias' holds NaN after step 1"):
        run(training(model=Root, epochs=1), cache=cache)
    with pytest.raises(PipelineError, match=r"the gradient's norm is nan at step 1, on the samples"):
        run(training(model=Root, epochs=1, clip_norm=1), cache=cache)


def test_validation_without_targets_does_not_choose_an_epoch_silently(cache):
    data = DATA.copy(deep=True)
    data.y[22:] = np.nan
    with pytest.warns(UserWarning, match="'val/loss' is NaN, so this epoch cannot be the best"):
        result = run(training(input=parts(data), epochs=1, weights="best"), cache=cache)
    assert "best_step" not in result.metrics


@pytest.mark.parametrize("missing", [[], [np.nan], [np.inf, -np.inf]])
def test_loss_leaves_out_what_has_no_target(missing):
    target = torch.tensor([1.0, -2.0, *missing])
    predicted = torch.full_like(target, 3.0, requires_grad=True)
    total, count = SquaredError().total(predicted, target)
    total.backward()
    assert (total.item(), count, predicted.grad.tolist()) == (29, 2, [4, 10, *[0] * len(missing)])


def test_lazy_layers_get_their_shapes(cache):
    result = run(training(model={"use": torch.nn.LazyLinear, "out_features": 1}, steps=1), cache=cache)
    assert weights(result)["weight"].shape == (1, 3)


class Plain:
    pass


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"optimizers": {"critic": "sgd"}}, "no optimizer 'critic'"),
        ({"monitor": "val/los", "weights": "best"}, "did you mean 'val/loss'"),
        ({"input": DATA, "early_stopping": {"patience": 1}}, "there is no validation split"),
        ({"compile": "fast"}, "no backend 'fast'"),
        ({"init_from": "/no/such/model"}, "holds no model.safetensors"),
        ({"model": {"use": torch.nn.Linear, "in_features": 3, "out_features": 2}}, r"return \(6, 1\) for 'y'"),
        (
            {"task": {"use": "supervised", "inputs": ["x"], "targets": ["z"]}},
            "no variable 'z' with a value in every row",
        ),
        ({"task": "forecast"}, "needs a time axis"),
        ({"model": Plain}, "not a torch.nn.Module"),
    ],
)
def test_mistakes(cache, fields, message):
    with pytest.raises(ConfigError, match=message):
        run(training(epochs=1, **fields), cache=cache)


def test_unknown_optimizer_suggests_torchs_own():
    with pytest.raises(ValueError, match="did you mean 'Adagrad'"):
        training(optimizer="Adagard", epochs=1)


def test_how_a_run_is_watched_is_in_no_key(cache):
    watched = {"checkpoint": {"every_steps": 2}, "log_every": 1, "compile": True, "trackers": ["tensorboard"]}
    assert (
        plan(training(epochs=1, **watched), cache=cache)["train"].key
        == plan(training(epochs=1), cache=cache)["train"].key
    )
