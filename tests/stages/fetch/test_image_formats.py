"""Each format of images, against what its field's own library reads."""

import json
import shutil
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
import zarr
from helpers import shared
from images import UTM, geotiff, nifti, noise, ome_zarr, unpadded
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps
from sources import opened

from pipeline import DataError, PipelineError, ShardedDataset, Storage, StorageError, run
from stages import Fetch
from stages.fetch.readers.geotiff import GeoTiff
from stages.sources.placement import Placement

NAMED = {"v": "{name}"}
OBLIQUE = [[0, -2, 0.1, 10], [0, 0.1, 3, 20], [-1, 0, 0, 30], [0, 0, 0, 1]]


def read(url, cache, **fields):
    data = opened(Fetch(url=str(url), patterns=NAMED, **fields), cache)
    return data, Placement.parse(str(data.placement.values[0]))


@pytest.mark.parametrize("name, kind", [("a.nii.gz", nibabel.Nifti1Image), ("a.nii", nibabel.Nifti2Image)])
def test_a_nifti_is_scaled_and_turned_as_nibabel_does_it_and_can_be_turned_back(tmp_path, cache, name, kind):
    url = nifti(tmp_path / name, noise(4, 5, 6, dtype="i2"), OBLIQUE, kind, scl_slope=0.5, scl_inter=-7)
    source = nibabel.load(url)
    canonical = nibabel.as_closest_canonical(source)
    data, placement = read(url, cache, tile=3)
    whole, _ = read(url, cache)
    assert whole.v.dims == ("sample", "z", "y", "x") and source.dataobj.slope == 0.5
    assert_array_equal(whole.v[0].T, canonical.get_fdata())
    assert_array_equal(unpadded(data, "v", -1).T, canonical.get_fdata()[3:, 3:, 2:])
    assert_allclose(placement.affine, canonical.affine[:3])
    assert_allclose([whole[f"spacing_{d}"][0] for d in "xyz"], canonical.header.get_zooms(), rtol=1e-6)
    back = nibabel.orientations.apply_orientation(whole.v.values[0].T, np.array(placement.header["undo"]))
    assert_array_equal(back, source.get_fdata())
    assert_array_equal(placement.header["affine"], source.affine)


def test_a_big_endian_nifti_of_four_axes_has_channels(tmp_path, cache):
    values = noise(4, 5, 6, 2, dtype=">i2")
    header = nibabel.Nifti1Header(endianness=">")
    nibabel.Nifti1Image(values, np.array(OBLIQUE), header, dtype=values.dtype).to_filename(tmp_path / "a.nii")
    data, _ = read(tmp_path / "a.nii", cache, format={"use": "nifti", "orientation": "stored"})
    assert data.v.dims == ("sample", "v_channel", "z", "y", "x") and data.v.dtype == "i2"
    assert_array_equal(data.v[0].T, values)


def test_a_geotiff_has_its_projection_its_scale_and_no_data(tmp_path, cache):
    values = noise(2, 20, 30, dtype="i2")
    values[:, :3] = -9999

    def describe(file):
        file.scales, file.offsets, file.descriptions = [0.5, 0.5], [1, 1], ["red", "nir"]

    url = geotiff(tmp_path / "a.tif", values, nodata=-9999, then=describe)
    data, placement = read(url, cache, select={"v_channel": ["nir"]})
    assert_array_equal(data.v[0], np.where(values == -9999, np.nan, values * 0.5 + 1)[1:])
    assert placement.crs == "EPSG:32633" and rasterio.Affine(*np.ravel(placement.affine)) == UTM


def test_a_geotiffs_mask_and_the_scales_of_its_bands_are_applied(tmp_path, cache):
    values, valid = noise(2, 20, 30, dtype="u1"), noise(20, 30) > 50

    def describe(file):
        file.scales = [1, 0.25]
        file.write_mask(valid)

    data, _ = read(geotiff(tmp_path / "a.tif", values, then=describe, BIGTIFF="YES", ENDIANNESS="BIG"), cache)
    assert_array_equal(data.v[0], np.where(valid, values * [[[1]], [[0.25]]], np.nan))
    assert data.v_channel.values.tolist() == [1, 2]


def test_an_overview_has_a_transform_of_its_own(tmp_path, cache):
    url = geotiff(tmp_path / "a.tif", noise(1, 300, 280), driver="COG", blocksize=128)
    data, placement = read(url, cache, format={"use": "geotiff", "overview": 1})
    with rasterio.open(url) as file:
        assert_array_equal(data.v, file.read(out_shape=(1, 150, 140)))
    assert placement.affine == [[20, 0, 500_000], [0, -20, 4_000_000]]
    with pytest.raises(DataError, match="so no overview 7"):
        read(url, cache, format={"use": "geotiff", "overview": 7})


@pytest.mark.parametrize("options", [{}, {"compression": "lzw", "tile": (16, 16)}, {"byteorder": ">"}])
def test_an_ome_tiff_has_its_axes_channels_and_spacing(tmp_path, cache, options):
    values = noise(5, 2, 40, 36, dtype="u2")
    facts = {"axes": "ZCYX", "PhysicalSizeX": 0.2, "PhysicalSizeY": 0.2, "PhysicalSizeZ": 1.5}
    facts["Channel"] = {"Name": ["dapi", "gfp"]}
    tifffile.imwrite(tmp_path / "a.ome.tif", values, metadata=facts, **options)
    data, placement = read(tmp_path / "a.ome.tif", cache, tile={"y": 20})
    assert data.v_channel.values.tolist() == ["dapi", "gfp"] and data.image_name.values.tolist() == ["a", "a"]
    assert_array_equal(np.concatenate(data.v.values, axis=2), values.swapaxes(0, 1))
    assert placement.spacing == {"z": 1.5, "y": 0.2, "x": 0.2}


def test_the_levels_of_a_tiff_and_the_spacing_of_imagej(tmp_path, cache):
    values = noise(32, 32, 3, dtype="u1")
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        file.write(values, subifds=1, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}, compression="zlib")
        file.write(values[::2, ::2], subfiletype=1, compression="zlib")
    data, placement = read(tmp_path / "a.ome.tif", cache, format={"use": "tiff", "level": 1})
    assert_array_equal(data.v[0].transpose("y", "x", ...), values[::2, ::2])
    assert placement.spacing == {"y": 1, "x": 1} and data.v_channel.values.tolist() == ["R", "G", "B"]
    facts = {"axes": "ZYX", "spacing": 3, "unit": "um"}
    tifffile.imwrite(tmp_path / "b.tif", noise(5, 8, 8), imagej=True, resolution=(4, 4), metadata=facts)
    assert read(tmp_path / "b.tif", cache)[1].spacing == {"z": 3, "y": 0.25, "x": 0.25}


def test_the_pages_of_a_plain_tiff_are_not_guessed_in_silence(tmp_path, cache):
    tifffile.imwrite(tmp_path / "a.tif", noise(5, 8, 9))
    with pytest.warns(UserWarning, match="pages are taken for z"):
        assert read(tmp_path / "a.tif", cache)[0].v.dims == ("sample", "z", "y", "x")
    assert "v_channel" in read(tmp_path / "a.tif", cache, format={"use": "tiff", "pages": "channel"})[0].v.dims


def test_pictures_are_turned_upright_and_get_one_colour_mode(tmp_path, cache):
    folder = tmp_path / "pictures"
    folder.mkdir()
    picture = Image.fromarray(noise(6, 9, 3, dtype="u1"))
    modes = {"jpg": ["RGB", "L", "CMYK", "RGB"], "png": ["P", "RGBA", "LA", "1"]}
    for turn, (ending, mode) in enumerate([(key, mode) for key in modes for mode in modes[key]], 1):
        exif = Image.Exif()
        exif[0x0112] = turn
        picture.convert(mode).save(folder / f"{turn}.{ending}", exif=exif)
    data, _ = read(folder, cache)
    for row, path in enumerate(sorted(folder.iterdir())):
        expected = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
        assert_array_equal(unpadded(data, "v", row), expected.transpose(2, 0, 1))


def test_a_png_keeps_its_16_bits(tmp_path, cache):
    values = noise(6, 9, 3, dtype="u2") * 300
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values))
    assert_array_equal(read(tmp_path / "a.png", cache)[0].v[0], values.transpose(2, 0, 1))


def test_a_resized_mask_keeps_its_classes_and_a_palette_its_numbers(tmp_path, cache):
    picture, mask = Image.fromarray(noise(12, 18, 3, dtype="u1")), Image.fromarray(noise(12, 18, dtype="u1") // 100 * 7)
    picture.save(tmp_path / "a.png")
    mask.save(tmp_path / "a_mask.png")
    mask.putpalette(noise(768, dtype="u1").tolist())
    mask.save(tmp_path / "b_mask.png")
    picture.save(tmp_path / "b.png")
    fields = {"url": f"{tmp_path}/*.png", "patterns": {"v": "{name}", "mask": "{name}_mask"}}
    form = {"use": "picture", "size": [5, 7], "mode": "RGB"}
    data = opened(Fetch(**fields, format=form, kinds={"mask": "class"}), cache)
    assert_array_equal(data["mask"], [np.asarray(mask.resize((7, 5), Image.Resampling.NEAREST))] * 2)
    assert_array_equal(data.v[0].transpose("y", "x", ...), picture.resize((7, 5), Image.Resampling.BILINEAR))
    with pytest.warns(UserWarning, match="has a palette"):
        opened(Fetch(**fields), cache)


@pytest.mark.parametrize("version", ["0.1", "0.2", "0.3", "0.4", "0.5"])
def test_an_ome_zarr_of_any_version_gives_one_level_with_its_labels(tmp_path, cache, version):
    values = noise(1, 2, 6, 16, 20, dtype="u2")
    values[..., :8, :] = 0  # chunks that are not written
    half, scale = values[..., ::2, ::2], [1, 1, 2, 0.5, 0.5]
    cells = {"levels": [half[:, :1] % 3], "axes": "tczyx", "scale": [1, 1, 2, 1, 1]}
    omero = {"channels": [{"label": "a"}, {"label": "b"}]}
    path = tmp_path / "a.ome.zarr"
    ome_zarr(path, [values, half], "tczyx", version, scale, (1, 1, 4, 4, 4), {"cells": cells}, omero=omero)
    for metadata in path.rglob(".zarray") if version == "0.2" else ():
        metadata.write_text(json.dumps({k: v for k, v in json.loads(metadata.read_text()).items() if "sep" not in k}))
    data = opened(Fetch(url=str(path), format={"use": "ome_zarr", "level": 1}), cache)
    assert data.image.dims == ("sample", "image_channel", "z", "y", "x") and data.image.dtype == "u2"
    assert_array_equal(data.image, half)
    assert_array_equal(data.cells, half[:, 0] % 3)
    assert data.image_channel.values.tolist() == ["a", "b"] and data.cells.attrs["quantity_kind"] == "class"
    assert data.spacing_z == (2 if version >= "0.4" else 1) and data["sample"] == "a"
    with pytest.raises(DataError, match=r"the shape is .* in .*a.ome.zarr/0, but .* in .*labels/cells/0"):
        opened(Fetch(url=str(path)), cache)


@pytest.mark.parametrize("tile", ["none", 8])
def test_an_ome_zarr_is_cropped_where_it_lies(tmp_path, cache, tile):
    values = noise(2, 9, 16, 21, dtype="u2")
    stage = Fetch(url=ome_zarr(tmp_path / "a.zarr", [values], chunks=(1, 4, 4, 4)), tile=tile, in_place=True)
    names = ["image", "corner_z", "corner_y", "corner_x"]
    for batch in ShardedDataset(stage, cache=cache, variables=names, crop=dict.fromkeys("zyx", 4), buffer=40_000):
        starts = batch["origin"].numpy() + np.stack([batch[name] for name in names[1:]], axis=1)
        for crop, (z, y, x) in zip(batch["image"], starts, strict=True):
            assert_array_equal(crop, values[:, z : z + 4, y : y + 4, x : x + 4])
    assert not list(cache.rglob("c/*"))


def test_a_changed_chunk_of_an_ome_zarr_is_fetched_again(tmp_path, cache):
    stage = Fetch(url=ome_zarr(tmp_path / "a.zarr", [noise(8, 8)], "yx", chunks=(4, 4)), tile=4)
    opened(stage, cache)
    zarr.open_array(tmp_path / "a.zarr/0")[7, 7] = -1
    assert opened(stage, cache).image[3, 3, 3] == -1


def test_a_pyramids_arrays_can_still_be_asked_for_as_plain_zarr(tmp_path, cache):
    url = ome_zarr(tmp_path / "a.zarr", [values := noise(3, 8, 8)], "zyx")
    data = opened(Fetch(url=url, variables=["0"], dims=["z", "y", "x"], fill_value="none"), cache)
    assert_array_equal(data["0"], values)


def one_of_each(folder):
    """The same volume or plane in each format, each in a folder of its own."""
    values = noise(6, 64, 80, dtype="u1")
    for name in ("tiff", "stack", "png", "jpeg"):
        (folder / name).mkdir(parents=True)
    tifffile.imwrite(folder / "tiff/a.ome.tif", values, metadata={"axes": "ZYX"}, compression="zlib")
    for plane in values:
        tifffile.imwrite(folder / "stack/a.tif", plane, append=True, metadata=None)
    Image.fromarray(values[0]).save(folder / "png/a.png")
    Image.fromarray(values[0]).save(folder / "jpeg/a.jpg")
    nifti(folder / "nifti/a.nii.gz", values.T)
    nifti(folder / "plain/a.nii", values.T)
    geotiff(folder / "geotiff/a.tif", values, compress="deflate", tiled=True, blockxsize=32, blockysize=32)
    return values


@pytest.mark.filterwarnings("ignore:.*pages are taken")
@pytest.mark.parametrize("form", ["tiff", "stack", "png", "jpeg", "nifti", "plain", "geotiff"])
def test_a_truncated_image_is_refused_by_name(tmp_path, cache, form):
    one_of_each(tmp_path)
    (path,) = (tmp_path / form).iterdir()
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(PipelineError, match=f"{form}/a.*(truncated|cannot read)"):
        read(path, cache)


def test_every_format_is_read_from_a_bucket(tmp_path, cache, bucket):
    values = one_of_each(tmp_path / "all")
    ome_zarr(tmp_path / "all/zarr/a.zarr", [values], "zyx", "0.5", chunks=(2, 32, 32))
    url = bucket.upload(tmp_path / "all")
    for form in ("tiff", "png", "nifti", "geotiff", "zarr"):
        stage = Fetch(url=f"{url}/{form}", patterns=NAMED, tile={"y": 32})
        data = run(stage, cache=cache, storage=bucket.storage).open()
        assert_array_equal(np.concatenate(data.v.values, axis=-2), values[0] if form == "png" else values)
    stage, crop = Fetch(url=f"{url}/zarr", in_place=True), {"z": 3, "y": 16, "x": 16}
    for batch in ShardedDataset(stage, cache=cache, storage=bucket.storage, crop=crop, buffer=20_000, batch_size=8):
        for found, (z, y, x) in zip(batch["image"], batch["origin"], strict=True):
            assert_array_equal(found, values[z : z + 3, y : y + 16, x : x + 16])


def test_a_request_that_fails_under_gdal_is_not_taken_for_damage(tmp_path, bucket, monkeypatch):
    storage = Storage(bucket.storage)
    entry = storage.stat(bucket.upload(Path(geotiff(tmp_path / "a.tif", noise(1, 600, 600)))))

    def read(self, url, start=0, stop=None, read=Storage.read):
        if start > 500_000:
            raise StorageError("the server is down")
        return read(self, url, start, stop)

    monkeypatch.setattr(Storage, "read", read)
    with pytest.raises(StorageError, match="the server is down"), GeoTiff().open(storage, entry) as contents:
        contents.read("", contents.arrays[""].whole)


def test_the_real_files_are_read_as_their_libraries_read_them(tmp_path, cache):
    scenes = shared("data/rasters/terramesh")
    data = opened(Fetch(url=str(scenes)), cache)
    for row, name in enumerate(data["sample"].values):
        for variable in ("S2L2A", "LULC", "DEM"):
            with rasterio.open(scenes / variable / f"{name}.tif") as file:
                assert_array_equal(data[variable][row], file.read().squeeze())
                assert Placement.parse(str(data.placement.values[row])).crs == file.crs
    store = shared("data/volumes/idr_6001240.zarr")
    assert_array_equal(opened(Fetch(url=str(store)), cache).image, zarr.open_array(store / "2", mode="r")[:])
    for path in shared("data/volumes/msd_hippocampus").glob("*/*_00[1-8].nii.gz"):
        (tmp_path / "msd" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "msd" / path.parent.name)
    data = opened(Fetch(url=str(tmp_path / "msd")), cache)
    for row, name in enumerate(data["sample"].values):
        for variable in ("images", "labels"):
            expected = nibabel.load(Path(tmp_path, "msd", variable, f"{name}.nii.gz")).get_fdata()
            assert_array_equal(unpadded(data, variable, row).T, expected)


def test_a_geotiff_has_no_data_where_it_is_transparent(tmp_path, cache):
    values = noise(4, 5, 6, dtype="u1")
    values[3, :2] = 0
    url = geotiff(tmp_path / "a.tif", values, photometric="RGB", alpha="YES")
    assert_array_equal(read(url, cache)[0].v[0], np.where(values[3] == 0, np.nan, values))


def test_a_mask_takes_no_classes_from_an_averaged_overview(tmp_path, cache):
    def average(file):
        file.build_overviews([4], rasterio.enums.Resampling.average)

    mask = (noise(1, 37, 50) > 100).astype("u1") * 10
    url = geotiff(tmp_path / "a.tif", mask, then=average)
    fields = {"format": {"use": "geotiff", "overview": 1}, "kinds": {"v": "class"}}
    whole, placement = read(url, cache, **fields)
    rows, columns = (((np.arange(own) + 0.5) * full / own).astype(int) for own, full in [(10, 37), (13, 50)])
    assert_array_equal(whole.v[0], mask[0][np.ix_(rows, columns)])
    assert_array_equal(unpadded(read(url, cache, tile=5, **fields)[0], "v", -1), whole.v[0, 5:, 10:])
    assert placement.spacing["y"] == pytest.approx(37)


def test_a_zarr_whose_multiscales_are_not_omes_is_plain_zarr(tmp_path, cache):
    group = zarr.open_group(tmp_path / "a.zarr", attributes={"multiscales": [{"datasets": [{"path": "."}]}]})
    group.create_array("height", data=noise(3, 4), dimension_names=["sample", "x"])
    assert_array_equal(opened(Fetch(url=str(tmp_path / "a.zarr")), cache).height, noise(3, 4))


def one_level(path, values):
    url = ome_zarr(path, [values], "zyx", "0.5")
    zarr.open_group(url).create_array("0", data=values, dimension_names=list("zyx"), overwrite=True)


@pytest.mark.parametrize("count", [1, 2])
def test_one_level_with_named_axes_is_read_as_the_release_read_it(tmp_path, cache, count):
    parts = [noise(4, 5, 6), noise(3, 5, 6)][:count]
    for number, values in enumerate(parts):
        one_level(tmp_path / f"set/{number}.zarr", values)
    url = str(tmp_path / "set/*.zarr")
    with pytest.warns(UserWarning, match="add `format: ome_zarr`"):
        plain = opened(Fetch(url=url), cache)
    assert plain["0"].dims == ("z", "y", "x")
    assert_array_equal(plain["0"], np.concatenate(parts))
    for fields in ({"format": "ome_zarr"}, {"variables": ["image"]}, {"tile": 8}):
        assert_array_equal(opened(Fetch(url=url, **fields), cache).image[0], parts[0])


@pytest.mark.filterwarnings("ignore:.*read as plain arrays")
@pytest.mark.parametrize(
    "fields",
    [
        {"fill_value": "none"},
        {"fill_value": 0},
        {"variables": ["0"]},
        {"select": {"dim_0": [0, 1, 2]}},
        {"attrs": {"0": {"units": "m"}}},
    ],
)
def test_a_pyramid_is_read_as_the_release_read_it_if_fields_speak_of_its_arrays(tmp_path, cache, fields):
    values = noise(3, 8, 8) + 1
    plain = opened(Fetch(url=ome_zarr(tmp_path / "a.zarr", [values, values[:, ::2, ::2]], "cyx"), **fields), cache)
    assert plain["0"].dims == ("dim_0", "0_dim_1", "0_dim_2")
    assert_array_equal(plain["0"], values)


def test_a_pyramid_is_an_image_if_fields_speak_of_one_or_its_arrays_do_not_fit(tmp_path, cache):
    values = noise(3, 8, 8) + 1
    mask = {"0": {"levels": [np.ones((8, 8), "u1")], "axes": "yx"}}
    url = ome_zarr(tmp_path / "a.zarr", [values, values[:, ::2, ::2]], "cyx", labels=mask)
    for fields in ({"in_place": True}, {"variables": ["image", "0"]}, {"format": "ome_zarr"}):
        assert_array_equal(opened(Fetch(url=url, fill_value=0, **fields), cache).image[0], values)
    for fields in ({"kinds": {"0": "class"}}, {"fill_value": 0, "select": {"sample": "a"}}):
        assert_array_equal(opened(Fetch(url=url, **fields), cache)["0"].squeeze(), np.ones((8, 8)))
    url = ome_zarr(tmp_path / "b.zarr", [values[0], values[0, ::2, ::2]], "yx")
    assert_array_equal(opened(Fetch(url=url, fill_value=0), cache).image[0], values[0])


def test_stores_of_one_level_that_cannot_be_joined_as_arrays_are_images(tmp_path, cache):
    one_level(tmp_path / "set/a.zarr", noise(4, 5, 6))
    one_level(tmp_path / "set/b.zarr", values := noise(4, 3, 6))
    assert_array_equal(unpadded(opened(Fetch(url=str(tmp_path / "set")), cache), "image", 1), values)
