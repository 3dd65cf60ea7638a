"""`pipeline.devices`, and the count of waits that the other tests rely on."""

import pytest
import torch

from pipeline import devices


@pytest.mark.parametrize(
    "stall",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x[x > 1],
        lambda x: x[[0, 2]],
        lambda x: x.new_tensor([1, 2]),
        lambda x: torch.ones(3).to(x.device),
        lambda x: bool(x.any()),
    ],
)
def test_each_kind_of_wait_is_counted(device, waits, stall):
    x = torch.arange(4, device=device)
    with waits() as lines:
        stall(x)
    assert lines.total() == 1


@pytest.mark.parametrize("mix", [torch.add, lambda x, y: torch.cat([x, y]), lambda x, y: y[x], lambda x, y: y.add_(x)])
def test_tensors_of_two_devices_do_not_mix(device, mix):
    with pytest.raises(RuntimeError, match="device"):
        mix(torch.arange(4, device=device), torch.arange(4))


def test_what_was_sent_is_read_back_and_chosen_from_without_a_wait(device, waits):
    with waits() as lines:
        numbers = devices.send([[1, 2], [3, 4]], device)
        flags = devices.alike(lambda own: own % 3 == 1, numbers)
        chosen, read = devices.chosen(numbers * 10, flags), devices.on_host(numbers)
    assert not lines
    assert (chosen.tolist(), read.tolist()) == ([10, 40], [[1, 2], [3, 4]])


def test_a_tensor_that_was_changed_since_is_read_from_the_device(device):
    numbers = devices.send([1, 2], device)
    numbers[1:].add_(5)
    assert devices.on_host(numbers).tolist() == [1, 7]
