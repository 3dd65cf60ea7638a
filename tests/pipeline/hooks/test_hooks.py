"""The evaluator, over plain functions, Lightning and our own loop. All three must behave alike."""

import copy
import runpy

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import ROOT
from learners import parts, training, weights
from torch import nn

from pipeline import (
    BackwardHook,
    ConfigError,
    ForwardHook,
    FunctionEvaluator,
    LightningEvaluator,
    Refinement,
    Task,
    TensorHook,
    load_model,
    run,
)
from stages import Evaluate

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec|has `__len__` defined)")

RANDOM = torch.Generator().manual_seed(0)
IMAGES, LABELS = torch.randn(160, 1, 28, 28, generator=RANDOM), torch.randint(10, (160,), generator=RANDOM)
BATCHES = list(zip(IMAGES[:128].split(32), LABELS[:128].split(32), strict=True))  # four steps an epoch
SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 5e-4}


class Digits(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3, stride=3), nn.BatchNorm2d(4), nn.ReLU())
        self.left, self.right = nn.Conv2d(4, 4, 3, groups=2), nn.Conv2d(4, 4, 3, groups=4)
        self.head = nn.Linear(4 * 7 * 7, 10)

    def forward(self, x):
        x = self.stem(x)
        return self.head((self.left(x) + self.right(x)).flatten(1))


def recipes(parameters):
    optimizer = torch.optim.SGD(parameters, **SGD)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1)


def train(model, optimizer, criterion, scheduler, max_steps, max_epochs):
    model.train()
    for step in range(min(max_steps or 999, 4 * (max_epochs or 999))):
        images, labels = BATCHES[step % 4]
        optimizer.zero_grad()
        criterion(model(images), labels).backward()
        optimizer.step()
        if step % 4 == 3:
            scheduler.step()


def held_out_loss(model):
    return float(nn.functional.cross_entropy(model.eval()(IMAGES[128:]), LABELS[128:]).detach())


def over_functions(check, _):
    model = Digits()
    optimizer, scheduler = recipes(model.parameters())
    options = {"evaluate": lambda m: {"default": held_out_loss(m)}, "max_steps": 10, "dummy_input": IMAGES[:2]}
    check(FunctionEvaluator(train, model, optimizer, nn.functional.cross_entropy, scheduler, **options))


def lightning_parts():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.example_input_array = Digits(), IMAGES[:2]

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def test_step(self, batch):
            self.log_dict({"default": self.training_step(batch), "other": 1.0})

        def configure_optimizers(self):
            optimizer, scheduler = recipes(self.parameters())
            return [optimizer], [scheduler]

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(BATCHES, batch_size=None)

        def test_dataloader(self):
            return torch.utils.data.DataLoader([(IMAGES[128:], LABELS[128:])], batch_size=None)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return Module, Data(), {"max_steps": 10, "accelerator": "cpu", **quiet}


def over_lightning(check, _):
    module, data, options = lightning_parts()
    check(LightningEvaluator(module(), data, options))


@pytest.mark.slow
def test_a_trainer_and_a_data_module_as_in_nni():
    make, data, options = lightning_parts()
    trainer, module, steps = pytest.importorskip("lightning").Trainer(**options), make(), []
    expected = copy.deepcopy(module.model)
    evaluator = LightningEvaluator(trainer, data, IMAGES[:3])
    trainer.fit(make(), datamodule=data)  # its owner may go on to use it
    with pytest.raises(ConfigError, match="cannot train a plain Digits"):
        evaluator.bind_model(Digits())
    evaluator.bind_model(module)
    evaluator.patch_optimizer_step(after=[lambda: steps.append(1)])
    for call, total in (
        (evaluator.finetune, 10),
        (lambda: evaluator.train(max_epochs=3), 22),
        (evaluator.finetune, 32),
    ):
        optimizer, scheduler = recipes(expected.parameters())
        train(expected, optimizer, nn.functional.cross_entropy, scheduler, total - len(steps), None)
        call()
        assert len(steps) == total
    torch.testing.assert_close(module.model.state_dict(), expected.state_dict())
    assert evaluator.evaluate()[0] == pytest.approx(held_out_loss(expected), rel=1e-5)
    assert len(evaluator.get_dummy_input()) == 3
    with pytest.raises(ConfigError, match="has run already"):
        LightningEvaluator(trainer=trainer, data_module=data)


class Classify(Task):
    def training_step(self, model, batch, step):
        loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"], reduction="sum")
        return loss, len(batch["label"])


CHECKS = []


class Checking(Refinement):
    def refine(self, model, evaluator, world):
        __import__("test_hooks").CHECKS.pop()(evaluator)
        evaluator.bind_model(model)


def over_the_loop(check, cache):
    data = xr.Dataset({"image": (("sample", "c", "y", "x"), IMAGES.numpy()), "label": ("sample", LABELS.numpy())})
    fields = {"optimizer": {"use": "sgd", **SGD}, "scheduler": {"use": "exponential", "gamma": 0.1}, "steps": 10}
    CHECKS.append(check)
    run(
        Checking(input=training(input=parts(data, 32), task=Classify, model=Digits, batch_size=32, **fields)),
        cache=cache,
    )
    assert not CHECKS


FLAVOURS = pytest.mark.parametrize("flavour", [over_functions, over_lightning, over_the_loop])


@FLAVOURS
def test_order_of_events(flavour, cache):
    def check(evaluator):
        model, seen = Digits(), []
        start = model.head.weight.detach().clone()

        def note(name):
            return lambda *_: seen.append((name, "old" if torch.equal(model.head.weight, start) else "new"))

        def patch(name, change):
            return lambda loss: note(name)() or change(loss)

        evaluator.bind_model(model)
        evaluator.patch_loss(patch("first patch", lambda loss: 0 * loss))
        evaluator.patch_loss(patch("second patch", lambda loss: loss + 3 * model.head.weight.sum()))
        evaluator.patch_optimizer_step([note("before 1"), note("before 2")], [note("after")])
        kinds = {"forward": (ForwardHook, model.head), "tensor": (TensorHook, model.stem[0].weight)}
        kinds["backward"] = (BackwardHook, model.head)
        evaluator.register_hooks(
            [kind(target, name, lambda _, n=name: note(n)) for name, (kind, target) in kinds.items()]
        )
        evaluator.train(max_steps=1)
        before = ["forward", "first patch", "second patch", "backward", "tensor", "before 1", "before 2"]
        assert seen == [*((name, "old") for name in before), ("after", "new")]
        # The patches composed in order leave a gradient of 3.
        torch.testing.assert_close(model.head.weight.detach(), start - 0.01 * (3 + 5e-4 * start))

    flavour(check, cache)


@FLAVOURS
def test_buffers_limits_and_unbinding(flavour, cache):
    def keep(buffer):
        return lambda *arguments: buffer.append(arguments)

    def check(evaluator):
        model, steps = Digits(), []
        evaluator.bind_model(model)
        evaluator.patch_optimizer_step(after=[lambda: steps.append(model.head.bias.detach().clone())])
        hooks = [TensorHook(model.left.weight, "t", keep), ForwardHook(model.left, "f", keep)]
        hooks.append(BackwardHook(model.left, "b", keep))
        evaluator.register_hooks(hooks)
        with pytest.warns(UserWarning, match="registered already"):
            evaluator.register_hooks(hooks[:1])
        evaluator.train(max_steps=1)
        [(gradient,)], [(module, inputs, output)], [(_, into, out_of)] = (h.buffer for h in evaluator.get_all_hooks())
        assert (module, gradient.shape) == (model.left, model.left.weight.shape)
        assert (inputs[0].shape, output.shape) == (into[0].shape, out_of[0].shape) == ((32, 4, 9, 9), (32, 4, 7, 7))

        evaluator.remove_all_hooks()
        assert [hook.buffer for hook in hooks] == [[], [], []]
        evaluator.register_hooks(hooks)
        evaluator.finetune()
        assert ([len(hook.buffer) for hook in hooks], len(steps)) == ([10] * 3, 11)
        moves = torch.stack(steps).diff(dim=0).norm(dim=1)
        assert moves[4] < 0.3 * moves[3] and moves[8] < 0.3 * moves[7]  # the schedule acts on the new optimizer

        evaluator.train(max_epochs=3)  # more than the configured ten steps
        assert len(steps) == 11 + 12
        evaluator.revert_optimizer_step()
        evaluator.train(max_steps=2)
        assert (len(steps), len(hooks[0].buffer)) == (23, 24)

        assert evaluator.can_evaluate
        score, metrics = evaluator.evaluate()
        assert score == metrics["default"] == pytest.approx(held_out_loss(model), rel=1e-5)
        assert model(evaluator.get_dummy_input()).shape == (2, 10)

        other, before = Digits(), copy.deepcopy(model.state_dict())
        evaluator.patch_loss(lambda _: pytest.fail("rebinding removes patches"))
        evaluator.bind_model(other)
        evaluator.train(max_steps=1)
        torch.testing.assert_close(model.state_dict(), before)
        assert (evaluator.get_all_hooks(), int(other.stem[1].num_batches_tracked)) == ([], 1)
        evaluator.unbind_model()
        with pytest.raises(ConfigError, match="no model is bound"):
            evaluator.finetune()

    flavour(check, cache)


def test_parameter_groups_follow_their_names():
    model = Digits()
    optimizer, scheduler = recipes([{"params": model.head.parameters()}, {"params": model.left.parameters(), "lr": 0}])
    evaluator = FunctionEvaluator(train, model, optimizer, nn.functional.cross_entropy, scheduler)
    assert not evaluator.can_evaluate
    wrapped = nn.Sequential(Digits())
    with pytest.raises(ConfigError, match=r"no parameter 'head\.weight'"):
        evaluator.bind_model(wrapped)
    evaluator.bind_model(wrapped, {name: f"0.{name}" for name, _ in model.named_parameters()})
    before = copy.deepcopy(wrapped.state_dict())
    evaluator.train(max_steps=2)
    moved = [name for name, tensor in wrapped.named_parameters() if not torch.equal(tensor, before[name])]
    assert moved == ["0.head.weight", "0.head.bias"]


class Prune(Refinement):
    def refine(self, model, evaluator, world):
        weight = model.first.weight
        mask = weight.abs() > weight.abs().median()
        evaluator.patch_optimizer_step(after=[lambda: weight.data.mul_(mask)])
        evaluator.finetune()
        return {"loss": evaluator.evaluate()[0]}


def test_refined_model_is_a_model_like_any_other(cache):
    result = run(Evaluate(input=Prune(input=training(epochs=2)), split="val"), cache=cache)
    pruned = result.stages["prune"]
    assert np.count_nonzero(weights(pruned)["first.weight"]) == 3 * 37 // 2
    assert result.metrics["y/rmse"] ** 2 == pytest.approx(pruned.metrics["loss"], rel=1e-5)
    assert int(load_model(pruned.url).module.first.weight.count_nonzero()) == 3 * 37 // 2


def test_examples_learn_and_agree(tmp_path, monkeypatch):
    """Lightning sees the batches of the plain loop, so each epoch's order reaches it."""
    pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    data = str(ROOT / "catalogs/data/A1B_north_america.nc")
    plain, trainer = (
        runpy.run_path(str(ROOT / "examples" / name))["main"](data, "air_temperature", 3)
        for name in ("own_loop.py", "lightning_trainer.py")
    )
    assert plain[-1] < 0.2 * plain[0]
    assert trainer == pytest.approx(plain, rel=1e-4)
