"""The models and the stopwatch that every launcher's job shares. `MODEL=transformer` chooses the large one."""

import os
import time
from functools import cache

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

LARGE = os.environ.get("MODEL") == "transformer"
VOCABULARY, CONTEXT, WIDTH = 4096, 64, 512

if LARGE:
    GLOBAL_BATCH = int(os.environ.get("BATCH", 6))
    DATA = torch.utils.data.TensorDataset(
        torch.randint(VOCABULARY, (4800, CONTEXT)), torch.randint(VOCABULARY, (4800,))
    )
else:
    GLOBAL_BATCH = 48
    DATA = torch.utils.data.TensorDataset(torch.randn(4800, 64), torch.randint(10, (4800,)))


class Transformer(nn.Module):
    """23 million parameters."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 8, batch_first=True) for _ in range(6)))

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens))[:, -1])


def bare_model(width=256):
    return Transformer() if LARGE else nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


def model_and_optimizer(width=256):
    model = DistributedDataParallel(bare_model(width))
    return model, torch.optim.AdamW(model.parameters())


def batch(world_size):
    return DATA[torch.randint(len(DATA), (GLOBAL_BATCH // world_size,))]


@cache
def finished_stage(name):
    """The first time in each process."""
    with open("stages", "a") as stages:
        print(time.time(), name, file=stages)


def finished_step(number=0, formation=0, rank=None, world_size=None):
    """`formation` counts the groups that this process has been in, for the peers that keep their processes."""
    place = os.environ["RANK"] if rank is None else rank, world_size or os.environ["WORLD_SIZE"]
    with open("steps", "a") as steps:
        print(time.monotonic(), os.getpid(), *place, number, formation, file=steps)
