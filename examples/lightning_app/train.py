"""Fit a small network to a sine wave with Lightning, configured by Hydra. Nothing is downloaded.

python train.py model=wide optimizer=sgd optimizer.lr=0.01
"""

from pathlib import Path

import hydra
import lightning
import torch
from hydra.utils import instantiate
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self, width, make_optimizer):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))
        self.make_optimizer = make_optimizer

    def loss(self, batch, name):
        x, y = batch
        loss = nn.functional.mse_loss(self.network(x), y)
        self.log(name, loss)
        return loss

    def training_step(self, batch):
        return self.loss(batch, "loss")

    def validation_step(self, batch):
        self.loss(batch, "val_loss")

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def points(count, batch_size):
    x = torch.empty(count, 1).uniform_(-3, 3)
    return DataLoader(TensorDataset(x, x.sin()), batch_size)


@hydra.main(version_base="1.3", config_path="conf", config_name="config")
def main(cfg):
    lightning.seed_everything(cfg.seed)
    model = Regression(cfg.model.width, instantiate(cfg.optimizer, _partial_=True))
    trainer = instantiate(cfg.trainer, _convert_="all")
    trainer.fit(model, points(1600, cfg.batch_size), points(128, cfg.batch_size), ckpt_path=cfg.ckpt_path)
    trainer.save_checkpoint(Path(trainer.checkpoint_callback.dirpath, "final.ckpt"), weights_only=True)


if __name__ == "__main__":
    main()
