"""`ShardedDataset` in Lightning's Trainer.

python examples/lightning_trainer.py catalogs/data/A1B_north_america.nc air_temperature
"""

import sys

import lightning
import torch

from pipeline import ShardedDataset, run
from stages import Fetch, Normalize, Split


class Forecaster(lightning.LightningModule):
    """Learns each step from the three before it."""

    def __init__(self, store: str, variable: str) -> None:
        super().__init__()
        self.store, self.variable = store, variable
        self.model = torch.nn.Conv2d(3, 1, 3, padding=1)
        self.losses: list[float] = []

    def train_dataloader(self) -> torch.utils.data.DataLoader:
        # Made here, where Lightning's process group exists. It yields whole batches, hence batch_size=None.
        self.data = ShardedDataset(self.store, split="train", window=4, batch_size=8, drop_last=True)
        # Lightning begins a pass before any hook of the epoch, so the dataset is made anew for each.
        self.data.set_epoch(self.current_epoch)
        return torch.utils.data.DataLoader(self.data, batch_size=None)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        frames = batch[self.variable]  # (batch, window, lat, lon)
        loss = torch.nn.functional.mse_loss(self.model(frames[:, :3]), frames[:, 3:])
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(frames), sync_dist=True)
        return loss

    def on_train_epoch_end(self) -> None:
        self.losses.append(float(self.trainer.callback_metrics["loss"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def main(url: str, variable: str, epochs: int = 5) -> list[float]:
    """Returns each epoch's mean loss."""
    parts = Split(input=Fetch(url=url, variables=[variable]), fractions={"train": 0.8, "test": 0.2})
    store = run(Normalize(input=parts))
    torch.manual_seed(0)
    module = Forecaster(store.url, variable)
    trainer = lightning.Trainer(
        max_epochs=epochs, devices=1, reload_dataloaders_every_n_epochs=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(module)
    return module.losses


if __name__ == "__main__":
    print(main(*sys.argv[1:3]))
