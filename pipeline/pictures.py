"""Pictures as plain data: a job saves them in its folder, and `pipeline report` draws them.

    curve = pictures.Line(name="model", x=hours, y=errors)
    pictures.save(context, [pictures.Lines(title="RMSE of air", lines=[curve], x="lead (h)", y="RMSE (K)")])

Arrays may be lists, numpy or xarray arrays, or tensors on the CPU. NaN and infinity are drawn as missing.
Whatever is too large to look at is thinned or cut when the picture is made, and the report says so.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    model_validator,
)

if TYPE_CHECKING:
    from pipeline.graph.job import JobContext

FILE = "pictures.json"
MOST_POINTS = 2000
"""The most points that a line, or a set of points, keeps."""
MOST_PIXELS = 360
"""The most pixels along each side of a panel."""
MOST_LABELS = 100
"""The most bars in a chart, and the most rows or columns of a matrix or a table."""


def _numbers(values: Any) -> NDArray[Any]:
    if isinstance(values, Mapping):
        return np.frombuffer(base64.b64decode(values["base64"]), values["dtype"]).reshape(values["shape"])
    array = np.ma.asarray(values if isinstance(values, np.ndarray) else np.asarray(values))
    if array.dtype.kind not in "biufO":
        raise ValueError(f"expected numbers, not {array.dtype}; give times as numbers, and their unit in the label")
    return np.array(np.ma.filled(array.astype("<f4" if array.dtype == np.float32 else "<f8"), np.nan))


def _vector(values: Any) -> NDArray[np.float64]:
    if (array := _numbers(values)).ndim != 1:
        raise ValueError(f"expected one axis, not the shape {array.shape}")
    return array.astype("<f8")


def _encoded(array: NDArray[Any]) -> dict[str, Any]:
    return {"dtype": array.dtype.str, "shape": array.shape, "base64": base64.b64encode(array.tobytes()).decode()}


def _cell(value: Any) -> str | int | float | None:
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or type(value) is int else str(value)


_Array = Annotated[NDArray[Any], PlainValidator(_numbers), PlainSerializer(_encoded)]
_Vector = Annotated[NDArray[np.float64], PlainValidator(_vector), PlainSerializer(_encoded)]
_Labels = Annotated[list[str], PlainValidator(lambda labels: [str(_cell(label)) for label in labels])]
_Cell = Annotated[str | int | float | None, PlainValidator(_cell)]


def _require_length(length: int, of: str, arrays: Mapping[str, Any]) -> None:
    for name, array in arrays.items():
        if array is not None and len(array) != length:
            raise ValueError(f"{name} has {len(array)} values, but {of} has {length}")


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class _Picture(_Data):
    title: str
    caption: str = ""
    """A sentence below it, such as how to read it."""
    section: str = ""
    """A heading. Pictures that share one stand together."""


class _Chart(_Picture):
    x: str = ""
    """The label of the horizontal axis, with its unit: `lead (h)`."""
    y: str = ""


class Line(_Data):
    """One curve. A long one keeps the lowest and the highest point of each stretch."""

    name: str
    x: _Vector
    y: _Vector
    low: _Vector | None = None
    """With `high`, a band around the curve."""
    high: _Vector | None = None
    baseline: bool = False
    """Drawn dashed. Where a sweep's curves share a chart, it is drawn once."""

    @model_validator(mode="after")
    def _bound(self) -> Self:
        _require_length(len(self.x), "x", {"y": self.y, "low": self.low, "high": self.high})
        if (self.low is None) != (self.high is None):
            raise ValueError("a band needs both `low` and `high`")
        if len(self.x) > MOST_POINTS:
            kept = extremes(self.y, MOST_POINTS)
            self.x, self.y = self.x[kept], self.y[kept]
            if self.low is not None and self.high is not None:
                self.low, self.high = self.low[kept], self.high[kept]
        return self


class Lines(_Chart):
    """Curves on shared axes: scores by lead, spectra, a ROC curve."""

    kind: Literal["lines"] = "lines"
    lines: list[Line]
    log_x: bool = False
    log_y: bool = False
    reference: FiniteFloat | None = None
    """A value of y to mark, such as the ideal one."""


class Bars(_Chart):
    """One bar for each label and series, rising from zero. `x` says what the labels are, and `y` the values."""

    kind: Literal["bars"] = "bars"
    labels: _Labels
    series: dict[str, _Vector]
    reference: FiniteFloat | None = None
    """A value to mark, such as the height of a flat histogram."""
    omitted: int = 0
    """How many labels were cut."""

    @model_validator(mode="after")
    def _bound(self) -> Self:
        _require_length(len(self.labels), "labels", self.series)
        self.omitted += max(0, len(self.labels) - MOST_LABELS)
        self.labels = self.labels[:MOST_LABELS]
        self.series = {name: values[:MOST_LABELS] for name, values in self.series.items()}
        return self


class Points(_Data):
    """One set of points. Of a large one, a random sample is kept."""

    name: str = ""
    x: _Vector
    y: _Vector
    total: int = 0
    """How many points these were drawn from, if they are a sample."""

    @model_validator(mode="after")
    def _bound(self) -> Self:
        _require_length(len(self.x), "x", {"y": self.y})
        self.total = max(self.total, len(self.x))
        if len(self.x) > MOST_POINTS:
            kept = np.random.default_rng(0).choice(len(self.x), MOST_POINTS, replace=False)
            self.x, self.y = self.x[kept], self.y[kept]
        return self


class Scatter(_Chart):
    """Sets of points."""

    kind: Literal["scatter"] = "scatter"
    points: list[Points]
    parity: bool = False
    """Give both axes the same range, and draw the line y = x."""


class Panel(_Data):
    """A 2-D field `(y, x)`, or a colour image `(y, x, 3)` with values from 0 to 1. A large one is strided."""

    title: str = ""
    values: _Array
    x: _Vector | None = None
    """The coordinate of each column."""
    y: _Vector | None = None
    """The coordinate of each row, which is drawn rising upwards. Without it, the first row is on top."""
    label: str = ""
    """The colour bar's label, with its unit. Panels of a row with the same `label` and `colours` share one scale."""
    colours: Literal["sequential", "diverging", "grey"] = "sequential"
    """`diverging` is symmetric about zero. `grey` without a `label` has no colour bar."""

    @model_validator(mode="after")
    def _bound(self) -> Self:
        shape = self.values.shape
        if len(shape) < 2 or shape[2:] not in ((), (3,)) or not self.values.size:
            raise ValueError(f"expected values of shape (y, x) or (y, x, 3), not {shape}")
        _require_length(shape[0], "the first axis of values", {"y": self.y})
        _require_length(shape[1], "the second axis of values", {"x": self.x})
        # One stride keeps the proportions, unless it would wipe out a short side.
        stride = math.ceil(max(shape[:2]) / MOST_PIXELS)
        down, across = (min(stride, math.ceil(length / (MOST_PIXELS // 4))) for length in shape[:2])
        with np.errstate(over="ignore"):  # what float32 cannot hold becomes infinite, and so missing
            self.values = self.values[::down, ::across].astype("<f4")
        self.y = None if self.y is None else self.y[::down]
        self.x = None if self.x is None else self.x[::across]
        return self


class Panels(_Chart):
    """Rows of fields or images, such as truth, prediction and error for a few samples."""

    kind: Literal["panels"] = "panels"
    rows: list[list[Panel]]
    row_titles: _Labels = Field(default_factory=list)
    legend: dict[str, Annotated[str, Field(pattern="^[0-9a-f]{6}$")]] = Field(default_factory=dict)
    """What the colours that are painted on the images mean: `{"water": "0077bb"}`."""

    @model_validator(mode="after")
    def _bound(self) -> Self:
        _require_length(len(self.rows), "rows", {"row_titles": self.row_titles or None})
        return self


class Matrix(_Chart):
    """Shaded cells with their numbers, such as a confusion matrix. `y` says what rows are, and `x` columns."""

    kind: Literal["matrix"] = "matrix"
    values: _Array
    rows: _Labels
    columns: _Labels
    label: str = ""
    """What the values are."""
    omitted: int = 0
    """How many rows or columns were cut."""

    @model_validator(mode="after")
    def _bound(self) -> Self:
        if self.values.shape != (shape := (len(self.rows), len(self.columns))):
            raise ValueError(f"values have the shape {self.values.shape}, but the labels {shape}")
        self.omitted += max(0, max(shape) - MOST_LABELS)
        self.rows, self.columns = self.rows[:MOST_LABELS], self.columns[:MOST_LABELS]
        self.values = self.values[:MOST_LABELS, :MOST_LABELS].copy()
        return self


class Table(_Picture):
    """Rows of text and numbers. None and NaN are missing."""

    kind: Literal["table"] = "table"
    columns: _Labels
    rows: list[list[_Cell]]
    omitted: int = 0
    """How many rows were cut."""

    @model_validator(mode="after")
    def _bound(self) -> Self:
        _require_length(len(self.columns), "columns", {f"row {number}": row for number, row in enumerate(self.rows)})
        self.omitted += max(0, len(self.rows) - MOST_LABELS)
        self.rows = self.rows[:MOST_LABELS]
        return self


Picture = Lines | Bars | Scatter | Panels | Matrix | Table
_PICTURES: TypeAdapter[list[Picture]] = TypeAdapter(
    list[Annotated[Picture, Field(discriminator="kind")]], config=ConfigDict(defer_build=True)
)


def save(context: JobContext, pictures: Iterable[Picture]) -> None:
    """Add pictures to those in a job's folder. With several ranks, call it on one."""
    try:
        earlier = parse(context.storage.read(f"{context.folder}/{FILE}"))
    except FileNotFoundError:
        earlier = []
    context.write(FILE, _PICTURES.dump_json([*earlier, *_PICTURES.validate_python(list(pictures))]))


def parse(text: bytes) -> list[Picture]:
    """The pictures in a job's `pictures.json`."""
    return _PICTURES.validate_json(text)


def extremes(values: NDArray[np.float64], most: int) -> NDArray[np.intp]:
    """At most `most` positions, in order: both ends, and each stretch's lowest and highest, so no spike is lost."""
    kept = {0, len(values) - 1}
    for stretch in np.array_split(np.arange(len(values)), min(len(values), most // 2 - 1)):
        part = values[stretch]
        kept.add(stretch[np.argmin(np.nan_to_num(part, nan=np.inf))])
        kept.add(stretch[np.argmax(np.nan_to_num(part, nan=-np.inf))])
    return np.array(sorted(kept), np.intp)
