"""Segmentation. Expected values come from torch, scipy and scikit-learn; each field's library opens the files."""

import base64
import inspect
import io
import re
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
import rasterio
import scipy.ndimage
import tifffile
import torch
import xarray as xr
import zarr
from helpers import ROOT, cli, shared, write
from images import UTM, geotiff, nifti, ome_zarr
from learners import FROZEN, assert_weights, weights
from sklearn.metrics import f1_score, jaccard_score

from pipeline import ConfigError, DataError, Index, Schema, StageError, Step, load_model, run
from stages import Derive, Evaluate, Export, Fetch, Predict, Select, Split, Train
from stages.vision import Segment

SHAPES = [(9, 12, 7), (14, 10, 11), (11, 13, 9), (5, 15, 10)]
# Its axes point to the back, up and to the left, and it is a little oblique.
AFFINE = np.array([[0, 0.1, -2, 30], [-1, 0, 0, 20], [0, 1.5, 0.1, -10], [0, 0, 0, 1]])


class Nearest(torch.nn.Module):
    """Takes each point for the class whose place is nearest to the mean of the points around it."""

    def __init__(self, spec):
        super().__init__()
        self.places = torch.nn.Parameter(torch.arange(float(len(spec.extras["classes"]))))

    def forward(self, images):
        count = images.ndim - 2
        convolve = torch.conv2d if count == 2 else torch.conv3d
        mean = convolve(images[:, :1], images.new_full((1, 1, *[3] * count), 3.0**-count), padding=1)
        return -(mean - self.places.view(-1, *[1] * count)).square()


def nearest(image):
    """What `Nearest` makes of a whole image with three classes."""
    return scipy.ndimage.uniform_filter(np.nan_to_num(image).astype(float), 3, mode="constant").round().clip(0, 2)


def scene(shape, seed=0):
    """Blobs of the classes 0, 1 and 2, and an image that shows them through noise."""
    random = np.random.default_rng(seed)
    smooth = scipy.ndimage.gaussian_filter(random.normal(size=shape), 2)
    mask = np.digitize(smooth, np.quantile(smooth, [0.5, 0.8])).astype("uint8")
    return (mask + random.normal(0, 0.4, shape)).astype("float32"), mask


def frozen(data, **task):
    return Train(input=data, task={"use": "segment", "overlap": 1, **task}, model=Nearest, batch_size=2, **FROZEN)


def volumes(folder, shapes=SHAPES, labelled=True, affine=AFFINE):
    scenes = {f"case_{number}": scene(shape, number) for number, shape in enumerate(shapes)}
    for name, (image, mask) in scenes.items():
        mask[mask == 2] = 1 if name == "case_1" else 2
        mask[0, :3] = 255
        for kind, values in {"images": image, **({"labels": mask} if labelled else {})}.items():
            nifti(folder / kind / f"{name}.nii.gz", values, affine)
    return scenes


def dataset(count=6, shape=(10, 12)):
    images, masks = map(np.stack, zip(*(scene(shape, seed) for seed in range(count)), strict=True))
    dims = ("sample", *"zyx"[-len(shape) :])
    return xr.Dataset({"image": (dims, images), "mask": (dims, masks)})


def prepared(task, data):
    batch = {name: torch.tensor(array.values) for name, array in data.items()}
    batch["index"] = torch.arange(data.sizes["sample"])
    spec = task.model_spec(Schema.like(data, Index("sample", data.sizes["sample"])))
    return batch, Step(task.calibrate(spec, iter([batch])), training=True)


@pytest.mark.parametrize("shape", [(10, 12), (6, 7, 8)])
def test_the_losses_leave_out_ignored_points_and_padding(shape):
    data = dataset(3, shape)
    data.mask[0, 0], data.mask[2] = 255, 255
    data.image[1, ..., -2:] = np.nan
    target = torch.tensor(np.where(data.image.isnull(), 255, data.mask)).long()
    logits = torch.randn(3, 3, *shape, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def loss(**fields):
        task = Segment(ignore=255, **fields)
        total, count, _ = task.training_step(lambda images: logits, *prepared(task, data))
        assert not torch.autograd.grad(total, logits)[0].movedim(1, -1)[target == 255].any()
        return (total / count).item()

    cross_entropy = torch.nn.functional.cross_entropy(logits, target, ignore_index=255).item()
    assert loss(loss="cross_entropy") == pytest.approx(cross_entropy, rel=1e-5)
    weighted = torch.nn.functional.cross_entropy(
        logits, target, torch.tensor([1, 1, 4.0]), ignore_index=255, reduction="none"
    )
    expected = weighted.sum().item() / (target != 255).sum().item()
    assert loss(loss="cross_entropy", class_weights={2: 4}) == pytest.approx(expected, rel=1e-5)

    each, sizes = [], []
    for chances, truth in zip(logits.softmax(1).detach().numpy()[:2], target.numpy(), strict=False):
        pairs = [(chances[own][truth != 255], truth[truth != 255] == own) for own in (1, 2)]
        each.append(1 - np.mean([(2 * p @ t + 1) / (p.sum() + t.sum() + 1) for p, t in pairs]))
        sizes.append((truth != 255).sum())
    dice = np.average(each, weights=sizes)
    assert loss(loss="dice") == pytest.approx(dice, rel=1e-5)
    assert loss() == pytest.approx(cross_entropy + dice, rel=1e-5)
    assert loss(loss={"cross_entropy": 2, "dice": 0.5}) == pytest.approx(2 * cross_entropy + dice / 2, rel=1e-5)


def test_a_training_step_asks_the_device_for_nothing():
    """Tensors on `meta` have no values, so whatever would wait for a GPU fails there."""
    task = Segment(ignore=255)
    batch, step = prepared(task, dataset())
    model = torch.nn.Conv2d(1, 3, 1, device="meta")
    total, _, _ = task.training_step(model, {name: own.to("meta") for name, own in batch.items()}, step)
    total.backward()
    assert model.weight.grad.shape == (3, 1, 1, 1)


@pytest.mark.slow
def test_ranks_and_parts_of_a_batch_give_the_same_weights(tmp_path):
    volumes(tmp_path / "data")
    task = {"use": "segment", "ignore": 255, "crop": dict.fromkeys("zyx", 8), "augment": {"flip": "all", "zoom": 0.1}}
    fields = {"task": task, "model": {"use": "unet", "width": 4, "depth": 1}, "batch_size": 4, "steps": 3}
    fields |= {"input": Fetch(url=tmp_path / "data"), "optimizer": {"use": "sgd", "lr": 0.5}}
    alone = weights(run(Train(**fields), cache=tmp_path / "one"))
    shared_out = Train(**fields, accumulate=2, resources={"ranks": 2})
    assert_weights(weights(run(shared_out, cache=tmp_path / "two")), alone, tolerance=1e-5)

    masks = run(Predict(input=shared_out, split=None), cache=tmp_path / "two")
    assert len(list(Path(masks.url).glob("files/labels/*.nii.gz"))) == masks.metrics["files"] == len(SHAPES)


def test_scores_of_unequal_volumes_are_those_of_scikit_learn(tmp_path):
    scenes = volumes(tmp_path / "data")
    model = frozen(Fetch(url=tmp_path / "data"), ignore=255, crop=dict.fromkeys("zyx", 8))
    result = run(Evaluate(input=model, split=None, batch_size=3, confidence=True), cache=tmp_path / "cache")
    pairs = [(mask[mask != 255], nearest(image)[mask != 255]) for image, mask in scenes.values()]
    for name, score in {"dice": f1_score, "iou": jaccard_score}.items():
        each = np.array([score(*pair, labels=[0, 1, 2], average=None, zero_division=0) for pair in pairs])
        each[[[own not in np.r_[pair] for own in range(3)] for pair in pairs]] = np.nan
        pooled = score(*map(np.concatenate, zip(*pairs, strict=True)), average=None)
        assert result.metrics[name] == pytest.approx(np.nanmean(each, axis=0)[1:].mean())
        assert result.metrics[f"pooled_{name}"] == pytest.approx(pooled[1:].mean())
        assert result.metrics[f"class=2/class_{name}"] == pytest.approx(np.nanmean(each[:, 2]))
        assert result.metrics[f"class=0/class_pooled_{name}"] == pytest.approx(pooled[0])
        assert result.metrics[f"{name}_low"] < result.metrics[name] < result.metrics[f"{name}_high"]
        by_sample = result.open()[f"labels_sample_{name}"].sel(forecaster="model", sample=list(scenes))
        np.testing.assert_allclose(by_sample, each)


def test_the_background_may_be_any_class_and_absent_classes_have_no_score(tmp_path):
    masks = np.array([[1, 1, 5, 9], [9, 9, 9, 1]]).repeat(8, axis=1)[:, None].repeat(8, axis=1)
    shown = np.searchsorted([1, 5, 9], masks).astype("float32")
    data = xr.Dataset({"image": (("sample", "y", "x"), shown), "mask": (("sample", "y", "x"), masks)})
    data = data.assign_coords(site=("sample", ["north", "south"]))
    found = run(
        Evaluate(input=frozen(data, background=9), split=None, by=["site"], metrics=["dice", "accuracy"]),
        cache=tmp_path,
    ).metrics
    predicted = np.array([1, 5, 9])[np.stack([nearest(image) for image in shown]).astype(int)]
    each = [f1_score(a.ravel(), b.ravel(), labels=[1, 5], average=None) for a, b in zip(masks, predicted, strict=True)]
    assert found["dice"] == pytest.approx(np.mean(each))
    assert found["accuracy"] == pytest.approx((masks == predicted).mean())
    assert found["site=south/dice"] == pytest.approx(np.mean(each[1]))


def test_new_volumes_of_any_shape_get_masks_on_top_of_them(tmp_path):
    volumes(tmp_path / "data")
    shapes = [(20, 4, 6), (3, 5, 19)]
    scenes = volumes(tmp_path / "new", shapes, labelled=False)
    model = frozen(Fetch(url=tmp_path / "data"), ignore=255)
    new = Fetch(url=tmp_path / "new", patterns={"images": "{name}"})
    result = run(Predict(input=model, data=new, probabilities=True), cache=tmp_path / "cache")
    for name, (image, _) in scenes.items():
        source, mask = (
            nibabel.load(tmp_path / f"new/images/{name}.nii.gz"),
            nibabel.load(f"{result.url}/files/labels/{name}.nii.gz"),
        )
        assert (mask.shape, mask.get_data_dtype()) == (image.shape, np.uint8)
        np.testing.assert_array_equal(mask.affine, source.affine)
        assert mask.header.get_zooms() == source.header.get_zooms()
        np.testing.assert_array_equal(mask.get_fdata(), nearest(image))
        chances = nibabel.load(f"{result.url}/files/labels_probability/{name}.nii.gz").get_fdata()
        np.testing.assert_array_equal(chances.argmax(axis=3), nearest(image))

    loaded = load_model(result.stages["train"].url, classes=[Nearest])
    xr.testing.assert_equal(
        loaded(run(new, cache=tmp_path / "cache").open()).labels.variable, result.open().labels.variable
    )

    misnamed = Fetch(url=tmp_path / "new", patterns={"scan": "{name}"})
    with pytest.raises(ConfigError, match=r"takes 'images'.*\n.*patterns"):
        run(Predict(input=model, data=misnamed), cache=tmp_path / "cache")

    volumes(tmp_path / "coarse", shapes[:1], labelled=False, affine=np.diag([5, 5, 5, 1]))
    coarse = Fetch(url=tmp_path / "coarse", patterns={"images": "{name}"})
    with pytest.warns(UserWarning, match="cells of 5 along .* trained on"):
        run(Predict(input=model, data=coarse), cache=tmp_path / "cache")


def test_a_raster_in_tiles_has_no_seams_and_keeps_its_place_and_its_gaps(tmp_path):
    image, mask = scene((70, 90))
    image[30:34, 60:66] = np.nan
    geotiff(tmp_path / "data/images/land.tif", np.nan_to_num(image, nan=-9999)[None], nodata=-9999)
    geotiff(tmp_path / "data/masks/land.tif", mask[None])
    model = frozen(Fetch(url=tmp_path / "data", tile=32), crop={"y": 12, "x": 20})
    result = run(Predict(input=model, split=None), cache=tmp_path / "cache")
    assert list(result.open()) == ["masks"]
    with rasterio.open(f"{result.url}/files/masks/land.tif") as file:
        assert (file.crs.to_epsg(), file.transform, file.nodata, file.dtypes) == (32633, UTM, 255, ("uint8",))
        np.testing.assert_array_equal(file.read(1), np.where(np.isnan(image), 255, nearest(image)))

    scores = run(Evaluate(input=model, split=None, confidence=True), cache=tmp_path / "cache").metrics
    assert "pooled_dice_low" in scores and "dice_low" not in scores
    known = ~np.isnan(image)
    expected = f1_score(mask[known], nearest(image)[known], labels=[1, 2], average="macro")
    assert scores["dice"] == scores["pooled_dice"] == pytest.approx(expected)  # nine tiles, and one sample


def test_a_held_out_area_is_predicted_from_itself_alone(tmp_path):
    image, mask = scene((32, 64))
    geotiff(tmp_path / "data/images/land.tif", image[None])
    geotiff(tmp_path / "data/masks/land.tif", mask[None])
    areas = {"test": {"x": [500_320, 500_640]}, "train": "rest"}
    model = frozen(Split(input=Fetch(url=tmp_path / "data", tile=16), areas=areas), crop={"y": 12, "x": 12})
    with rasterio.open(run(Predict(input=model), cache=tmp_path / "cache").url + "/files/masks/land.tif") as file:
        np.testing.assert_array_equal(file.read(1), np.c_[np.full((32, 32), 255), nearest(image[:, 32:])])


def test_images_that_a_stage_has_cut_short_get_no_files(tmp_path):
    scenes = [scene((12, 20)), scene((12, 15))]
    for number, (image, mask) in enumerate(scenes):
        geotiff(tmp_path / f"data/images/{number}.tif", image[None])
        geotiff(tmp_path / f"data/masks/{number}.tif", mask[None])
    model = frozen(Select(input=Fetch(url=tmp_path / "data"), where={"y": {"start": 3}}))
    with pytest.raises(ConfigError, match=r"changed the axis 'y'.*\n.*format: none"):
        run(Predict(input=model, split=None), cache=tmp_path / "cache")
    masks = run(Predict(input=model, split=None, format="none"), cache=tmp_path / "cache").open().masks
    np.testing.assert_array_equal(masks[1], np.c_[nearest(scenes[1][0][3:]), np.full((9, 5), -1)])


def test_quantities_that_are_predicted_for_images_get_files_too(tmp_path):
    image, _ = scene((12, 20))
    for kind in ("bands", "height"):
        geotiff(tmp_path / f"data/{kind}/land.tif", image[None])
    task = {"use": "supervised", "inputs": ["bands"], "targets": ["height"], "crop": {"y": 8, "x": 8}}
    model = Train(input=Fetch(url=tmp_path / "data"), task=task, model={"use": "unet", "width": 2, "depth": 1}, steps=1)
    result = run(Predict(input=model, split=None), cache=tmp_path / "cache")
    with rasterio.open(f"{result.url}/files/height/land.tif") as file:
        assert file.transform == UTM
        np.testing.assert_array_equal(file.read(), result.open().height)


@pytest.mark.parametrize("task", [{"use": "segment", "label": "high"}, {"use": "supervised", "targets": ["high"]}])
def test_the_padding_of_a_derived_mask_enters_no_score(tmp_path, task):
    images = [scene(shape)[0] for shape in [(8, 8), (12, 16)]]
    for number, image in enumerate(images):
        geotiff(tmp_path / f"bands/{number}.tif", image[None])
    data = Derive(input=Fetch(url=tmp_path / "bands"), variables={"high": "bands > 0.5"})
    network = {"use": "unet", "width": 2, "depth": 1}
    model = Train(input=data, task={**task, "inputs": ["bands"]}, model=network, steps=1, batch_size=2)
    predicted = run(Predict(input=model, split=None), cache=tmp_path / "cache").open().high.values
    pairs = [
        (image > 0.5, own[: image.shape[0], : image.shape[1]]) for image, own in zip(images, predicted, strict=True)
    ]
    truth, taken = (np.concatenate([own.ravel() for own in side]) for side in zip(*pairs, strict=True))
    scores = run(Evaluate(input=model, split=None), cache=tmp_path / "cache").metrics
    if task["use"] == "segment":
        assert scores["pooled_dice"] == pytest.approx(f1_score(truth, taken))
    else:
        assert scores["high/rmse"] == pytest.approx(np.sqrt(np.mean((truth - taken) ** 2)), rel=1e-5)


def test_lines_of_one_image_are_scored_as_one_sample(tmp_path):
    image, mask = scene((40, 30))
    xr.Dataset({"image": (("y", "x"), image), "mask": (("y", "x"), mask)}).to_netcdf(tmp_path / "land.nc")
    model = frozen(Fetch(url=tmp_path / "land.nc", along="y"), crop={"y": 12, "x": 12})
    scores = run(Evaluate(input=model, split=None), cache=tmp_path / "cache").metrics
    assert scores["dice"] == pytest.approx(
        f1_score(mask.ravel(), nearest(image).ravel(), labels=[1, 2], average="macro")
    )


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_zarr_masks_lie_on_the_level_that_was_read(tmp_path, version):
    from ome_zarr.io import parse_url
    from ome_zarr.reader import Reader

    image, mask = scene((10, 18, 14))
    axes = [{"name": "c", "type": "channel"}, *({"name": n, "type": "space", "unit": "micrometer"} for n in "zyx")]
    transforms = [{"type": "scale", "scale": [1, 2, 0.5, 0.5]}, {"type": "translation", "translation": [0, 7, 8, 9]}]

    def save(path, attrs, values=None):
        if values is not None:
            levels = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": transforms}]}
            attrs = {**attrs, "multiscales": [levels | ({"version": version} if version == "0.4" else {})]}
        attrs = attrs if version == "0.4" else {"ome": {"version": version, **attrs}}
        group = zarr.create_group(tmp_path / path, zarr_format=2 if version == "0.4" else 3, attributes=attrs)
        if values is not None:
            group.create_array("0", data=values[None])

    save("cells.zarr", {}, image)
    save("cells.zarr/labels", {"labels": ["nuclei"]})
    save("cells.zarr/labels/nuclei", {"image-label": {}}, mask)
    model = frozen(Fetch(url=tmp_path / "cells.zarr", tile=12), crop=dict.fromkeys("zyx", 6))
    result = run(Predict(input=model, split=None), cache=tmp_path / "cache")
    node = next(Reader(parse_url(f"{result.url}/files/nuclei/cells.ome.zarr"))())
    assert {type(spec).__name__ for spec in node.specs} == {"Multiscales", "Label"}
    assert (node.metadata["axes"], node.metadata["coordinateTransformations"]) == (axes, [transforms])
    np.testing.assert_array_equal(node.data[0], nearest(image)[None])


@pytest.mark.parametrize("version", ["0.3", "0.5"])
def test_ome_zarr_masks_have_the_coarser_levels_of_their_source(tmp_path, version):
    image, mask = scene((4, 48, 32))
    images, masks = ([values[:, ::step, ::step] for step in (1, 2, 4, 8)] for values in (image, mask))
    url = ome_zarr(tmp_path / "a.zarr", images, "zyx", version, labels={"cells": {"levels": masks, "axes": "zyx"}})
    model = frozen(Fetch(url=url, format={"use": "ome_zarr", "level": 1}))
    group = zarr.open_group(f"{run(Predict(input=model, split=None), cache=tmp_path / 'c').url}/files/cells/a.ome.zarr")
    levels = group.attrs.get("ome", group.attrs)["multiscales"][0]["datasets"]
    first = 2 if version == "0.5" else 1  # the older version states no scale
    for level, step in zip(levels, (1, 2, 4), strict=True):
        assert level["coordinateTransformations"][0]["scale"] == [1, first * step, first * step]
        np.testing.assert_array_equal(group[level["path"]][...], nearest(images[1])[:, ::step, ::step])


def test_pictures_get_masks_as_png_or_in_a_format_of_choice(tmp_path):
    _, mask = scene((20, 26))
    for kind in ("images", "masks"):
        (tmp_path / "data" / kind).mkdir(parents=True)
        PIL.Image.fromarray(mask).save(tmp_path / "data" / kind / "a.png")
    model = frozen(Fetch(url=tmp_path / "data"))
    readers = {None: ("png", PIL.Image.open), "tiff": ("ome.tif", tifffile.imread)}
    readers["nifti"] = "nii.gz", lambda path: nibabel.load(path).get_fdata().T
    for format, (suffix, read) in readers.items():
        result = run(Predict(input=model, split=None, format=format), cache=tmp_path / "cache")
        np.testing.assert_array_equal(read(f"{result.url}/files/masks/a.{suffix}"), nearest(mask))
    assert not Path(
        run(Predict(input=model, split=None, format="none"), cache=tmp_path / "cache").url, "files"
    ).exists()


def test_the_mask_of_a_resized_picture_has_the_pictures_own_size(tmp_path):
    _, mask = scene((10, 13))
    doubled = np.ones((2, 2), "uint8")
    for kind in ("images", "masks"):
        (tmp_path / "data" / kind).mkdir(parents=True)
        PIL.Image.fromarray(np.kron(mask, doubled)).save(tmp_path / "data" / kind / "a.png")
    raw = Fetch(url=tmp_path / "data", format={"use": "picture", "size": [10, 13]}, kinds={"masks": "class"})
    result = run(Predict(input=frozen(raw), split=None), cache=tmp_path / "cache")
    written = PIL.Image.open(f"{result.url}/files/masks/a.png")
    np.testing.assert_array_equal(written, np.kron(result.open().masks[0], doubled))


@pytest.mark.slow
def test_masks_are_written_to_s3(tmp_path, bucket):
    scenes = volumes(tmp_path / "data", SHAPES[:1])
    stage = Predict(input=frozen(Fetch(url=tmp_path / "data"), ignore=255), split=None)
    result = run(stage, cache=f"{bucket.url}/cache", storage=bucket.storage)
    bucket.fs.get(f"{result.url}/files/labels/case_0.nii.gz", str(tmp_path / "mask.nii.gz"))
    np.testing.assert_array_equal(nibabel.load(tmp_path / "mask.nii.gz").get_fdata(), nearest(scenes["case_0"][0]))


@pytest.mark.slow
def test_an_exported_program_gives_the_masks(tmp_path):
    data = dataset()
    program = torch.export.load(run(Export(input=frozen(data)), cache=tmp_path).url + "/model.pt2").module()
    np.testing.assert_array_equal(program(torch.tensor(data.image.values))["mask"][3], nearest(data.image.values[3]))


def test_the_report_paints_the_worst_sample_first(tmp_path):
    data = dataset().assign_coords(sample=list("abcdef"))
    data.image[4] = 0  # nothing is found in it
    data.to_netcdf(tmp_path / "data.nc")
    write(tmp_path / "net.py", "import torch\n\n\n" + inspect.getsource(Nearest))
    catalog = """
        stages:
          raw: {use: fetch, url: data.nc}
          model: {use: train, input: raw, task: segment, model: net.py:Nearest, optimizer: {use: sgd, lr: 0}, steps: 1}
          scores: {use: evaluate, input: model, split: null, batch_size: 2}
        """
    path = write(tmp_path / "catalog.yaml", catalog)
    assert cli("run", path).status == cli("report", path, "--output", tmp_path / "page.html").status == 0
    page = (tmp_path / "page.html").read_text()
    assert "class 2" in page
    first_row = re.findall(r'base64,([^"]+)"', page.partition("<h5>e: dice 0.000</h5>")[2])
    assert len(first_row) == 4 * 4
    _, truth, prediction, errors = (
        np.array(PIL.Image.open(io.BytesIO(base64.b64decode(own)))) for own in first_row[:4]
    )
    for painted, expected in ((truth, data.mask[4] > 0), (prediction, False), (errors, data.mask[4] > 0)):
        np.testing.assert_array_equal(np.ptp(painted[..., :3], axis=2) > 0, expected)


def with_value(value):
    data = dataset()
    data["mask"] = data.mask.astype("float32")
    data.mask[4, 2, 2] = value
    return data


@pytest.mark.parametrize(
    ("data", "task", "words"),
    [
        (dataset().rename(mask="answer"), {}, "not clear which variable is the label"),
        (dataset().rename(x="band"), {}, "has the axis 'band', of levels or channels"),
        (dataset().isel(y=0), {}, r"lies on the axes \['x'\]"),
        (dataset(), {"inputs": ["mask"]}, "is among the inputs"),
        (dataset(), {"background": 7}, "there is no class '7'"),
        (dataset(), {"classes": [0, 1]}, r"is 2 in row \d, which is not among the classes \[0, 1\]"),
        (with_value(255), {}, "is 255 at 1 training points.*ignore: 255"),
        (with_value(0.5), {}, "is 0.5 in row 4, which is no class"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, data, task, words):
    with pytest.raises((ConfigError, DataError, StageError), match=re.compile(words, re.S)):
        run(frozen(data, **task), cache=tmp_path)


def test_formats_that_cannot_hold_the_masks_are_refused_before_training(tmp_path):
    volumes(tmp_path / "data")
    for data, words in ((Fetch(url=tmp_path / "data"), "has the axis 'z'"), (dataset(), "fetched from image files")):
        with pytest.raises(ConfigError, match=words):
            run(Predict(input=frozen(data), split=None, format="geotiff"), cache=tmp_path / "cache")


def test_the_hippocampus_catalog_writes_masks_like_their_sources(tmp_path):
    folder, catalog = shared("data/volumes/msd_hippocampus"), ROOT / "catalogs/hippocampus.yaml"
    assert len(catalog.read_text().splitlines()) < 30
    short = ["stages.model.steps=2", "stages.model.model.width=2", "stages.model.model.depth=1"]
    settings = [word for setting in (f"data={folder}", *short) for word in ("--set", setting)]
    stages = cli("run", catalog, "--cache", tmp_path, "--json", *settings).stages
    paths = list(Path(stages["masks"]["url"]).glob("files/labels/*"))
    assert len(paths) == stages["scores"]["metrics"]["samples"] > 5
    scores = []
    for path in paths:
        mask, truth = nibabel.load(path), nibabel.load(folder / "labels" / path.name)
        np.testing.assert_array_equal(mask.affine, nibabel.load(folder / "images" / path.name).affine)
        assert mask.shape == truth.shape
        scores.append(f1_score(truth.get_fdata().ravel(), mask.get_fdata().ravel(), labels=[1, 2], average="macro"))
    assert stages["scores"]["metrics"]["dice"] == pytest.approx(np.mean(scores))
