"""Small images, written by each field's own library."""

import nibabel
import numpy as np
import rasterio
import zarr


def utm(east=500_000, north=4_000_000, cell=10):
    return rasterio.Affine(cell, 0, east, 0, -cell, north)


UTM = utm()


def noise(*shape, dtype="f4", seed=0):
    return (np.random.default_rng([seed, *shape]).random(shape) * 200 + 1).astype(dtype)


def nifti(path, values, affine=None, kind=nibabel.Nifti1Image, **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = kind(values, np.eye(4) if affine is None else np.array(affine, float), dtype=values.dtype)
    for name, value in fields.items():
        image.header[name] = value
    image.to_filename(path)
    return str(path)


def geotiff(path, values, transform=UTM, crs="EPSG:32633", then=None, **profile):
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = values.shape
    profile = {"driver": "GTiff", "count": count, "height": height, "width": width, "dtype": values.dtype, **profile}
    with rasterio.open(path, "w", transform=transform, crs=crs, **profile) as file:
        file.write(values)
        if then:
            then(file)
    return str(path)


def ome_zarr(path, levels, axes="czyx", version="0.4", scale=None, chunks=None, labels=None, **attrs):
    """`levels` are arrays, each half as fine as the one before. `labels` has the arguments of each, by its name."""
    group = zarr.open_group(path, mode="w", zarr_format=3 if version == "0.5" else 2)
    datasets = []
    for number, values in enumerate(levels):
        keys = {"chunk_key_encoding": {"name": "v2", "separator": "/"}} if "0.1" < version < "0.5" else {}
        group.create_array(str(number), data=values, chunks=chunks or values.shape, fill_value=0, **keys)
        steps = [size * (2**number if axis in "yx" else 1) for size, axis in zip(scale or [1] * 5, axes, strict=False)]
        placed = {"coordinateTransformations": [{"type": "scale", "scale": steps}]} if version >= "0.4" else {}
        datasets.append({"path": str(number), **placed})
    types = {"t": "time", "c": "channel"}
    named = [{"name": axis, "type": types.get(axis, "space")} if version >= "0.4" else axis for axis in axes]
    multiscale = {"datasets": datasets, **({"axes": named} if version >= "0.3" else {})}

    def describe(holder, own):
        holder.attrs.update({"ome": {"version": version, **own}} if version == "0.5" else own)

    describe(group, {"multiscales": [multiscale | ({} if version == "0.5" else {"version": version})], **attrs})
    if labels:
        describe(group.create_group("labels"), {"labels": list(labels)})
        for name, arguments in labels.items():
            ome_zarr(path / "labels" / name, version=version, **arguments)
    return str(path)


def unpadded(data, name, row):
    """One row of a variable, within its extents."""
    one = data.isel(sample=row)
    return one[name].isel({d: slice(int(one[f"extent_{d}"])) for d in one[name].dims if f"extent_{d}" in one}).values
