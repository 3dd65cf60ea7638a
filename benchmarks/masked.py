"""Masked-token ensembles on real data: their calibration, interpolation, and several fields and levels."""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline import Catalog, Stage, run
from stages import Evaluate, Fetch, Normalize, Split, Train

ROOT = Path(__file__).resolve().parents[1]
CUBIC = 1.475
Figures = Mapping[str, float]
Row = tuple[str, str, str, bool]


def _ncep(data: Path, ranks: int, **changes: str) -> Stage:
    settings = {"data": str(data / "ncep_air_temperature.zarr"), "stages.model.resources.ranks": str(ranks)}
    settings |= {f"stages.model.{field}": value for field, value in changes.items()}
    return Catalog.load(ROOT / "catalogs/weather-masked.yaml", set=settings)["scores"]


def _small(source: Stage, ranks: int, epochs: int, baselines: list[str], **task: Any) -> Stage:
    model = Train(
        input=source,
        task={"use": "masked_tokens", "loss": {"use": "kernel_crps", "fair": False, "weighted": True}, **task},
        model={"use": "multi_field_transformer", "width": 48, "encoder": 1, "decoder": 1, "members": 8},
        optimizer={"use": "adamw", "lr": 4e-3, "weight_decay": 0.05},
        scheduler={"use": "cosine", "warmup_steps": 10},
        batch_size=8,
        epochs=epochs,
        resources={"ranks": ranks},
    )
    return Evaluate(input=model, metrics=["rmse"], baselines=baselines)


def _peru(data: Path, ranks: int) -> Stage:
    """Next month's anomalies of four fields with two token sizes, over static terrain, from crops."""
    raw = Fetch(url=str(data / "era5_monthly_peru"), static=["z"])
    parts = Split(input=raw, fractions={"train": 0.8, "test": 0.2})
    fine = {"token": {"lat": 8, "lon": 8}}
    return _small(
        Normalize(input=parts, per=["month", "point"]),
        ranks,
        3,
        ["persistence", "climatology"],
        window=4,
        crop={"lat": 48, "lon": 48},
        token={"lat": 16, "lon": 16},
        fields={"u10": None, "v10": None, "t2m": fine, "tp": None, "z": fine},
        mask={"use": "forecast", "slices": 1},
        forcings=["season"],
    )


def _levels(data: Path, ranks: int) -> Stage:
    """A missing step of two fields on two levels, from crops that wrap. With four times, members are the rows."""
    raw = Fetch(url=str(data / "era5-levels-members.grib"), along="number")
    return _small(
        Normalize(input=Split(input=raw, fractions={"train": 0.8, "test": 0.2})),
        ranks,
        15,
        ["linear"],
        window=3,
        crop={"lat": 30, "lon": 60},
        overlap=1,
        token={"lat": 5, "lon": 6},
        fields={"t": None, "z": {"token": {"lat": 10, "lon": 12}}},
        mask="interpolation",
    )


def _calibration(found: Figures) -> Iterator[Row]:
    crps, mae, ratio = (found[f"air/{name}"] for name in ("crps", "mae", "spread_skill"))
    yield "CRPS", f"{crps:.3f} K", f"below its mean's MAE, {mae:.3f}", crps < mae
    yield "spread-skill", f"{ratio:.2f}", "0.7 to 1.3", 0.7 <= ratio <= 1.3


def _beats(baseline: str, found: Figures, *keys: str) -> Iterator[Row]:
    for key in keys:
        ours, theirs = found[f"{key}/rmse"], found[f"{baseline}/{key}/rmse"]
        yield f"RMSE of {key}", f"{ours:.4g}", f"below {baseline}, {theirs:.4g}", ours < theirs


def _interpolation(found: Figures) -> Iterator[Row]:
    ours, linear, cubic = (found[f"{who}air/rmse"] for who in ("", "linear/", "cubic/"))
    target = f"below {CUBIC}; here cubic has {cubic:.3f} and linear {linear:.3f}"
    yield "RMSE of air", f"{ours:.3f} K", target, ours < min(cubic, CUBIC)
    yield from _calibration(found)


RUNS: dict[str, tuple[Callable[[Path, int], Stage], Callable[[Figures], list[Row]]]] = {
    "forecast": (_ncep, lambda found: [*_beats("persistence", found, "air"), *_calibration(found)]),
    "interpolation": (
        lambda data, ranks: _ncep(data, ranks, **{"task.mask": "interpolation"}),
        lambda found: list(_interpolation(found)),
    ),
    "peru": (_peru, lambda found: list(_beats("climatology", found, "t2m", "u10", "v10", "tp"))),
    "levels": (
        _levels,
        lambda found: list(
            _beats("linear", found, *(f"{name}/isobaricInhPa={p}" for name in "tz" for p in (500, 850)))
        ),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data", help="holds the folder `weather`")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--cache", help="keep the runs here, to look at them; by default they are thrown away")
    options = parser.parse_args()
    if not (data := options.data.resolve() / "weather").is_dir():
        parser.error(f"{data} is absent; give --data")
    print("| Run | Seconds | Figure | Result | Target | Met |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.only:
            (build, judge), start = RUNS[name], time.perf_counter()
            found = run(build(data, options.ranks), cache=options.cache or scratch).metrics
            lead = f"{name} | {time.perf_counter() - start:.0f}"
            for *cells, met in judge(found):
                print(f"| {lead} | {' | '.join(cells)} | {'yes' if met else 'NO'} |", flush=True)
                lead = " | "


if __name__ == "__main__":
    main()
