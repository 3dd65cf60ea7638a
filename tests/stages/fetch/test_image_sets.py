"""Many images together: pairs, padding, tiles, splits by area, and their statistics."""

import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from images import geotiff, nifti, noise, ome_zarr, unpadded, utm
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sources import opened

from pipeline import (
    ConfigError,
    DataError,
    PipelineError,
    Schema,
    ShardedDataset,
    Storage,
    ZarrGroup,
    extents,
    replay,
    run,
)
from pipeline.arrays.schema import Index
from stages import Derive, Fetch, Fill, Merge, Normalize, Rename, Select, Split
from stages.coordinates.images import images_of
from stages.fetch.images import layout

SHAPES = {"a": (4, 9, 5), "b": (7, 3, 6), "c": (5, 5, 5)}


@pytest.fixture
def volumes(tmp_path):
    for name, shape in SHAPES.items():
        nifti(tmp_path / f"set/images/{name}.nii.gz", noise(*shape, dtype="u1" if name == "b" else "f4"))
        nifti(tmp_path / f"set/labels/{name}.nii.gz", noise(*shape, dtype="i4") % 3)
    return Fetch(url=str(tmp_path / "set"), kinds={"labels": "class"})


def values_of(name):
    return noise(*SHAPES[name], dtype="u1" if name == "b" else "f4").T.astype("f8")


def test_samples_of_unequal_shape_are_padded_with_nan_and_keep_their_extents(volumes, cache):
    data = opened(volumes, cache)
    assert data.images.shape == data.labels.shape == (3, 6, 9, 7) and data["sample"].values.tolist() == list(SHAPES)
    for row, (name, shape) in enumerate(SHAPES.items()):
        assert_array_equal(unpadded(data, "images", row), values_of(name))
        assert_array_equal(unpadded(data, "labels", row).T, noise(*shape, dtype="i4") % 3)
        assert data.images[row].count() == data.labels[row].count() == np.prod(shape)


def test_padding_costs_little_to_store(tmp_path, cache):
    for number in range(12):
        nifti(tmp_path / f"v/{number}.nii", noise(*[20 if number else 64] * 3, seed=number))
    result = run(Fetch(url=str(tmp_path / "v")), cache=cache)
    stored = sum(path.stat().st_size for path in cache.rglob("v/c/**/*") if path.is_file())
    assert result.open().v.nbytes > 8 * 4 * (64**3 + 11 * 20**3) > 8 * stored / 1.3 > 0


def test_no_stage_lets_padding_into_a_statistic(volumes, cache):
    every = np.concatenate([values_of(name).ravel() for name in SHAPES])
    filled = opened(Normalize(input=Fill(input=volumes, value=0)), cache)
    assert_allclose(filled.images.attrs["normalize_mean"], every.mean())
    assert filled.images.count() == every.size
    flags = Derive(input=volumes, variables={"bright": "images > 100"}, cache=True)
    assert opened(Normalize(input=flags), cache).bright.mean() == pytest.approx((every > 100).mean())
    with pytest.warns(UserWarning, match="holds codes"):
        scaled = opened(Normalize(input=flags, variables=["bright"]), cache)
    assert_allclose(scaled.bright.attrs["normalize_mean"], (every > 100).mean())


def test_an_axis_with_extents_can_be_renamed_but_not_cut(volumes, cache):
    renamed = opened(Rename(input=volumes, names={"x": "i"}), cache)
    assert extents.of(renamed.coords.variables, renamed.sizes)["i"].tolist() == [4, 7, 5]
    with pytest.raises(PipelineError, match="no longer known where each of them ends"):
        opened(Select(input=volumes, where={"x": {"start": 2}}), cache)
    with pytest.raises(ConfigError, match="in another order along 'x'"):
        opened(Select(input=volumes, where={"x": [6, 5, 4, 3, 2, 1, 0]}), cache)


def test_whole_numbers_that_float32_would_round_are_refused(tmp_path, cache):
    nifti(tmp_path / "ids/a.nii", np.full((2, 2, 2), 2**24 + 1, "i4"))
    nifti(tmp_path / "ids/b.nii", np.zeros((3, 2, 2), "i4"))
    with pytest.raises(PipelineError, match="16777217, which float32 cannot"):
        opened(Fetch(url=str(tmp_path / "ids")), cache)
    assert opened(Fetch(url=str(tmp_path / "ids"), float64=["ids"]), cache).ids.max() == 2**24 + 1


def test_patterns_pair_files_by_name_in_any_order_and_within_their_splits(tmp_path, cache):
    for number, name in enumerate(["train/1", "train/1_b", "train/10", "test/1"]):
        nifti(tmp_path / f"set/{name}_0000.nii.gz", np.full((2, 2, 2), number, "u1"))
        nifti(tmp_path / f"set/{name}.nii.gz", np.full((2, 2, 2), 10 + number, "u1"))
    (tmp_path / "set/dataset.json").write_text('{"name": "a set"}')
    data = opened(Fetch(url=str(tmp_path / "set"), patterns={"scan": "{name}_0000", "seg": "{name}"}), cache)
    assert data["sample"].values.tolist() == ["train/1", "train/1_b", "train/10", "test/1"]
    assert data.split.values.tolist() == ["train"] * 3 + ["test"]
    assert_array_equal([data.scan[:, 0, 0, 0], data.seg[:, 0, 0, 0]], [range(4), range(10, 14)])


def test_a_file_without_its_partner_is_refused(volumes, tmp_path, cache):
    (tmp_path / "set/labels/b.nii.gz").unlink()
    with pytest.raises(DataError, match=r"images/b.nii.gz has no partner: no file of 'labels'"):
        opened(volumes, cache)
    assert opened(Fetch(url=volumes.url, variables=["images"]), cache).sizes["sample"] == 3


@pytest.mark.parametrize(
    "changes, what",
    [
        ({"values": noise(1, 8, 9)}, "shape"),
        ({"transform": utm(east=500_005)}, "transform"),
        ({"transform": utm(cell=10.1)}, "transform"),
        ({"crs": "EPSG:32634"}, "projection"),
    ],
)
def test_a_pair_that_disagrees_is_refused_with_both_names(tmp_path, cache, changes, what):
    geotiff(tmp_path / "set/image/a.tif", noise(3, 8, 8))
    geotiff(tmp_path / "set/mask/a.tif", **{"values": noise(1, 8, 8), **changes})
    with pytest.raises(DataError, match=f"the {what} is .* in .*image/a.tif, but .* in .*mask/a.tif"):
        opened(Fetch(url=str(tmp_path / "set")), cache)


def test_a_pair_may_differ_by_rounding_or_have_a_mask_without_a_place(tmp_path, cache):
    geotiff(tmp_path / "set/image/a.tif", noise(3, 8, 8))
    geotiff(tmp_path / "set/height/a.tif", noise(1, 8, 8), utm(east=500_000 + 1e-6))
    (tmp_path / "set/cover").mkdir()
    Image.fromarray(noise(8, 8, dtype="u1")).save(tmp_path / "set/cover/a.png")
    data = opened(Fetch(url=str(tmp_path / "set"), format="geotiff"), cache)
    assert sorted(data.data_vars) == ["cover", "height", "image"] and "EPSG:32633" in str(data.placement.values[0])


def test_merge_refuses_images_that_lie_elsewhere(tmp_path, cache):
    places = {"a": utm(), "b": utm(), "c": utm(east=0)}
    a, b, c = (Fetch(url=geotiff(tmp_path / name / "one.tif", noise(1, 8, 8), own)) for name, own in places.items())
    assert list(opened(Merge(of=[a, b]), cache).data_vars) == ["a", "b"]
    with pytest.raises(DataError, match="the transform of 'one' is"):
        run(Merge(of=[a, c]), cache=cache)


def test_named_channels_are_matched_by_their_names(tmp_path, cache):
    values = noise(2, 8, 8)
    for name, order in {"a": slice(None), "b": slice(None, None, -1)}.items():
        channels = [{"label": label} for label in ["dapi", "gfp"][order]]
        ome_zarr(tmp_path / f"set/{name}.zarr", [values[order]], "cyx", omero={"channels": channels})
    assert_array_equal(opened(Fetch(url=str(tmp_path / "set")), cache).image, [values, values])


def test_series_of_unequal_length_give_windows_within_each(tmp_path, cache):
    for name, steps in {"a": 4, "b": 2}.items():
        ome_zarr(tmp_path / f"set/{name}.zarr", [noise(steps, 6, 6)], "tyx")
    stage = Fetch(url=str(tmp_path / "set"), in_place=True)
    (batch,) = ShardedDataset(stage, cache=cache, window=2, shuffle=False)
    assert_array_equal(batch["image"], [*(noise(4, 6, 6)[start : start + 2] for start in range(3)), noise(2, 6, 6)])


def test_inspect_tells_of_shapes_and_counts_no_padding_as_missing(volumes):
    report = Fetch.inspect({"url": volumes.url}, Storage(None))
    assert report["variables"]["images"]["missing"] == 0
    assert "the rows differ in shape (z 5 to 6, y 3 to 9, x 4 to 7), and are padded with NaN" in report["traits"]


def test_images_of_other_channels_are_refused(tmp_path, cache):
    geotiff(tmp_path / "v/a.tif", noise(2, 8, 8))
    geotiff(tmp_path / "v/b.tif", noise(5, 8, 8))
    with pytest.raises(DataError, match=r"channels of 'v' is \[1, 2\] in .*a.tif, but \[1, 2, 3, 4, 5\] in .*b.tif"):
        opened(Fetch(url=str(tmp_path / "v")), cache)


def test_class_folders_and_a_table_label_pictures(tmp_path, cache):
    for number, name in enumerate(["dog/1", "cat/1", "cat/2", "eel/7"]):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (3, 2), number).save(tmp_path / f"set/{name}.png")
    with pytest.raises(DataError, match="has no partner"):
        opened(Fetch(url=str(tmp_path / "set")), cache)
    data = opened(Fetch(url=str(tmp_path / "set"), patterns={"image": "{label}/{name}"}), cache)
    assert [data.label.attrs["classes"][own] for own in data.label.values] == ["cat", "cat", "dog", "eel"]
    assert data.image[:, 0, 0].values.tolist() == [1, 2, 0, 3] and data.image.dtype == "u1"
    (tmp_path / "ages.csv").write_text("file,age\n2.png,20\n1.png,10\n")
    data = opened(Fetch(url=[str(tmp_path / "set/cat"), str(tmp_path / "ages.csv")], stack=True), cache)
    assert data.age.values.tolist() == [10, 20] and data.cat[:, 0, 0].values.tolist() == [1, 2]


@pytest.fixture
def mosaic(tmp_path):
    geotiff(tmp_path / "set/v/a.tif", noise(2, 70, 100, dtype="i2"))
    geotiff(tmp_path / "set/v/b.tif", noise(2, 20, 40, dtype="i2") * 5, utm(north=3_999_300))
    return Fetch(url=str(tmp_path / "set"), tile=32, partition_rows=5)


def test_any_box_of_a_tiled_image_can_be_read_back(mosaic, cache):
    result = run(mosaic, cache=cache)
    data = result.open()
    first, second = images_of(Schema.like(data, Index.of(data, "sample")))
    assert first.extents["x"][:4].tolist() == [32, 32, 18, 18] and len(second.rows) == 2
    found = first.read(ZarrGroup(Storage(None), result.url), "v", {"y": slice(-2, 70), "x": slice(5, 103)})
    expected = np.pad(noise(2, 70, 100, dtype="i2").astype("f4"), [(0, 0), (2, 0), (0, 3)], constant_values=np.nan)
    assert_array_equal(found, expected[:, :, 5:])


def test_a_large_image_is_cut_without_being_asked(mosaic, cache, monkeypatch):
    monkeypatch.setattr(layout, "_WHOLE_VALUES", 10_000)
    monkeypatch.setattr(layout, "_TILE_VALUES", 5_000)
    assert opened(Fetch(url=mosaic.url), cache).v.shape[1:] == (2, 32, 64)
    assert opened(Fetch(url=mosaic.url, tile="none"), cache).v.shape == (2, 2, 70, 100)


def test_an_image_of_too_many_tiles_is_refused_at_once(tmp_path, cache):
    path = tmp_path / "a.zarr"
    ome_zarr(path, [noise(4, 4, 4)], "zyx")
    zarr.open_array(path / "0").resize((4, 4_000, 4_000))
    with pytest.raises(DataError, match="would be 8,000,000 tiles"):
        run(Fetch(url=str(path), tile=2, immutable=True), cache=cache)


def test_no_crop_crosses_the_border_of_an_area(mosaic, cache):
    parts = Split(input=mosaic, areas={"test": {"x": [500_400, 501_000]}, "train": "rest"})
    with pytest.warns(UserWarning, match="3 of 14 rows lie across the border"):
        url = run(parts, cache=cache).url
    for split, (first, last) in {"train": (0, 40), "test": (40, 100)}.items():
        for batch in ShardedDataset(url, split=split, variables=["v", "corner_x"], crop={"y": 8, "x": 8}):
            starts = batch["corner_x"] + batch["origin"][:, 1]
            assert starts.min() >= first and starts.max() + 8 <= last and batch["v"].isfinite().all()


@pytest.mark.parametrize(
    "areas, message",
    [
        ({"a": {"x": [0, 100]}}, "no image or tile lies wholly in the area of 'a'"),
        ({"a": {"x": [0, 6e5]}, "b": {"y": [0, 5e6]}}, "the areas of 'a' and 'b' overlap"),
        ({"a": {"z": [0, 1]}}, "the images have no z"),
    ],
)
def test_areas_that_cannot_be_meant_are_refused(mosaic, cache, areas, message):
    with pytest.raises(ConfigError, match=message):
        run(Split(input=mosaic, areas=areas), cache=cache)


def test_each_sample_is_scaled_by_itself(volumes, cache):
    data = opened(Normalize(input=volumes, by_sample=True), cache)
    for row, name in enumerate(SHAPES):
        own = values_of(name)
        assert_allclose(unpadded(data, "images", row), (own - own.mean()) / own.std(), atol=1e-5)
    assert data.labels.max() == 2


@pytest.mark.parametrize("in_place", [False, True])
def test_a_tiled_image_is_scaled_by_the_percentiles_of_all_its_tiles(tmp_path, cache, in_place):
    images = {"a": noise(2, 21, 30, dtype="u2") * 300, "b": noise(2, 9, 9, dtype="u2")}
    for name, values in images.items():
        ome_zarr(tmp_path / f"set/{name}.zarr", [values], "cyx")
    tiles = Fetch(url=str(tmp_path / "set"), tile=16, partition_rows=3, in_place=in_place)
    scaled = Normalize(input=tiles, by_sample=True, method="percentile", percentiles=(5, 90), clip=True)
    (batch,) = ShardedDataset(scaled, cache=cache, shuffle=False)
    for row, values in {0: images["a"], 4: images["b"]}.items():
        low, high = np.percentile(values, [5, 90], axis=(1, 2), keepdims=True)
        assert_allclose(
            batch["image"][row, :, :9, :9], ((values - low) / (high - low)).clip(0, 1)[:, :9, :9], atol=1e-6
        )
    assert batch["image"][4].isfinite().sum() == 2 * 9 * 9


def test_other_images_of_the_same_name_are_scaled_by_their_own_statistics(mosaic, tmp_path, cache):
    scaled, values = Normalize(input=mosaic, by_sample=True), noise(2, 64, 64, seed=1) * 7
    other = Fetch(url=geotiff(tmp_path / "other/v/a.tif", values), tile=32, partition_rows=1)
    expected = (values - values.mean(axis=(1, 2), keepdims=True)) / values.std(axis=(1, 2), keepdims=True)
    assert_allclose(opened(replay(scaled, other, free_axes="yx"), cache).v[3], expected[:, 32:, 32:], atol=1e-5)
    in_memory = run(scaled, cache=cache)._chain().apply(opened(other, cache))
    assert_allclose(in_memory.v[3], expected[:, 32:, 32:], atol=1e-5)


def test_percentiles_are_of_the_training_rows_whatever_the_partitions(cache):
    values = np.random.default_rng(0).normal(280, 20, (40, 2, 50)).astype("f4") * [[1], [-1e-6]]
    values[::3, :, 0] = np.nan
    parts = Split(input=xr.Dataset({"v": (("sample", "level", "x"), values)}), fractions={"train": 0.5, "test": 0.5})
    result = run(Normalize(input=parts, method="percentile"), cache=cache)
    found = [result.open().v.attrs[f"normalize_{key}"] for key in ("min", "max")]
    assert_allclose(found, np.nanpercentile(values[:20], [1, 99], axis=(0, 2)), rtol=2**-13)
    assert_allclose(result.invert(result.open()).v, values, rtol=1e-6)


def test_the_tiles_of_an_image_stay_in_one_split_unless_asked(tmp_path, cache):
    for name in "abcd":
        nifti(tmp_path / f"scans/{name}.nii", noise(4, 4, 4))
    tiles = Fetch(url=str(tmp_path / "scans"), tile=2)

    def places(**fields):
        data = opened(Split(input=tiles, fractions={"train": 0.7, "test": 0.3}, shuffle=True, **fields), cache)
        return set(zip(data.image_name.values.tolist(), data.split.values.tolist(), strict=True))

    assert sorted(split for _, split in places()) == ["test", "train", "train", "train"]
    assert len(places(group="sample")) > 4
    with pytest.raises(ConfigError, match="group: sample"):
        run(Split(input=tiles, folds=5, fold=0), cache=cache)


def test_images_whose_axes_are_renamed_can_be_scaled_but_not_placed(volumes, cache):
    scaled = opened(Normalize(input=Rename(input=volumes, names={"z": "depth"}), by_sample=True), cache)
    assert_allclose(scaled.images.std(["depth", "y", "x"]), 1, rtol=1e-5)
    index = Index("sample", 3, {name: own.variable for name, own in scaled.coords.items()})
    with pytest.raises(ConfigError, match="changed the axis 'depth'"):
        images_of(Schema.like(scaled, index))


def picture(path, values, orientation=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(values).save(path, exif=exif)


def test_resizing_hides_no_pair_that_disagrees(tmp_path, cache):
    picture(tmp_path / "set/images/a.png", noise(4, 8, dtype="u1"), orientation=6)
    picture(tmp_path / "set/masks/a.png", noise(4, 8, dtype="u1"))
    stage = Fetch(url=str(tmp_path / "set"), format={"use": "picture", "size": [4, 4]}, kinds={"masks": "class"})
    with pytest.raises(DataError, match=r"y 8, x 4\) in .*images/a.png.*y 4, x 8\) in .*masks/a.png.*\n.*EXIF"):
        run(stage, cache=cache)


def test_a_turn_that_keeps_the_shape_and_that_the_mask_lacks_draws_a_warning(tmp_path, cache):
    picture(tmp_path / "set/images/a.png", noise(4, 8, dtype="u1"), orientation=3)
    picture(tmp_path / "set/masks/a.png", noise(4, 8, dtype="u1"))
    with pytest.warns(UserWarning, match="images/a.png is turned upright by its EXIF, and .*masks/a.png"):
        run(Fetch(url=str(tmp_path / "set")), cache=cache)


def test_pictures_of_8_and_of_16_bits_are_not_mixed_in_silence(tmp_path, cache):
    picture(tmp_path / "images/a.png", noise(4, 4, dtype="u1"))
    picture(tmp_path / "images/b.png", noise(4, 4, dtype="u2") * 257)
    with pytest.warns(UserWarning, match="8 bits in .*a.png and 16 in .*b.png"):
        run(Fetch(url=str(tmp_path / "images")), cache=cache)


def test_a_mask_without_a_place_is_not_laid_on_a_volume_that_was_turned(tmp_path, cache):
    values = noise(5, 6, 7)
    nifti(tmp_path / "set/images/a.nii", values, np.diag([-1, 1, 1, 1]))
    (tmp_path / "set/masks").mkdir()
    tifffile.imwrite(tmp_path / "set/masks/a.tif", values.T, metadata={"axes": "ZYX"})
    with pytest.raises(DataError, match="turned by `orientation`"):
        run(Fetch(url=str(tmp_path / "set")), cache=cache)
    data = opened(Fetch(url=str(tmp_path / "set"), format={"use": "nifti", "orientation": "stored"}), cache)
    assert_array_equal(data.images, data.masks)


def test_masks_whose_palettes_disagree_draw_a_warning(tmp_path, cache):
    red, green, black = [255, 0, 0], [0, 255, 0], [0, 0, 0]
    (tmp_path / "masks").mkdir()
    for name, colours in {"a": red + green, "b": red + black, "c": green + red}.items():
        mask = Image.fromarray(np.eye(3, dtype="u1"))
        mask.putpalette(black + colours)
        mask.save(tmp_path / f"masks/{name}.png")
    with pytest.warns(
        UserWarning, match="number 1 of 'masks' is the colour #ff0000 in .*a.png, but #00ff00 in .*c.png"
    ):
        run(Fetch(url=str(tmp_path / "masks"), kinds={"masks": "class"}), cache=cache)
