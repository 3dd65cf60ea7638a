"""How well predicted masks overlap the true ones: `dice` and `iou`.

Both follow from three counts for each sample and class: the points that have the class, those that are taken for it,
and those that are both. A class that a sample neither has nor is taken to have has no score there, and enters no mean.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import Comparison, Metric, pictures, quantities
from stages.coordinates.images import NAME as IMAGE
from stages.metrics import Sums, mean_of_known
from stages.trained.outputs import Output
from stages.vision.metrics import CLASS, count_classes

SAMPLE = "sample"
SECTION = "Masks"
Floats = NDArray[np.float64]


class _Overlap(Metric):
    needs: ClassVar[Output] = "masks"
    ideal = 1
    records: ClassVar[tuple[str, ...]] = ("samples", "classes")

    def of_counts(self, true: Floats, taken: Floats, right: Floats) -> Floats:
        raise NotImplementedError

    def sums(self, case: Comparison) -> Sums | None:
        if not classes_of(case):
            return None
        counts, names, images = count_points(case), sample_names(case), image_names(case)
        scores = self._scores(counts)
        return {
            "samples": list(zip(images, counts, strict=True)),
            "classes": [list(map(str, classes_of(case)))],
            "pooled": counts.sum(axis=0),
            "foreground": foreground(case).astype(float),
            # An interval has no records to go by. These give it the same mean, unless some samples are only tiles.
            "total": np.nansum(scores, axis=0),
            "scored": np.isfinite(scores).sum(axis=0),
            "tiles": sum(name != image for name, image in zip(names, images, strict=True)),
        }

    def score(self, sums: Sums) -> Mapping[str, Any]:
        name, in_front, pooled = self.name, sums["foreground"] > 0, self._scores(sums["pooled"])
        overall = {f"pooled_{name}": mean_of_known(pooled[in_front])}
        if "samples" not in sums:  # for an interval
            by_class = sums["total"] / sums["scored"]
            return overall if sums["tiles"] else {name: mean_of_known(by_class[in_front]), **overall}
        (images, scores), classes = self._by_image(sums), {CLASS: sums["classes"][0]}
        by_class = mean_of_known(scores, axis=0)
        return {
            name: mean_of_known(by_class[in_front]),
            **overall,
            f"class_{name}": xr.DataArray(by_class, classes),
            f"class_pooled_{name}": xr.DataArray(pooled, classes),
            f"sample_{name}": xr.DataArray(scores, {SAMPLE: images, **classes}),
        }

    def pictures(self, scores: xr.Dataset, sums: Sums) -> Iterable[pictures.Picture]:
        (images, found), in_front = self._by_image(sums), sums["foreground"] > 0
        classes, pooled = np.array(sums["classes"][0]), self._scores(sums["pooled"])
        yield pictures.Bars(
            title=f"{self.name} by class",
            section=SECTION,
            labels=list(classes),
            series={"mean over samples": mean_of_known(found, axis=0), "pooled": pooled},
            x="class",
            y=self.name,
        )
        means = mean_of_known(found[:, in_front], axis=1)
        yield pictures.Table(
            title=f"{self.name} by sample, the worst first",
            section=SECTION,
            columns=["sample", "mean", *(f"class {own}" for own in classes[in_front])],
            rows=[[images[i], means[i], *found[i, in_front]] for i in np.argsort(means, kind="stable")],
        )

    def _scores(self, counts: Floats) -> Floats:
        """From `(..., count, class)` to `(..., class)`."""
        with np.errstate(invalid="ignore"):
            return self.of_counts(*np.moveaxis(counts, -2, 0))

    def _by_image(self, sums: Sums) -> tuple[list[Any], Floats]:
        """The images in the order of their names, and their scores `(image, class)`. An image's tiles count as one."""
        counts: dict[Any, Floats] = {}
        for image, own in sums["samples"]:
            counts[image] = counts.get(image, 0) + own
        images = sorted(counts)
        return images, self._scores(np.stack([counts[image] for image in images]))


class Dice(_Overlap):
    """Twice the points that a class's true and predicted masks share, over the points of both added up.

    `dice` is the mean over the samples, and then over the classes other than the background. `pooled_dice` takes the
    points of all samples together instead. Both are given by class too, and `sample_dice` has each sample's.
    """

    def of_counts(self, true: Floats, taken: Floats, right: Floats) -> Floats:
        return 2 * right / (true + taken)


class IoU(_Overlap):
    """The intersection of a class's true and predicted masks over their union. It has the same forms as `dice`."""

    @property
    def name(self) -> str:
        return "iou"

    def of_counts(self, true: Floats, taken: Floats, right: Floats) -> Floats:
        return right / (true + taken - right)


def classes_of(case: Comparison) -> list[Any]:
    """Empty where what is predicted is no class."""
    if case.probabilities is not None:
        return list(case.probabilities[CLASS].values.tolist())
    return list(case.truth.attrs.get(quantities.CLASS_VALUES, ()))


def count_points(case: Comparison) -> Floats:
    """`(sample, count, class)`: the points that have a class, those that are taken for it, and those that are both."""
    classes = len(classes_of(case))
    samples = zip(case.truth.values, case.predicted.values, case.weights.values, strict=True)
    return np.stack([count_classes(*sample, classes) for sample in samples])


def foreground(case: Comparison) -> NDArray[np.bool_]:
    """For each class, whether it is other than the background. Unless the task says otherwise, that is 0."""
    return np.array([own not in case.truth.attrs.get(quantities.BACKGROUND, [0]) for own in classes_of(case)])


def sample_names(case: Comparison) -> list[Any]:
    """Each sample's name where it has one, and else its place in the data."""
    if "offset" in case.batch:
        places = zip(case.batch["index"].tolist(), case.batch["offset"].tolist(), strict=True)
        return [f"{row}+{step}" for row, step in places]
    if "row" in case.truth.coords and case.truth["row"].dtype.kind in "OTU":
        return list(case.truth["row"].values.tolist())
    return list(case.batch.get("index", case.ids).tolist())


def image_names(case: Comparison) -> list[Any]:
    """The image that each sample is, or is a part of."""
    is_told = IMAGE in case.truth.coords and "offset" not in case.batch
    return list(case.truth[IMAGE].values.tolist()) if is_told else sample_names(case)
