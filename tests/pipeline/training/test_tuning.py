"""Starting from other weights, and training only some of them."""

import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import cli, write
from learners import FROZEN, Crash, Net, assert_weights, crash_at, table, training, weights

from pipeline import ConfigError, DataError, load_model, plan, run


@pytest.fixture
def state():
    torch.manual_seed(7)
    return Net().state_dict()


def arrays(state):
    return {name: tensor.numpy() for name, tensor in state.items()}


@pytest.mark.parametrize(
    "saved",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "state_dict": state, "optimizer": {"lr": torch.ones(1)}},
        lambda state: {"model": {f"module._orig_mod.{name}": tensor for name, tensor in state.items()}},
    ],
    ids=["plain", "checkpoint", "wrapped"],
)
def test_a_state_dict_loads_as_people_save_it(saved, state, tmp_path, cache):
    torch.save(saved(state), tmp_path / "net.pth")
    assert_weights(weights(run(training(init_from=tmp_path / "net.pth", **FROZEN), cache=cache)), arrays(state))


def test_a_pickle_is_not_run_and_damage_is_named(state, tmp_path, cache):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for extra in (Marker(), argparse.Namespace(lr=1)):
        torch.save({"model": state, "arguments": extra}, tmp_path / "net.pth")
        with pytest.raises(DataError, match="holds more than tensors"):
            run(training(init_from=tmp_path / "net.pth", **FROZEN), cache=cache)
    assert not (tmp_path / "ran").exists()
    (tmp_path / "net.pth").write_bytes((tmp_path / "net.pth").read_bytes()[:900])
    with pytest.raises(DataError, match=r"net\.pth is damaged"):
        run(training(init_from=tmp_path / "net.pth", **FROZEN), cache=cache)


def test_a_part_is_loaded_under_other_names_and_the_rest_is_listed(state, tmp_path, cache):
    stored = {"stem.weight": state["first.weight"], "stem.bias": state["first.bias"], "last.weight": torch.ones(9, 37)}
    safetensors.torch.save_file(stored, file := tmp_path / "net.safetensors")
    fresh, rename = weights(run(training(**FROZEN), cache=cache)), {"^stem": "first"}
    for init in ({"skip": ["last"]}, {"only": ["first.*"]}, {"strict": False}):
        with pytest.warns(UserWarning, match="did not load last.weight, last.bias, and did not use the stored last.w"):
            result = run(training(init_from=file, init={"rename": rename, **init}, **FROZEN), cache=cache)
        assert_weights(weights(result), fresh | {name: state[name].numpy() for name in ("first.weight", "first.bias")})
        listed = json.loads(Path(result.url, "run.json").read_text())["init"]
        assert (
            listed == result.details["init"] == {"not_loaded": ["last.weight", "last.bias"], "unused": ["last.weight"]}
        )
    for init, message in [
        ({"rename": rename}, r"Missing keys: last.bias. last.weight is stored as \(9, 37\), not \(1, 37\)"),
        ({"rename": rename, "skip": ["lsat"]}, "'lsat' matches none"),
        ({"rename": {"steam": "first"}}, "no stored name has 'steam'"),
        ({"rename": {"stem": "last"}}, "two tensors the name 'last.weight'"),
        ({"strict": False}, "do not fit the model"),
    ]:
        with pytest.raises(ConfigError, match=message):
            run(training(init_from=file, init=init, **FROZEN), cache=cache)


def test_a_model_of_the_hub_is_keyed_by_its_content(state, tmp_path, cache, monkeypatch):
    """The hub's own client reads a cache that is laid out as it leaves one, in two shards."""
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    home, commit = tmp_path / "hub/models--lab--net", "a" * 40
    write(home / "refs/main", commit)
    shards = {name: f"{name.partition('.')[0]}.safetensors" for name in state}
    index = write(home / "snapshots" / commit / "model.safetensors.index.json", json.dumps({"weight_map": shards}))

    def publish(shard, digest):
        blob = write(home / "blobs" / digest, "")
        safetensors.torch.save_file({name: state[name] for name in state if shards[name] == shard}, blob)
        index.with_name(shard).unlink(missing_ok=True)
        index.with_name(shard).symlink_to(blob)

    publish("first.safetensors", "one")
    publish("last.safetensors", "two")
    stage = training(init_from="hf://lab/net", **FROZEN)
    assert_weights(weights(run(stage, cache=cache)), arrays(state))
    assert plan(stage, cache=cache)["train"].status == "cached"
    publish("last.safetensors", "three")
    assert plan(stage, cache=cache)["train"].status == "run"
    with pytest.raises(ConfigError, match="could be had from hf://lab/other"):
        plan(training(init_from="hf://lab/other", **FROZEN), cache=cache)


def test_frozen_layers_keep_their_weights_and_statistics(cache):
    model = {"use": Net, "norm": True}
    start = training(model=model, steps=2)
    result = run(training(model=model, init_from=start, freeze=["first.*", "middle"], steps=3), cache=cache)
    before, after = weights(run(start, cache=cache)), weights(result)
    assert {name for name in before if not np.array_equal(before[name], after[name])} == {"last.weight", "last.bias"}
    assert result.metrics["trained_parameters"] == 38


def test_groups_step_as_in_torch(state, tmp_path, cache):
    torch.save(state, tmp_path / "net.pth")
    table().to_netcdf(tmp_path / "table.nc")
    catalog = f"""
    stages:
      raw: {{use: fetch, url: table.nc}}
      model:
        use: train
        input: raw
        task: {{use: supervised, inputs: [x], targets: [y]}}
        model: "{Path(__file__).parents[2] / "support/learners.py"}:Net"
        init_from: ./net.pth
        optimizer: {{use: sgd, lr: 0.1, weight_decay: 0.5}}
        parameter_groups: {{first: {{lr: 1e-2}}, "*.bias": {{weight_decay: 0}}}}
        steps: 3
    """
    url = cli("run", write(tmp_path / "c.yaml", catalog), "--cache", cache, "--json").stages["model"]["url"]
    net, data = Net(), table()
    net.load_state_dict(state)
    groups = [
        {"params": [net.first.weight], "lr": 0.01},
        {"params": [net.first.bias], "lr": 0.01, "weight_decay": 0},
        {"params": [net.last.weight]},
        {"params": [net.last.bias], "weight_decay": 0},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.1, weight_decay=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        (net(torch.tensor(data.x.values)) - torch.tensor(data.y.values)).square().mean().backward()
        optimizer.step()
    assert_weights(weights(url), arrays(net.state_dict()), 1e-6)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"freeze": ["frist.*"]}, "'frist.\\*' matches none of the model's names"),
        ({"freeze": ["*"]}, "no parameters to train"),
        ({"init": {"skip": ["last"]}}, "none are given"),
        ({"parameter_groups": {"head": {"lr": 1}}}, "'head' matches none"),
        ({"parameter_groups": {"last": {"decay": 1}}}, "AdamW has no argument 'decay'"),
        ({"parameter_groups": {"last": {"lr": 1}}, "scheduler": {"use": "one_cycle", "max_lr": 1}}, "the same rate"),
    ],
)
def test_mistakes(fields, message, cache):
    with pytest.raises(ConfigError, match=message):
        run(training(steps=9, **fields), cache=cache)


@pytest.mark.slow
def test_lora_leaves_a_plain_model_changed_by_a_low_rank_and_resumes(state, tmp_path, cache):
    pytest.importorskip("peft")
    torch.save(state, tmp_path / "net.pth")
    fields = {
        "init_from": tmp_path / "net.pth",
        "init": {"skip": ["last.bias"]},
        "optimizer": {"use": "adam", "lr": 0.05},
    }
    stage = training(
        lora={"layers": ["first"], "rank": 1}, epochs=2, log_every=1, checkpoint={"every_steps": 1}, **fields
    )
    with pytest.warns(UserWarning, match="did not load last.bias"):
        result = run(stage, cache=cache)
        with pytest.raises(Exception, match=Crash.__name__):
            run(stage, cache=tmp_path / "other", listeners=[crash_at(5)])
        resumed = run(stage, cache=tmp_path / "other")
    found = weights(result)
    assert resumed.details["resumed_from"] == 4
    assert_weights(weights(resumed), found)
    assert result.metrics["trained_parameters"] == 3 + 37 + 1
    change = np.linalg.svd(found["first.weight"] - state["first.weight"].numpy(), compute_uv=False)
    assert change[0] > 0.1 and change[1] < 1e-6
    assert all(np.array_equal(found[name], state[name]) for name in ("first.bias", "last.weight"))
    held_out = table().isel(sample=slice(22, None))
    error = load_model(result.url)(held_out).y.values - held_out.y.values
    assert np.mean(error**2) == pytest.approx(result.metrics["val/loss"], rel=1e-5)
