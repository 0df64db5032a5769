"""The meter in Lightning's Trainer, logging to a CSV file."""

import tempfile
from pathlib import Path

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

import opcost


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(784, 256), nn.GELU(), nn.Linear(256, 784))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.layers(batch), batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main(steps=20):
    with tempfile.TemporaryDirectory() as folder:
        logger = CSVLogger(folder)
        trainer = lightning.Trainer(
            max_steps=steps,
            logger=logger,
            log_every_n_steps=5,
            callbacks=[opcost.lightning_callback()],
            enable_progress_bar=False,
        )
        trainer.fit(Autoencoder(), DataLoader(torch.randn(5120, 784), batch_size=256))
        print(Path(logger.log_dir, "metrics.csv").read_text())


if __name__ == "__main__":
    main()
