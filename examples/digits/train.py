"""A small convnet on scikit-learn's handwritten digits.

perdure run --nproc-per-node=3 examples/digits/train.py [epochs]
"""

import sys
from importlib.metadata import distribution

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad
from torch.nn.parallel import DistributedDataParallel

import perdure

EPOCHS = int(sys.argv[1]) if sys.argv[1:] else 12


class Shifted(torch.utils.data.TensorDataset):
    """Moves each image by up to one pixel, at random."""

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        top, left = torch.randint(3, (2,)).tolist()
        return pad(image, (1, 1, 1, 1))[:, top : top + 8, left : left + 8], label


def convnet():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(
        *block(1, 16), *block(16, 32), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)
    )


# A restart repeats the script's own set-up, and importing scikit-learn for `load_digits` would be most of it.
table = np.loadtxt(distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz"), delimiter=",")
images = torch.tensor(table[:, :64], dtype=torch.float32).view(-1, 1, 8, 8) / 16
labels = torch.tensor(table[:, 64], dtype=torch.int64)
held_out = torch.arange(len(labels)) % 5 == 0

job = perdure.init()
torch.manual_seed(job.rank)
torch.backends.cudnn.deterministic = True
model = DistributedDataParallel(convnet().to(job.device))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
loader = perdure.Loader(Shifted(images[~held_out], labels[~held_out]), global_batch_size=48, shuffle=True)
job.track(model=model, optimizer=optimizer, scheduler=scheduler)


@torch.no_grad()
def accuracy():
    model.eval()
    guesses = model.module(images[held_out].to(job.device)).argmax(1).cpu()
    model.train()
    return (guesses == labels[held_out]).float().mean().item()


for _ in job.epochs(EPOCHS):
    for x, y in job.steps(loader):
        optimizer.zero_grad()
        loss = cross_entropy(model(x.to(job.device)), y.to(job.device))
        job.backward(loss)
        optimizer.step()
        job.log(loss=loss)
    scheduler.step()
    job.log(accuracy=accuracy())

if job.rank == 0:
    print(f"accuracy on {int(held_out.sum())} held-out digits: {accuracy():.1%}")
    if job.run_dir:
        torch.save(model.module.state_dict(), job.run_dir / "weights.pt")
