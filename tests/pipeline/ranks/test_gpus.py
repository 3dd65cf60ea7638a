"""Which GPU a rank takes, on stand-ins for machines that have some."""

import contextlib
import os

import pytest
import torch
from helpers import write

from pipeline import ConfigError, Resources, devices, launch
from pipeline.loader.pool import assembly
from pipeline.ranks.placement import find_placement
from pipeline.ranks.world import choose_device

SRUN = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "4"}
TORCHRUN = {"RANK": "1", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
TORCHRUN |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
MACHINE = """
    import os

    import torch

    from pipeline.ranks import world

    torch.cuda.device_count, torch.cuda.is_available = lambda: int(os.environ["GPUS"]), lambda: True
    torch.cuda.set_device = lambda device: None
    choose = world.choose_device
    world.choose_device = lambda *given: choose(*given) and torch.device("cpu")
"""


@pytest.fixture
def machine(monkeypatch):
    def install(gpus, starts=True):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: starts)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)

    return install


@pytest.mark.slow
def test_with_three_gpus_four_ranks_become_two(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.ranks.processes.subprocess", __import__("subprocess"))  # fresh interpreters
    write(tmp_path / "sitecustomize.py", MACHINE)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    monkeypatch.setenv("GPUS", "3")
    with pytest.warns(UserWarning, match="has 3 GPUs, so the work of 4 ranks is done by 2"):
        assert launch(lambda world: world.gather(world.rank), Resources(ranks=4), print) == [0, 1]


def test_too_few_gpus_are_an_error_where_cuda_was_asked_for(machine):
    machine(1)
    with pytest.raises(ConfigError, match="4 ranks need a GPU each, and this machine has 1"):
        choose_device(Resources(device="cuda"), find_placement(TORCHRUN))


def test_a_gpu_whose_driver_is_too_old_is_passed_over_with_a_word(machine):
    machine(1, starts=False)
    with pytest.warns(UserWarning, match="CUDA cannot start"):
        assert launch(lambda world: world.device.type, None, print) == "cpu"


def test_each_rank_takes_its_own_gpu(machine):
    machine(4)
    assert choose_device(Resources(), find_placement(SRUN)) == torch.device("cuda", 1)


def test_a_gpu_for_each_task_is_taken_with_a_warning_but_not_by_torchruns_ranks_within_one_task(machine):
    machine(1)
    bound = {**SRUN, "SLURM_GPUS_PER_TASK": "1"}
    with pytest.warns(UserWarning, match="--gpus-per-node"):
        assert choose_device(Resources(), find_placement(bound)) == torch.device("cuda", 0)
    with pytest.raises(ConfigError, match="4 ranks need a GPU each"):
        choose_device(Resources(), find_placement(bound | TORCHRUN))


def test_the_loaders_threads_choose_their_gpu_before_they_touch_a_stream(monkeypatch):
    """A thread starts on GPU 0, and would make a context there."""
    calls = []

    class Stream:
        def __init__(self, index):
            self.device = torch.device("cuda", index)

        def record_event(self):
            pass

    monkeypatch.setattr(assembly, "_copy_stream", lambda _, index: Stream(index))
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: calls.append("stream") or contextlib.nullcontext())
    assembly.uploader(torch.device("cuda", 3))({})
    assert calls == [torch.device("cuda", 3), "stream"]


def switches():
    cudnn = torch.backends.cudnn
    return [own.fp32_precision for own in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)]


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize(
    "choose",
    [
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
    ],
)
def test_precision_overrides_either_of_torchs_settings_and_puts_them_back(choose, tf32):
    def readable():
        with contextlib.suppress(RuntimeError):
            return torch.get_float32_matmul_precision()

    with devices.precision():  # this one keeps the test's choice from the other tests
        torch.backends.cudnn.allow_tf32 = True
        choose()
        before = switches(), readable()
        with devices.precision(tf32):
            assert switches() == ["tf32" if tf32 else "ieee"] * 3
            assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == tf32
            assert readable() == ("high" if tf32 else "highest")
        assert (switches(), readable()) == before


def test_every_job_runs_in_full_precision():
    assert torch.backends.cudnn.allow_tf32
    assert launch(lambda _: switches(), None, print) == ["ieee"] * 3
