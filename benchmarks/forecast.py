"""Forecasters on real data, each beside its baselines. A case takes at most 10 minutes on 2 cores.

python -m benchmarks.forecast [CASE ...] [--data FOLDER] [--cache FOLDER]
"""

import argparse
import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import xarray as xr

from benchmarks.tables import Target, print_table, print_targets
from pipeline import Catalog, run
from stages import Evaluate, Normalize, Split, Train

ROOT = Path(__file__).resolve().parents[1]
NCEP = "weather/ncep_air_temperature.zarr"
TARGET_KELVIN, MINUTES = 1.15, 10
HOURS = (6, 12, 24, 36, 48)
FORECASTERS = {
    "model": "Model",
    "linear": "Ridge regression",
    "persistence": "Persistence",
    "climatology": "Climatology",
}


def ncep(data: Path, cache: Path) -> list[Target]:
    """Air temperature out to 48 hours, by catalogs/forecast.yaml."""
    started = time.process_time()
    result = run(_catalog("forecast", data / NCEP)["scores"], cache=cache)
    minutes, rmse = (time.process_time() - started) / 60, result.open().air_rmse.load()
    print(f"It takes {minutes:.0f} minutes, and scores {result.metrics['samples']} initial times.")
    shown = rmse.sel(lead=np.array(HOURS, "timedelta64[h]")).squeeze()
    rows = [[title, *(f"{own:.3f}" for own in shown.sel(forecaster=who).values)] for who, title in FORECASTERS.items()]
    print_table(["RMSE (K)", *(f"{hours} h" for hours in HOURS)], rows)
    model, best = rmse.sel(forecaster="model"), rmse.drop_sel(forecaster="model").min("forecaster")
    first, ratio = model.isel(lead=0).item(), (model / best).max().item()
    return [
        (f"RMSE at 6 h at most {TARGET_KELVIN} K", f"{first:.3f} K", first <= TARGET_KELVIN),
        ("Beats `linear` and the other baselines at every lead", f"at worst {ratio:.3f}x the best of them", ratio < 1),
    ]


def tokens(data: Path, cache: Path) -> list[Target]:
    """The transformers of catalogs/weather.yaml and weather-rollout.yaml, six hours ahead."""
    found = {}
    for name in ("weather-rollout", "weather"):
        scores = run(_catalog(name, data / NCEP)["scores"], cache=cache).metrics
        key = "air/lead=6h/rmse" if name == "weather-rollout" else "air/rmse"
        found[f"`{name}.yaml`"] = scores[key], scores[f"persistence/{key}"]
    print(f"At 6 h, {', and '.join(f'{name} reaches {ours:.3f} K' for name, (ours, _) in found.items())}.")
    return [_beats_persistence(name, *figures) for name, figures in found.items()]


def mesh(data: Path, cache: Path) -> list[Target]:
    """The graph network on a mesh of triangles and on a grid, by catalogs/mesh.yaml."""
    on_grid = {"stages.model.batch_size": 8, "stages.model.task.history": 4}
    air = run(_catalog("mesh", data / NCEP, variable="air", **on_grid)["scores"], cache=cache).metrics
    bay = run(_catalog("mesh", data / "mesh/ADH_SanDiego.nc")["scores"], cache=cache).metrics
    ours, theirs = bay["depth/rmse"], bay["persistence/depth/rmse"]
    print(f"The graph network of `mesh.yaml` reaches {air['air/rmse']:.2f} K, with `history: 4` and batches of 8.")
    print(f"In San Diego Bay it predicts the depth with an RMSE of {ours:.3f}, where persistence has {theirs:.3f}.")
    return [
        _beats_persistence("The graph network on NCEP", air["air/rmse"], air["persistence/air/rmse"]),
        _beats_persistence("The graph network in the bay", ours, theirs),
    ]


def rain(data: Path, cache: Path) -> list[Target]:
    """Diagnostic, bounded precipitation over Peru, by catalogs/rain.yaml."""
    catalog = _catalog("rain", data / "weather/era5_monthly_peru")
    scores, tp = run(catalog["scores"], cache=cache).metrics, run(catalog["decade"], cache=cache).open().tp.load()
    compared = []
    for name, factor, unit in [("t2m", 1, "K"), ("u10", 1, "m/s"), ("v10", 1, "m/s"), ("tp", 1000, "mm a day")]:
        ours, theirs = (factor * scores[f"{who}{name}/rmse"] for who in ("", "climatology/"))
        compared.append(f"{ours:.2f} and {theirs:.2f} {unit} for `{name}`")
    print(f"A month ahead, its RMSE and that of climatology are {', '.join(compared)}.")
    first, last = (1000 * float(tp.isel(lead=year).mean()) for year in (slice(12), slice(-12, None)))
    print(f"Its yearly mean goes from {first:.2f} to {last:.2f} mm a day.")
    measured = f"{int((tp < 0).sum())} of {tp.size:,} values; {float((tp == 0).mean()):.1%} are 0"
    return [(f"Never negative over {tp.sizes['lead']} steps", measured, bool((tp >= 0).all()))]


def small(data: Path, cache: Path) -> list[Target]:
    """Small grids, on which a network alone loses to the baseline `linear`."""
    air = xr.open_zarr(data / NCEP).air.isel(lat=slice(8, 13), lon=slice(24, 33)).load()
    water = xr.open_dataset(data / "weather/era5_newcds_tcw_2012.nc").tcw.rename(valid_time="time")
    sets = {
        "daily air, 5 x 9": air.resample(time="1D").mean(),
        "hourly water, 7 x 5": water[:2000].reset_coords(drop=True),
    }
    models = {"token_transformer": {}, "graph_network": {"width": 16, "depth": 2}}
    models |= {"unet": {"width": 8, "depth": 1}, "fno": {"width": 8, "depth": 2, "modes": 3}}
    targets, alone, with_linear = [], [], []
    for (title, array), (name, fields) in itertools.product(sets.items(), models.items()):
        parts = Split(input=array.to_dataset(name="x"), fractions={"train": 0.7, "val": 0.1, "test": 0.2})
        usual = {"input": Normalize(input=parts), "task": {"use": "forecast", "history": 4}, "steps": 200}
        usual |= {"optimizer": {"use": "adamw", "lr": 3e-3}, "scheduler": "cosine"}
        for linear, ratios in ((False, alone), (True, with_linear)):
            trained = Train(model={"use": name, **fields, "linear": linear}, **usual)
            scores = run(Evaluate(input=trained, baselines=["linear"]), cache=cache).metrics
            ratios.append(scores["x/rmse"] / scores["linear/x/rmse"])
        measured = f"{with_linear[-1]:.4f}x; alone {alone[-1]:.4f}x"
        targets.append((f"{name} does not lose on {title}", measured, round(with_linear[-1], 4) <= 1))
    print(f"They have {min(alone):.2f} to {max(alone):.2f} times the error of ridge regression after 200 steps.")
    print(f"With `linear: true` they have at most {max(with_linear):.3f} times its error.")
    return targets


def _beats_persistence(who: str, ours: float, theirs: float) -> Target:
    return f"{who} beats persistence", f"{ours:.4g} against {theirs:.4g}", ours < theirs


def _catalog(name: str, source: Path, **changes: object) -> Catalog:
    if not source.exists():
        sys.exit(f"{source} is absent: give --data a folder that has it")
    return Catalog.load(ROOT / f"catalogs/{name}.yaml", set={"data": str(source), **changes})


CASES = {case.__name__: case for case in (ncep, tokens, mesh, rain, small)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data", help="holds weather/ and mesh/")
    parser.add_argument(
        "--cache", type=Path, help="keep the runs here, for `pipeline report`; their times then mislead"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    for name in arguments.cases or CASES:
        print(f"\n## {CASES[name].__doc__}\n")
        wall, cpu = time.perf_counter(), time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            targets = CASES[name](arguments.data.absolute(), arguments.cache or Path(folder))
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        targets.append((f"At most {MINUTES} minutes", f"{wall:.0f} s, {cpu:.0f} CPU s", wall <= 60 * MINUTES))
        print_targets(targets)


if __name__ == "__main__":
    main()
