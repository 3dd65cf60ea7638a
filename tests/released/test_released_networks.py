"""The built-in networks take the weights of commit 1afb7a3's, and compute the same from them.

Each tensor is filled from its name and shape, so no weights need be stored.
`test_stored_formats.py` has the transformers.
"""

import zlib

import numpy as np
import pytest
import torch
import xarray as xr

from pipeline import load_model, run
from stages import Train

CASES = {
    "unet": ("forecast", {"width": 8, "depth": 2}, (2, 1, 1, 8, 12)),
    "fno": ("forecast", {"width": 4, "depth": 2, "modes": 3}, (2, 1, 1, 8, 12)),
    "autoencoder": ("autoencode", {"width": 8, "blocks": 1, "latent_channels": 2, "shortcut": True}, (2, 1, 8, 12)),
    "small_cnn": ("classify", {"widths": [4, 4]}, (2, 1, 8, 12)),
    "shufflenet_v2": ("classify", {"units": [1, 1, 1]}, (2, 1, 8, 12)),
}
RELEASED = {
    "unet": [0.4591898, -0.1968803, -0.2707084, -1.264461],
    "fno": [1.266123, 0.6084074, 0.5378195, -0.454787],
    "autoencoder": [0.2280411, -1.862915, -0.2567906, 0.6834616],
    "small_cnn": [0.464599, 0.7291918, 0.4763142, 0.7461414],
    "shufflenet_v2": [-0.9217028, 0.3294318, -0.9219768, 0.3292219],
}


def noise(name, shape):
    return torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape))


def outputs(name, cache):
    task, fields, shape = CASES[name]
    axis = "sample" if task == "classify" else "time"
    data = xr.Dataset({"u": ((axis, "y", "x"), noise("u", (4, 8, 12)).float().numpy())})
    if task == "classify":
        data["label"] = axis, [0, 1, 0, 1]
    trained = Train(input=data, task=task, model={"use": name, **fields}, steps=1)
    module = load_model(run(trained, cache=cache).url).module
    with torch.no_grad():
        for key, tensor in module.state_dict().items():
            values = noise(key, tuple(tensor.shape))
            if key.endswith("running_var"):
                values = 1 + values / 2
            elif values.ndim > 1:
                values *= 2 / values[0].numel() ** 0.5  # so that the input still shows in the output
            tensor.copy_(values)
        return module.eval()(noise("input", shape).float()).flatten()[-4:].tolist()


@pytest.mark.parametrize("name", CASES)
def test_released_weights_give_the_released_outputs(name, cache):
    assert outputs(name, cache) == pytest.approx(RELEASED[name], rel=1e-4, abs=1e-6)
