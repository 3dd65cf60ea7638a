"""The keys of built-in stages, as commit 1afb7a3 gave them. A change here makes every user compute again.

`test_released_names.py` pins the versions and defaults from which the keys of all other components follow.
"""

import datetime

import fsspec
import numpy as np
import xarray as xr

import stages
from pipeline import plan
from stages.pde import Encode


def weather(start=0):
    """Whole numbers, so that no platform's arithmetic enters a key. There is a gap after ten steps."""
    steps = start + np.delete(np.arange(25), 10)
    coords = {
        "time": np.datetime64("2020-01-01", "ns") + np.timedelta64(6, "h") * steps,
        "level": [500, 850],
        "lat": [60.0, 40.0, 20.0, 0.0],
        "lon": np.arange(8) * 45.0,
    }
    values = np.arange(24 * 64, dtype="float32").reshape(24, 2, 4, 8)
    return xr.Dataset({"air": (("time", "level", "lat", "lon"), values, {"units": "K"})}, coords)


def table(axis, **labels):
    values = np.arange(12 * 4, dtype="float32").reshape(12, 2, 2)
    coords = {name: (axis, label) for name, label in labels.items()}
    return xr.Dataset({"u": ((axis, "y", "x"), values), "label": (axis, np.arange(12) % 3)}, coords)


def graph():
    memory = fsspec.filesystem("memory")
    memory.pipe_file("/pins/air.nc", bytes(weather().to_netcdf(engine="scipy")))
    memory.store["/pins/air.nc"].created = datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)  # the file's version
    raw = stages.Fetch(url="memory://pins/air.nc", gaps="allow", select={"level": [500, 850]})
    parts = stages.Split(input=raw, fractions={"train": 0.5, "val": 0.25, "test": 0.25})
    scaled = stages.Normalize(input=parts)
    tokens = stages.Tokenize(input=scaled, size={"lat": 2, "lon": 4})
    renamed = stages.Rename(input=raw, names={"air": "t"})
    model = stages.Train(input=tokens, task={"use": "forecast", "history": 2}, model="token_transformer", epochs=1)
    masking = {"use": "masked_tokens", "window": 2, "token": {"time": 1, "lat": 2, "lon": 2}, "crop": {"lon": 4}}
    coder = stages.Train(input=scaled, task="autoencode", model={"use": "autoencoder", "depth": 1}, epochs=1)
    irregular = np.datetime64("2020-01-01", "ns") + np.timedelta64(1, "D") * np.arange(12) ** 2
    return {
        "fetch": raw,
        "split": parts,
        "normalize": scaled,
        "tokenize": tokens,
        "select": stages.Select(input=raw, where={"lat": [60, 40]}),
        "rename": renamed,
        "merge": stages.Merge(of=[raw, renamed]),
        "concat": stages.Concat(of=[weather(), weather(25)]),
        "derive": stages.Derive(input=raw, variables={"twice": "2 * air"}),
        "fill": stages.Fill(input=parts, method="linear", halo=2),
        "fill of dated samples": stages.Fill(input=table("sample", time=irregular), value=0),
        "fill of trajectories": stages.Fill(input=table("trajectory", trajectory=np.arange(12)), value=0),
        "regrid": stages.Regrid(input=raw, to={"lon": {"step": 90}}),
        "resample": stages.Resample(input=weather().isel(time=slice(8)), every="1D"),
        "train": model,
        "masked_tokens": stages.Train(input=scaled, task=masking, model="multi_field_transformer", steps=2),
        "classify": stages.Train(input=table("sample"), task="classify", model="small_cnn", steps=2),
        "encode": Encode(input=scaled, model=coder),
        "evaluate": stages.Evaluate(input=model, metrics=["rmse", "acc"], baselines=["persistence"]),
        "evaluate other data": stages.Evaluate(input=model, data=weather(100)),
        "climatology": stages.Climatology(input=parts),
        "predict": stages.Predict(input=model, task={"use": "forecast", "rollout": 2}),
        "export": stages.Export(input=model),
        "prune": stages.Prune(input=model, sparsity=0.5),
    }


RELEASED = {
    "fetch": "c5dbd203b887279e8dac2149838b5684",
    "split": "49a082849f644ee2d3c55f0b21d71e34",
    "normalize": "ca20d4d21e138baf3516243dd0a65a58",
    "tokenize": "de41efa487b112315907f221a22310ff",
    "select": "da05e689a932359af061a685f5f49dd5",
    "rename": "e9ba6eaf6264f26e57707168b6658445",
    "merge": "95d1fa4b6d6040cf2e18cacbe77a1614",
    "concat": "a7a2c04841a8c3ae96e218e209a5f561",
    "derive": "99eac201a7be1b8cf98969507bf0a455",
    "fill": "2375951b234e83fc4d36aa4f4a3fc970",
    "fill of dated samples": "44f969e4c351c3b52d9bd4b58aede043",
    "fill of trajectories": "9fefdee3f2088c20a3893d99642ca075",
    "regrid": "4589871ad40716c54bb3d5b83feb2586",
    "resample": "b72b7f4309dd81958cce4b59f11f8a5d",
    "train": "54a122fa613b2e42668068b8fe22b00d",
    "masked_tokens": "4ab03a3cb23e794f0f2cadf474eaa2af",
    "classify": "ff23e0d91540c5264c2ad688670e5326",
    "encode": "ffbde4df1910919c281a13b80a5bcd46",
    "evaluate": "c96b45cb2ac71820acee16daa65ec1d2",
    "evaluate other data": "6bb0fdf5f8432589ddc5f6e233a92d36",
    "climatology": "157a21711144920825aec4450b16ca98",
    "predict": "5244d8c517b644889b2bbd504ce8ad7e",
    "export": "399136b0d67780df9d661e15827e9e6f",
    "prune": "2cb50db2fb9d761d843d6bec4e3f4f95",
}


def keys(cache):
    return {name: list(plan(stage, cache=cache).values())[-1].key for name, stage in graph().items()}


def test_the_keys_are_the_released_ones(cache):
    assert keys(cache) == RELEASED
