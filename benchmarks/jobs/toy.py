"""The model and the stopwatch that every launcher's job shares."""

import os
import time

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

GLOBAL_BATCH = 48
DATA = torch.utils.data.TensorDataset(torch.randn(4800, 64), torch.randint(10, (4800,)))


def model_and_optimizer(width=256):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)))
    return model, torch.optim.AdamW(model.parameters())


def finished_step():
    with open("steps", "a") as steps:
        print(time.monotonic(), os.getpid(), os.environ["RANK"], os.environ["WORLD_SIZE"], file=steps)
