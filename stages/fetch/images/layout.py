"""All the images of a source together: which files are of one sample, and which rows they become."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import ConfigError, DataError, axes, extents, limits, serial, suggest, urls
from stages.coordinates import images
from stages.fetch.declare import Choices, Tile
from stages.fetch.file import File
from stages.fetch.grid import disagree
from stages.fetch.images.canvas import Canvas, tiles_of
from stages.fetch.rows import in_order
from stages.sources.placement import SIDES, Placement
from stages.sources.reader import SAMPLE, Undeclared

_WHOLE_VALUES, _TILE_VALUES = 1 << 26, 1 << 24
"""By default, the most that an image has if it stays one row, and the most that a tile has: 256 and 64 MB of floats."""
_LONGEST_TILE = 1024
_FIRST_QUARTER_TURN = 5  # of EXIF's orientations
_BY_CLASS = {"image": "{label}/{name}"}
_IF_CLASSES = 'if the folders are classes, add `patterns: {image: "{label}/{name}"}`'


def lay_out(files: Sequence[File], choices: Choices) -> tuple[list[File], Canvas | None]:
    """The files with the rows and the templates that their images have on the canvas that they share."""
    chosen = [file for file in files if file.header.placement and file.template.data_vars]
    others = [file for file in files if not (file.header.placement and file.template.data_vars)]
    if not chosen:
        if (choices.tile or choices.patterns) and not any(file.header.placement for file in files):
            field = "tile" if choices.tile else "patterns"
            raise ConfigError(f"`{field}` is for images, and none of the files is one", hint="remove it", field=field)
        return list(files), None
    if chosen[0].header.axis != SAMPLE:
        hint = "leave it out; `tile` cuts a large image into rows"
        raise ConfigError(f"the rows of images lie along '{SAMPLE}'", hint=hint, field="along")
    chosen, in_colour = _in_one_colour_mode(in_order(chosen, SAMPLE), choices)
    _check_alike(chosen)
    samples = _paired(chosen, choices)
    placements = {name: _agreed_placement(group) for name, group in samples.items()}
    _warn_of_depths(chosen, choices)
    _warn_of_turns(samples)
    _warn_of_palettes(chosen, in_colour)
    most = _tile(choices.tile, samples, placements)
    _check_count(samples, placements, most)
    cut = {name: tiles_of(placement.shape, most) for name, placement in placements.items()}
    sides = next(iter(placements.values())).shape
    lengths = {dim: np.concatenate([own[dim] for _, own in cut.values()]) for dim in sides}
    shape = {dim: int(own.max()) for dim, own in lengths.items()}
    is_padded = any(own.min() < own.max() for own in lengths.values())
    canvas = Canvas(most, shape, is_padded, in_colour, choices.float64)
    chunks = chosen[0].header.image_chunks if choices.in_place else {}
    templates: dict[str, tuple[str, xr.Dataset]] = {}
    laid = []
    for name, group in samples.items():
        labels = _labels(name, placements[name], *cut[name])
        count = len(labels[SAMPLE])
        for file in group:
            if file.header.template not in templates:
                template = _on_canvas(file.template, labels, canvas, chunks)
                templates[file.header.template] = serial.digest(template), template
            digest, template = templates[file.header.template]
            given = {key: column.repeat(count) for key, column in file.header.labels.items()}
            known = {key: column.repeat(count) for key, column in file.header.known.items()}
            header = replace(file.header, rows=count, template=digest, labels=given | labels, known=known)
            versions = [(0, count, version) for _, _, version in file.versions]
            laid.append(replace(file, header=header, template=template, versions=versions))
    return [*laid, *others], canvas


def _fields(file: File) -> list[str]:
    """The variables that hold its images, as opposed to labels."""
    return [str(name) for name, own in file.template.data_vars.variables.items() if own.ndim > 1]


def _channels(file: File, name: str) -> list[Any]:
    own = [dim for dim in file.template.variables[name].dims if dim not in (SAMPLE, *SIDES)]
    return list(file.template.variables[own[0]].values.tolist()) if own else []


def _in_one_colour_mode(files: Sequence[File], choices: Choices) -> tuple[list[File], frozenset[str]]:
    """Where some pictures of a variable are in colour, all are read so. Else a palette's numbers are the values."""
    examples = {file.header.template: file for file in reversed(files)}.values()
    in_colour = {name: file for file in examples for name in _fields(file) if _channels(file, name) == list("RGB")}
    changed, paletted = [], {}
    for file in files:
        name = _fields(file)[0] if file.header.colours else ""
        if name in in_colour and choices.kinds.get(name) != "class":
            header = replace(file.header, template=in_colour[name].header.template)
            file = replace(file, header=header, template=in_colour[name].template)
        elif file.header.colours == "palette" and name not in choices.kinds:
            paletted[name] = file
        changed.append(file)
    for name, file in paletted.items():
        warnings.warn(
            f"{file.name} has a palette, and '{name}' holds its numbers rather than its colours; on fetch, "
            f"add `kinds: {{{name}: class}}` for a mask, or `format: {{use: picture, mode: RGB}}` for a picture",
            stacklevel=1,
        )
    return changed, frozenset(in_colour)


def _check_alike(files: Sequence[File]) -> None:
    """Images may differ in their lengths, but not in their axes or their channels."""
    first: dict[str, File] = {}
    for file in {file.header.template: file for file in files}.values():
        for name in _fields(file):
            other = first.setdefault(name, file)
            hint = "narrow `url` to images of one kind, or give each kind a variable with `patterns`"
            sides = [tuple(dim for dim in own.template.dims if dim in SIDES) for own in (other, file)]
            if set(sides[0]) != set(sides[1]):
                raise disagree(other, file, f"the layout of '{name}'", sides, hint)
            channels = [_channels(own, name) for own in (other, file)]
            if sorted(map(str, channels[0])) != sorted(map(str, channels[1])):
                shown = [own or "one unnamed channel" for own in channels]
                raise disagree(other, file, f"the list of channels of '{name}'", shown, hint)


def _warn_of_depths(files: Sequence[File], choices: Choices) -> None:
    """White is 255 in a picture of 8 bits, and up to 65,535 in one of 16."""
    examples: dict[tuple[str, str], File] = {}
    for file in files:
        for name, own in file.template.data_vars.variables.items():
            examples.setdefault((str(name), own.dtype.name), file)
    for (name, dtype), deep in examples.items():
        if dtype == "uint16" and (shallow := examples.get((name, "uint8"))) and name not in choices.kinds:
            warnings.warn(
                f"'{name}' has 8 bits in {shallow.name} and 16 in {deep.name}, and their numbers are kept as they are; "
                "if their scales differ, convert the files, or normalize with `by_sample: true`",
                stacklevel=1,
            )


def _warn_of_turns(samples: Mapping[str, Sequence[File]]) -> None:
    """A mask may have been drawn on a picture as it is stored, and not every turn changes the shape to show that."""
    for files in (files for files in samples.values() if len(files) > 1):
        placements = [Placement.parse(file.header.placement) for file in files]
        turns = [own.header.get("exif", 1) for own in placements]
        sides = placements[0].header.get("resized_from", placements[0].shape)
        if min(turns) < max(turns) and (max(turns) < _FIRST_QUARTER_TURN or sides["y"] == sides["x"]):
            turned, other = (files[turns.index(turn)].name for turn in (max(turns), min(turns)))
            warnings.warn(
                f"{turned} is turned upright by its EXIF, and {other} is taken to match it so; if that was drawn on "
                "the picture as it is stored, remove the pictures' EXIF orientation",
                stacklevel=1,
            )
            return


def _warn_of_palettes(files: Sequence[File], in_colour: frozenset[str]) -> None:
    """Programs that shrink a PNG number its colours anew, and then a number is no longer one class."""
    first: dict[tuple[str, int], tuple[str, File]] = {}
    for file in {(file.header.template, file.header.placement): file for file in files}.values():
        if (name := next(iter(_fields(file)), "")) in in_colour:
            continue
        for number, colour in enumerate(Placement.parse(file.header.placement).header.get("palette", ())):
            if number and colour == "000000":  # palettes are filled up with black
                continue
            usual, other = first.setdefault((name, number), (colour, file))
            if colour != usual:
                warnings.warn(
                    f"the number {number} of '{name}' is the colour #{usual} in {other.name}, but #{colour} in "
                    f"{file.name}; the numbers are read, so if colours mean classes, save all with one palette",
                    stacklevel=1,
                )
                return


def _paired(files: Sequence[File], choices: Choices) -> dict[str, list[File]]:
    """The files of each sample, by its name. Every sample has every variable once."""
    fields = {file.header.template: _fields(file) for file in {f.header.template: f for f in files}.values()}
    found = dict.fromkeys(name for own in fields.values() for name in own)
    variables = [
        *(name for name in choices.patterns if name in found),
        *(n for n in found if n not in choices.patterns),
    ]
    splits = list(dict.fromkeys(file.split for file in files))
    samples: dict[tuple[str, str], dict[str, File]] = {}
    for file in files:
        name = str(file.header.labels[SAMPLE][0])
        held = samples.setdefault((file.split, name), {})
        for variable in fields[file.header.template]:
            if (other := held.setdefault(variable, file)) is not file:
                raise DataError(
                    f"{other.name} and {file.name} are both the '{variable}' of the sample '{name}'",
                    hint='narrow `url`, or tell them apart in `patterns`, as in {image: "{site}/{name}"}',
                    field="url",
                )
    for (_, name), held in samples.items():
        if absent := [variable for variable in variables if variable not in held]:
            raise _unpaired(name, held, absent[0], list(samples.values()), choices)
    is_repeated = max(Counter(name for _, name in samples).values()) > 1
    order = sorted(samples, key=lambda key: (splits.index(key[0]), urls.natural_key(key[1])))
    paired = {}
    for split, name in order:
        held = samples[split, name]
        distinct = {id(held[variable]): held[variable] for variable in variables}  # a file may hold several
        paired[f"{split}/{name}" if is_repeated else name] = list(distinct.values())
    return paired


def _unpaired(
    name: str, held: Mapping[str, File], absent: str, samples: Sequence[Mapping[str, File]], choices: Choices
) -> Undeclared:
    example = next(sample[absent] for sample in samples if absent in sample)
    count = sum(absent not in sample for sample in samples)
    message = (
        f"{next(iter(held.values())).name} has no partner: no file of '{absent}', as {example.name} is one, "
        f"is of the sample '{name}' ({count} samples lack theirs)"
    )
    if choices.patterns or any(len(sample) > 1 for sample in samples):
        return Undeclared(message, hint="add the missing files, narrow `url`, or list the `variables` that all have")
    hint = 'on fetch, say how the names pair, as in `patterns: {image: "{name}_0000", mask: "{name}_seg"}`'
    hint += f"; or, {_IF_CLASSES}"
    is_by_class = len({variable for sample in samples for variable in sample}) > 2
    return Undeclared(message, hint=hint, fields={"patterns": _BY_CLASS} if is_by_class else {})


def _agreed_placement(files: Sequence[File]) -> Placement:
    """That of the first of a sample's files that says where it lies. All must lie on top of each other."""
    placements = [Placement.parse(file.header.placement) for file in files]
    lead = next((number for number, own in enumerate(placements) if own.affine), 0)
    for file, own in zip(files, placements, strict=True):
        if difference := placements[lead].difference(own):
            hint = "files of one name are one sample, so resample one onto the other's grid"
            if any("exif" in each.header for each in placements):
                hint += "; a picture counts as its EXIF turns it, so its mask must be upright too"
            hint += f"; or, {_IF_CLASSES}" if own.format == "picture" else ""
            raise disagree(files[lead], file, difference[0], difference[1:], hint)
    return placements[lead]


def _tile(given: Tile, samples: Mapping[str, Sequence[File]], placements: Mapping[str, Placement]) -> dict[str, int]:
    """The most that a row holds along each axis that is cut."""
    longest = {dim: max(own.shape[dim] for own in placements.values()) for dim in next(iter(placements.values())).shape}
    if isinstance(given, Mapping):
        if stray := [dim for dim in given if dim not in longest]:
            hint = suggest(stray[0], longest, "axes")
            raise ConfigError(f"the images have no axis '{stray[0]}'", hint=hint, field="tile")
        return dict(given)
    if isinstance(given, int):
        return {dim: given for dim in longest if dim != axes.TIME}
    channels = max(len(_channels(file, name)) or 1 for file in next(iter(samples.values())) for name in _fields(file))
    channels = max(channels, 2)  # a mask's classes take at least as much
    if given == "none" or channels * max(math.prod(own.shape.values()) for own in placements.values()) <= _WHOLE_VALUES:
        return {}
    tile = {dim: 1 if dim == axes.TIME else _LONGEST_TILE for dim in longest}
    while True:
        held = {dim: min(tile[dim], longest[dim]) for dim in tile}
        if channels * math.prod(held.values()) <= _TILE_VALUES:
            return tile
        tile[max(held, key=held.__getitem__)] //= 2


def _check_count(
    samples: Mapping[str, Sequence[File]], placements: Mapping[str, Placement], tile: Mapping[str, int]
) -> None:
    for name, placement in placements.items():
        count = math.prod(-(-placement.shape[dim] // size) for dim, size in tile.items())
        if count > limits.TILES:
            raise DataError(
                f"{samples[name][0].name} would be {count:,} tiles, and the limit is {limits.TILES:,}",
                hint="raise `tile`, or read a coarser level; if its header is damaged, download it again",
                field="tile",
            )


def _labels(
    name: str, placement: Placement, corners: Mapping[str, NDArray[Any]], lengths: Mapping[str, NDArray[Any]]
) -> dict[str, NDArray[Any]]:
    """Those of an image's rows."""
    count = len(corners["x"])
    places = ["_".join(map(str, corner)) for corner in zip(*corners.values(), strict=True)]
    return {
        SAMPLE: np.array([f"{name}@{place}" for place in places] if count > 1 else [name]),
        images.NAME: np.full(count, name),
        images.PLACEMENT: np.array([placement.text] * count, object),  # the tiles share one long text
        **{images.CORNER + dim: own for dim, own in corners.items()},
        **{images.EXTENT + dim: own for dim, own in lengths.items()},
        **{images.SPACING + dim: np.full(count, size) for dim, size in placement.spacing.items()},
    }


def _on_canvas(
    template: xr.Dataset, labels: Mapping[str, NDArray[Any]], canvas: Canvas, chunks: Mapping[str, int]
) -> xr.Dataset:
    """A template of one cell, with the canvas's shape and with a place for the rows' labels."""
    variables = dict(template.data_vars.variables)
    for name, own in variables.items():
        if own.ndim > 1:
            shape = [canvas.shape.get(str(dim), size) for dim, size in own.sizes.items()]
            least = np.dtype(np.float64 if name in canvas.float64 else np.float32)
            floats = np.result_type(own.dtype, least) if own.dtype.kind in "fc" else least
            variables[name] = xr.Variable(
                own.dims, np.empty(shape, floats if canvas.is_padded else own.dtype), own.attrs
            )
    coords = {name: xr.Variable(SAMPLE, np.empty(0)) for name in labels}
    for dim, length in canvas.shape.items():
        coords[images.EXTENT + dim].attrs = {extents.EXTENT_OF: dim, extents.PADDED_TO: length}
        coords[images.EXTENT + dim].attrs |= {extents.CHUNKED_BY: chunks[dim]} if dim in chunks else {}
        coords[images.CORNER + dim].attrs = {extents.CORNER_OF: dim}
    coords[images.NAME].attrs = {extents.NAMES_WHOLES: 1}
    return xr.Dataset(variables, {**template.coords.variables, **coords})
