"""What the block shuffle costs in accuracy, on data sorted by class with a buffer of a tenth of it."""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from pipeline import ShardedDataset, run
from stages import Normalize

SEEDS, EPOCHS, BATCH = 8, 5, 32


def accuracy(url: str, test: tuple[torch.Tensor, torch.Tensor], seed: int, **order: Any) -> tuple[float, float]:
    """Held-out accuracy of a small network, and the mean number of classes in a batch."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    data, classes = ShardedDataset(url, batch_size=BATCH, seed=seed, **order), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(data))
    for epoch in range(EPOCHS):
        data.set_epoch(epoch)
        for batch in data:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
            schedule.step()
            classes.append(len(batch["label"].unique()))
    return float((model(test[0]).argmax(1) == test[1]).float().mean()), statistics.mean(classes)


def main() -> None:
    torch.set_num_threads(1)
    table = np.loadtxt(Path(__file__).parents[1] / "data/mnist_5k.csv.gz", delimiter=",", dtype=np.int64)
    images, labels, held_out = table[:, :-1].astype(np.float32), table[:, -1], np.arange(len(table)) % 5 == 0
    train = xr.Dataset({"image": (("sample", "pixel"), images[~held_out]), "label": ("sample", labels[~held_out])})
    print("| Order | Accuracy (%) | Classes in a batch |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as cache:
        result = run(Normalize(input=train), cache=cache)
        scaled = (images[held_out] - result.metrics["image/mean"]) / result.metrics["image/std"]
        test = torch.from_numpy(scaled).float(), torch.from_numpy(labels[held_out])
        orders = {"Full shuffle": {}, "Buffer of a tenth": {"buffer": train.nbytes // 10}, "None": {"shuffle": False}}
        for name, order in orders.items():
            scores, classes = zip(*(accuracy(result.url, test, seed, **order) for seed in range(SEEDS)), strict=True)
            spread = f"{100 * statistics.mean(scores):.1f} ± {100 * statistics.stdev(scores):.1f}"
            print(f"| {name} | {spread} | {statistics.mean(classes):.1f} |")


if __name__ == "__main__":
    main()
