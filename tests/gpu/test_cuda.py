"""What only a real GPU can show: streams and pinned memory, TF32, cuFFT, the compiler, and NCCL."""

import json
import os
import shutil
import subprocess

import learners
import numpy as np
import pytest
import torch
import xarray as xr
from helpers import COMMAND, free_port, write
from learners import Crash, Net, assert_weights, crash_at, table, training, weights

from pipeline import Job, Outcome, ShardedDataset, launch, run
from stages.pde.networks.fourier import SpectralConvolution

pytestmark = pytest.mark.usefixtures("cuda")
SGD = {"optimizer": {"use": "sgd", "lr": 0.03}}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sampling", [{}, {"window": 3}, {"crop": {"y": 64, "x": 64}}])
def test_batches_are_whole_while_the_gpu_lags_far_behind_the_loader(tmp_path, cuda, waits, sampling, dtype):
    """Memory that is used again too early, on either side, would show as another batch's values."""
    values = np.random.default_rng(0).normal(size=(600, 128, 256)).astype("float32")
    data = xr.Dataset({"v": (("time", "y", "x"), values), "land": (("y", "x"), values[0])})
    data.to_zarr(tmp_path, encoding={"v": {"chunks": (4, 128, 256)}}, consolidated=False)
    arguments = {"batch_size": 8, "buffer": "24MB", "dtype": dtype, "variables": ["v", "land"], **sampling}
    sums, batches = [], ShardedDataset(tmp_path, device=cuda, **arguments)
    with waits() as lines:
        for batch in batches:
            torch.cuda._sleep(5_000_000)
            sums.append(torch.stack([tensor.double().sum() for tensor in batch.values()]))
    assert not lines
    expected = [[own.double().sum() for own in batch.values()] for batch in ShardedDataset(tmp_path, **arguments)]
    np.testing.assert_allclose(torch.stack(sums).cpu(), expected, rtol=0, atol=1e-6)


def test_every_entry_of_a_batch_can_be_pinned(tmp_path):
    table().assign(scale=("feature", [1.0, 2.0, 3.0])).to_zarr(tmp_path, consolidated=False)
    batch = next(iter(ShardedDataset(tmp_path, variables=["x", "scale"], batch_size=4, pin_memory=True)))
    assert {name: tensor.is_pinned() for name, tensor in batch.items()} == {"x": True, "scale": True, "index": True}


def product_errors(device):
    """Of a matrix product and of a convolution, against float64."""
    image, kernel = torch.randn(8, 64, 32, 32, device=device), torch.randn(64, 64, 3, 3, device=device)
    pairs = [(torch.matmul, image.view(-1, 512), image.view(512, -1)), (torch.conv2d, image, kernel)]
    return [float((f(a, b) - (exact := f(a.double(), b.double()))).norm() / exact.norm()) for f, a, b in pairs]


class Measuring(Net):
    def __init__(self, rounds: bool):
        super().__init__()
        self.rounds = rounds

    def forward(self, x):
        assert [error > 5e-5 for error in product_errors(x.device)] == [self.rounds] * 2
        return super().forward(x)


class Errors(Job):
    def run(self, context, emit):
        return Outcome({"error": max(launch(lambda world: product_errors(world.device), None, emit))})


def test_tf32_rounds_only_where_it_is_asked_for(cache):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    for precision in ("fp32", "tf32"):
        run(
            training(model={"use": Measuring, "rounds": precision == "tf32"}, precision=precision, steps=1), cache=cache
        )
    assert run(Errors(), cache=cache).metrics["error"] < 5e-5


@pytest.mark.parametrize("grid", [(8192,), (16384,), (128, 128), (256, 1024)])
def test_a_spectral_layer_gives_a_cpus_values_at_powers_of_two(cuda, grid):
    layer, fields = SpectralConvolution(4, [8] * len(grid)), 1 + torch.randn(2, *grid, 4)
    expected = layer(fields)
    torch.testing.assert_close(layer.to(cuda)(fields.to(cuda)).cpu(), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"activation_checkpointing": ["middle", "last"]}])
def test_a_compiled_model_learns_what_the_plain_one_does(tmp_path, options):
    usual = {"model": {"use": Net, "norm": True}, "epochs": 2, **SGD}
    compiled = run(training(compile=True, **options, **usual), cache=tmp_path / "compiled")
    assert_weights(weights(compiled), weights(run(training(**usual), cache=tmp_path / "plain")), 1e-4)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(tmp_path, precision):
    usual = {"model": {"use": Net, "dropout": 0.3}, "epochs": 3, "ema": 0.9, "precision": precision, "log_every": 1}
    stage = training(checkpoint={"every_steps": 5}, **usual)
    with pytest.raises(Crash):
        run(stage, cache=tmp_path / "broken", listeners=[crash_at(7)])
    resumed = run(stage, cache=tmp_path / "broken")
    assert resumed.details["resumed_from"] == 5
    assert_weights(weights(resumed), weights(run(stage, cache=tmp_path / "whole")))


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_goes_on_from_the_other_kind_of_device(tmp_path, devices):
    usual = {"epochs": 3, "ema": 0.9, "log_every": 1, "checkpoint": {"every_steps": 5}}
    first, second = (training(resources={"device": device}, **usual) for device in devices)
    with pytest.raises(Crash):
        run(first, cache=tmp_path / "broken", listeners=[crash_at(7)])
    resumed = run(second, cache=tmp_path / "broken")
    assert resumed.details["resumed_from"] == 5
    assert_weights(weights(resumed), weights(run(first, cache=tmp_path / "whole")), 1e-4)


class Deep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        inner = lambda: torch.nn.Sequential(torch.nn.Linear(3, 1 << 18), torch.nn.Tanh(), torch.nn.Linear(1 << 18, 3))  # noqa: E731
        self.blocks = torch.nn.Sequential(*(inner() for _ in range(8)))

    def forward(self, x):
        return self.blocks(x.repeat(64, 1))[: len(x), :1]


def test_activation_checkpointing_keeps_less_and_a_finished_stage_keeps_nothing(tmp_path):
    peaks = []
    for wanted in (False, True):
        torch.cuda.reset_peak_memory_stats()
        run(training(model=Deep, steps=1, activation_checkpointing=wanted, **SGD), cache=tmp_path / str(wanted))
        peaks.append(torch.cuda.max_memory_allocated())
        assert torch.cuda.memory_reserved() < peaks[-1] / 2
    assert peaks[1] < peaks[0] / 2  # of eight blocks' activations, one block's are left


CATALOG = """
    stages:
      raw: {use: fetch, url: table.nc}
      parts: {use: split, input: raw, fractions: {train: 0.82, val: 0.18}}
      model:
        use: train
        input: parts
        task: {use: supervised, inputs: x, targets: y}
        model: {use: "mine.py:Transposed", norm: true}
        optimizer: {use: sgd, lr: 0.01}
        batch_size: 8
        epochs: 3
        clip_norm: 1
        sync_batch_norm: true
        activation_checkpointing: [middle]
        checkpoint: {every_steps: 2}
      scores: {use: evaluate, input: model, split: val}
      ahead: {use: predict, input: model, split: val}
"""


@pytest.fixture
def start(tmp_path):
    table().to_netcdf(tmp_path / "table.nc", engine="h5netcdf")
    shutil.copy(learners.__file__, tmp_path / "mine.py")
    write(tmp_path / "c.yaml", CATALOG)
    started = []

    def begin(*arguments, **variables):
        environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*COMMAND, "run", "c.yaml", "--json", *arguments]
        started.append(subprocess.Popen(command, env=environment, cwd=tmp_path, **pipes))
        return started[-1]

    yield begin
    for process in started:
        process.kill()


def finished(process):
    output, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    return json.loads(output)["stages"], errors


def test_two_ranks_under_nccl_learn_what_one_does(start):
    """With one GPU the ranks pose as two hosts, since NCCL refuses two ranks of one host on one GPU."""
    alone = start("--cache", "alone")
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    meeting |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    ranks = []
    for rank in range(2):
        place = {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": 2}
        if torch.cuda.device_count() == 1:
            place = {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "NCCL_HOSTID": f"host{rank}"}
        ranks.append(start("--cache", "together", RANK=rank, **meeting, **place))
    (together, _), (expected, _) = finished(ranks[0]), finished(alone)
    assert ranks[1].wait(60) == 0
    assert_weights(weights(together["model"]["url"]), weights(expected["model"]["url"]), 1e-4)
    assert together["scores"]["metrics"] == pytest.approx(expected["scores"]["metrics"], rel=1e-4)


def test_more_ranks_than_gpus_become_fewer(start):
    stages, errors = finished(start("--set", "stages.model.resources.ranks=2", CUDA_VISIBLE_DEVICES=first_gpu()))
    assert "this machine has one GPU, so the work of 2 ranks is done by 1" in errors
    assert stages["model"]["metrics"]["steps"] == 9


def first_gpu():
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
