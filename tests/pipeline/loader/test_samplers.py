"""Orders that replace the loader's shuffle."""

import itertools

import numpy as np
import pytest
import safetensors.numpy
import torch
import xarray as xr
from helpers import cli, trajectories, write

from pipeline import ConfigError, Sampler, ShardedDataset, run
from stages import Split, Weighted


class Uneven(Sampler):
    """Batches of 1, 5, 2 and 3 samples, with repeats."""

    def epoch(self, population, number):
        picks = (population.uniform(11, number) * len(population)).astype(int)
        return np.split(picks, [1, 6, 8])


class Fixed(Sampler):
    batches: list

    def epoch(self, population, number):
        return self.batches[: len(self.batches) - number]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    rows = np.arange(60)
    data = xr.Dataset(
        {"x": (("sample", "v"), rows[:, None] * np.ones(3, "f4")), "label": ("sample", 1 * (rows % 10 == 0))}
    )
    stage = Split(input=data, fractions={"val": 1 / 6, "train": 5 / 6})
    return run(stage, cache=tmp_path_factory.mktemp("cache")).url


def joined(url, world, epoch=0, step=0, **options):
    ranks = [ShardedDataset(url, rank=rank, world_size=world, **options) for rank in range(world)]
    for data in ranks:
        data.load_state_dict({**ranks[0].state_dict(), "epoch": epoch, "step": step})
    return [{name: torch.cat([p[name] for p in parts]) for name in parts[0]} for parts in zip(*ranks, strict=True)]


@pytest.mark.parametrize("buffer", ["1GB", 100])
def test_any_ranks_get_the_same_batches_and_resume(store, buffer):
    options = {"split": "train", "sampler": Uneven(), "buffer": buffer, "seed": 3}
    whole = [batch["index"].tolist() for batch in joined(store, 1, epoch=2, **options)]
    assert [len(rows) for rows in whole] == [1, 5, 2, 3] and min(map(min, whole)) >= 10
    assert whole != [batch["index"].tolist() for batch in joined(store, 1, **options)]
    for world, step in [(2, 0), (3, 1), (8, 2)]:
        batches = joined(store, world, epoch=2, step=step, **options)
        assert [batch["index"].tolist() for batch in batches] == whole[step:]
        assert all((batch["x"] == batch["index"][:, None]).all() for batch in batches)


@pytest.mark.parametrize("buffer", ["1GB", 100])
def test_a_sampler_reaches_every_window_and_crop(tmp_path, buffer):
    data = trajectories(samples=3, steps=4)
    data.to_zarr(tmp_path / "u.zarr", consolidated=False)
    sampler = Fixed(batches=np.arange(18)[::-1].reshape(3, 6).tolist())
    seen = set()
    for batch in ShardedDataset(tmp_path / "u.zarr", window=2, crop={"y": 3}, sampler=sampler, buffer=buffer):
        for u, row, offset, (y,) in zip(
            batch["u"], *(batch[k].tolist() for k in ("index", "offset", "origin")), strict=True
        ):
            np.testing.assert_array_equal(u, data.u[row, offset : offset + 2, :, y : y + 3])
            seen.add((row, offset, y // 2))  # of the four origins, each of the two columns draws from its half
    assert seen == set(itertools.product(range(3), range(3), range(2)))


def test_weighted_keeps_its_proportions_and_goes_through_each_class(store):
    sampler = Weighted(by="label", weights={"1": 3}, steps=15)
    batches = [b for epoch in range(3) for b in joined(store, 3, epoch, split="train", sampler=sampler, batch_size=4)]
    rows, labels, groups = (torch.cat([batch[name] for batch in batches]) for name in ("index", "label", "group"))
    assert abs(int(labels.sum()) - 135) <= 1 and (groups == labels).all()
    assert len(set(rows[labels == 0][:44].tolist())) == 44
    assert sorted(rows[labels == 1][5:10].tolist()) == [10, 20, 30, 40, 50]


def test_a_weighted_order_is_pinned(store):
    first = next(iter(ShardedDataset(store, split="train", sampler={"use": "weighted", "by": "label"}, batch_size=6)))
    assert first["index"].tolist() == [56, 20, 27, 50, 51, 40]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": Fixed(batches=[[0, 60]])}, "Fixed.epoch names sample 60, but they are numbered from 0 to 59"),
        ({"sampler": Fixed(batches=[[0.5]])}, "one or more whole numbers"),
        ({"sampler": Fixed(batches=[[0], [1]])}, "2 batches for epoch 0, but 1 for epoch 1"),
        ({"sampler": Uneven(), "shuffle": False}, "shuffle=False cannot apply"),
        ({"sampler": Uneven(), "batch_size": "auto"}, "batch_size cannot be 'auto'"),
        ({"batch_size": [1, 2]}, r"batch_size cannot be \[1, 2\]"),
        ({"sampler": Weighted(by="x")}, "no 'x' with one value a row"),
        ({"sampler": Weighted(by="label", weights={"2": 1})}, "no sample has the label '2'"),
    ],
)
def test_mistakes_are_named(store, options, message):
    with pytest.raises(ConfigError, match=message):
        joined(store, 1, epoch=1, **options)


def test_a_state_of_another_sampler_is_refused(store):
    state = ShardedDataset(store, sampler=Weighted(by="label")).state_dict()
    with pytest.raises(ConfigError, match="another sample order"):
        ShardedDataset(store, sampler=Weighted(by="label", weights={"1": 2})).load_state_dict(state)


@pytest.mark.slow
def test_a_catalogs_own_sampler_trains_alike_on_two_ranks_and_in_two_goes(store, tmp_path):
    code = """
        import numpy as np, torch
        from pipeline import Sampler, Task

        class Growing(Sampler):
            def epoch(self, population, number):
                return np.split(population.shuffled(range(len(population)), number)[:6], [1, 3])

        class Fit(Task):
            def training_step(self, model, batch, step):
                errors = (model(batch["x"] / 60)[:, 0] - batch["label"]) ** 2
                return errors.sum(), len(errors)

        class Line(torch.nn.Linear):
            def __init__(self):
                super().__init__(3, 1)
    """
    write(tmp_path / "growing.py", code)
    text = f"""
        stages:
          raw: {{use: fetch, url: {store}}}
          model: {{use: train, input: raw, task: growing.py:Fit, model: growing.py:Line, sampler: growing.py:Growing,
                  optimizer: {{use: sgd, lr: 0.1}}, batch_size: 1, steps: 8}}
    """
    catalog = write(tmp_path / "catalog.yaml", text)

    def trained(*options):
        stage = cli("run", catalog, "--json", *options).stages["model"]
        return stage, safetensors.numpy.load_file(f"{stage['url']}/model.safetensors")["weight"]

    _, straight = trained("--cache", tmp_path / "other")
    trained("--set", "stages.model.steps=4")
    stage, resumed = trained("--set", "stages.model.resources={ranks: 2}")
    assert stage["resumed_from"] == 4
    np.testing.assert_allclose(resumed, straight, atol=1e-6)
