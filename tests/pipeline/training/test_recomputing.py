"""Activation checkpointing keeps less, and changes no result."""

from types import SimpleNamespace

import pytest
import torch
from learners import Net, assert_weights, training, weights
from torch import nn

from pipeline import ConfigError, run
from pipeline.training.recomputing import recomputed


class Blocks(nn.Module):
    """Each block draws random numbers, and has buffers that its own forward pass changes and uses."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 16), nn.Linear(16, 1)
        self.blocks = nn.ModuleList(self.block() for _ in range(3))

    def block(self):
        linear = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))
        return nn.Sequential(linear, nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.3))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(input=x)
        return self.last(x)


@pytest.mark.parametrize("options", [{}, {"activation_checkpointing": ["blocks.*"], "compile": "eager"}])
def test_the_weights_and_buffers_have_the_same_bits(tmp_path, options):
    stage = training(model=Blocks, steps=3, **{"activation_checkpointing": True, **options})
    expected = run(training(model=Blocks, steps=3), cache=tmp_path / "plain")
    found = run(stage, cache=tmp_path / "recomputed")
    assert_weights(weights(found), weights(expected))
    assert found.key == expected.key


def test_only_the_inputs_of_blocks_are_kept():
    def kept():
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
            model(torch.ones(50, 3))
        return shapes.count((50, 16))

    model = Blocks()
    usual = kept()
    with recomputed(model, True):
        assert kept() <= 3 + 1  # and the last layer's
    assert kept() == usual > 12


@pytest.mark.parametrize(("given", "message"), [(True, "no list of blocks"), (["frist"], "did you mean 'first'")])
def test_a_choice_of_nothing_is_refused(cache, given, message):
    with pytest.raises(ConfigError, match=message):
        run(training(model=Net, steps=1, activation_checkpointing=given), cache=cache)


class Boxed(nn.Linear):
    def forward(self, box):
        return super().forward(box.values)


def test_torch_learns_the_device_whose_random_numbers_it_must_replay(monkeypatch):
    """It looks among the positional arguments. A CPU's numbers are always replayed, so only a GPU would go wrong."""
    found, infer = [], torch.utils.checkpoint._infer_device_type
    monkeypatch.setattr(torch.utils.checkpoint, "_infer_device_type", lambda *own: found.append(infer(*own)) or "cpu")
    with torch.device("meta"):
        model, values = nn.Sequential(nn.Dropout(), Boxed(2, 2)), torch.ones(3, 2)
    with recomputed(model, ["*"]):
        model[0](input=values)
        model[1](SimpleNamespace(values=values))
    assert found == ["meta", "meta"]


@pytest.mark.slow
def test_a_compiled_block_without_buffers_gets_its_named_arguments():
    class Scaled(nn.Linear):
        def forward(self, x, *, by):
            return super().forward(x).sin() * by

    blocks, x = nn.ModuleList([Scaled(2, 2)]), torch.ones(3, 2)
    expected = torch.autograd.grad(blocks[0](x, by=3).sum(), blocks[0].weight)
    with recomputed(blocks, True):
        loss = torch.compile(lambda x: blocks[0](x, by=3).sum(), backend="aot_eager", fullgraph=True)(x)
        torch.testing.assert_close(torch.autograd.grad(loss, blocks[0].weight), expected)
