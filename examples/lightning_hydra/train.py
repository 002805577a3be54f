"""A convnet on handwritten digits, under a stock Lightning trainer and a Hydra config.

perdure run --nproc-per-node=3 examples/lightning_hydra/train.py [learning_rate=0.003 trainer.max_epochs=2]
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MKL_NUM_THREADS"] = "1"
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import hydra
import numpy as np
import pytorch_lightning as pl
import torch
import wandb
from hydra.core.hydra_config import HydraConfig
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import perdure


class Classifier(pl.LightningModule):
    def __init__(self, config, tracker):
        super().__init__()
        self.config, self.tracker = config, tracker
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(16 * 4 * 4, 10)),
        )
        limit = config.gradient_clamp
        for parameter in self.parameters():  # each rank's own gradient, before DDP averages it
            parameter.register_hook(lambda gradient: gradient.clamp(-limit, limit))

    def training_step(self, batch):
        images, labels = batch
        loss = cross_entropy(self.layers(images), labels)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, number):
        images, labels = batch
        guesses = self.layers(images).argmax(1)
        self.log("accuracy", (guesses == labels).float().mean(), sync_dist=True)
        if number == 0:
            strip = (torch.cat(list(images[:8, 0]), 1) * 255).byte().cpu().numpy()
            caption = " ".join(map(str, guesses[:8].tolist()))
            self.tracker.attach(guesses=wandb.Image(strip, caption=caption))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.config.learning_rate)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def fetch(source):
    if not source.startswith("wandb://"):
        return hydra.utils.to_absolute_path(source)
    return Path(wandb.Api().artifact(source.removeprefix("wandb://")).download(), "model.ckpt")


@cache
def tracker_for(**options):
    """One for all the trials of a sweep, which are stages of one run."""
    return perdure.init().log_to(perdure.WandB(**options))


@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    table = np.loadtxt(distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz"), delimiter=",")
    images, labels = torch.tensor(table[:, :64] / 16).float().view(-1, 1, 8, 8), torch.tensor(table[:, 64]).long()
    training = perdure.Loader(TensorDataset(images[300:], labels[300:]), config.global_batch_size, shuffle=True)
    held_out = perdure.Loader(TensorDataset(images[:300], labels[:300]), 90)

    job = perdure.init()
    job.record(config)
    pl.seed_everything(config.seed, verbose=False)
    model = Classifier(config, tracker_for(**config.wandb))
    start = fetch(config.start_from) if config.start_from else None
    if start and config.weights_only:
        model.load_state_dict(torch.load(start, map_location="cpu")["state_dict"])

    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    trainer = pl.Trainer(
        strategy="ddp",
        devices=devices,
        num_nodes=job.world_size // devices,
        sync_batchnorm=job.device.type == "cuda",
        callbacks=[perdure.LightningCallback(), pl.callbacks.LearningRateMonitor()],
        logger=False,
        enable_progress_bar=False,
        default_root_dir=HydraConfig.get().runtime.output_dir,
        **config.trainer,
    )
    trainer.fit(model, training, held_out, ckpt_path=None if config.weights_only else start)
    if job.rank == 0 and "accuracy" in trainer.callback_metrics:
        print(f"accuracy {trainer.callback_metrics['accuracy']:.3f} after {trainer.global_step} steps")


if __name__ == "__main__":
    main()
