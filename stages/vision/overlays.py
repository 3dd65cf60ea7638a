"""Pictures of true and predicted masks on top of their images."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from pipeline import Comparison, Metric, pictures
from stages.metrics import Sums, mean_of_known
from stages.trained.outputs import Output
from stages.vision.metrics import CLASS
from stages.vision.overlap import SECTION, Dice, classes_of, count_points, foreground, sample_names

_WORST, _AT_RANDOM = 2, 2
_MOST_PIXELS = 224
_OPACITY = 0.5
# Paul Tol's "vibrant" and "light" schemes, without their greys and reds: the image is grey, and errors are red.
_COLOURS = "ee7733 0077bb 009988 ee3377 33bbee eedd88 bbcc33 ffaabb 44bb99 aaaa00 77aadd ee8866 99ddff".split()  # noqa: SIM905
_WRONG = "ff0000"


@dataclass(frozen=True)
class _Shown:
    """One plane of a sample."""

    id: int
    dice: float
    title: str
    image: NDArray[np.float32]
    """`(y, x, 3)`, from 0 to 1."""
    truth: NDArray[np.int64]
    """Class numbers from 0; negative where a point does not count."""
    predicted: NDArray[np.int64]


class Overlays(Metric):
    """No score: the report shows the masks of the two worst samples, and of two at random, on their images."""

    needs: ClassVar[Output] = "masks"

    def sums(self, case: Comparison) -> Sums | None:
        if not classes_of(case) or case.truth.ndim not in (3, 4):
            return None
        counts, in_front = count_points(case), foreground(case)
        with np.errstate(invalid="ignore"):
            scores = mean_of_known(Dice().of_counts(*counts.swapaxes(0, 1))[:, in_front], axis=1)
        scored = [(int(case.ids[i]), float(scores[i]), i) for i in np.flatnonzero(counts.any(axis=(1, 2))).tolist()]
        kept = _chosen({own[:2]: own for own in scored})
        return {"shown": [_plane(case, *own) for own in kept], CLASS: classes_of(case), "front": in_front}

    def merge(self, a: Sums, b: Sums) -> Sums:
        return {**a, "shown": _chosen({(own.id, own.dice): own for own in (*a["shown"], *b["shown"])})}

    def score(self, sums: Sums) -> Mapping[str, Any]:
        return {}

    def pictures(self, scores: Any, sums: Sums) -> Iterable[pictures.Picture]:
        in_front = np.flatnonzero(sums["front"]).tolist()
        colours = {number: _COLOURS[i % len(_COLOURS)] for i, number in enumerate(in_front)}
        rows, seen = [], set[int]()
        for own in sums["shown"]:
            wrong = (own.truth != own.predicted).astype(int)
            painted = {
                "image": own.image,
                "truth": _painted(own.image, own.truth, colours),
                "prediction": _painted(own.image, own.predicted, colours),
                "errors": _painted(own.image, wrong, {1: _WRONG}),
            }
            rows.append([pictures.Panel(title=title, values=values) for title, values in painted.items()])
            seen |= {*np.unique(own.truth).tolist(), *np.unique(own.predicted).tolist()}
        legend = {f"class {sums[CLASS][number]}": colour for number, colour in colours.items() if number in seen}
        yield pictures.Panels(
            title=f"Masks of {scores.attrs['variable']}",
            section=SECTION,
            rows=rows,
            row_titles=[own.title for own in sums["shown"]],
            legend={**legend, "wrong": _WRONG},
            caption="The worst samples, then some at random. Of a volume, the slice with the most foreground.",
        )


def _chosen(candidates: Mapping[tuple[int, float], Any]) -> list[Any]:
    """Of things by their id and score: the worst, and then the others with the smallest ids, which are random."""
    worst = sorted(candidates, key=lambda key: (math.inf if math.isnan(key[1]) else key[1], key[0]))[:_WORST]
    others = sorted(key for key in candidates if key not in worst)[:_AT_RANDOM]
    return [candidates[key] for key in (*worst, *others)]


def _plane(case: Comparison, id: int, dice: float, sample: int) -> _Shown:
    counts = case.weights.values[sample] > 0
    truth, predicted = (np.where(counts, own.values[sample], -1).astype(int) for own in (case.truth, case.predicted))
    image = _channels(case, sample)
    title = f"{sample_names(case)[sample]}" + ("" if math.isnan(dice) else f": dice {dice:.3f}")
    if truth.ndim == 3:
        in_front = foreground(case)
        interest = (counts & (in_front[truth] | in_front[predicted])).sum(axis=(1, 2)) + counts.any(axis=(1, 2))
        at = int(interest.argmax())
        image, counts, truth, predicted = image[:, at], counts[at], truth[at], predicted[at]
        title += f", {case.truth.dims[1]} = {at}"
    # Padding lies at the far end of each axis.
    height, width = (int(places.max()) + 1 for places in np.nonzero(counts | np.isfinite(image).any(axis=0)))
    stride = math.ceil(max(height, width) / _MOST_PIXELS)
    box = (..., slice(0, height, stride), slice(0, width, stride))
    return _Shown(id, dice, title, _in_colour(image[box]), truth[box].copy(), predicted[box].copy())


def _channels(case: Comparison, sample: int) -> NDArray[Any]:
    """The first of the batch's other variables that lies on the grid, as `(channel, *grid)`."""
    grid = case.truth.shape[1:]
    for name, tensor in case.batch.items():
        values = tensor[sample].cpu().float().numpy()
        if name != case.truth.name and values.shape[-len(grid) :] == grid:
            return np.asarray(values.reshape(-1, *grid))
        if name != case.truth.name and values.shape[:-1] == grid:
            return np.asarray(np.moveaxis(values, -1, 0))
    return np.where(case.weights.values[sample] > 0, 0.0, np.nan)[None]


def _in_colour(channels: NDArray[Any]) -> NDArray[np.float32]:
    """Three channels are taken for red, green and blue. Any other number is averaged to grey."""
    image = np.moveaxis(channels, 0, -1) if len(channels) == 3 else mean_of_known(channels, axis=0)[..., None]
    known = image[np.isfinite(image)]
    low, high = np.percentile(known, [1, 99]) if known.size else (0, 1)
    shades = ((image - low) / (high - low or 1)).clip(0, 1)
    return np.array(np.broadcast_to(shades, (*shades.shape[:2], 3)), np.float32)


def _painted(image: NDArray[np.float32], numbers: NDArray[Any], colours: Mapping[int, str]) -> NDArray[np.float32]:
    painted = image.copy()
    for number, colour in colours.items():
        paint = np.array(list(bytes.fromhex(colour))) / 255
        painted[numbers == number] = (1 - _OPACITY) * image[numbers == number] + _OPACITY * paint
    return painted
