"""Masked-token ensembles on real data: their calibration, interpolation, and several fields and levels."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.tables import Target, print_table, print_targets
from pipeline import Catalog, Stage, run
from stages import Evaluate, Fetch, Normalize, Split, Train

ROOT = Path(__file__).resolve().parents[1]
CUBIC = 1.475
Figures = Mapping[str, float]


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


def _rmse(found: Figures, *keys: str, digits: int = 3, factor: float = 1) -> str:
    return ", ".join(f"{factor * found[f'{key}/rmse']:.{digits}f}" for key in keys)


def _print_ncep(forecast: Figures, interpolation: Figures) -> None:
    rows = []
    for title, found, baselines in [
        ("Forecast, 6 h", forecast, ["persistence"]),
        ("Interpolation, one step", interpolation, ["cubic", "linear"]),
    ]:
        others = ", ".join(f"{name} {_rmse(found, f'{name}/air')}" for name in baselines)
        rows.append(
            [title, others, _rmse(found, "air"), f"{found['air/crps']:.3f}", f"{found['air/spread_skill']:.2f}"]
        )
    print_table(["Mask", "Baselines", "RMSE (K)", "CRPS", "Spread-skill"], rows, labels=2)


def _print_fields(peru: Figures, levels: Figures) -> None:
    def both(found: Figures, baseline: str, keys: list[str], **form: Any) -> list[str]:
        return [_rmse(found, *keys, **form), _rmse(found, *(f"{baseline}/{key}" for key in keys), **form)]

    monthly = "Next month of ERA5 over Peru, against climatology"
    missing = "A missing step of global ERA5 at 3°, against linear interpolation"
    rows = [
        [monthly, "`t2m` (K)", *both(peru, "climatology", ["t2m"])],
        ["", "`u10`, `v10` (m/s)", *both(peru, "climatology", ["u10", "v10"])],
        ["", "`tp` (mm)", *both(peru, "climatology", ["tp"], factor=1000)],
        [missing, "`t` at 500, 850 hPa (K)", *both(levels, "linear", _by_level("t"), digits=2)],
        ["", "`z` at 500, 850 hPa (m²/s²)", *both(levels, "linear", _by_level("z"), digits=0)],
    ]
    print_table(["Data and baseline", "Field", "RMSE", "Baseline"], rows, labels=2)


def _by_level(name: str) -> list[str]:
    return [f"{name}/isobaricInhPa={level}" for level in (500, 850)]


def _targets(found: Mapping[str, Figures]) -> Iterator[Target]:
    for case, baseline, keys in [
        ("forecast", "persistence", ["air"]),
        ("interpolation", "cubic", ["air"]),
        ("peru", "climatology", ["t2m", "u10", "v10", "tp"]),
        ("levels", "linear", [*_by_level("t"), *_by_level("z")]),
    ]:
        for key in keys:
            ours, theirs = found[case][f"{key}/rmse"], found[case][f"{baseline}/{key}/rmse"]
            yield f"{case}: {key} beats {baseline}", f"{ours:.4g} against {theirs:.4g}", ours < theirs
    rmse = found["interpolation"]["air/rmse"]
    yield f"interpolation: RMSE below {CUBIC} K", f"{rmse:.3f} K", rmse < CUBIC
    for case in ("forecast", "interpolation"):
        crps, mae, ratio = (found[case][f"air/{name}"] for name in ("crps", "mae", "spread_skill"))
        yield f"{case}: CRPS below the mean's MAE", f"{crps:.3f} against {mae:.3f} K", crps < mae
        yield f"{case}: spread-skill from 0.7 to 1.3", f"{ratio:.2f}", 0.7 <= ratio <= 1.3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data", help="holds the folder `weather`")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--cache", help="keep the runs here, to look at them; by default they are thrown away")
    options = parser.parse_args()
    if not (data := options.data.resolve() / "weather").is_dir():
        parser.error(f"{data} is absent; give --data")
    cases = {
        "forecast": _ncep(data, options.ranks),
        "interpolation": _ncep(data, options.ranks, **{"task.mask": "interpolation"}),
        "peru": _peru(data, options.ranks),
        "levels": _levels(data, options.ranks),
    }
    with tempfile.TemporaryDirectory() as scratch:
        found = {name: run(stage, cache=options.cache or scratch).metrics for name, stage in cases.items()}
    _print_ncep(found["forecast"], found["interpolation"])
    _print_fields(found["peru"], found["levels"])
    print_targets(_targets(found))


if __name__ == "__main__":
    main()
