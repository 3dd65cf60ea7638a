"""Trains catalogs/weather-rollout.yaml on NCEP air temperature, and scores it by lead beside the baselines.

python -m benchmarks.forecast [--data FOLDER] [--cache FOLDER]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from pipeline import Catalog, run

ROOT = Path(__file__).resolve().parents[1]
TARGET, AIM, MINUTES = 1.25, 1.15, 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data", help="the folder that holds weather/")
    parser.add_argument("--cache", type=Path, help="keep the run here, for `pipeline report`")
    arguments = parser.parse_args()
    source = arguments.data.absolute() / "weather/ncep_air_temperature.zarr"
    if not source.exists():
        sys.exit(f"{source} is absent: give --data a folder that has it (xarray's tutorial set `air_temperature`)")
    catalog = Catalog.load(ROOT / "catalogs/weather-rollout.yaml", set={"data": str(source)})
    wall, cpu = time.perf_counter(), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        result = run(catalog["scores"], cache=arguments.cache or folder)
        scores = result.open().sel(region="all").load()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    rmse = scores.air_rmse
    model, baselines = rmse.sel(forecaster="model"), rmse.drop_sel(forecaster="model")

    print(f"RMSE in K over {result.metrics['samples']} initial times of the test split, weighted by cos(latitude).\n")
    print("| Lead | Model | Persistence | Climatology | Model's ACC |\n|---|---|---|---|---|")
    for lead in rmse.lead.values:
        figures = [*rmse.sel(lead=lead).values, scores.air_acc.sel(forecaster="model", lead=lead).item()]
        print(f"| {lead / np.timedelta64(1, 'h'):g} h | {' | '.join(f'{figure:.3f}' for figure in figures)} |")
    first, ratio = model[0].item(), (model / baselines.min("forecaster")).max().item()
    trained = all(result.stages[name].status == "ran" for name in ("one_step", "model"))
    targets = [
        (f"RMSE at 6 h at most {TARGET} K", f"{first:.3f} K", first <= TARGET),
        (f"Aim: at most {AIM} K", f"{first:.3f} K", first <= AIM),
        ("Beats both baselines at every lead to 48 h", f"at worst {ratio:.2f}x the better one", ratio < 1),
        *([(f"At most {MINUTES} minutes", f"{wall:.0f} s, {cpu:.0f} CPU s", wall <= 60 * MINUTES)] * trained),
    ]
    print("\n| Target | Measured | Met |\n|---|---|---|")
    for target, measured, met in targets:
        print(f"| {target} | {measured} | {'yes' if met else 'NO'} |")


if __name__ == "__main__":
    main()
