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

from pipeline import Catalog, run
from stages import Evaluate, Normalize, Split, Train

ROOT = Path(__file__).resolve().parents[1]
NCEP = "weather/ncep_air_temperature.zarr"
TARGET_KELVIN, MINUTES = 1.15, 10

Targets = list[tuple[str, str, bool]]
"""What is asked, what was measured, and whether that meets it."""


def ncep(data: Path, cache: Path) -> Targets:
    """Air temperature out to 48 hours, by catalogs/forecast.yaml."""
    result = run(_catalog("forecast", data / NCEP)["scores"], cache=cache)
    rmse = result.open().air_rmse.load()
    print(f"RMSE in K over {result.metrics['samples']} initial times of the test split, weighted by cos(latitude).\n")
    print(f"| | {' | '.join(f'{lead:g} h' for lead in rmse.lead.values / np.timedelta64(1, 'h'))} |")
    print("|---" * (1 + rmse.sizes["lead"]) + "|")
    for who in rmse.forecaster.values:
        print(f"| {who} | {' | '.join(f'{figure:.3f}' for figure in rmse.sel(forecaster=who).values.ravel())} |")
    model, best = rmse.sel(forecaster="model"), rmse.drop_sel(forecaster="model").min("forecaster")
    first, ratio = model.isel(lead=0).item(), (model / best).max().item()
    return [
        (f"RMSE at 6 h at most {TARGET_KELVIN} K", f"{first:.3f} K", first <= TARGET_KELVIN),
        ("Beats `linear` and the other baselines at every lead", f"at worst {ratio:.3f}x the best of them", ratio < 1),
    ]


def rain(data: Path, cache: Path) -> Targets:
    """Diagnostic, bounded precipitation over Peru, by catalogs/rain.yaml."""
    catalog = _catalog("rain", data / "weather/era5_monthly_peru")
    scores, tp = run(catalog["scores"], cache=cache).metrics, run(catalog["decade"], cache=cache).open().tp.load()
    for name in ("t2m", "u10", "v10", "tp"):
        ours, theirs = scores[f"{name}/rmse"], scores[f"climatology/{name}/rmse"]
        print(f"{name}: RMSE {ours:.4g} a month ahead; climatology {theirs:.4g}")
    yearly = [1000 * float(tp.isel(lead=year).mean()) for year in (slice(12), slice(-12, None))]
    print(f"Mean precipitation in the first and the last year: {yearly[0]:.2f} and {yearly[1]:.2f} mm a day.")
    measured = f"{int((tp < 0).sum())} of {tp.size:,} values; {float((tp == 0).mean()):.1%} are 0"
    return [(f"Never negative over {tp.sizes['lead']} steps", measured, bool((tp >= 0).all()))]


def mesh(data: Path, cache: Path) -> Targets:
    """The graph network on a mesh of triangles and on a grid, by catalogs/mesh.yaml."""
    targets = []
    for source, name, changes in [
        ("mesh/ADH_SanDiego.nc", "depth", {}),
        (NCEP, "air", {"stages.model.batch_size": 8, "stages.model.task.history": 4}),
    ]:
        scores = run(_catalog("mesh", data / source, variable=name, **changes)["scores"], cache=cache).metrics
        ours, theirs = scores[f"{name}/rmse"], scores[f"persistence/{name}/rmse"]
        targets.append((f"Beats persistence on {Path(source).name}", f"{ours:.4g} against {theirs:.4g}", ours < theirs))
    return targets


def small(data: Path, cache: Path) -> Targets:
    """Small grids, on which a network alone loses to the baseline `linear`."""
    air = xr.open_zarr(data / NCEP).air.isel(lat=slice(8, 13), lon=slice(24, 33)).load()
    water = xr.open_dataset(data / "weather/era5_newcds_tcw_2012.nc").tcw.rename(valid_time="time")
    sets = {
        "daily air, 5 x 9": air.resample(time="1D").mean(),
        "hourly water, 7 x 5": water[:2000].reset_coords(drop=True),
    }
    models = {"token_transformer": {}, "graph_network": {"width": 16, "depth": 2}}
    models |= {"unet": {"width": 8, "depth": 1}, "fno": {"width": 8, "depth": 2, "modes": 3}}
    print("| Data | Model | Alone | With `linear: true` | The baseline `linear` |\n|---|---|--:|--:|--:|")
    targets = []
    for (title, array), (name, fields) in itertools.product(sets.items(), models.items()):
        parts = Split(input=array.to_dataset(name="x"), fractions={"train": 0.7, "val": 0.1, "test": 0.2})
        usual = {"input": Normalize(input=parts), "task": {"use": "forecast", "history": 4}, "steps": 200}
        usual |= {"optimizer": {"use": "adamw", "lr": 3e-3}, "scheduler": "cosine"}
        figures = []
        for linear in (False, True):
            trained = Train(model={"use": name, **fields, "linear": linear}, **usual)
            scores = run(Evaluate(input=trained, baselines=["linear"]), cache=cache).metrics
            figures.append(scores["x/rmse"])
        print(f"| {title} | {name} | {' | '.join(f'{own:.4g}' for own in (*figures, scores['linear/x/rmse']))} |")
        ratio = figures[1] / scores["linear/x/rmse"]
        targets.append((f"{name} does not lose on {title}", f"{ratio:.4f}x", round(ratio, 4) <= 1))
    return targets


def _catalog(name: str, source: Path, **changes: object) -> Catalog:
    if not source.exists():
        sys.exit(f"{source} is absent: give --data a folder that has it")
    return Catalog.load(ROOT / f"catalogs/{name}.yaml", set={"data": str(source), **changes})


CASES = {case.__name__: case for case in (ncep, rain, mesh, small)}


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
        print("\n| Target | Measured | Met |\n|---|---|---|")
        for target, measured, met in targets:
            print(f"| {target} | {measured} | {'yes' if met else 'NO'} |")


if __name__ == "__main__":
    main()
