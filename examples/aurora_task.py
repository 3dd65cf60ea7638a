"""Microsoft's Aurora, from its own package (`pip install microsoft-aurora`), for aurora.yaml.

The task turns the loader's batches into Aurora's, and back. Aurora scales its own inputs, so it takes physical units.
"""

import datetime

import aurora
import torch
from aurora.normalisation import level_to_str, scales

from pipeline import ConfigError, Prediction, Spec, Task

# Aurora's names, and WeatherBench 2's.
SURFACE = {
    "2t": "2m_temperature",
    "10u": "10m_u_component_of_wind",
    "10v": "10m_v_component_of_wind",
    "msl": "mean_sea_level_pressure",
}
ALOFT = {
    "z": "geopotential",
    "u": "u_component_of_wind",
    "v": "v_component_of_wind",
    "t": "temperature",
    "q": "specific_humidity",
}
STATIC = {"lsm": "land_sea_mask", "z": "geopotential_at_surface", "slt": "soil_type"}
PATCH = 4


def small(pretrained: bool = True):
    """The small configuration. Its own loader is used, since that brings older checkpoints up to date."""
    model = aurora.AuroraSmallPretrained()
    if pretrained:
        model.load_checkpoint()
    return model


class AuroraForecast(Task):
    """From two steps six hours apart to the next. The loss is the absolute error, in Aurora's own scales."""

    exportable = False

    def sampling(self, schema):
        return {"variables": [*SURFACE.values(), *ALOFT.values(), *STATIC.values(), "time"], "window": 2, "lead": 1}

    def spec(self, schema):
        data = schema.template
        if data.sizes["longitude"] % PATCH or data.sizes["latitude"] % PATCH > 1:
            raise ConfigError(f"Aurora takes a multiple of {PATCH} longitudes, and of latitudes that or one more")
        targets, sizes = [*SURFACE.values(), *ALOFT.values()], dict(data[ALOFT["t"]].isel(time=slice(0)).sizes)
        del sizes["time"]
        extras = {name: data[name].values.tolist() for name in ("latitude", "longitude", "level")}
        extras |= {"targets": targets, "longitude_first": list(sizes)[-1] == "latitude"}
        return Spec([*targets, *STATIC.values()], list(sizes), sizes, extras)

    def training_step(self, model, batch, step):
        found, levels, total, count = self.predict(model, batch, step), step.spec.extras["level"], 0, 0
        units = {name: torch.tensor(scales[own]) for own, name in SURFACE.items()}
        for own, name in ALOFT.items():
            units[name] = torch.tensor([scales[f"{own}_{level_to_str(level)}"] for level in levels]).view(-1, 1, 1)
        for name, truth in found.truth.items():
            counts = truth.isfinite()
            errors = (found.predicted[name] - truth).where(counts, 0).abs() / units[name].to(truth)
            total, count = total + errors.sum(), count + counts.sum()
        return total, count

    def predict(self, model, batch, step):
        grid = _Grid(step.spec.extras)
        start = [
            datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=own) for own in batch["time"][:, 1].tolist()
        ]
        if (batch["time"].diff(dim=1) != model.timestep.total_seconds()).any():
            raise ConfigError(f"Aurora steps by {model.timestep}, and the data does not", hint="`select` those times")
        output = model(
            aurora.Batch(
                surf_vars={own: grid.inward(batch[name][:, :2]) for own, name in SURFACE.items()},
                static_vars={own: grid.inward(batch[name][0].float()) for own, name in STATIC.items()},
                atmos_vars={own: grid.inward(batch[name][:, :2]) for own, name in ALOFT.items()},
                metadata=aurora.Metadata(grid.lat, grid.lon, tuple(start), tuple(step.spec.extras["level"])),
            )
        )
        predicted = {name: grid.outward(output.surf_vars[own][:, 0]) for own, name in SURFACE.items()}
        predicted |= {name: grid.outward(output.atmos_vars[own][:, 0]) for own, name in ALOFT.items()}
        truth = {name: batch[name][:, 2].where(values.isfinite(), torch.nan) for name, values in predicted.items()}
        return Prediction(predicted, truth, frame=2, initial=1)


class _Grid:
    """Aurora wants `(latitude, longitude)`, from north to south. A store may have either order of both."""

    def __init__(self, extras):
        self.lat, self.lon = torch.tensor(extras["latitude"]), torch.tensor(extras["longitude"])
        self._turned, self._flipped = extras["longitude_first"], [-2] if self.lat[0] < self.lat[-1] else []
        self.lat = self.lat.sort(descending=True).values

    def inward(self, values):
        return (values.mT if self._turned else values).flip(self._flipped)

    def outward(self, values):
        """Aurora leaves out the south pole, where that is the one latitude too many. It stays NaN."""
        values = torch.nn.functional.pad(values, (0, 0, 0, len(self.lat) - values.shape[-2]), value=torch.nan)
        return values.flip(self._flipped).mT if self._turned else values.flip(self._flipped)
