"""OME-Zarr, versions 0.1 to 0.5: one level of an image's pyramid, and of each of its labels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from pipeline import ArrayInfo, DataError, Entry, Storage, ZarrGroup, axes, quantities, urls
from stages.sources.chunked import ChunkedStore
from stages.sources.files import zarr_attrs
from stages.sources.placement import CHANNEL, SIDES, Placement, sides_of
from stages.sources.reader import UNNAMED, Box, Contents, ImageReader, damaged

_TYPES = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}
_SERIES = "bioformats2raw.layout"
_WITHOUT_LABELS = (
    "write the labels on the image's grid; or leave them out, with `format: {use: ome_zarr, labels: false}`"
)


class OmeZarr(ImageReader):
    """An OME-Zarr image, as the variable `image`, and a variable for each of its labels."""

    in_place = True

    level: NonNegativeInt = 0
    """Which level of the pyramid. 0 is the finest."""
    labels: bool = True
    """Whether to read the masks under `labels`."""

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        url = _image_in(storage, entry.url)
        attrs = _attributes(storage, url)
        with _parsing():
            group = ZarrGroup(storage, url)
            pyramid = _Pyramid(attrs, "", group)
            if self.level >= len(pyramid.levels):
                raise DataError(f"it has {len(pyramid.levels)} levels, so no level {self.level}", field="format")
            image = pyramid.level(self.level)
            levels = {UNNAMED: image}
            masks = _attributes(storage, urls.join(url, "labels")).get("labels", ()) if self.labels else ()
            for name in masks:
                own = _Pyramid(_attributes(storage, urls.join(url, f"labels/{name}")), f"labels/{name}/", group)
                levels[name] = own.mask_of(image, name, url)
            names = np.array([str(own.get("label") or "") for own in attrs.get("omero", {}).get("channels", ())])
        if pyramid.version < "0.4" and _is_nested_unsaid(group, image.path, pyramid.version):
            group = _NestedGroup(storage, url)
        arrays = {name: level.info for name, level in levels.items()}
        count = dict(zip(image.info.dims, image.info.shape, strict=True)).get(CHANNEL)
        if len(set(names.tolist()) - {""}) == len(names) == count:
            arrays[CHANNEL] = ArrayInfo((CHANNEL,), names.shape, names.dtype, {})
        paths = {name: level.path for name, level in levels.items()}
        store = ChunkedStore(group, lambda name: group.reader(paths[name]), paths)

        def read(name: str, box: Box) -> NDArray[Any]:
            return names[box] if name == CHANNEL else store.reader(name).read(box)

        yield Contents(arrays, read, store=store, placement=image.placement)


@dataclass(frozen=True)
class _Level:
    path: str
    info: ArrayInfo
    placement: Placement


class _Pyramid:
    def __init__(self, attrs: Mapping[str, Any], folder: str, group: ZarrGroup) -> None:
        self._multiscale, self._folder, self._group = attrs["multiscales"][0], folder, group
        self.levels = self._multiscale["datasets"]
        self.version = str(attrs.get("version") or self._multiscale.get("version") or "0.1")
        if "coordinateSystems" in self._multiscale:
            raise DataError(
                f"it is OME-Zarr {self.version}, and versions 0.1 to 0.5 are read", hint="convert it to 0.5"
            )
        # Versions 0.1 and 0.2 always have five axes, and 0.3 gives only their names.
        named = [{"name": axis} if isinstance(axis, str) else axis for axis in self._multiscale.get("axes", "tczyx")]
        self._axes = [{"type": _TYPES.get(axis["name"].lower(), "other"), **axis} for axis in named]

    def level(self, number: int) -> _Level:
        path = self._path(number)
        if path not in self._group.arrays:
            raise damaged(f"its array '{path}' is missing")
        stored, dims = self._group.arrays[path], self._dims()
        sizes = dict(zip(dims, stored.shape, strict=True))
        if odd := [dim for dim in dims if dim not in (*SIDES, CHANNEL) and sizes[dim] > 1]:
            raise DataError(f"its axis '{odd[0]}' is neither space, time nor channel", hint="fetch it as plain `zarr`")
        scale, shift = self._transform(number)
        header = {"version": self.version, "axes": self._axes, "dims": list(dims), "level": number}
        header |= {"scale": scale.tolist(), "translation": shift.tolist(), "coarser": self._coarser(number)}
        affine = np.eye(3, 4)
        for row, dim in enumerate("xyz"):
            if dim in dims:
                affine[row, [row, 3]] = scale[dims.index(dim)], shift[dims.index(dim)]
        # Writers give the finest level a scale of 1 where they are told none, which says nothing of its place.
        finest_scale, finest_shift = self._transform(0)
        is_placed = (finest_scale != 1).any() or finest_shift.any()
        placement = Placement(
            "ome_zarr", sides_of(dims, stored.shape), affine.tolist() if is_placed else None, None, header
        )
        return _Level(path, replace(stored, dims=dims, attrs={}), placement)  # its fill value is data

    def mask_of(self, image: _Level, name: str, url: str) -> _Level:
        """The level that has the image's shape. Labels often lack the finest ones."""
        levels = map(self.level, range(len(self.levels)))
        mask = next((own for own in levels if own.placement.shape == image.placement.shape), None) or self.level(0)
        if difference := image.placement.difference(mask.placement):
            what, ours, theirs = difference
            first, second = (f"{urls.redact(url)}/{own.path}" for own in (image, mask))
            raise DataError(f"{what} is {ours} in {first}, but {theirs} in {second}", hint=_WITHOUT_LABELS)
        if name == CHANNEL:
            raise DataError(f"its labels are named '{name}', as an axis is", hint=_WITHOUT_LABELS)
        return replace(mask, info=replace(mask.info, attrs={quantities.KIND: "class"}))

    def _coarser(self, number: int) -> list[Any]:
        """The shape, the scale and the translation of each level after one, so that a mask can have the same."""
        outlines = []
        for later in range(number + 1, len(self.levels)):
            if (path := self._path(later)) in self._group.arrays:
                scale, shift = self._transform(later)
                outlines.append([list(self._group.arrays[path].shape), scale.tolist(), shift.tolist()])
        return outlines

    def _path(self, number: int) -> str:
        return self._folder + str(self.levels[number]["path"]).strip("/")

    def _dims(self) -> tuple[str, ...]:
        """Axes of space with other names than x, y and z are those by their order."""
        space = [axis["name"].lower() for axis in self._axes if axis["type"] == "space"]
        if len(space) not in (2, 3):
            raise ValueError(f"it has {len(space)} axes of space")
        usual = list("zyx"[-len(space) :])
        sides = iter(space if sorted(space) == sorted(usual) else usual)
        others = {"time": axes.TIME, "channel": CHANNEL}
        return tuple(
            next(sides) if axis["type"] == "space" else others.get(axis["type"], axis["name"]) for axis in self._axes
        )

    def _transform(self, number: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """A level's own steps come first, and then those of the whole pyramid."""
        scale, shift = np.ones(len(self._axes)), np.zeros(len(self._axes))
        for holder in (self.levels[number], self._multiscale):
            for step in holder.get("coordinateTransformations") or ():
                if step["type"] == "scale":
                    scale, shift = scale * step["scale"], shift * step["scale"]
                elif step["type"] != "identity":
                    shift = shift + step["translation"]
        return scale, shift


class _NestedGroup(ZarrGroup):
    """Early writers kept chunks in folders before zarr's metadata could say so. They would all read as missing."""

    def metadata(self, name: str) -> dict[str, Any]:
        return super().metadata(name) | {"dimension_separator": "/"}

    def _read_with_zarr(self, name: str, box: Box) -> Any:
        hint = f'add "dimension_separator": "/" to {name}/.zarray'
        raise DataError("its chunks lie in folders, and its metadata does not say so", hint=hint)


def _is_nested_unsaid(group: ZarrGroup, path: str, version: str) -> bool:
    if group.metadata(path).get("dimension_separator") != ".":
        return False
    if not group.can_be_listed:
        return version != "0.1"
    return "/" in next((key for key, _ in group.objects_of(path) if key[0].isdigit()), "")


def is_ome(attrs: Mapping[str, Any]) -> bool:
    """Whether a group's attributes are those of an image, or of a collection of them."""
    own = attrs.get("ome", attrs)
    if not isinstance(own, dict):
        return False
    # The pyramids of maps have `multiscales` too, but with neither a version nor axes.
    pyramids = own["multiscales"] if isinstance(own.get("multiscales"), list) else []
    is_image = any(isinstance(pyramid, dict) and pyramid.keys() & {"version", "axes"} for pyramid in pyramids)
    return is_image or bool(own.keys() & {"plate", _SERIES})


def level_paths(storage: Storage, url: str) -> list[str]:
    """Those of the arrays of a group's image, finest first. A collection of images has none."""
    with _parsing():
        pyramids = _attributes(storage, url).get("multiscales") or [{}]
        return [str(level["path"]) for level in pyramids[0].get("datasets", ())]


def _image_in(storage: Storage, url: str) -> str:
    """The group of the one image that a store holds."""
    attrs, name = _attributes(storage, url), urls.redact(url)
    if "multiscales" in attrs:
        return url
    if "plate" in attrs:
        hint = f'write `url: {name}/*/*/*` and `patterns: {{image: "{{row}}/{{column}}/{{name}}"}}`'
        raise DataError("it is a plate of many images", hint=hint)
    if _SERIES not in attrs:
        raise DataError("it has no `multiscales`, so it is no OME-Zarr image", hint="leave out `format`")
    if _attributes(storage, urls.join(url, "1")):
        raise DataError("it is a series of several images", hint=f"write `url: {name}/0`, or {name}/[0-9]* for all")
    return urls.join(url, "0")


def _attributes(storage: Storage, url: str) -> dict[str, Any]:
    """OME's attributes of a group; none if there is no such group."""
    with _parsing():
        attrs = zarr_attrs(storage, url)
        return dict(attrs.get("ome", attrs))


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        hint = "check it with the OME-NGFF validator, or read its arrays with `format: zarr`"
        raise DataError(f"its OME metadata cannot be understood: {error!r}", hint=hint) from error
