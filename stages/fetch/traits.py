"""What `fetch` has understood of a source besides its numbers, as sentences for `pipeline inspect`."""

from __future__ import annotations

from collections.abc import Iterator

import xarray as xr

from pipeline import canonical_unit, grids, quantities, same_unit, times
from stages.coordinates import globe, images, meshes
from stages.coordinates.indexes import PERIOD_LENGTH, known_values, source_grid
from stages.fetch.readers.cells import NUMBER
from stages.fetch.survey import Survey

_KINDS = {
    "class": "holds class codes or a mask, which are never averaged, interpolated or scaled",
    "index": "holds indices, which are never averaged, interpolated or scaled",
    "direction": "is a direction, which is averaged as an angle",
}


def traits(survey: Survey) -> list[str]:
    headers = [file.header for file in survey.files]
    data = survey.schema.empty()
    found = [remark for header in headers for remark in (*header.remarks, *header.corrections)]
    found += [*survey.reading.joined.remarks, *_of_time(survey, data), *_of_space(survey, data), *_of_variables(data)]
    found += [*_of_spellings(survey, data), *_of_images(survey)]
    if sources := {name for header in headers for name in header.sources}:
        found.append(f"some values lie in {len(sources)} other files, such as {min(sources)}, which are tracked too")
    return list(dict.fromkeys(found))


def _of_time(survey: Survey, data: xr.Dataset) -> Iterator[str]:
    if late := [str(name) for name, array in data.data_vars.items() if array.attrs.get(times.STAMP) == "end"]:
        yield f"by its time bounds, each step of {', '.join(late)} covers the period that ends at its time"
    elif any(file.header.periods for file in survey.files):
        yield "time has bounds, and each step covers a period"
    if PERIOD_LENGTH in known_values(survey.schema.index):
        yield "the periods are of unequal length, by which a mean over them is weighted"


def _of_space(survey: Survey, data: xr.Dataset) -> Iterator[str]:
    for name, mapping in grids.mappings(data).items():
        yield f"the grid mapping '{name}' is {mapping.attrs.get('grid_mapping_name', 'given as text')}"
    for name, weights in grids.areas(data).items():
        yield f"points count by their areas, '{name}', {weights.attrs.get('long_name', '')}"
    if tables := [str(name) for name, coord in data.coords.items() if meshes.COUNTS in coord.attrs]:
        yield f"the mesh keeps its connectivity: {', '.join(tables)}"
    grid = source_grid(survey.schema.index)
    lat, lon = grid.get("latitude"), grid.get("longitude")
    if lon is not None and len(pieces := globe.pieces(lon)[0]) > 1:
        yield f"the longitudes lie in {len(pieces)} pieces, and nothing is interpolated between them"
    elif lon is not None and globe.has_inner_hole(lon):
        yield "the longitudes are a box that is stored in two pieces"
    if lat is not None and lon is not None and globe.open_poles(lat, lon):
        yield "the grid is global but has no row at a pole, where `regrid` takes the mean of the row around it"


def _of_images(survey: Survey) -> Iterator[str]:
    schema = survey.schema
    found = images.placed(schema.index)
    if not found:
        return
    if len(found) < schema.index.size:
        yield f"images are cut into tiles, so {len(found):,} of them make {schema.index.size:,} rows"
    if spans := [f"{dim} {own.min()} to {own.max()}" for dim, own in schema.extents.items()]:
        yield f"the rows differ in shape ({', '.join(spans)}), and are padded with NaN"
    if spacings := [image.placement.spacing for image in found if image.placement.affine]:
        sizes = {dim: [f"{end(own[dim] for own in spacings):.4g}" for end in (min, max)] for dim in spacings[0]}
        yield "a cell measures " + ", ".join(f"{' to '.join(dict.fromkeys(own))} in {d}" for d, own in sizes.items())
    if projections := list(dict.fromkeys(image.placement.crs for image in found if image.placement.crs)):
        others = f" and {len(projections) - 1} others" if projections[1:] else ""
        yield f"the projection is {projections[0][:60]}{others}"


def _of_variables(data: xr.Dataset) -> Iterator[str]:
    for name, array in data.data_vars.items():
        if meaning := _KINDS.get(quantities.kind_of(array.attrs)):
            yield f"'{name}' {meaning}"
        is_temperature = canonical_unit(str(array.attrs.get("units", ""))) in ("K", "degC", "degF")
        if is_temperature and quantities.is_difference(array.attrs):
            yield f"'{name}' is a difference of temperatures, whose unit changes without an offset"
        if (classes := array.attrs.get(quantities.CLASSES)) and all(NUMBER.fullmatch(str(own)) for own in classes):
            yield f"'{name}' holds codes that look like numbers, such as {classes[0]}, and they stay text"
        if product := array.attrs.get("GRIB_product"):
            yield f"'{name}' is a derived product: {product}"
        if array.attrs.get("GRIB_uvRelativeToGrid"):
            yield f"'{name}' runs along an axis of the grid, not eastwards or northwards"


def _of_spellings(survey: Survey, data: xr.Dataset) -> Iterator[str]:
    templates = {file.header.template: file.template for file in survey.files}.values()
    for name in data.data_vars:
        first, *others = dict.fromkeys([own[name].attrs.get("units", "") for own in (data, *templates) if name in own])
        if others and same_unit(str(first), str(others[0])):
            yield f"the files spell the unit of '{name}' as '{first}' and as '{others[0]}', which are the same"
