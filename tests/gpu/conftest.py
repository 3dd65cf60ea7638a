"""These tests run on a GPU under `--gpu`, and else on a pretend one. Either way they need a process of their own."""

import collections
import contextlib
import traceback
import warnings

import pytest
import torch
from helpers import ROOT

from pipeline.ranks import world

SOURCE = (str(ROOT / "pipeline"), str(ROOT / "stages"), str(ROOT / "tests/gpu/test_"))


@pytest.fixture(scope="session")
def device(request):
    if request.config.getoption("gpu"):
        yield torch.device("cuda", 0)
        return
    import pretend_device

    def choose(resources, place):
        return torch.device("cpu") if resources.device == "cpu" else pretend_device.DEVICE

    with pytest.MonkeyPatch.context() as patch, torch.autograd.set_multithreading_enabled(False):
        patch.setattr(world, "choose_device", choose)
        yield pretend_device.DEVICE


@pytest.fixture
def cuda(request):
    if not request.config.getoption("gpu"):
        pytest.skip("it needs a real GPU: make gpu")
    return torch.device("cuda", 0)


@pytest.fixture(scope="session")
def on_cpu():
    """A context in which the machine has no GPU."""

    @contextlib.contextmanager
    def context():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(world, "choose_device", lambda *_: torch.device("cpu"))
            yield

    return context


@pytest.fixture(scope="session")
def waits(device):
    """A context that counts the waits for the device, by the line that caused each."""

    @contextlib.contextmanager
    def context():
        lines = collections.Counter()

        def note():
            ours = [frame for frame in traceback.extract_stack() if frame.filename.startswith(SOURCE)]
            lines[f"{ours[-1].filename}:{ours[-1].lineno}" if ours else "torch"] += 1

        with (_heard_from_cuda if device.type == "cuda" else _heard_from_pretence)(note):
            yield lines

    return context


@contextlib.contextmanager
def _heard_from_cuda(note):
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: note() if "called a synchronizing" in str(message) else None
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def _heard_from_pretence(note):
    from pretend_device import listeners

    listeners.append(note)
    try:
        yield
    finally:
        listeners.remove(note)
