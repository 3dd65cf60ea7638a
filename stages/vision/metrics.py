"""Scores of a classifier. They are built from counts, so memory does not grow with the samples."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import Comparison, Metric, pictures
from stages.metrics import Sums, mean_of_known
from stages.trained.outputs import Output

CLASS = "class"

_SECTION = "Classes"
_WIDEST_LOG_ODDS = 100.0
_MOST_BINS, _FEWEST_BINS, _ALL_BINS = 1 << 14, 1 << 10, 1 << 18
_MANY_CLASSES = 2048
"""Beyond these, a cell for each pair of classes, or the usual bins for each class, would take too much memory."""
_BINS_OF_MANY, _RIVALS = 1 << 8, 5
_VALUES_AT_ONCE = 1 << 18
_MOST_CURVES = 10
_MISTAKES, _MOST_ARRAYS, _MOST_PIXELS = 8, 4, 128


class Accuracy(Metric):
    """The share of the samples whose likeliest class is their label, from 0 to 1."""

    needs: ClassVar[Output] = "probabilities"
    ideal = 1

    def sums(self, case: Comparison) -> Sums | None:
        return None if case.probabilities is None else case.mean_of(case.predicted.values == case.truth.values)


class _OfCounts(Metric):
    """Its sums are those of `count_classes`. They are merged by adding, so its scores can have intervals."""

    needs: ClassVar[Output] = "probabilities"
    ideal = 1

    def sums(self, case: Comparison) -> Sums | None:
        if case.probabilities is None:
            return None
        names = case.probabilities[CLASS].values.astype(str)
        return {"counts": xr.DataArray(count_classes(*_flat(case), len(names)), {CLASS: names}, ("count", CLASS))}


class Precision(_OfCounts):
    """For each class, the share of the samples taken for it that have it; and the mean over the classes."""

    def score(self, sums: Sums) -> Mapping[str, Any]:
        true, taken, right = sums["counts"].values
        values = _ratio(right, taken)
        # A class that occurs and is never predicted counts as 0, or ignoring a class would raise the mean.
        mean = mean_of_known(np.nan_to_num(values)[true + taken > 0])
        return {"macro_precision": mean, "precision": sums["counts"][0].copy(data=values)}

    def pictures(self, scores: xr.Dataset, sums: Sums) -> Iterable[pictures.Picture]:
        rows = zip(sums["counts"][CLASS].values, *sums["counts"].values, strict=True)
        yield pictures.Table(
            title="Precision and recall",
            section=_SECTION,
            columns=["class", "samples", "predicted", "precision", "recall"],
            rows=[[name, round(n), round(m), _ratio(right, m), _ratio(right, n)] for name, n, m, right in rows],
        )


class Recall(_OfCounts):
    """For each class, the share of its samples that are taken for it; and the mean, the balanced accuracy."""

    def score(self, sums: Sums) -> Mapping[str, Any]:
        true, _, right = sums["counts"].values
        values = _ratio(right, true)
        return {"macro_recall": mean_of_known(values[true > 0]), "recall": sums["counts"][0].copy(data=values)}


class _OfClasses(Metric):
    """Its sums carry the names of the classes along."""

    needs: ClassVar[Output] = "probabilities"

    def sums(self, case: Comparison) -> Sums | None:
        if case.probabilities is None:
            return None
        return {**self._count(case, case.probabilities), CLASS: case.probabilities[CLASS].values.astype(str)}

    def merge(self, a: Sums, b: Sums) -> Sums:
        return {name: a[name] if name == CLASS else a[name] + b[name] for name in a}

    def _count(self, case: Comparison, probabilities: xr.DataArray) -> Sums:
        raise NotImplementedError


class Confusion(_OfClasses):
    """The samples of each true class that are taken for each class.

    With over 2,048 classes it gives, for each, the five others that it is most often taken for.
    """

    def _count(self, case: Comparison, probabilities: xr.DataArray) -> Sums:
        (truth, predicted, weights), classes = _flat(case), probabilities.sizes[CLASS]
        if classes > _MANY_CLASSES:
            is_wrong = (truth != predicted) & (weights > 0)
            return _by_pair((truth * classes + predicted)[is_wrong], weights[is_wrong])
        return {"counts": np.bincount(truth * classes + predicted, weights, classes**2).reshape(classes, classes)}

    def merge(self, a: Sums, b: Sums) -> Sums:
        if "pairs" not in a:
            return super().merge(a, b)
        return {**a, **_by_pair(np.append(a["pairs"], b["pairs"]), np.append(a["counts"], b["counts"]))}

    def score(self, sums: Sums) -> xr.DataArray | Mapping[str, xr.DataArray]:
        if "pairs" not in sums:
            return xr.DataArray(sums["counts"], {"true_class": sums[CLASS], "predicted_class": sums[CLASS]})
        truth, predicted = np.divmod(sums["pairs"], len(sums[CLASS]))
        order = np.lexsort((-sums["counts"], truth))
        ranks = np.arange(len(truth)) - np.searchsorted(truth, truth)  # the pairs are in the order of their truth
        kept, ranks = order[ranks < _RIVALS], ranks[ranks < _RIVALS]
        rivals, counts = np.full((len(sums[CLASS]), _RIVALS), np.nan), np.zeros((len(sums[CLASS]), _RIVALS))
        rivals[truth[kept], ranks], counts[truth[kept], ranks] = predicted[kept], sums["counts"][kept]
        coords = {"true_class": sums[CLASS], "rank": np.arange(_RIVALS)}
        return {"confused_with": xr.DataArray(rivals, coords), "confused_samples": xr.DataArray(counts, coords)}

    def pictures(self, scores: xr.Dataset, sums: Sums) -> Iterable[pictures.Picture]:
        if "pairs" in sums:
            commonest = np.argsort(-sums["counts"], kind="stable")[: pictures.MOST_LABELS]
            truth, predicted = sums[CLASS][np.array(np.divmod(sums["pairs"][commonest], len(sums[CLASS])))]
            yield pictures.Table(
                title="Commonest confusions",
                section=_SECTION,
                columns=["truth", "prediction", "samples"],
                rows=[[*pair, round(n)] for *pair, n in zip(truth, predicted, sums["counts"][commonest], strict=True)],
            )
            return
        yield pictures.Matrix(
            title="Confusion matrix",
            section=_SECTION,
            values=sums["counts"],
            rows=sums[CLASS],
            columns=sums[CLASS],
            y="truth",
            x="prediction",
            label="samples",
        )


class AUC(_OfClasses):
    """The area under each class's ROC curve against all others; `auc` is the mean over the classes.

    It is taken from fine histograms of the log-odds. Samples that share a bin count as tied. There are 16,384 bins
    for up to 16 classes, fewer for more, and 256 beyond 2,048 classes.
    """

    def _count(self, case: Comparison, probabilities: xr.DataArray) -> Sums:
        (truth, _, weights), classes = _flat(case), probabilities.sizes[CLASS]
        own = np.moveaxis(probabilities.values, 1, -1).reshape(-1, classes)
        bins, centre = int(np.clip(_ALL_BINS // classes, _FEWEST_BINS, _MOST_BINS)), 0.0
        if classes > _MANY_CLASSES:  # the bins are fewer, so the finest are put around the odds of a guess
            bins, centre = _BINS_OF_MANY, -math.log(classes - 1)
        counts, step = np.zeros(classes * 2 * bins), max(_VALUES_AT_ONCE // classes, 1)
        for some in (slice(start, start + step) for start in range(0, len(own), step)):
            warped = np.arcsinh(_log_odds(own[some]) - centre) / math.asinh(_WIDEST_LOG_ODDS)
            places = np.clip((1 - warped) * bins / 2, 0, bins - 1).astype(np.int64)  # the likeliest first
            cells = (2 * np.arange(classes) + (truth[some, None] == np.arange(classes))) * bins + places
            np.add.at(counts, cells.ravel(), weights[some].repeat(classes))
        return {"counts": counts.reshape(classes, 2, bins)}

    def score(self, sums: Sums) -> Mapping[str, Any]:
        areas = _areas(sums["counts"])
        return {"auc": mean_of_known(areas), "class_auc": xr.DataArray(areas, {CLASS: sums[CLASS]})}

    def pictures(self, scores: xr.Dataset, sums: Sums) -> Iterable[pictures.Picture]:
        areas, lines = _areas(sums["counts"]), []
        known = np.flatnonzero(np.isfinite(areas))
        worst = known[np.argsort(areas[known], kind="stable")[:_MOST_CURVES]]
        for number in known[1:] if len(areas) == 2 else sorted(worst):
            counts = sums["counts"][number]
            rates = np.pad(counts[:, counts.any(axis=0)], ((0, 0), (1, 0))).cumsum(axis=1) / counts.sum(axis=1)[:, None]
            lines.append(pictures.Line(name=str(sums[CLASS][number]), x=rates[0], y=rates[1]))
        if lines:
            yield pictures.Lines(
                title="ROC curves",
                section=_SECTION,
                lines=[*lines, pictures.Line(name="chance", x=[0, 1], y=[0, 1], baseline=True)],
                x="false positive rate",
                y="true positive rate",
                caption=f"The {len(worst)} classes with the lowest AUC." if len(known) > len(worst) else "",
            )


class Mistakes(_OfClasses):
    """How many samples are misclassified. The report shows those that the model is surest of: often wrong labels."""

    def _count(self, case: Comparison, probabilities: xr.DataArray) -> Sums:
        truth, predicted, weights = _flat(case)
        wrong = np.flatnonzero((truth != predicted) & (weights > 0))
        if probabilities.ndim > 2:  # a class at each point: there is no one mistake to show
            return {"count": len(wrong), "worst": []}
        chances = probabilities.values[wrong, truth[wrong]]
        worst = [
            (float(chance), int(case.batch["index"][i]), truth[i], predicted[i], _thumbnails(case.batch, i))
            for chance, i in sorted(zip(chances, wrong.tolist(), strict=True))[:_MISTAKES]
        ]
        return {"count": len(wrong), "worst": worst}

    def merge(self, a: Sums, b: Sums) -> Sums:
        merged = super().merge(a, b)
        return {**merged, "worst": sorted(merged["worst"], key=lambda mistake: mistake[:2])[:_MISTAKES]}

    def score(self, sums: Sums) -> float:
        return float(sums["count"])

    def pictures(self, scores: xr.Dataset, sums: Sums) -> Iterable[pictures.Picture]:
        rows: dict[str, list[pictures.Panel]] = {}
        for _, row, truth, predicted, images in sums["worst"]:
            title = f"row {row}: {sums[CLASS][truth]}, taken for {sums[CLASS][predicted]}"
            for name, image in images.items():
                rows.setdefault(name, []).append(pictures.Panel(title=title, values=image, colours="grey"))
        if rows:
            yield pictures.Panels(
                title="Mistakes",
                section=_SECTION,
                rows=list(rows.values()),
                row_titles=list(rows),
                caption="The samples whose label the model finds least likely.",
            )


def count_classes(truth: NDArray[Any], predicted: NDArray[Any], weights: NDArray[Any], classes: int) -> NDArray[Any]:
    """`(3, class)`: the weight of the points that have a class, of those that are taken for it, and of both at once."""
    truth, predicted = truth.astype(np.int64).ravel(), predicted.astype(np.int64).ravel()
    weights = weights.ravel()
    true, taken = np.bincount(truth, weights, classes), np.bincount(predicted, weights, classes)
    return np.stack([true, taken, np.bincount(truth, weights * (truth == predicted), classes)])


def _flat(case: Comparison) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
    truth, predicted = (array.values.ravel().astype(np.int64) for array in (case.truth, case.predicted))
    return truth, predicted, case.weights.values.ravel()


def _by_pair(pairs: NDArray[np.int64], counts: NDArray[np.float64]) -> Sums:
    """The cells of a confusion matrix that are not 0: their places in it, rising, and their sums."""
    distinct, numbers = np.unique(pairs, return_inverse=True)
    return {"pairs": distinct, "counts": np.bincount(numbers, counts, len(distinct))}


def _log_odds(chances: NDArray[np.float64]) -> Any:
    """Of `(sample, class)`. The likeliest's come from the sum of the others: 1 - p would round confidence to ties."""
    top, tiny = np.arange(chances.shape[1]) == chances.argmax(axis=1)[:, None], np.finfo(np.float64).tiny
    all_but_top = np.where(top, 0, chances).sum(axis=1, keepdims=True)
    others = np.where(top, all_but_top, chances.sum(axis=1, keepdims=True) - chances)
    return np.log(chances + tiny) - np.log(others + tiny)


def _ratio(above: Any, below: Any) -> Any:
    with np.errstate(invalid="ignore"):
        return np.divide(above, below)


def _areas(counts: NDArray[np.float64]) -> Any:
    """The chance that a sample of the class is ranked before one of another."""
    negative, positive = counts[:, 0], counts[:, 1]
    before = positive.cumsum(axis=1) - positive / 2
    return _ratio((negative * before).sum(axis=1), negative.sum(axis=1) * positive.sum(axis=1))


def _thumbnails(batch: Mapping[str, Any], sample: int) -> dict[str, NDArray[Any]]:
    """Each array that looks like an image, from 0 to 1: in colour with three channels, else its first."""
    found: dict[str, NDArray[Any]] = {}
    for name, tensor in batch.items():
        is_wanted = tensor.ndim > 2 and len(found) < _MOST_ARRAYS
        if is_wanted and (image := _image(tensor[sample].cpu().numpy())) is not None:
            known = image[np.isfinite(image)]
            low, high = (known.min(), known.max()) if known.size else (0, 1)
            found[name] = (image - low) / (high - low or 1)
    return found


def _image(values: NDArray[Any]) -> NDArray[np.float32] | None:
    values = values.squeeze()
    if values.ndim not in (2, 3):
        return None
    if values.ndim == 3:
        shape: Sequence[int] = values.shape
        values = np.moveaxis(values, shape.index(min(shape)), -1)
        values = values if values.shape[-1] == 3 else values[..., 0]
    stride = math.ceil(max(values.shape) / _MOST_PIXELS)
    return values[::stride, ::stride].astype(np.float32)
