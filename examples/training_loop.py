"""The meter in a plain training loop, with two sequence lengths and recomputation."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import opcost


def main(steps=20):
    model = nn.ModuleList(nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(2))
    optimizer = torch.optim.AdamW(model.parameters())
    meter = opcost.Meter(model)  # Or give the data sheet's figure, as in peak_flops=989e12.
    for step in range(1, steps + 1):
        batch = torch.randn(8, 32 if step % 2 else 64, 128)
        with meter.step(batch):
            x = batch
            for layer in model:
                x = checkpoint(layer, x, use_reentrant=False)
            nn.functional.mse_loss(x, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        if step % 5 == 0:
            print(step, {name: f"{value:.3g}" for name, value in meter.metrics().items()})


if __name__ == "__main__":
    main()
