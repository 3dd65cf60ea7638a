"""Image classification. Expected values come from torch's functions, scipy, counting, or are cited."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
import scipy.stats
import torch
import xarray as xr
from helpers import ROOT, cli, write
from learners import crash_at, log, parts, weights
from PIL import Image

from pipeline import (
    Comparison,
    ConfigError,
    DataError,
    Index,
    Schema,
    Spec,
    StageError,
    Step,
    load_model,
    pictures,
    run,
)
from stages import Evaluate, Export, Fetch, Normalize, Predict, Prune, Scorecard, Split, Train
from stages.vision import AUC, Augment, Classify, ShuffleNetV2, SmallCNN, networks
from stages.vision.metrics import Confusion

NAMES = np.array(["cat", "dog", "eel"])
TINY = {"use": "small_cnn", "widths": [4], "hidden": 8}


def arrays(classes):
    """`near` shows the class as a bright row, through noise; `far` is noise on another scale."""
    random = np.random.default_rng(0)
    near = random.normal(size=(len(classes), 6, 6))
    near[np.arange(len(classes)), 2 * classes] += 1
    return {"near": near.astype("f4"), "far": random.normal(500, 40, near.shape).astype("f4")}


def dataset(labels):
    images = arrays(np.unique(labels, return_inverse=True)[1] % 3)
    return xr.Dataset({**{n: (("sample", "y", "x"), v) for n, v in images.items()}, "label": ("sample", labels)})


def prepared(task, data):
    """The batch of all the data, and a step for it."""
    batch = {name: torch.tensor(array.values) for name, array in data.items()}
    batch["index"] = torch.arange(data.sizes["sample"])
    spec = task.spec(Schema.like(data, Index("sample", data.sizes["sample"])))
    return batch, Step(task.calibrate(spec, iter([batch])))


@pytest.mark.parametrize(
    ("units", "classes", "se", "count"),  # of Randl/ShuffleNetV2-pytorch, at scale 0.5 with three channels
    [
        ((3, 8, 3), 2, True, 398094),
        ((3, 7, 3), 2, True, 390390),
        ((3, 7, 3), 2, False, 343842),
        ((3, 7, 3), 1000, False, 1366792),
    ],
)
def test_shufflenet_has_the_published_parameters(units, classes, se, count):
    spec = Spec(["image"], ["c", "h", "w"], {"c": 3, "h": 33, "w": 20}, {"classes": range(classes)})
    model = ShuffleNetV2(units=units, se=se).build(spec)
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    assert model(torch.ones(2, 3, 33, 20)).shape == (2, classes)


@pytest.mark.parametrize("residual", [False, True])
def test_a_basic_unit_gates_adds_and_shuffles(residual):
    unit, values = networks.BasicUnit(8, True, residual), torch.arange(8.0).view(1, 8, 1, 1)
    assert networks.shuffle_channels(values).flatten().tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
    unit.branch = torch.nn.Identity()
    for parameter in unit.se.excite.parameters():  # every gate is then a half
        torch.nn.init.zeros_(parameter)
    expected = [0, 6, 1, 7.5, 2, 9, 3, 10.5] if residual else [0, 2, 1, 2.5, 2, 3, 3, 3.5]
    assert unit(values).flatten().tolist() == expected


def test_small_cnn_takes_any_size():
    for sides in ((1, 5), (28, 28), (70, 45)):
        spec = Spec(["a"], "chw", dict(zip("chw", (2, *sides), strict=True)), {"classes": "abc"})
        assert SmallCNN().build(spec)(torch.ones(2, 2, *sides)).shape == (2, 3)


def test_arrays_become_channels_however_they_are_stored():
    values = np.arange(2 * 3 * 4 * 5.0).reshape(2, 3, 4, 5)
    data = xr.Dataset(
        {
            "a": (("sample", "y", "x", "band"), values.transpose(0, 2, 3, 1)),
            "b": (("sample", "x", "y"), np.where(values[:, 0] == 7, np.nan, values[:, 0]).transpose(0, 2, 1)),
            "age": ("sample", [30.0, 40.0]),
            "label": ("sample", [0, 1]),
        }
    )
    seen = []

    def model(*inputs):
        seen[:] = inputs
        return torch.zeros(2, 2)

    Classify().predict(model, *prepared(Classify(), data))
    np.testing.assert_array_equal(seen[0], np.concatenate([values, np.where(values == 7, 0, values)[:, :1]], axis=1))
    apart = Classify(inputs=["age", "b"], stack=False)
    apart.predict(model, *prepared(apart, data))
    assert [tuple(part.shape) for part in seen] == [(2,), (2, 1, 5, 4)]
    trained, turned = (prepared(apart, part)[1].spec for part in (data, data.transpose("sample", "y", "x", ...)))
    with pytest.raises(ConfigError, match=r"'b' has the axes \['y', 'x'\]"):
        apart.check_data(trained, turned)
    with pytest.raises(ConfigError, match="which axes of 'a'"):
        prepared(Classify(), data.rename(x="u", y="v", band="w"))
    with pytest.raises(ConfigError, match="'a' is 4 x 5 and 'b' is 2 x 2"):
        prepared(Classify(), data.assign(b=(("sample", "p", "q"), np.ones((2, 2, 2)))))


@pytest.mark.parametrize(("given", "expected"), [("balanced", [6 / 9, 2, 1]), ({9: 3}, [1, 3, 1]), (None, [1, 1, 1])])
def test_weighted_loss_is_torchs(given, expected):
    task = Classify(class_weights=given, label_smoothing=0.1, unlabeled=-1)
    batch, step = prepared(task, dataset(np.array([4, 4, 12, 9, -1, 4, np.nan, 12])))
    logits, known, truth = torch.randn(8, 3), [0, 1, 2, 3, 5, 7], torch.tensor([0, 0, 2, 1, 0, 2])
    total, count, figures = task.training_step(lambda _: logits, batch, step)
    wanted = torch.nn.CrossEntropyLoss(torch.tensor(expected).float(), label_smoothing=0.1)(logits[known], truth)
    assert (step.spec.extras["classes"], total / count) == ([4, 9, 12], pytest.approx(wanted))
    assert figures["accuracy"] == ((logits[known].argmax(1) == truth).sum(), 6)


@pytest.mark.parametrize(
    ("labels", "fields", "message"),
    [
        ([-1, 1, 1], {}, r"may be a class or mean no label\n.*`unlabeled: -1`, or `classes: \[-1, 1\]`"),
        ([0, 1, 0.5], {}, "is 0.5 in row 2, which is no class"),
        ([1, 1, 1], {}, r"holds only the classes \[1\]\n.*stratify"),
        ([0, 1, 2], {"classes": [0, 1]}, r"is 2 in row 2, which is not among the classes \[0, 1\]"),
        ([0, 1, 2], {"class_weights": {3: 2}}, "there is no class '3'"),
        ([0, 1, 2], {"label": "lable"}, "did you mean 'label'"),
        ([0, 1, 2], {}, r"the model returned \(3, 2\) instead of \(3, 3\)\n.*\(batch, class\)"),
    ],
)
def test_what_cannot_be_classified_is_refused(labels, fields, message):
    with pytest.raises((ConfigError, DataError), match=message):
        task = Classify(**fields)
        task.training_step(lambda _: torch.zeros(3, 2), *prepared(task, dataset(np.array(labels))))


def test_a_batch_of_one_that_batch_norm_cannot_take_names_the_remedy():
    batch, step = prepared(Classify(), dataset(np.array([0, 1])))
    model, last = ShuffleNetV2(units=(0, 0, 0)).build(step.spec), {name: own[1:] for name, own in batch.items()}
    with pytest.raises(ConfigError, match=r"has one sample.*\n.*`drop_last: true`"):
        Classify().training_step(model, last, step)


def test_a_label_that_was_normalised_is_refused(cache):
    scaled = Normalize(input=dataset(np.array([0, 1, np.nan, 1])))
    with pytest.raises(ConfigError, match="the label 'label' has been normalised"):
        run(Train(input=scaled, task="classify", model=TINY, epochs=1), cache=cache)


def test_pictures_of_unequal_shape_must_be_resized_or_cropped(tmp_path, cache):
    for number, (width, height) in enumerate([(8, 6), (12, 9), (7, 10), (12, 10)]):
        (tmp_path / "photos" / NAMES[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (width, height), 200).save(tmp_path / "photos" / NAMES[number % 2] / f"{number}.png")

    def training(crop=None, **reader):
        fields = {"patterns": {"image": "{label}/{name}"}, "format": {"use": "picture", **reader}}
        photos = Fetch(url=str(tmp_path / "photos"), **fields)
        return Train(input=photos, task=Classify(crop=crop), model=TINY, steps=1, batch_size=2)

    for crop in (None, {"y": 6}, {"y": 6, "x": 8}):
        with pytest.raises(ConfigError, match=r"(?s)padding of the shorter.*size: \[224, 224\]"):
            run(training(crop), cache=cache)
    regression = {"use": "supervised", "inputs": ["image"], "targets": ["label"]}
    with pytest.raises(ConfigError, match="from 6 to 10 long in 'y'"):
        run(Train(input=training().input, task=regression, model=TINY, steps=1), cache=cache)
    for stage in (training(size=(5, 5)), training({"y": 6, "x": 7})):
        assert run(Evaluate(input=stage, split=None, save=False), cache=cache).metrics["samples"] == 4


def test_classifiers_have_intervals_and_a_scorecard(cache):
    data = dataset(np.arange(60) % 3)
    model = Train(input=data, task="classify", model={"use": "unet", "width": 2, "depth": 1}, steps=1)
    fields = {"split": None, "save": False, "confidence": {"resamples": 100}}
    scores = Evaluate(input=model, metrics=["accuracy", "recall"], **fields)
    card = run(Scorecard(of=[scores]), cache=cache).metrics
    expected = scipy.stats.ttest_1samp(np.arange(60) % 3 == 0, 0).confidence_interval()
    interval = card["majority/label/accuracy_low"], card["majority/label/accuracy_high"]
    assert interval == pytest.approx(tuple(expected), abs=0.03)
    assert card["majority/label/macro_recall"] == pytest.approx(1 / 3) and "model_1/label/accuracy_p" in card
    with pytest.raises(ConfigError, match="none can be compared"):
        run(Scorecard(of=[Evaluate(input=model, metrics=["auc"], **fields)]), cache=cache)


def test_augmentation_depends_on_seed_epoch_and_sample_alone():
    augment = {"flip": "both", "quarter_turns": True, "rotate": 20, "zoom": 0.2, "shift": 0.2, "erase": 0.4}
    task = Classify(augment={**augment, "noise": 0.1})
    batch, step = prepared(task, dataset(np.arange(6) % 2))
    original = batch["near"].clone()

    def seen(rows=slice(None), task=task, batch=batch, training=True, **fields):
        found = []
        part = {name: tensor[rows] for name, tensor in batch.items()}
        now = Step(step.spec, training=training, **fields)
        task.training_step(lambda x: found.append(x) or torch.zeros(len(x), 2), part, now)
        return found[0]

    torch.testing.assert_close(seen([4, 1], number=7), seen()[[4, 1]])
    for other in (seen(epoch=1), seen(seed=1), seen(training=False)):
        assert (other != seen()).flatten(1).any(dim=1).all()
    assert torch.equal(seen(training=False)[:, 1], original) and torch.equal(batch["near"], original)
    twins = seen(task=Classify(augment=augment), batch={**batch, "far": original})
    assert torch.equal(twins[:, 0], twins[:, 1])


def test_each_augmentation_does_what_it_says():
    def changed(image, count=64, **fields):
        images = torch.tensor(image).float().expand(count, 1, -1, -1)
        return Augment(**fields).apply([images], [np.random.default_rng(i) for i in range(count)])[0][:, 0].numpy()

    def distinct(images):
        return {tuple(image.ravel().tolist()) for image in images}

    square = np.arange(1.0, 26).reshape(5, 5)
    assert distinct(changed(square, flip="horizontal")) == distinct([square, square[:, ::-1]])
    assert distinct(changed(square, quarter_turns=True)) == distinct(np.rot90(square, k) for k in range(4))
    erased = changed(square, erase=0.4) == 0
    assert erased.any(axis=0).all() and (erased.any(axis=1).sum(axis=1) == 2).all() and erased.sum() == 64 * 4
    assert (changed(square, noise=0.5) - square).std() == pytest.approx(0.5, rel=0.1)

    y, x = np.ogrid[-15:16, -25:26]  # not square, where a turn could shear
    blob = np.exp(-(y**2 + (x - 8) ** 2) / 4)

    def centres(**fields):
        return (np.array([scipy.ndimage.center_of_mass(image) for image in changed(blob, **fields)]) - [15, 25]).T

    down, right = centres(rotate=60)
    np.testing.assert_allclose(np.hypot(down, right), 8, atol=0.05)
    assert 50 < np.degrees(np.abs(np.arctan2(down, right))).max() < 60.1
    down, right = centres(shift=0.2)
    assert 5.5 < np.abs(down).max() < 6.21 and 9 < np.abs(right - 8).max() < 10.21
    assert 6 - 0.05 < centres(zoom=0.25)[1].min() < 6.3


@pytest.mark.parametrize("confidence", [0.05, 1, 30])
def test_auc_is_the_rank_statistic_however_sure_the_model_is(confidence):
    random = np.random.default_rng(1)
    truth = random.integers(3, size=600)
    logits = confidence * (random.normal(size=(600, 3)) + np.eye(3)[truth]) / 2
    probabilities = torch.tensor(logits).float().softmax(dim=1).double().numpy()
    labels = xr.DataArray(truth.astype(float), dims="sample")
    given = xr.DataArray(probabilities, {"class": NAMES}, ["sample", "class"])
    scores = AUC().score(AUC().sums(Comparison(labels, labels, xr.ones_like(labels), truth, probabilities=given)))
    for k in range(3):
        odds = logits[:, k] - scipy.special.logsumexp(np.delete(logits, k, axis=1), axis=1)
        pairs = (truth == k).sum() * (truth != k).sum()
        expected = scipy.stats.mannwhitneyu(odds[truth == k], odds[truth != k]).statistic / pairs
        assert float(scores["class_auc"][k]) == pytest.approx(expected, abs=5e-4)


def sums_of_many_classes(metric, logits, truth):
    """Of two batches, merged."""
    parts = []
    for own, right in zip(np.array_split(logits, 2), np.array_split(truth, 2), strict=True):
        predicted, labels = (xr.DataArray(array.astype(float), dims="sample") for array in (own.argmax(axis=1), right))
        given = xr.DataArray(scipy.special.softmax(own, axis=1), {"class": range(own.shape[1])}, ["sample", "class"])
        parts.append(metric.sums(Comparison(predicted, labels, xr.ones_like(labels), right, probabilities=given)))
    return metric.merge(*parts)


@pytest.mark.parametrize("confidence", [0.5, 4])
def test_auc_of_thousands_of_classes_is_close_to_the_rank_statistic(confidence):
    random = np.random.default_rng(1)
    truth = random.integers(2, size=400)
    logits = confidence * (random.normal(size=(400, 3000)) + (np.arange(3000) == truth[:, None]))
    sums = sums_of_many_classes(AUC(), logits, truth)
    chances = scipy.special.softmax(logits, axis=1)[:, 1]
    ranked = scipy.stats.mannwhitneyu(chances[truth == 1], chances[truth == 0]).statistic
    assert float(AUC().score(sums)["class_auc"][1]) == pytest.approx(ranked / np.bincount(truth).prod(), abs=2e-3)
    assert sums["counts"].size == 3000 * 512


def test_thousands_of_classes_have_their_commonest_confusions_and_no_matrix():
    truth = np.array([7] * 10 + [2999, 0])
    taken = np.array([9, 1, 2, 3, 7, 4, 9, 5, 9, 5, 0, 0])
    sums = sums_of_many_classes(Confusion(), 1.0 * (np.arange(3000) == taken[:, None]), truth)
    scores = Confusion().score(sums)
    assert scores["confused_with"][7].values.tolist() == [9, 5, 1, 2, 3]
    assert scores["confused_samples"][7].values.tolist() == [3, 2, 1, 1, 1]
    np.testing.assert_array_equal(scores["confused_with"][[0, 2999], :2], [[np.nan, np.nan], [0, np.nan]])
    (table,) = Confusion().pictures(xr.Dataset(), sums)
    assert table.rows[:2] == [["7", "9", 3], ["7", "5", 2]] and len(table.rows) == sums["counts"].size == 7


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two arrays, and names in a table whose rows are in another order. Every tenth sample has no label."""
    home, classes = tmp_path_factory.mktemp("vision"), np.random.default_rng(2).choice(3, 150, p=[0.2, 0.5, 0.3])
    np.savez(home / "arrays.npz", **arrays(classes))
    classes[::10] = -1
    rows = [f"{i},{NAMES[classes[i]] if classes[i] >= 0 else ''}" for i in np.random.default_rng(3).permutation(150)]
    files = [str(home / "arrays.npz"), str(write(home / "labels.csv", "\n".join(["id,label", *rows])))]
    parts = Split(input=Fetch(url=files, dims=["sample", "y", "x"]), fractions={"train": 0.6, "test": 0.4})
    task = {"use": "classify", "class_weights": "balanced", "augment": {"flip": "horizontal"}}
    optimizer = {"use": "adam", "lr": 0.02}
    return Train(input=Normalize(input=parts), task=task, model=TINY, optimizer=optimizer, epochs=6), home, classes


@pytest.mark.filterwarnings("ignore:.*is blank in")
def test_scores_predictions_and_pictures(trained):
    stage, home, classes = trained
    result = run(Evaluate(input=stage, batch_size=7), cache=home / "cache")
    model, images = load_model(result.stages["train"].url), np.load(home / "arrays.npz")
    assert model.spec.extras["counts"] == {name: (classes[:90] == k).sum() for k, name in enumerate(NAMES)}
    scaled = [(images[name][90:] - images[name][:90].mean()) / images[name][:90].std() for name in ("far", "near")]
    expected = model.module(torch.tensor(np.stack(scaled, axis=1))).softmax(dim=1).detach().numpy()
    saved = xr.open_zarr(f"{result.url}/predictions.zarr")
    np.testing.assert_allclose(saved.label_probability, expected, atol=1e-5)
    np.testing.assert_array_equal(saved.label, expected.argmax(axis=1))
    new = model(xr.Dataset({name: (("sample", "y", "x"), images[name][90:]) for name in images}))
    np.testing.assert_array_equal(new.label, saved.label)

    known = classes[90:] >= 0
    truth, taken, found = classes[90:][known], expected.argmax(axis=1)[known], result.metrics
    assert found["accuracy"] == pytest.approx((truth == taken).mean()) and 0.55 < found["accuracy"] < 1
    assert found["majority/accuracy"] == pytest.approx((truth == 1).mean())
    assert (found["mistakes"], found["majority/auc"]) == ((truth != taken).sum(), 0.5)
    for k, name in enumerate(NAMES):
        assert found[f"class={name}/precision"] == pytest.approx((truth[taken == k] == k).mean())
        assert found[f"class={name}/recall"] == pytest.approx((taken[truth == k] == k).mean())
    assert found["majority/macro_precision"] == pytest.approx((truth == 1).mean() / 3)

    drawn = {picture.title: picture for picture in pictures.parse(Path(result.url, "pictures.json").read_bytes())}
    np.testing.assert_array_equal(drawn["Confusion matrix"].values, np.histogram2d(truth, taken, [range(4)] * 2)[0])
    curves = drawn["ROC curves"].lines[:3]
    assert np.mean([np.trapezoid(line.y, line.x) for line in curves]) == pytest.approx(found["auc"])
    worst = 90 + np.flatnonzero(known)[expected[known, truth].argmin()]
    assert drawn["Mistakes"].rows[0][0].title.startswith(f"row {worst}: {NAMES[classes[worst]]}, taken for")


@pytest.mark.filterwarnings("ignore:.*is blank in")
def test_other_data_with_other_classes_is_refused(trained):
    stage, home, _ = trained
    other = write(home / "other.json", json.dumps(["dog", "eel"] * 75))
    data = Fetch(url=[str(home / "arrays.npz"), str(other)], dims=["sample", "y", "x"])
    with pytest.raises(ConfigError, match=r"trained on the classes \[cat, dog, eel\], but 'label' has \[dog, eel\]"):
        run(Evaluate(input=stage, data=data), cache=home / "cache")


@pytest.mark.slow
def test_a_pruned_classifier_keeps_its_numbers_in_every_use(cache):
    data = dataset(np.array([4, 9] * 20))
    parts = Split(input=data, fractions={"train": 0.75, "test": 0.25})
    pruned = Prune(input=Train(input=Normalize(input=parts), task="classify", model=TINY, epochs=2), sparsity=0.5)
    predicted = run(Predict(input=pruned, data=data.drop_vars("label")), cache=cache)
    found = predicted.open()
    matrices = [tensor for tensor in weights(predicted.stages["prune"]).values() if tensor.ndim > 1]
    assert sum((tensor == 0).sum() for tensor in matrices) == sum(tensor.size for tensor in matrices) / 2
    np.testing.assert_array_equal(found.label, np.array([4, 9])[found.label_probability.values.argmax(axis=1)])
    np.testing.assert_array_equal(load_model(predicted.stages["prune"].url)(data).label, found.label)
    program = torch.export.load(f"{run(Export(input=pruned), cache=cache).url}/model.pt2").module()
    exported = program(torch.tensor(data.far.values), torch.tensor(data.near.values))
    np.testing.assert_array_equal(exported["label"], found.label)
    np.testing.assert_allclose(exported["label_probability"], found.label_probability, atol=1e-5)


@pytest.mark.slow
def test_mnist_catalog(tmp_path):
    """On a few of the images that the benchmarks ship, written as MNIST's files are."""
    rows = np.loadtxt(ROOT / "benchmarks/data/mnist_5k.csv.gz", np.uint8, delimiter=",")
    for name, part in (("train", rows[::25]), ("t10k", rows[1::100])):
        part = np.random.default_rng(0).permutation(part)
        for kind, array in (("images-idx3", part[:, :-1].reshape(-1, 28, 28)), ("labels-idx1", part[:, -1])):
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{name}-{kind}-ubyte").write_bytes(head + array.tobytes())
    options = ["--set", f"data={tmp_path}/*ubyte", "--set", "stages.model.batch_size=16", "--cache", tmp_path / "cache"]
    stages = cli("run", ROOT / "catalogs/mnist.yaml", *options, "--json").stages
    assert stages["scores"]["metrics"]["samples"] == 50 and stages["scores"]["metrics"]["accuracy"] > 0.5
    assert stages["pruned"]["metrics"]["sparsity"] == pytest.approx(0.8, abs=1e-4)


@pytest.mark.slow
def test_shufflenet_catalog_on_two_ranks(cache):
    options = ["--set", "stages.model.epochs=null", "--set", "stages.model.steps=2", "--cache", cache, "--json"]
    stages = cli("run", ROOT / "catalogs/shufflenet.yaml", "model", *options).stages
    assert stages["model"]["metrics"]["parameters"] == 390390 - 24 * 9  # two channels, not three
    ink = np.load(ROOT / "catalogs/data/digits/arrays.npz")["ink"]
    assert stages["scaled"]["metrics"]["ink/mean"] == pytest.approx(ink.mean(), rel=0.02)
    assert stages["scaled"]["metrics"]["slope/std"] < 0.2


def test_each_epochs_predictions_are_logged_and_outlive_a_restart(cache):
    labels, task = np.arange(30) % 3 * 10, {"use": "classify", "inputs": ["near"], "log_predictions": True}
    fields = {"batch_size": 4, "epochs": 3, "log_every": 1, "checkpoint": {"every_epochs": 1}}
    stage = Train(input=parts(dataset(labels), 10), task=task, model=TINY, **fields)
    with pytest.raises(StageError, match="Crash"):
        run(stage, cache=cache, listeners=[crash_at(12)])
    result = run(stage, cache=cache)
    assert result.details["resumed_from"] == 10
    tables = [pd.read_csv(f"{result.url}/validation/predictions-epoch-000{epoch}.csv") for epoch in (1, 2, 3)]
    for table, line in zip(tables, [line for line in log(result) if "epoch" in line], strict=True):
        assert (table["row"].tolist(), table["label"].tolist()) == (list(range(20, 30)), labels[20:].tolist())
        assert (table["label"] == table["predicted"]).mean() == pytest.approx(line["val/accuracy"])
    expected = load_model(result.url)(dataset(labels))["label_probability"][20:]
    np.testing.assert_allclose(tables[-1]["probability"], expected.values.max(1), rtol=1e-5)
