"""`ShardedDataset` in a plain torch loop.

python examples/own_loop.py catalogs/data/A1B_north_america.nc air_temperature
torchrun --nproc-per-node 2 examples/own_loop.py ...
"""

import os
import sys

import torch
import torch.distributed as dist

from pipeline import ShardedDataset, run
from stages import Fetch, Normalize, Split


def main(url: str, variable: str, epochs: int = 5) -> list[float]:
    """Learn each step from the three before it. Returns each epoch's mean loss."""
    parts = Split(input=Fetch(url=url, variables=[variable]), fractions={"train": 0.8, "test": 0.2})
    store = run(Normalize(input=parts))  # under a launcher, rank 0 builds it and the others wait

    torch.manual_seed(0)
    model: torch.nn.Module = torch.nn.Conv2d(3, 1, 3, padding=1)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    # The batch is global, and each rank gets its share. Without drop_last a rank's last one may be empty.
    data = ShardedDataset(store.url, split="train", window=4, batch_size=8, drop_last=True)
    losses = []
    for epoch in range(epochs):
        data.set_epoch(epoch)
        total = torch.zeros(())
        for batch in data:
            frames = batch[variable]  # (batch, window, lat, lon)
            loss = torch.nn.functional.mse_loss(model(frames[:, :3]), frames[:, 3:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        if ranks > 1:
            dist.all_reduce(total)
        losses.append(float(total) / len(data) / ranks)
    if ranks > 1:
        dist.destroy_process_group()
    return losses


if __name__ == "__main__":
    print(main(*sys.argv[1:3]))
