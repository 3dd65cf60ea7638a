"""The loader's orders and their signatures, as commit 1afb7a3 gave them.

A checkpoint holds only a step and a signature, so a change here would make a resumed run repeat and skip samples.
Mend the source, never these values.
"""

import hashlib

import numpy as np
import pytest
import xarray as xr

from pipeline import ShardedDataset, run
from stages import Fetch, Split


def grid(rows, height, longitudes):
    times = np.datetime64("2000-01-01", "ns") + np.timedelta64(6, "h") * np.arange(rows + 3)
    times = np.delete(times, [rows // 3, rows // 3 + 1, rows // 2])  # two gaps
    values = np.zeros((rows, height, len(longitudes)), "float32")
    return xr.Dataset({"u": (("time", "lat", "lon"), values)}, {"time": times, "lon": longitudes})


SOURCES = {
    "global": lambda: grid(600, 16, np.arange(32) * 360 / 32),
    "regional": lambda: grid(600, 16, np.arange(32.0)),
    "images": lambda: xr.Dataset({"u": (("sample", "y", "x"), np.zeros((40_000, 8, 8), "float32"))}),
    "runs": lambda: xr.Dataset({"u": (("sample", "time", "x"), np.zeros((60, 30, 64), "float32"))}),
}
STREAMED = {"buffer": "900kB", "batch_size": 4}
CROP = {"window": 2, "crop": {"lat": 4, "lon": 8}}
CASES = {
    "resident": ("global", {"window": 3, "lead": 2, "batch_size": 4}),
    "resident rows": ("images", {"batch_size": 64}),
    "streamed": ("global", {"window": 3, **STREAMED}),
    "streamed and strided": ("global", {"window": 2, "step": 2, "lead": [1, 9], "stride": 3, **STREAMED}),
    "single samples": ("global", {"window": 3, "buffer": 1, "batch_size": 4}),
    "lanes that share blocks": ("images", {"buffer": "4MB", "batch_size": 192}),
    "within rows": ("runs", {"window": 4, "batch_size": 4}),
    "within rows, streamed": ("runs", {"window": 4, "buffer": "150kB", "batch_size": 4}),
    "crops": ("global", {**CROP, "batch_size": 4}),
    "crops, streamed": ("global", {**CROP, **STREAMED}),
    "crops of a region, one across": ("regional", {"crop": {"lat": 4, "lon": 20}, **STREAMED}),
    "crops of a region, in order": ("regional", {**CROP, **STREAMED, "shuffle": False}),
    "a sampler": ("global", {"window": 3, "batch_size": 4, "sampler": {"use": "weighted", "by": "split"}}),
}
# Such crops now reach every origin. A state of the released order still resumes in that order.
RESUMED_CASES = {
    "crops of a region": ("regional", {**CROP, "batch_size": 4}),
    "crops of a region, streamed": ("regional", {"window": 2, "crop": {"lat": 4, "lon": 10}, **STREAMED}),
}

# For each case: the signature, the first rows of epoch 1, and a digest of every sample of that epoch.
RELEASED = {
    "resident": ("af1f0597e040413c", [332, 272, 142, 44, 57, 350], "897f4ac8bcdc9625"),
    "resident rows": ("656da363897915e0", [32193, 11224, 27677, 113, 22275, 31448], "062816639d851e3c"),
    "streamed": ("3f087d5d2d4b893e", [89, 464, 433, 219, 257, 14], "8b2732756be31246"),
    "streamed and strided": ("a7161c0c14dcb4cb", [51, 221, 406, 382, 307, 424], "95ecf357b86a2a52"),
    "single samples": ("37e66718693ede47", [180, 315, 182, 330, 238, 45], "63f8990f25560e36"),
    "lanes that share blocks": ("1fbf8c082b5983f8", [4679, 24819, 24831, 24936, 33133, 33197], "407b0efcba93ed61"),
    "within rows": ("a32accce3f049084", [45, 33, 36, 38, 21, 52], "910771be142c9e09"),
    "within rows, streamed": ("a99d316078a764ee", [36, 2, 18, 23, 19, 35], "4074fba5e98df2fc"),
    "crops": ("3e3c8312a499f7aa", [164, 494, 293, 534, 227, 162], "cfcf199f669cfb85"),
    "crops, streamed": ("d23031ca36e4ac34", [139, 503, 132, 306, 360, 111], "6dcb16bb329b27d5"),
    "crops of a region, one across": ("bd9b14eed4d89ccd", [137, 360, 214, 357, 394, 539], "706137922f2f2661"),
    "crops of a region, in order": ("3ca0e8e053f41c7c", [0, 0, 0, 0, 0, 0], "c7cf671e38e8d9e7"),
    "a sampler": ("40972d4b59cdd533", [307, 72, 340, 481, 316, 38], "40df62620932f9e6"),
    "crops of a region": ("bd47ab9cc977d12c", [164, 494, 293, 534, 227, 162], "fe6275976ebf8c2b"),
    "crops of a region, streamed": ("39946bb895043a41", [149, 354, 205, 327, 383, 538], "3b79e628a703884c"),
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("orders"), {}
    for name, make in SOURCES.items():
        make().to_netcdf(folder / f"{name}.nc")
        parts = Split(input=Fetch(url=folder / f"{name}.nc", gaps="allow"), fractions={"train": 0.9, "test": 0.1})
        found[name] = run(parts, cache=folder / "cache").url
    return found


def order_of(data):
    columns = [[batch[name] for name in ("index", "offset", "origin") if name in batch] for batch in data]
    table = np.concatenate([np.column_stack(batch) for batch in columns]).astype("<i8")
    return data.state_dict()["order"], table[:6, 0].tolist(), hashlib.sha256(table.tobytes()).hexdigest()[:16]


@pytest.mark.parametrize("case", CASES)
def test_the_order_is_the_released_one(stores, case):
    store, arguments = CASES[case]
    data = ShardedDataset(stores[store], split="train", seed=7, **arguments)
    data.set_epoch(1)
    assert order_of(data) == RELEASED[case]


@pytest.mark.parametrize("case", RESUMED_CASES)
def test_a_released_state_resumes_in_the_released_order(stores, case):
    store, arguments = RESUMED_CASES[case]
    data = ShardedDataset(stores[store], split="train", seed=7, **arguments)
    data.load_state_dict({"epoch": 1, "step": 0, "order": RELEASED[case][0]})
    assert order_of(data) == RELEASED[case]
